"""Turning the tensors of a CANN matrix product into a `gemm` shape."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from opperf_ml.core.errors import DataError
from opperf_ml.importers.cann.tensors import (
    FLOAT_DTYPES,
    NZ,
    NZ_BLOCK_ROWS,
    UNFAMILIAR_LAYOUT,
    UNSUPPORTED_DTYPES,
    Call,
    Converted,
    Tensor,
)
from opperf_ml.importers.row_reader import Skipped

_DTYPES = (*FLOAT_DTYPES, "int8")
_USUAL_LAYOUT = (
    "where two sizes are equal a transpose cannot be seen,"
    " so the usual layout of the kernel is taken"
)
_PADDED_SIZE = (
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


class _Fit(NamedTuple):
    """A choice of transposes under which two operands give the output, and the sizes it implies."""

    m: _Axis
    n: _Axis
    k: _Axis
    trans_a: bool
    trans_b: bool


def matmul(call: Call) -> Converted:
    """Convert a plain product. It is usually a linear layer, which stores its weight as [n, k]."""
    return _product(call, bias_slot=2, usual_trans_b=True)


def batch_matmul(call: Call) -> Converted:
    """Convert a batch of products."""
    return _product(call, bias_slot=2, usual_trans_b=False)


def quant_matmul(call: Call) -> Converted:
    """Convert a quantised product. It is `int8`, since another kernel quantises the activations."""
    return _product(call, bias_slot=4, usual_trans_b=False)


def transpose_batch_matmul(call: Call) -> Converted:
    """Convert a batch whose output is [m, batch, n], and whose input may be [m, batch, k]."""
    left = call.input(0)
    right = call.input(1)
    if not len(left.dims) == len(right.dims) == len(call.output.dims) == 3:
        raise Skipped(UNFAMILIAR_LAYOUT)
    batch, _, _ = right.dims
    if left.dims[0] != batch:
        left = _batch_first(left)
    return batch_matmul(Call([left, *call.inputs[1:]], [_batch_first(call.output)]))


def _batch_first(tensor: Tensor) -> Tensor:
    rows, batch, columns = tensor.dims
    return tensor._replace(dims=(batch, rows, columns))


def _product(call: Call, bias_slot: int, usual_trans_b: bool) -> Converted:
    left = call.input(0)
    right = call.input(1)
    a = _matrix(left)
    b = _matrix(right)
    output = _matrix(call.output)
    if left.dtype != right.dtype or left.dtype not in _DTYPES:
        raise Skipped(UNSUPPORTED_DTYPES)
    if a.batch != output.batch or b.batch not in (1, output.batch):
        raise Skipped("a broadcast")
    fits = list(_fits(a, b, output, usual_trans_b))
    if not fits:
        raise DataError(f"{left.dims} times {right.dims} cannot give {call.output.dims}")
    fit = fits[0]
    fields = {
        # A batch that shares one weight is one taller product.
        "m": fit.m.length * (a.batch // b.batch),
        "n": fit.n.length,
        "k": fit.k.length,
        "dtype": left.dtype,
        "batch": b.batch,
        "trans_a": fit.trans_a,
        "trans_b": fit.trans_b,
        "bias": bool(call.input(bias_slot).dims),
        "weight_format": "nz" if right.format == NZ else "nd",
    }
    return Converted(fields, _assumption(fits))


def _fits(a: _Matrix, b: _Matrix, output: _Matrix, usual_trans_b: bool) -> Iterator[_Fit]:
    """Try each choice of transposes, which no column records. The usual one comes first."""
    for trans_a in (False, True):
        a_m, a_k = a.axes(trans_a)
        for trans_b in (usual_trans_b, not usual_trans_b):
            b_k, b_n = b.axes(trans_b)
            m = _agreed(a_m, output.rows)
            n = _agreed(b_n, output.columns)
            k = _agreed(a_k, b_k)
            if m is not None and n is not None and k is not None:
                yield _Fit(m, n, k, trans_a, trans_b)


def _assumption(fits: list[_Fit]) -> str:
    """Return what has to be assumed in taking the first fit."""
    taken = fits[0]
    if max(taken.m.block, taken.n.block, taken.k.block) > 1:
        return _PADDED_SIZE
    return _USUAL_LAYOUT if len(fits) > 1 else ""


def _matrix(tensor: Tensor) -> _Matrix:
    dims = tensor.dims
    if len(dims) < 2:
        raise DataError(f"a matrix product has the operand {dims}, which is not a matrix")
    # Some rows say FRACTAL_NZ of a plain shape, so the format alone does not decide.
    if tensor.format == NZ and len(dims) >= 4:
        *batch, column_blocks, row_blocks, block_rows, block_columns = dims
        if block_rows == NZ_BLOCK_ROWS:
            return _Matrix(
                batch=math.prod(batch),
                rows=_Axis(row_blocks * block_rows, block_rows),
                columns=_Axis(column_blocks * block_columns, block_columns),
            )
    *batch, rows, columns = dims
    return _Matrix(math.prod(batch), _Axis(rows), _Axis(columns))


def _agreed(first: _Axis, second: _Axis) -> _Axis | None:
    """Return the more exact of two records of one size, or None if they contradict each other."""
    fine, coarse = sorted((first, second), key=lambda axis: axis.block)
    return fine if 0 <= coarse.length - fine.length < coarse.block else None
