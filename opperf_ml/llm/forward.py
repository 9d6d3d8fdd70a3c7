"""The operators that one device runs in a step: the model's forward pass, and any draft's."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from opperf_ml.core.constants import assumed
from opperf_ml.llm.architecture import Architecture, Layer
from opperf_ml.llm.builder import OperatorBuilder
from opperf_ml.llm.context_parallel import mixer_operators
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.drivers import EACH_REQUEST, LOGITS, REQUESTS
from opperf_ml.llm.layers.dense_mlp import DenseMlp
from opperf_ml.llm.layers.grouped_attention import GroupedAttention
from opperf_ml.llm.operator import Load, Operator
from opperf_ml.llm.quantization import HEAD
from opperf_ml.llm.setup import Setup
from opperf_ml.llm.stages import Stage

_EAGLE_VOCABULARY = assumed(32_000, "Published EAGLE3 drafts predict only the commonest tokens.")
_EAGLE_KV_HEADS = assumed(8, "As in the Llama layer that published EAGLE3 drafts are made of.")
_EAGLE_HEAD_DIM = assumed(128, "As in the Llama layer that published EAGLE3 drafts are made of.")


def operators(deployment: Deployment, stage: Stage | None = None) -> list[Operator]:
    """A step's operators in the order in which they first run: one stage's, or those of all."""
    stages = [stage] if stage else deployment.stages
    return _merged(operator for stage in stages for operator in _stage(deployment, stage))


def _stage(deployment: Deployment, stage: Stage) -> Iterator[Operator]:
    model = deployment.model
    build = OperatorBuilder(deployment, deployment.precision, model.hidden)
    if stage.is_first:
        yield from _embedding(build)
    for indexes in deployment.like_layers(stage.layers):
        like_layers = replace(build, layers=len(indexes), layer_index=indexes[0])
        yield from _layers(like_layers, model.layers[indexes[0]])
    if stage.is_last:
        after_layers = replace(build, layer_index=len(model.layers))
        for operator in _logits(after_layers, model.vocabulary):
            yield replace(operator, driver=LOGITS)
        yield from _draft_passes(deployment)
    else:
        yield from _send(build, stage)


def draft_layer(deployment: Deployment) -> Layer | None:
    """The one layer that drafts tokens, if a model does."""
    if deployment.draft == "mtp":
        return deployment.model.mtp_layer or _mtp_layer(deployment.model)
    if deployment.draft == "eagle3":
        return _eagle_layer(deployment)
    return None


def _embedding(build: OperatorBuilder) -> Iterator[Operator]:
    yield build.copy("embedding", build.hidden)
    yield build.all_reduce()
    yield _residual_norm(build)


def _residual_norm(build: OperatorBuilder) -> Operator:
    norm = build.vector("residual norm", "add_rms_norm", build.hidden)
    fused_up_to = build.kernels.norm_in_all_reduce_tokens
    if not fused_up_to or build.setup.tp == 1:
        return norm
    return norm.where(lambda load: load.tokens > fused_up_to)


def _layers(build: OperatorBuilder, layer: Layer) -> Iterator[Operator]:
    yield _residual_norm(build.for_layers(2 * build.layers))
    yield from mixer_operators(layer.mixer, build)
    yield from layer.mlp.operators(build)


def _send(build: OperatorBuilder, stage: Stage) -> Iterator[Operator]:
    """Each rank sends its slice of the hidden state and the residual, and the next stage gathers.

    A send is priced as an all-gather between the two devices, in which each receives as much.
    """
    setup = build.setup
    width = 2 * build.hidden
    spanning = setup.hardware.node_devices + 1 if _sends_across_machines(setup, stage) else 0
    yield build.collective("stage send", "all_gather", 2 * width / setup.tp, 2, spanning=spanning)
    yield build.collective("stage input all-gather", "all_gather", width, setup.tp)


def _sends_across_machines(setup: Setup, stage: Stage) -> bool:
    first_sender = stage.number * setup.stage_devices
    last_receiver = first_sender + 2 * setup.stage_devices - 1
    node_devices = setup.hardware.node_devices
    return first_sender // node_devices != last_receiver // node_devices


def _logits(build: OperatorBuilder, vocabulary: int) -> Iterator[Operator]:
    tp = build.setup.tp
    local_vocabulary = build.share(vocabulary)
    yield from build.linear("LM head", HEAD, local_vocabulary, build.hidden)
    yield build.collective("logits all-gather", "all_gather", local_vocabulary * tp, tp)
    yield build.vector("sampling", "softmax", vocabulary, dtype="fp32")


def _mtp_layer(model: Architecture) -> Layer:
    """It is like the model's first layer that attends, and so chooses its own keys."""
    mixers = [layer.mixer for layer in model.layer_counts]
    attending = [mixer for mixer in mixers if not mixer.is_recurrent]
    *_, last_kind = model.layer_counts
    return Layer((attending or mixers)[0], last_kind.mlp)


