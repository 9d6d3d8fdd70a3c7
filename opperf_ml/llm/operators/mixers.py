"""The operators of a layer's mixer, with the fusions that vLLM and vLLM-Ascend use."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opperf_ml.llm.architectures.parts import (
    GroupedAttention,
    Indexer,
    LatentAttention,
    LinearAttention,
    Mixer,
)
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.drivers import EACH_REQUEST
from opperf_ml.llm.operators.operator import Load, Maker, Operator
from opperf_ml.llm.quantization import LINEAR_IN, LINEAR_OUT, MIXER_IN, MIXER_OUT

_FUSED_HEAD_DIM = 128  # On Ascend, q norm, k norm and RoPE are one kernel at this size.


def mixer_operators(make: Maker, mixer: Mixer) -> Iterator[Operator]:
    match mixer:
        case GroupedAttention():
            yield from _grouped(make, mixer)
        case LatentAttention():
            yield from _latent(make, mixer)
        case LinearAttention():
            yield from _linear(make, mixer)
    yield make.collective("all-reduce", "all_reduce", make.on.model.hidden, make.on.tp)


def _grouped(make: Maker, attention: GroupedAttention) -> Iterator[Operator]:
    on, hidden, width = make.on, make.on.model.hidden, attention.head_dim
    heads, kv_heads = (
        on.share(attention.heads),
        on.share(attention.kv_heads),
    )  # Replicated once tp exceeds them.
    queries = 2 * heads if attention.output_gate else heads
    yield from make.linear(
        "qkv projection", MIXER_IN, (queries + 2 * kv_heads) * width, hidden, bias=attention.bias
    )
    if attention.qk_norm == "head" and on.on_ascend and width == _FUSED_HEAD_DIM:
        like = make.vector("qk norm and rope", "rms_norm", width, rows=heads + kv_heads)
        yield make.kernel(like, "qk_norm_rope", (heads + kv_heads) * width)
    else:
        for name, count in (("q norm", heads), ("k norm", kv_heads)) if attention.qk_norm else ():
            yield make.vector(name, "rms_norm", count * width)
        if attention.qk_norm == "layer":
            yield make.collective("qk variance all-reduce", "all_reduce", 2, on.tp, bits=32)
        yield make.vector("rope", "rope", (heads + kv_heads) * attention.rope_dim)
    # A decode's latency already includes its cache write.
    yield make.copy("cache write", 2 * kv_heads * width).where(
        lambda load: load.new > 1, EACH_REQUEST
    )
    name = "window attention" if attention.window else "attention"
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": width, "window": attention.window}
    if (
        on.on_ascend and make.precision.cache != make.precision.activations
    ):  # Prompts attend in 16 bits there.
        yield make.attend(name, "attention", **sizes, dtype=make.precision.cache).where(
            make.is_decode
        )
        yield make.attend(name, "attention", **sizes).where(lambda load: ~make.is_decode(load))
    else:
        yield make.attend(name, "attention", **sizes, dtype=make.precision.cache)
    if attention.output_gate:
        yield make.vector("output gate", "swiglu", heads * width)
    yield from make.linear("output projection", MIXER_OUT, hidden, heads * width, after_norm=False)


def _latent(make: Maker, latent: LatentAttention) -> Iterator[Operator]:
    on, hidden, heads = make.on, make.on.model.hidden, make.on.share(latent.heads)
    cached_dim = latent.kv_rank + latent.rope_dim
    yield from make.linear("latent projection", MIXER_IN, latent.q_rank + cached_dim, hidden)
    if latent.q_rank:
        yield make.vector("q norm", "rms_norm", latent.q_rank)
    yield from make.linear(
        "q projection",
        MIXER_IN,
        heads * (latent.nope_dim + latent.rope_dim),
        latent.q_rank or hidden,
    )
    yield make.vector("rope", "rope", (heads + 1) * latent.rope_dim)
    if on.on_ascend:
        like = make.vector("kv norm, rope and cache write", "rms_norm", cached_dim)
        yield make.kernel(like, "kv_norm_rope", cached_dim)
    else:
        yield make.vector("kv norm", "rms_norm", latent.kv_rank)
        yield make.copy("cache write", cached_dim)
    absorption = make.product("q absorption", latent.kv_rank, latent.nope_dim, batch=heads)
    expansion = make.product("v expansion", latent.value_dim, latent.kv_rank, batch=heads)
    kernel_heads = 1 << (heads - 1).bit_length() if on.on_ascend else heads
    if latent.topk:  # Always absorbed.
        yield absorption
        yield from _indexer(make, latent, latent.indexer) if latent.indexer else ()
        sizes = {"heads": kernel_heads, "topk": latent.topk, "dtype": make.precision.cache}
        yield make.attend("sparse attention", "sparse_attention", **sizes)
        yield expansion
    else:
        sizes = {"heads": kernel_heads, "kv_lora_rank": latent.kv_rank, "rope_dim": latent.rope_dim}
        attention = make.attend("latent attention", "mla", **sizes, dtype=make.precision.cache)
        for each in (absorption, attention, expansion):
            yield each.where(lambda load: _is_absorbed(make, latent, load), EACH_REQUEST)
        for each in _expanded(make, latent, heads):
            yield each.where(lambda load: ~_is_absorbed(make, latent, load), EACH_REQUEST)
    yield from make.linear(
        "output projection", MIXER_OUT, hidden, heads * latent.value_dim, after_norm=False
    )


def _is_absorbed(make: Maker, latent: LatentAttention, load: Load) -> np.ndarray:
    """vLLM-Ascend absorbs for decodes alone. Other runtimes are taken to run the form with less arithmetic."""
    if make.on.on_ascend and make.on.engine.name == "vllm":
        return make.is_decode(load)
    spared = load.cached * latent.kv_rank * (latent.nope_dim + latent.value_dim)
    added = (
        load.new
        * (load.cached + load.new / 2)
        * (2 * latent.kv_rank - latent.nope_dim - latent.value_dim)
    )
    return make.is_decode(load) | (added < spared)


def _expanded(make: Maker, latent: LatentAttention, heads: int) -> Iterator[Operator]:
    """Every cached token becomes each head's key and value again."""
    key_dim = latent.nope_dim + latent.rope_dim
    expansion = make.product(
        "kv expansion", heads * (latent.nope_dim + latent.value_dim), latent.kv_rank
    )
    yield replace(
        expansion,
        sizing=lambda load: {"m": load.requests * (load.new + load.cached)},
        owns_weights=False,
    )
    if not make.on.on_ascend:  # Ascend's kernel takes the rotary part apart.
        assembly = make.copy("key assembly", heads * key_dim)
        yield replace(
            assembly, sizing=lambda load: {"tokens": load.requests * (load.new + load.cached)}
        )
    # Keys are wider than values; their mean width gives the same arithmetic and bytes.
    width = (key_dim + latent.value_dim + 1) // 2
    yield make.attend("prefill attention", "attention", heads=heads, kv_heads=heads, head_dim=width)


