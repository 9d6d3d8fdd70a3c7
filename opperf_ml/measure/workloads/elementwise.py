"""Row-wise vector ops on [tokens, hidden]. The kinds in `model_kernels` are built there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads import model_kernels
from opperf_ml.measure.workloads.bench import Bench
from opperf_ml.measure.workloads.dtypes import (
    FLOATS,
    HALVES,
    activation_type,
    element_bytes,
    quantise_rows,
)
from opperf_ml.measure.workloads.model_kernels import (
    EPSILON,
    HEADS_PER_KEY_HEAD,
    cosines_and_sines,
    rotated,
)
from opperf_ml.measure.workloads.paging import PAGE_TOKENS
from opperf_ml.measure.workloads.workload import (
    Case,
    Operands,
    Workload,
    dtype_objection,
    unchanged,
)
from opperf_ml.ops.elementwise import KINDS

_Calls = dict[str, Callable[..., object]]

_PADDED_ROWS = 16  # `pad` rounds the rows up to a multiple of this.
# The rope op holds five copies of a token's row in a core's 192 KiB buffer.
_ROPE_ROW_COPIES = 5
_ROPE_BUFFER_BYTES = 190 * 1024

# The kinds that are the same call on every device.
_SHARED_CALLS: _Calls = {
    "add": torch.add,
    "mul": torch.mul,
    "softmax": lambda x: x.softmax(-1),
    "pad": lambda x: functional.pad(x, (0, 0, 0, -len(x) % _PADDED_ROWS)),
}


class _RopeHeads(NamedTuple):
    queries: int
    keys: int
    width: int


def _rope_heads(hidden: int) -> _RopeHeads:
    """Split a row into query heads and key heads, as most models do."""
    width = 128 if hidden % 128 == 0 and hidden > 128 else 64
    heads = hidden // width
    key_heads = max(heads // HEADS_PER_KEY_HEAD, 1)
    return _RopeHeads(queries=heads - key_heads, keys=key_heads, width=width)


def _npu(bench: Bench, shape: Shape) -> Case:
    if shape["kind"] in model_kernels.BUILDERS:
        return model_kernels.BUILDERS[shape["kind"]](bench, shape)
    ops = bench.ops
    constants = _constants(bench, shape)
    calls: _Calls = {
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
    if shape["kind"] in model_kernels.BUILDERS:
        return model_kernels.BUILDERS[shape["kind"]](bench, shape)
    hidden = shape["hidden"]
    constants = _constants(bench, shape)

    def norm(x: Tensor) -> Tensor:
        (gamma,) = constants
        return functional.rms_norm(x, (hidden,), gamma, EPSILON)

    def add_and_norm(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return norm(total), total

    calls: _Calls = {
        "rms_norm": norm,
        "add_rms_norm": add_and_norm,
        "swiglu": lambda x: functional.silu(x[:, :hidden]) * x[:, hidden:],
        "rope": lambda query, key: (rotated(query, *constants), rotated(key, *constants)),
        "quant": quantise_rows,
    }
    return _case(bench, shape, calls)


def _constants(bench: Bench, shape: Shape) -> tuple[Tensor, ...]:
    """The inputs that every call shares: rope's cosines and sines, or else a norm's gamma."""
    if shape["kind"] != "rope":
        return (bench.normal("gamma", (shape["hidden"],), activation_type(shape)),)
    cosines, sines = cosines_and_sines(bench, shape, _rope_heads(shape["hidden"]).width)
    return cosines[None, :, None], sines[None, :, None]


def _case(bench: Bench, shape: Shape, device_calls: _Calls) -> Case:
    calls = {**_SHARED_CALLS, **device_calls}
    sizes = _input_sizes(shape)

    def operands() -> Operands:
        dtype = activation_type(shape)
        return tuple(bench.normal(name, size, dtype) for name, size in sizes.items())

    return Case(calls[shape["kind"]], operands, result=_RESULTS.get(shape["kind"], unchanged))


def _input_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """The size of each input, by its name."""
    tokens = shape["tokens"]
    hidden = shape["hidden"]
    if shape["kind"] in ("add", "mul", "add_rms_norm"):
        return {"x": (tokens, hidden), "y": (tokens, hidden)}
    if shape["kind"] == "swiglu":
        return {"x": (tokens, 2 * hidden)}
    if shape["kind"] == "rope":
        heads = _rope_heads(hidden)
        return {
            "x": (1, tokens, heads.queries, heads.width),
            "y": (1, tokens, heads.keys, heads.width),
        }
    return {"x": (tokens, hidden)}


def _normalised_and_total(outputs: tuple[Tensor, ...]) -> Tensor:
    normalised, *_, total = outputs
    return torch.cat([normalised, total])


def _dequantised(outputs: tuple[Tensor, Tensor]) -> Tensor:
    values, scales = outputs
    return values.float() * scales.view(-1, 1)


def _heads_side_by_side(query_and_key: tuple[Tensor, Tensor]) -> Tensor:
    return torch.cat(query_and_key, dim=2).flatten(2)[0]


# How the kinds that have several outputs make one result of them.
_RESULTS: dict[str, Callable[[Any], Tensor]] = {
    "add_rms_norm": _normalised_and_total,
    "quant": _dequantised,
    "rope": _heads_side_by_side,
}


def _objection(bench: Bench, shape: Shape) -> str:
    kind = shape["kind"]
    if kind == "rope":
        return _rope_objection(bench, shape) or dtype_objection(shape, FLOATS)
    needs_halves = bench.on_npu and (kind == "quant" or kind in model_kernels.BUILDERS)
    dtypes = HALVES if needs_halves else FLOATS
    return dtype_objection(shape, dtypes) or model_kernels.objection(bench, shape)


def _rope_objection(bench: Bench, shape: Shape) -> str:
    hidden = shape["hidden"]
    if hidden % 64 or hidden < 128:
        return "rope takes a hidden of two or more whole heads of 64 or 128"
    buffered_type = torch.float16 if shape["dtype"] == "fp16" else torch.float32
    if bench.on_npu and _ROPE_ROW_COPIES * hidden * buffered_type.itemsize > _ROPE_BUFFER_BYTES:
        return "npu_apply_rotary_pos_emb takes a hidden up to 9728 (19456 in fp16)"
    return ""


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    rows = shape["tokens"] + PAGE_TOKENS  # Some kinds fill whole pages of a cache.
    tensors = 4 if bench.on_npu else 5
    return rows * shape["hidden"] * element_bytes(shape) * tensors


def _example(kind: str) -> Shape:
    hidden = model_kernels.KV_WIDTH if kind == "kv_norm_rope" else 640
    return {"kind": kind, "tokens": 7, "hidden": hidden, "dtype": "bf16"}


WORKLOAD = Workload(
    npu=_npu,
    portable=_portable,
    objection=_objection,
    memory_bytes=_memory_bytes,
    examples=tuple(_example(kind) for kind in KINDS),
)
