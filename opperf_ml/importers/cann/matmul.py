"""From the tensors of a CANN matrix product to a `gemm` shape."""

import math
from itertools import product
from typing import Any, NamedTuple

from opperf_ml.core.errors import DataError
from opperf_ml.importers.cann.tensors import Call, Tensor
from opperf_ml.importers.tally import Skipped

_SQUARE = "where two sizes are equal a transpose cannot be seen, so the usual layout of the kernel is taken"
_ROUNDED = (
    "FRACTAL_NZ records sizes in whole blocks, so the padded size that the kernel computes is taken"
)


class _Axis(NamedTuple):
    length: int
    block: int = 1  # The length was rounded up to a multiple of this.


class _Matrix(NamedTuple):
    batch: int
    rows: _Axis
    columns: _Axis

    def axes(self, transposed: bool) -> tuple[_Axis, _Axis]:
        return (self.columns, self.rows) if transposed else (self.rows, self.columns)


def matmul(call: Call) -> tuple[dict[str, Any], str]:
    """A linear layer stores its weight as [n, k]."""
    return _product(call, bias_slot=2, usually_transposed=True)


def batch_matmul(call: Call) -> tuple[dict[str, Any], str]:
    return _product(call, bias_slot=2, usually_transposed=False)


def quant_matmul(call: Call) -> tuple[dict[str, Any], str]:
    """The product alone, so `int8`: quantising the activations is another kernel."""
    return _product(call, bias_slot=4, usually_transposed=False)


def transpose_batch_matmul(call: Call) -> tuple[dict[str, Any], str]:
    """The output is [m, batch, n], and the input may be [m, batch, k]."""
    a, b, out = call.input(0), call.input(1), call.outputs[0]
    if not len(a.dims) == len(b.dims) == len(out.dims) == 3:
        raise Skipped("an unfamiliar tensor layout")
    a = a if a.dims[0] == b.dims[0] else _swapped(a)
    return batch_matmul(Call([a, *call.inputs[1:]], [_swapped(out)]))


def _swapped(tensor: Tensor) -> Tensor:
    return tensor._replace(dims=(tensor.dims[1], tensor.dims[0], tensor.dims[2]))


def _product(call: Call, bias_slot: int, usually_transposed: bool) -> tuple[dict[str, Any], str]:
    left, right = call.input(0), call.input(1)
    a, b, out = _matrix(left), _matrix(right), _matrix(call.outputs[0])
    if left.dtype != right.dtype or left.dtype not in ("bf16", "fp16", "fp32", "int8"):
        raise Skipped("mixed or unsupported data types")
    if a.batch != out.batch or b.batch not in (1, out.batch):
        raise Skipped("a broadcast")
    # No column records a transpose: try each, and keep those under which the three tensors fit together.
    fits = []
    for trans_a, trans_b in product((False, True), (usually_transposed, not usually_transposed)):
        (a_m, a_k), (b_k, b_n) = a.axes(trans_a), b.axes(trans_b)
        m, n, k = _agreed(a_m, out.rows), _agreed(b_n, out.columns), _agreed(a_k, b_k)
        if m and n and k:
            fits.append((m, n, k, trans_a, trans_b))
    if not fits:
        raise DataError(f"{left.dims} times {right.dims} cannot give {call.outputs[0].dims}")
    m, n, k, trans_a, trans_b = fits[0]
    fields = {
        "m": m.length
        * (a.batch // b.batch),  # A batch that shares one weight is one taller product.
        "n": n.length,
        "k": k.length,
        "dtype": left.dtype,
        "batch": b.batch,
        "trans_a": trans_a,
        "trans_b": trans_b,
        "bias": bool(call.input(bias_slot).dims),
        "weight_format": "nz" if right.format == "FRACTAL_NZ" else "nd",
    }
    return fields, _ROUNDED if max(m.block, n.block, k.block) > 1 else _SQUARE if len(
        fits
    ) > 1 else ""


def _matrix(tensor: Tensor) -> _Matrix:
    dims = tensor.dims
    if len(dims) < 2:
        raise DataError(f"a matrix product has the operand {dims}, which is not a matrix")
    # [..., R, C] is reported as [..., C / c0, R / 16, 16, c0]; but some rows say FRACTAL_NZ of a plain shape.
    if tensor.format == "FRACTAL_NZ" and len(dims) >= 4 and dims[-2] == 16:
        return _Matrix(
            math.prod(dims[:-4]), _Axis(16 * dims[-3], 16), _Axis(dims[-4] * dims[-1], dims[-1])
        )
    return _Matrix(math.prod(dims[:-2]), _Axis(dims[-2]), _Axis(dims[-1]))


def _agreed(one: _Axis, other: _Axis) -> _Axis | None:
    """The more exact of two records of one size; None if they differ."""
    fine, coarse = sorted((one, other), key=lambda axis: axis.block)
    return fine if 0 <= coarse.length - fine.length < coarse.block else None