def _indexer(make: Maker, latent: LatentAttention, indexer: Indexer) -> Iterator[Operator]:
    """Every device runs the whole of it."""
    on, hidden, heads, width = make.on, make.on.model.hidden, indexer.heads, indexer.head_dim
    yield from make.linear("indexer q projection", MIXER_IN, heads * width, latent.q_rank or hidden)
    yield make.product("indexer k projection and head weights", width + heads, hidden)
    yield make.vector("indexer k norm", "rms_norm", width)
    yield make.vector("indexer rope", "rope", (heads + 1) * latent.rope_dim)
    yield make.copy("indexer cache write", width)
    dtype = indexer_type(on)
    if dtype != make.precision.activations:
        yield make.vector("indexer quantisation", "quant", (heads + 1) * width)
    yield make.attend(
        "indexer", "indexer", heads=heads, head_dim=width, topk=latent.topk, dtype=dtype
    )
    if (
        not on.on_ascend
    ):  # Ascend's indexer kernel selects as well. A selection reads its scores as a softmax does.
        selection = replace(
            make.vector("indexer top-k", "softmax", 1, dtype="fp32"), driver=EACH_REQUEST
        )
        yield replace(
            selection,
            sizing=lambda load: {"tokens": load.tokens, "hidden": load.cached + load.new / 2},
        )


def indexer_type(on: Deployment) -> str:
    """GPU indexers score in fp8, whatever the weights are."""
    return "fp8" if on.hardware.fp8_tflops and not on.on_ascend else on.precision.cache


def _linear(make: Maker, linear: LinearAttention) -> Iterator[Operator]:
    on, hidden = make.on, make.on.model.hidden
    heads, channels = on.share(linear.heads), on.share(linear.channels)
    values = heads * linear.value_dim
    yield from make.linear("qkvz projection", LINEAR_IN, channels + values, hidden)
    yield make.product("decay projection", 2 * heads, hidden)
    yield make.vector("convolution", "swiglu", channels)  # It ends in the same activation.
    yield make.vector("decay", "swiglu", heads)
    sizes = {"key_heads": on.share(linear.key_heads), "value_heads": heads, "batch": 1, "q_len": 1}
    sizes |= {"key_dim": linear.key_dim, "value_dim": linear.value_dim}

    def requests(load: Load) -> dict[str, np.ndarray]:
        """Draft tokens go through the recurrent kernel, which reads the state once and saves it after each."""
        recurs = make.is_decode(load)
        return {
            "batch": load.requests * np.where(recurs, (1 + load.new) / 2, 1),
            "q_len": np.where(recurs, 1, load.new),
        }

    rule = make.operator(
        "linear attention", "linear_attention", requests, **sizes, dtype=make.precision.activations
    )
    yield replace(rule, driver=EACH_REQUEST)
    yield make.vector("gated norm", "add_rms_norm", values)
    yield from make.linear("output projection", LINEAR_OUT, hidden, values, after_norm=False)
