"""Turning the tensors of a CANN vector kernel into an `elementwise` shape.

Our shape is `tokens` rows of `hidden` elements, so the work is to find the width of one row.
"""

import math

from opperf_ml.core.fields import LARGEST_SIZE
from opperf_ml.core.rounding import next_multiple
from opperf_ml.importers.cann.tensors import (
    FLOAT_DTYPES,
    UNFAMILIAR_LAYOUT,
    UNSUPPORTED_DTYPES,
    Call,
    Converted,
    Tensor,
)
from opperf_ml.importers.row_reader import Fields, Skipped

PAD_ROWS_TO = 16  # Our `pad` adds rows up to a multiple of this.

_PLAIN_FORMATS = ("ND", "NCL", "NCHW", "NHWC", "NCDHW")
# A tensor with this many axes has a token's elements split into heads.
_AXES_WITH_HEADS = 4


def add(call: Call) -> Converted:
    """Convert the sum of two tensors."""
    return _binary("add", call)


def mul(call: Call) -> Converted:
    """Convert the product of two tensors, element by element."""
    return _binary("mul", call)


def rms_norm(call: Call) -> Converted:
    """Convert a norm, whose inputs are a tensor and the weight."""
    return _norm("rms_norm", call.input(0), weight=call.input(1))


def add_rms_norm(call: Call) -> Converted:
    """Convert a norm of a sum, whose inputs are two tensors and the weight."""
    return _norm("add_rms_norm", call.input(0), weight=call.input(2))


def swiglu(call: Call) -> Converted:
    """Convert a SwiGLU, which halves the last axis. Our `hidden` is the width of its output."""
    output = call.output
    if not output.dims or call.input(0).dims != (*output.dims[:-1], 2 * output.dims[-1]):
        raise Skipped("not along the last axis")
    return Converted(_fields("swiglu", output, hidden=_last_axis(output)))


def rope(call: Call) -> Converted:
    """Convert a RoPE whose inputs are one tensor, its cosines and its sines."""
    tensor = call.input(0)
    return Converted(_fields("rope", tensor, hidden=_rope_width(tensor, cosines=call.input(1))))


def paired_rope(call: Call) -> Converted:
    """Convert a RoPE of the query and the key in one call. Our `hidden` is the width of both."""
    query = call.input(0)
    key = call.input(1)
    fields = _fields("rope", query, hidden=_rope_width(query, cosines=call.input(2)))
    fields["hidden"] += key.size // fields["tokens"]
    return Converted(fields)


def softmax(call: Call) -> Converted:
    """Convert a softmax."""
    tensor = call.input(0)
    return Converted(
        _fields("softmax", tensor, hidden=_last_axis(tensor)),
        assumed="softmax is over the last axis, which the file does not record",
    )


def quant(call: Call) -> Converted:
    """Convert a quantisation to int8 with a scale for each token."""
    tensor = call.input(0)
    smoothing_scales = call.input(1)
    if smoothing_scales.dims or call.output.dtype != "int8":
        raise Skipped("smoothed, or not to int8")
    return Converted(_fields("quant", tensor, hidden=_last_axis(tensor)))


def pad(call: Call) -> Converted:
    """Convert a pad, if all that it does is to fill up the last block of rows."""
    tensor = call.input(0)
    if len(tensor.dims) >= 2:
        rows, *row_dims = tensor.dims
        if call.output.dims == (next_multiple(rows, PAD_ROWS_TO), *row_dims):
            return Converted(_fields("pad", tensor, hidden=math.prod(row_dims)))
    raise Skipped(f"not a pad of the rows to the next multiple of {PAD_ROWS_TO}")


def _binary(kind: str, call: Call) -> Converted:
    left = call.input(0)
    right = call.input(1)
    if left.dims != right.dims or not left.dims:
        raise Skipped("a broadcast or a scalar")
    if not left.dtype == right.dtype == call.output.dtype:
        raise Skipped(UNSUPPORTED_DTYPES)
    if len(left.dims) == 1:
        raise Skipped("a flat tensor, with no token axis")
    has_heads = len(left.dims) >= _AXES_WITH_HEADS
    hidden = _last_two_axes(left) if has_heads else _last_axis(left)
    return Converted(_fields(kind, left, hidden))


def _norm(kind: str, tensor: Tensor, weight: Tensor) -> Converted:
    if not weight.dims:
        raise Skipped(UNFAMILIAR_LAYOUT)
    return Converted(_fields(kind, tensor, hidden=weight.size))


def _last_axis(tensor: Tensor) -> int:
    return tensor.dims[-1] if tensor.dims else 1


def _last_two_axes(tensor: Tensor) -> int:
    *_, heads, head_dim = tensor.dims
    return heads * head_dim


def _rope_width(tensor: Tensor, cosines: Tensor) -> int:
    """Return the heads times the size of a head."""
    if len(tensor.dims) < _AXES_WITH_HEADS:
        return math.prod(tensor.dims[1:])  # The first axis is the tokens.
    if len(cosines.dims) != len(tensor.dims):
        return _last_two_axes(tensor)
    # Whatever the layout, the heads are the inner axis over which the cosines are broadcast.
    _batch, *inner_sizes, head_dim = tensor.dims
    heads = 1
    for size, cosines_size in zip(inner_sizes, cosines.dims[1:-1], strict=True):
        if cosines_size == 1 and size > 1:
            heads = size
    return heads * head_dim


def _fields(kind: str, tensor: Tensor, hidden: int) -> Fields:
    """Return the shape of a tensor that is cut into rows of `hidden` elements."""
    if tensor.dtype not in FLOAT_DTYPES:
        raise Skipped(UNSUPPORTED_DTYPES)
    if tensor.format not in _PLAIN_FORMATS or not tensor.dims or tensor.size % hidden:
        raise Skipped(UNFAMILIAR_LAYOUT)
    tokens = tensor.size // hidden
    if max(tokens, hidden) > LARGEST_SIZE:
        raise Skipped(f"a size over {LARGEST_SIZE:,}")
    return {"kind": kind, "tokens": tokens, "hidden": hidden, "dtype": tensor.dtype}
