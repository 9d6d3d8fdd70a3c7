"""The `elementwise` kinds that stand for vLLM-Ascend's kernels, with their meaning in plain torch.

Where vLLM-Ascend ships its own build of a kernel, torch_npu's op for the same work is timed.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from opperf_ml.core.fields import Shape
from opperf_ml.core.rounding import ceil_div, next_multiple
from opperf_ml.measure.workloads.bench import Bench
from opperf_ml.measure.workloads.dtypes import INT8_STEP, activation_type
from opperf_ml.measure.workloads.paging import PAGE_TOKENS
from opperf_ml.measure.workloads.workload import Builder, Case, Operands

EPSILON = 1e-6
HEADS_PER_KEY_HEAD = 5  # Most models have about four query heads to each key head.

_HEAD_WIDTH = 128
_NZ_CHANNELS = 16  # In a block of a 16-bit cache.
_LATENT_WIDTH = 512
_ROPE_WIDTH = 64
KV_WIDTH = _LATENT_WIDTH + _ROPE_WIDTH

_TOPK = 8
_EXPERTS = 64
_EXPERT_STRIDE = 11  # It has no factor in common with _EXPERTS, so a token's experts all differ.


def cosines_and_sines(bench: Bench, shape: Shape, width: int) -> tuple[Tensor, Tensor]:
    """The rotary embedding's factors for random angles, each [tokens, width]."""
    angles = bench.normal("angles", (shape["tokens"], width // 2), torch.float32).repeat(1, 2)
    dtype = activation_type(shape)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotated(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """Apply the rotary embedding, pairing the first half of each row with the second."""
    first, second = x.chunk(2, dim=-1)
    return torch.addcmul(x * cosines, torch.cat([-second, first], dim=-1), sines)


def objection(bench: Bench, shape: Shape) -> str:
    """Why a kind of this module cannot run a shape. It is "" if it can, and for any other kind."""
    kind = shape["kind"]
    hidden = shape["hidden"]
    if kind == "qk_norm_rope" and (hidden % _HEAD_WIDTH or hidden <= _HEAD_WIDTH):
        return f"qk_norm_rope takes two or more whole heads of {_HEAD_WIDTH}"
    if kind == "qk_norm_rope" and bench.on_npu and "qkv_norm" not in bench.abilities:
        return "qk_norm_rope needs torch-npu 2.10.0.post4 or later"
    if kind == "kv_norm_rope" and hidden != KV_WIDTH:
        return f"kv_norm_rope takes a hidden of {KV_WIDTH}"
    if kind == "gating" and hidden > 2048:
        return "gating takes up to 2048 experts"
    return ""


def _static_quant(bench: Bench, shape: Shape) -> Case:
    """Quantise to int8 by fixed scales."""
    dtype = activation_type(shape)
    scales = bench.full((shape["hidden"],), 1 / INT8_STEP, dtype)
    offsets = bench.full((shape["hidden"],), 0, dtype)
    axis = -1
    div_mode = False  # So the op multiplies by the scales.

    def npu_call(x: Tensor) -> Tensor:
        return bench.ops.npu_quantize(x, scales, offsets, torch.qint8, axis, div_mode)

    def portable_call(x: Tensor) -> Tensor:
        return torch.addcmul(offsets, x, scales).round_().clamp_(-128, 127).to(torch.int8)

    return Case(
        npu_call if bench.on_npu else portable_call,
        operands=_one_input(bench, shape, (shape["tokens"], shape["hidden"])),
        result=lambda quantised: quantised.to(dtype),
    )


def _qk_norm_rope(bench: Bench, shape: Shape) -> Case:
    """Normalise and rotate the query and key heads. torch_npu's op also writes the cache."""
    tokens = shape["tokens"]
    dtype = activation_type(shape)
    query_heads, kv_heads = _query_and_kv_heads(shape)
    all_heads = query_heads + 2 * kv_heads
    gamma = bench.normal("gamma", (_HEAD_WIDTH,), dtype)
    cosines, sines = cosines_and_sines(bench, shape, _HEAD_WIDTH)
    query = bench.full((tokens, query_heads * _HEAD_WIDTH), 0, dtype)
    slots = bench.integers(torch.arange(tokens), torch.int64)
    key_cache = _empty_nz_cache(bench, shape, kv_heads)
    value_cache = _empty_nz_cache(bench, shape, kv_heads)
    qkv_size = [1, tokens, all_heads, _HEAD_WIDTH]
    head_counts = [query_heads, kv_heads, kv_heads]

    def npu_call(qkv: Tensor) -> Tensor:
        bench.ops.npu_qkv_rms_norm_rope_cache(
            qkv,
            gamma,
            gamma,
            cosines,
            sines,
            slots,
            query,
            key_cache,
            value_cache,
            qkv_size,
            head_counts,
        )
        return query

    def portable_call(qkv: Tensor) -> Tensor:
        queries_and_keys = qkv.view(tokens, -1, _HEAD_WIDTH)[:, : query_heads + kv_heads]
        normalised = functional.rms_norm(queries_and_keys, (_HEAD_WIDTH,), gamma, EPSILON)
        return rotated(normalised, cosines[:, None], sines[:, None])[:, :query_heads].flatten(1)

    return Case(
        npu_call if bench.on_npu else portable_call,
        operands=_one_input(bench, shape, (tokens, all_heads * _HEAD_WIDTH)),
    )


def _query_and_kv_heads(shape: Shape) -> tuple[int, int]:
    """Split `hidden` into heads as most models do, but in the whole groups that the op takes."""
    heads = shape["hidden"] // _HEAD_WIDTH
    kv_heads = max(heads // HEADS_PER_KEY_HEAD, 1)
    while heads % kv_heads:
        kv_heads -= 1
    return heads - kv_heads, kv_heads


def _empty_nz_cache(bench: Bench, shape: Shape, kv_heads: int) -> Tensor:
    pages = ceil_div(shape["tokens"], PAGE_TOKENS)
    blocks = kv_heads * _HEAD_WIDTH // _NZ_CHANNELS
    return bench.full((pages, blocks, PAGE_TOKENS, _NZ_CHANNELS), 0, activation_type(shape))


def _kv_norm_rope(bench: Bench, shape: Shape) -> Case:
    """Normalise MLA's latent part, rotate its interleaved rotary part, and cache both."""
    tokens = shape["tokens"]
    dtype = activation_type(shape)
    gamma = bench.normal("gamma", (_LATENT_WIDTH,), dtype)
    slots = bench.integers(torch.arange(tokens), torch.int64)
    cosines, sines = cosines_and_sines(bench, shape, _ROPE_WIDTH)
    cosines = cosines.view(tokens, 1, 1, _ROPE_WIDTH)
    sines = sines.view(tokens, 1, 1, _ROPE_WIDTH)
    cache_size = (ceil_div(tokens, PAGE_TOKENS), PAGE_TOKENS, 1)
    rope_cache = bench.full((*cache_size, _ROPE_WIDTH), 0, dtype)
    latent_cache = bench.full((*cache_size, _LATENT_WIDTH), 0, dtype)

    def npu_call(kv: Tensor) -> None:
        bench.ops.npu_kv_rmsnorm_rope_cache(
            kv,
            gamma,
            cosines,
            sines,
            slots,
            rope_cache,
            latent_cache,
            epsilon=EPSILON,
            cache_mode="PA",
        )

    def portable_call(kv: Tensor) -> None:
        latent, rope = kv.split([_LATENT_WIDTH, _ROPE_WIDTH], dim=-1)
        latent_cache.view(-1, 1, 1, _LATENT_WIDTH)[:tokens] = functional.rms_norm(
            latent, (_LATENT_WIDTH,), gamma, EPSILON
        )
        in_halves = torch.cat([rope[..., 0::2], rope[..., 1::2]], dim=-1)
        rope_cache.view(-1, 1, 1, _ROPE_WIDTH)[:tokens] = rotated(in_halves, cosines, sines)

    def cached_rows(_: None) -> Tensor:
        return torch.cat([latent_cache, rope_cache], dim=-1).view(-1, shape["hidden"])[:tokens]

    return Case(
        npu_call if bench.on_npu else portable_call,
        operands=_one_input(bench, shape, (tokens, 1, 1, shape["hidden"])),
        result=cached_rows,
    )


def _gating(bench: Bench, shape: Shape) -> Case:
    """Find each token's best scores after a softmax. `hidden` is the number of experts."""
    topk = min(_TOPK, shape["hidden"])

    def npu_call(logits: Tensor) -> Tensor:
        return bench.ops.npu_moe_gating_top_k(logits, topk)[0]

    def portable_call(logits: Tensor) -> Tensor:
        return logits.softmax(-1).topk(topk).values

    return Case(
        npu_call if bench.on_npu else portable_call,
        operands=_one_input(bench, shape, (shape["tokens"], shape["hidden"])),
        result=lambda scores: scores / scores.sum(-1, keepdim=True),
    )


def _routing(bench: Bench, shape: Shape) -> Case:
    """Copy each token once for each of its eight experts, sorted by expert.

    The shape's `tokens` is the rows that come out.
    """
    rows = shape["tokens"]
    topk = min(_TOPK, rows)
    choices = torch.arange(next_multiple(rows, topk)).view(-1, topk) * _EXPERT_STRIDE % _EXPERTS
    experts = bench.integers(choices)
    arguments = {
        "active_num": choices.numel(),
        "expert_num": _EXPERTS,
        "active_expert_range": [0, _EXPERTS],
        "expert_tokens_num_type": 1,
        "expert_tokens_num_flag": True,
        "quant_mode": -1,
    }

    def npu_call(x: Tensor) -> Tensor:
        return bench.ops.npu_moe_init_routing_v2(x, experts, **arguments)[0]

    def portable_call(x: Tensor) -> Tensor:
        return x[experts.flatten().argsort(stable=True) // topk]

    return Case(
        npu_call if bench.on_npu else portable_call,
        operands=_one_input(bench, shape, (len(choices), shape["hidden"])),
        result=lambda routed: routed[:rows],
    )


def _one_input(bench: Bench, shape: Shape, size: tuple[int, ...]) -> Callable[[], Operands]:
    return lambda: (bench.normal("x", size, activation_type(shape)),)


BUILDERS: dict[str, Builder] = {
    "static_quant": _static_quant,
    "qk_norm_rope": _qk_norm_rope,
    "kv_norm_rope": _kv_norm_rope,
    "gating": _gating,
    "routing": _routing,
}
