"""The `elementwise` kinds that stand for kernels of vLLM-Ascend's own, each with its meaning in plain torch.

Where vLLM-Ascend ships its own build of a kernel, torch_npu's op for the same work is timed.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import (
    INT8_STEP,
    Bench,
    Builder,
    Case,
    activation_type,
    first_broken,
)
from opperf_ml.measure.workloads.paging import PAGE

EPSILON = 1e-6
_HEAD, _LATENT, _ROPE = 128, 512, 64
_TOPK, _EXPERTS = 8, 64


def angles(bench: Bench, shape: Shape, width: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines, [tokens, width]."""
    turns = bench.normal("angles", (shape["tokens"], width // 2), torch.float32).repeat(1, 2)
    return turns.cos().to(activation_type(shape)), turns.sin().to(activation_type(shape))


def rotated(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.addcmul(x * cosines, torch.cat([-second, first], dim=-1), sines)


def _static_quant(bench: Bench, shape: Shape) -> Case:
    scales, offsets = (
        bench.full((shape["hidden"],), value, activation_type(shape))
        for value in (1 / INT8_STEP, 0)
    )

    def call(x: Tensor) -> Tensor:
        if bench.on_npu:
            return bench.ops.npu_quantize(x, scales, offsets, torch.qint8, -1, False)
        return torch.addcmul(offsets, x, scales).round_().clamp_(-128, 127).to(torch.int8)

    return Case(
        call, _input(bench, shape, shape["tokens"], shape["hidden"]), lambda y: y.to(scales.dtype)
    )


def _qk_norm_rope(bench: Bench, shape: Shape) -> Case:
    """torch_npu's op also writes the cache. It takes whole groups, so the heads are split as most models split them."""
    tokens, dtype, heads = shape["tokens"], activation_type(shape), shape["hidden"] // _HEAD
    kv_heads = next(count for count in range(max(heads // 5, 1), 0, -1) if heads % count == 0)
    gamma, (cosines, sines), queries = (
        bench.normal("gamma", (_HEAD,), dtype),
        angles(bench, shape, _HEAD),
        heads - kv_heads,
    )
    query, slots = (
        bench.full((tokens, queries * _HEAD), 0, dtype),
        bench.integers(torch.arange(tokens), torch.int64),
    )
    caches = [
        bench.full((-(-tokens // PAGE), kv_heads * _HEAD // 16, PAGE, 16), 0, dtype)
        for _ in range(2)
    ]
    sizes = [1, tokens, heads + kv_heads, _HEAD], [queries, kv_heads, kv_heads]

    def call(qkv: Tensor) -> Tensor:
        if bench.on_npu:
            bench.ops.npu_qkv_rms_norm_rope_cache(
                qkv, gamma, gamma, cosines, sines, slots, query, *caches, *sizes
            )
            return query
        normalised = functional.rms_norm(
            qkv.view(tokens, -1, _HEAD)[:, :heads], (_HEAD,), gamma, EPSILON
        )
        return rotated(normalised, cosines[:, None], sines[:, None])[:, :queries].flatten(1)

    return Case(call, _input(bench, shape, tokens, (heads + kv_heads) * _HEAD))


def _kv_norm_rope(bench: Bench, shape: Shape) -> Case:
    """The rotary part is interleaved."""
    tokens, dtype = shape["tokens"], activation_type(shape)
    gamma, slots = (
        bench.normal("gamma", (_LATENT,), dtype),
        bench.integers(torch.arange(tokens), torch.int64),
    )
    turns = [each.view(tokens, 1, 1, _ROPE) for each in angles(bench, shape, _ROPE)]
    ropes, latents = (
        bench.full((-(-tokens // PAGE), PAGE, 1, width), 0, dtype) for width in (_ROPE, _LATENT)
    )

    def call(kv: Tensor) -> None:
        if bench.on_npu:
            bench.ops.npu_kv_rmsnorm_rope_cache(
                kv, gamma, *turns, slots, ropes, latents, epsilon=EPSILON, cache_mode="PA"
            )
            return
        latent, rope = kv.split([_LATENT, _ROPE], dim=-1)
        latents.view(-1, 1, 1, _LATENT)[:tokens] = functional.rms_norm(
            latent, (_LATENT,), gamma, EPSILON
        )
        ropes.view(-1, 1, 1, _ROPE)[:tokens] = rotated(
            torch.cat([rope[..., 0::2], rope[..., 1::2]], dim=-1), *turns
        )

    operands = _input(bench, shape, tokens, 1, 1, shape["hidden"])
    return Case(
        call,
        operands,
        lambda _: torch.cat([latents, ropes], dim=-1).view(-1, shape["hidden"])[:tokens],
    )


def _gating(bench: Bench, shape: Shape) -> Case:
    """`hidden` is the number of experts. The result is each token's best scores, after a softmax."""
    topk = min(_TOPK, shape["hidden"])

    def call(logits: Tensor) -> Tensor:
        return (
            bench.ops.npu_moe_gating_top_k(logits, topk)[0]
            if bench.on_npu
            else logits.softmax(-1).topk(topk)[0]
        )

    operands = _input(bench, shape, shape["tokens"], shape["hidden"])
    return Case(call, operands, lambda scores: scores / scores.sum(-1, keepdim=True))


def _routing(bench: Bench, shape: Shape) -> Case:
    """`tokens` is the rows that come out, sorted by expert: eight for each token that goes in."""
    rows, topk = shape["tokens"], min(_TOPK, shape["tokens"])
    choices = torch.arange(-(-rows // topk) * topk).view(-1, topk) * 11 % _EXPERTS
    experts = bench.integers(choices)
    options = {
        "active_num": choices.numel(),
        "expert_num": _EXPERTS,
        "active_expert_range": [0, _EXPERTS],
    }
    options |= {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True, "quant_mode": -1}

    def call(x: Tensor) -> Tensor:
        if bench.on_npu:
            return bench.ops.npu_moe_init_routing_v2(x, experts, **options)[0]
        return x[experts.flatten().argsort(stable=True) // topk]

    return Case(
        call, _input(bench, shape, len(choices), shape["hidden"]), lambda routed: routed[:rows]
    )


def _input(bench: Bench, shape: Shape, *size: int) -> Callable[[], tuple[Tensor]]:
    return lambda: (bench.normal("x", size, activation_type(shape)),)


def limits(bench: Bench, shape: Shape) -> str:
    hidden = shape["hidden"]
    by_kind = {
        "qk_norm_rope": {
            "qk_norm_rope takes two or more whole heads of 128": hidden % _HEAD == 0
            and hidden > _HEAD,
            "qk_norm_rope needs torch-npu 2.10.0.post4 or later": not bench.on_npu
            or "qkv_norm" in bench.abilities,
        },
        "kv_norm_rope": {"kv_norm_rope takes a hidden of 576": hidden == _LATENT + _ROPE},
        "gating": {"gating takes up to 2048 experts": hidden <= 2048},
    }
    return first_broken(by_kind.get(shape["kind"], {}))


BUILDERS: dict[str, Builder] = {
    "static_quant": _static_quant,
    "qk_norm_rope": _qk_norm_rope,
    "kv_norm_rope": _kv_norm_rope,
    "gating": _gating,
    "routing": _routing,
}
