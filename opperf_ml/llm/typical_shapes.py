"""The operator shapes that a batch gives rise to."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from opperf_ml.core.fields import Shape
from opperf_ml.llm.deployment import MODEL_KERNELS, Deployment
from opperf_ml.llm.drivers import EACH_REQUEST, LOGITS, MEAN_TOKENS, REQUESTS, TOKENS
from opperf_ml.llm.operators import Load, operators
from opperf_ml.ops import Family

Requests = Sequence[tuple[int, int]]

_DECODES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_CONTEXTS = (64, 256, 1024, 2048, 4096, 8192, 32768)
_CHUNKS = (16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192)
_PREFIXES = (0, 256, 2048, 8192)
_PROMPTS = ((4, 256), (8, 1024), (32, 128))


@dataclass(frozen=True)
class Demand:
    """One op's shapes in a spread of decode and prefill batches."""

    shapes: list[Shape]
    calls: np.ndarray  # [batches, shapes]


def demands(deployments: Sequence[Deployment]) -> dict[str, Demand]:
    """By op. On Ascend, with the kernels of vLLM-Ascend's own that have a workload."""
    runs = [(replace(on, kernels=MODEL_KERNELS) if on.on_ascend else on) for on in deployments]
    steps = [
        (listed, loads(on, batch))
        for on in runs
        for listed in [operators(on)]
        for batch in typical_batches(on)
    ]
    calls = defaultdict[Family, dict[tuple[float, ...], np.ndarray]](dict)
    for place, (listed, sized_by) in enumerate(steps):
        for operator in listed:
            codes, worth = operator.sized(sized_by[operator.driver])
            for row in map(tuple, codes[worth > 0].tolist()):
                calls[operator.family].setdefault(row, np.zeros(len(steps)))[place] += (
                    operator.calls
                )
    return {
        family.name: Demand(list(map(family.decode, own)), np.column_stack(list(own.values())))
        for family, own in calls.items()
    }


def typical_batches(on: Deployment) -> Iterator[Requests]:
    for count, context in product(_DECODES, _CONTEXTS):
        yield [(on.decode_tokens, max(context - on.decode_tokens, 0))] * count
    for new, cached in product(_CHUNKS, _PREFIXES):
        yield [(new, cached)]
    for count, new in _PROMPTS:
        yield [(new, 0)] * count


def counts(on: Deployment, batch: Requests, others: Sequence[Requests] = ()) -> dict[int, float]:
    """The count behind each column of the table."""
    ranks = [batch, *others]
    tokens = [sum(new for new, _ in each) for each in ranks]
    return {
        TOKENS: max(tokens),
        MEAN_TOKENS: np.ceil((sum(tokens) + tokens[0] * (on.replicas - len(ranks))) / on.replicas),
        REQUESTS: max(map(len, ranks)),
        LOGITS: max(
            sum(new if new <= on.decode_tokens else 1 for new, _ in each) for each in ranks
        ),
    }


def loads(on: Deployment, batch: Requests, others: Sequence[Requests] = ()) -> dict[int, Load]:
    """By driver. Attention has one uniform batch for each distinct request."""
    found = {
        driver: Load.counted(padded(on, driver, np.array([count])))
        for driver, count in counts(on, batch, others).items()
    }
    alike = np.array(
        [(count, *request) for request, count in sorted(Counter(batch).items())], np.float64
    )
    return {**found, EACH_REQUEST: Load(*alike.reshape(-1, 3).T)}


def padded(on: Deployment, driver: int, counts: np.ndarray) -> np.ndarray:
    """A step's tokens go up to the next captured size."""
    sizes = (
        np.array([0, *on.engine.capture_sizes]) if driver in (TOKENS, MEAN_TOKENS) else np.zeros(1)
    )
    return np.maximum(sizes[np.searchsorted(sizes, counts).clip(max=len(sizes) - 1)], counts)