def _eagle_layer(deployment: Deployment) -> Layer:
    """It is a dense layer of the model's width."""
    model = deployment.model
    heads_group_evenly = deployment.share(model.heads) % deployment.share(_EAGLE_KV_HEADS) == 0
    attention = GroupedAttention(
        heads=model.heads,
        kv_heads=_EAGLE_KV_HEADS if heads_group_evenly else model.heads,
        head_dim=_EAGLE_HEAD_DIM,
        rope_dim=_EAGLE_HEAD_DIM,
    )
    dense_mlps = (mlp for _, mlp in model.layer_counts if isinstance(mlp, DenseMlp))
    return Layer(attention, next(dense_mlps, DenseMlp(4 * model.hidden)))


def _draft_passes(deployment: Deployment) -> Iterator[Operator]:
    """The first pass takes the step's tokens, and each later one a token for each request."""
    layer = draft_layer(deployment)
    if not layer:
        return
    model = deployment.model
    passes = deployment.speculative_tokens
    if deployment.draft == "mtp":
        precision = deployment.precision
        vocabulary = model.vocabulary
    else:
        precision = deployment.precision.unquantised()
        vocabulary = min(model.vocabulary, _EAGLE_VOCABULARY)
    build = OperatorBuilder(deployment, precision, model.hidden, layer_index=len(model.layers))
    one_pass = [build.product("input projection", model.hidden, 2 * model.hidden)]
    one_pass += _embedding(build)
    one_pass += _layers(build, layer)
    for operator in one_pass:
        yield _renamed(operator, "draft", repeats=1)
    for operator in one_pass:
        yield _renamed(_on_one_token(operator), "later draft", repeats=passes - 1)
    for operator in _logits(build, vocabulary):
        yield _renamed(_on_one_token(operator), "draft", repeats=passes)


def _renamed(operator: Operator, prefix: str, repeats: int) -> Operator:
    return replace(operator, name=f"{prefix} {operator.name}", calls=operator.calls * repeats)


def _on_one_token(operator: Operator) -> Operator:
    """The operator on the next token of each request, with weights that are already counted."""
    if operator.driver != EACH_REQUEST:
        return replace(operator, driver=REQUESTS, owns_weights=False)
    sizing = operator.sizing
    condition = operator.condition
    later = replace(operator, sizing=lambda load: sizing(_next_token(load)), owns_weights=False)
    return later.where(lambda load: condition(_next_token(load))) if condition else later


def _next_token(load: Load) -> Load:
    return Load(load.requests, new=np.ones_like(load.new), cached=load.cached + load.new)


def _merged(listed: Iterable[Operator]) -> list[Operator]:
    """Different layers share many operators. Each is kept once, with all of its calls."""
    merged: dict[object, Operator] = {}
    for operator in listed:
        shape_key = operator.family.key(operator.shape)
        key = (operator.name, operator.driver, shape_key, operator.overhead_bits)
        earlier_calls = merged[key].calls if key in merged else 0
        merged[key] = replace(operator, calls=operator.calls + earlier_calls)
    return [operator for operator in merged.values() if operator.calls]
