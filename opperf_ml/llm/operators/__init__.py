"""The operators that one device runs in a step."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from opperf_ml.llm.architectures.parts import Block, DenseMlp, GroupedAttention, LinearAttention
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.drivers import EACH_REQUEST, LOGITS, REQUESTS
from opperf_ml.llm.operators.mixers import mixer_operators
from opperf_ml.llm.operators.mlps import mlp_operators
from opperf_ml.llm.operators.operator import Load, Maker, Operator
from opperf_ml.llm.quantization import HEAD

__all__ = ["Load", "Operator", "draft_block", "operators"]

_EAGLE_VOCABULARY = 32_000  # Published EAGLE3 drafts predict only the commonest tokens.
_EAGLE_KV_HEADS, _EAGLE_HEAD_DIM = 8, 128


def operators(on: Deployment) -> list[Operator]:
    """In the order in which they first run."""
    once = Maker(on, on.precision, 1)
    logits = (replace(each, driver=LOGITS) for each in _logits(once, on.model.vocabulary))
    return _merged([*_forward(once, on.model.blocks), *logits, *_draft(on)])


def draft_block(on: Deployment) -> Block | None:
    if on.draft == "none":
        return None
    model, attending = (
        on.model,
        [each for each in on.model.blocks if not isinstance(each.mixer, LinearAttention)],
    )
    if on.draft == "mtp":  # Like the model's own layers, and choosing its own keys.
        return Block(1, (attending or model.blocks)[0].mixer, model.blocks[-1].mlp)
    kv_heads = (
        _EAGLE_KV_HEADS if on.share(model.heads) % on.share(_EAGLE_KV_HEADS) == 0 else model.heads
    )
    attention = GroupedAttention(model.heads, kv_heads, _EAGLE_HEAD_DIM, _EAGLE_HEAD_DIM)
    dense = (block.mlp for block in model.blocks if isinstance(block.mlp, DenseMlp))
    return Block(1, attention, next(dense, DenseMlp(4 * model.hidden)))


def _forward(once: Maker, blocks: Iterable[Block]) -> Iterator[Operator]:
    on, hidden = once.on, once.on.model.hidden
    yield once.copy("embedding", hidden)
    yield once.collective("all-reduce", "all_reduce", hidden, on.tp)
    yield once.vector("residual norm", "add_rms_norm", hidden)
    for block in blocks:
        make = replace(once, layers=block.count)
        yield replace(make, layers=2 * block.count).vector("residual norm", "add_rms_norm", hidden)
        yield from mixer_operators(make, block.mixer)
        yield from mlp_operators(make, block.mlp)


def _logits(once: Maker, vocabulary: int) -> Iterator[Operator]:
    on = once.on
    yield from once.linear("LM head", HEAD, on.share(vocabulary), on.model.hidden)
    yield once.collective("logits all-gather", "all_gather", on.share(vocabulary) * on.tp, on.tp)
    yield once.vector("sampling", "softmax", vocabulary, dtype="fp32")


def _draft(on: Deployment) -> Iterator[Operator]:
    """The first pass takes the step's tokens, and each later one a token for each request."""
    if not (block := draft_block(on)):
        return
    hidden, passes, is_mtp = on.model.hidden, on.speculative_tokens, on.draft == "mtp"
    plain = replace(on.precision, default=on.precision.activations, by_kind={})
    once = Maker(on, on.precision if is_mtp else plain, 1)
    layer = [once.product("input projection", hidden, 2 * hidden), *_forward(once, [block])]
    for each in layer:
        yield replace(each, name=f"draft {each.name}")
    for each in layer:
        yield replace(
            _on_one_token(each), name=f"later draft {each.name}", calls=each.calls * (passes - 1)
        )
    for each in _logits(
        once, on.model.vocabulary if is_mtp else min(on.model.vocabulary, _EAGLE_VOCABULARY)
    ):
        yield replace(
            each,
            name=f"draft {each.name}",
            calls=each.calls * passes,
            driver=REQUESTS,
            owns_weights=False,
        )


def _on_one_token(operator: Operator) -> Operator:
    if operator.driver != EACH_REQUEST:
        return replace(operator, driver=REQUESTS, owns_weights=False)

    def next_token(load: Load) -> Load:
        return Load(load.requests, np.ones_like(load.new), load.cached + load.new)

    sizing, runs = operator.sizing, operator.runs
    operator = replace(operator, sizing=lambda load: sizing(next_token(load)), owns_weights=False)
    return operator.where(lambda load: runs(next_token(load))) if runs else operator


def _merged(listed: Iterable[Operator]) -> list[Operator]:
    """Blocks repeat one another's operators."""
    found: dict[object, Operator] = {}
    for each in listed:
        key = each.name, each.driver, each.family.key(each.shape)
        found[key] = replace(each, calls=each.calls + found[key].calls) if key in found else each
    return [each for each in found.values() if each.calls]
