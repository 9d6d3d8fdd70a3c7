"""Row-wise vector ops on [tokens, hidden]."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import (
    FLOATS,
    HALVES,
    Bench,
    Case,
    Workload,
    activation_type,
    dtype_objection,
    element_bytes,
    quantise_rows,
)
from opperf_ml.measure.workloads.model_kernels import BUILDERS, EPSILON, angles, limits, rotated
from opperf_ml.measure.workloads.paging import PAGE
from opperf_ml.ops.elementwise import KINDS

_PLAIN: dict[str, Callable[..., Any]] = {
    "add": torch.add,
    "mul": torch.mul,
    "softmax": lambda x: x.softmax(-1),
    "pad": lambda x: functional.pad(x, (0, 0, 0, -len(x) % 16)),
}
_RESULTS: dict[str, Callable[[Any], Tensor]] = {
    "add_rms_norm": lambda outputs: torch.cat([outputs[0], outputs[-1]]),
    "quant": lambda outputs: outputs[0].float() * outputs[1].view(-1, 1),
    "rope": lambda outputs: torch.cat(outputs, dim=2).flatten(2)[0],
}


def _rope_heads(hidden: int) -> tuple[int, int, int]:
    """Query heads, key heads and their size. Most models have about four query heads to a key head."""
    size = 128 if hidden % 128 == 0 and hidden > 128 else 64
    key_heads = max(hidden // size // 5, 1)
    return hidden // size - key_heads, key_heads, size


def _constants(bench: Bench, shape: Shape) -> tuple[Tensor, ...]:
    """Gamma; or for rope, cosines and sines."""
    dtype = activation_type(shape)
    if shape["kind"] != "rope":
        return (bench.normal("gamma", (shape["hidden"],), dtype),)
    return tuple(
        each[None, :, None] for each in angles(bench, shape, _rope_heads(shape["hidden"])[2])
    )


def _case(bench: Bench, shape: Shape, calls: dict[str, Callable[..., Any]]) -> Case:
    kind, tokens, hidden = shape["kind"], shape["tokens"], shape["hidden"]
    sizes: list[tuple[int, ...]] = [(tokens, 2 * hidden if kind == "swiglu" else hidden)]
    if kind in ("add", "mul", "add_rms_norm"):
        sizes *= 2
    elif kind == "rope":
        *heads, size = _rope_heads(hidden)
        sizes = [(1, tokens, count, size) for count in heads]
    return Case(
        {**_PLAIN, **calls}[kind],
        lambda: tuple(
            bench.normal(name, size, activation_type(shape))
            for name, size in zip("xy", sizes, strict=False)
        ),
        _RESULTS.get(kind, lambda output: output),
    )


def _npu(bench: Bench, shape: Shape) -> Case:
    if shape["kind"] in BUILDERS:
        return BUILDERS[shape["kind"]](bench, shape)
    ops, constants = bench.ops, _constants(bench, shape)
    calls: dict[str, Callable[..., Any]] = {
        "rms_norm": lambda x: ops.npu_rms_norm(x, *constants, EPSILON)[0],
        "add_rms_norm": lambda x, residual: ops.npu_add_rms_norm(x, residual, *constants, EPSILON),
        "swiglu": ops.npu_swiglu,
        "rope": lambda query, key: ops.npu_apply_rotary_pos_emb(
            query, key, *constants, layout="BSND"
        ),
        "quant": ops.npu_dynamic_quant,
    }
    return _case(bench, shape, calls)


def _portable(bench: Bench, shape: Shape) -> Case:
    if shape["kind"] in BUILDERS:
        return BUILDERS[shape["kind"]](bench, shape)
    hidden, constants = shape["hidden"], _constants(bench, shape)

    def norm(x: Tensor) -> Tensor:
        return functional.rms_norm(x, (hidden,), constants[0], EPSILON)

    def add_norm(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return norm(total), total

    calls: dict[str, Callable[..., Any]] = {
        "rms_norm": norm,
        "add_rms_norm": add_norm,
        "swiglu": lambda x: functional.silu(x[:, :hidden]) * x[:, hidden:],
        "rope": lambda query, key: (rotated(query, *constants), rotated(key, *constants)),
        "quant": quantise_rows,
    }
    return _case(bench, shape, calls)


def _objection(bench: Bench, shape: Shape) -> str:
    if shape["kind"] == "rope" and (shape["hidden"] % 64 or shape["hidden"] < 128):
        return "rope takes a hidden of two or more whole heads of 64 or 128"
    # The op holds five copies of a token's row, in fp32 unless it is fp16, in a core's 192 KiB buffer.
    row_bytes = shape["hidden"] * (2 if shape["dtype"] == "fp16" else 4)
    if shape["kind"] == "rope" and bench.on_npu and 5 * row_bytes > 190 * 1024:
        return "npu_apply_rotary_pos_emb takes a hidden up to 9728 (19456 in fp16)"
    in_halves = bench.on_npu and shape["kind"] in ("quant", *BUILDERS)
    return dtype_objection(shape, HALVES if in_halves else tuple(FLOATS)) or limits(bench, shape)


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    return (
        (shape["tokens"] + PAGE)
        * shape["hidden"]
        * element_bytes(shape)
        * (4 if bench.on_npu else 5)
    )


WORKLOAD = Workload(
    _npu,
    _portable,
    _objection,
    _memory_bytes,
    examples=tuple(
        {
            "kind": kind,
            "tokens": 7,
            "hidden": 576 if kind == "kv_norm_rope" else 640,
            "dtype": "bf16",
        }
        for kind in KINDS
    ),
)
