"""Context parallelism: several devices each keep a part of every request's cache.

A decode attends where the cache lies. The dcp ranks gather one another's query heads, each attends
over its own part, and the partial outputs are exchanged and merged. A prompt fetches the rest of
its context instead, and the pcp ranks each take a part of its queries.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opperf_ml.core.rounding import ceil_div
from opperf_ml.llm.builder import OperatorBuilder
from opperf_ml.llm.layers.base import Mixer
from opperf_ml.llm.operator import Condition, Load, Operator

_MERGED_BITS = 32  # Partial outputs travel in float32.


def mixer_operators(mixer: Mixer, build: OperatorBuilder) -> Iterator[Operator]:
    """The mixer's operators, with its attention spread over the devices that keep the cache."""
    spread = mixer.spread_attention(build.setup) if build.setup.context_ranks > 1 else None
    if not spread:
        yield from mixer.operators(build)
        return
    for operator in mixer.operators(build):
        if operator.family.name in spread.ops:
            yield _over_own_keys(build, operator)
            yield _over_own_queries(build, operator)
        else:
            yield operator
    yield from _decode_exchanges(build, spread.query_width, spread.output_width)
    yield _context_gather(build, mixer)


def _over_own_keys(build: OperatorBuilder, attention: Operator) -> Operator:
    setup = build.setup
    shape = {**attention.shape, "heads": attention.shape["heads"] * setup.dcp}
    if "topk" in shape:
        shape["topk"] = ceil_div(shape["topk"], setup.context_ranks)

    def sizing(load: Load) -> dict[str, np.ndarray]:
        return attention.sizing(load._replace(cached=np.floor(load.cached / setup.context_ranks)))

    name = f"{attention.name} over own keys"
    return _only_for(replace(attention, name=name, shape=shape, sizing=sizing), build.is_decode)


def _over_own_queries(build: OperatorBuilder, attention: Operator) -> Operator:
    """Queries are dealt out so that the ranks have equal work, as if each had the middle ones."""

    def sizing(load: Load) -> dict[str, np.ndarray]:
        new = np.ceil(load.new / build.setup.pcp)
        cached = load.cached + np.floor((load.new - new) / 2)
        return attention.sizing(Load(load.requests, new, cached))

    return _only_for(replace(attention, sizing=sizing), build.is_prompt)


def _decode_exchanges(
    build: OperatorBuilder, query_width: int, output_width: int
) -> Iterator[Operator]:
    dcp = build.setup.dcp
    pcp = build.setup.pcp
    exchanges = [
        build.collective("query all-gather", "all_gather", query_width * dcp, dcp),
        build.collective(
            "partial output all-to-all", "all_to_all", output_width * dcp, dcp, bits=_MERGED_BITS
        ),
        build.collective(
            "partial output all-gather",
            "all_gather",
            output_width * pcp,
            pcp,
            spanning=build.setup.stage_devices,
            bits=_MERGED_BITS,
        ),
        build.vector("partial output merge", "add", output_width, rows=dcp * pcp, dtype="fp32"),
    ]
    return (operator.for_requests(build.is_decode) for operator in exchanges)


def _context_gather(build: OperatorBuilder, mixer: Mixer) -> Operator:
    """A prompt needs its cached context, and under pcp the other ranks' new keys too."""
    setup = build.setup
    token_bytes = mixer.cache(setup).token_bytes * setup.context_ranks

    def tokens(load: Load) -> np.ndarray:
        return load.cached + load.new if setup.pcp > 1 else load.cached

    spanning = setup.stage_devices if setup.pcp > 1 else 0
    gather = build.collective(
        "context all-gather", "all_gather", 1, setup.context_ranks, spanning=spanning
    )
    gather = replace(
        gather, sizing=lambda load: {"bytes": load.requests * tokens(load) * token_bytes}
    )
    return gather.for_requests(lambda load: build.is_prompt(load) & (tokens(load) > 0))


def _only_for(operator: Operator, condition: Condition) -> Operator:
    earlier = operator.condition
    if not earlier:
        return operator.for_requests(condition)
    return operator.for_requests(lambda load: earlier(load) & condition(load))
