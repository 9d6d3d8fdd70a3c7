"""From the tensors of a CANN vector kernel to an `elementwise` shape."""

import math
from typing import Any

from opperf_ml.core.fields import LARGEST_SIZE
from opperf_ml.importers.cann.tensors import Call, Tensor
from opperf_ml.importers.tally import Skipped

Converted = tuple[dict[str, Any], str]

_PLAIN_FORMATS = ("ND", "NCL", "NCHW", "NHWC", "NCDHW")


def add(call: Call) -> Converted:
    return _binary("add", call)


def mul(call: Call) -> Converted:
    return _binary("mul", call)


def rms_norm(call: Call) -> Converted:
    return _rows("rms_norm", call.input(0), _weight_width(call.input(1))), ""


def add_rms_norm(call: Call) -> Converted:
    return _rows("add_rms_norm", call.input(0), _weight_width(call.input(2))), ""


def swiglu(call: Call) -> Converted:
    x, out = call.input(0), call.outputs[0]
    if not out.dims or x.dims != (*out.dims[:-1], 2 * out.dims[-1]):
        raise Skipped("not along the last axis")
    return _rows("swiglu", out, out.dims[-1]), ""


def rope(call: Call) -> Converted:
    """One tensor, then its cosines and sines."""
    x = call.input(0)
    return _rows("rope", x, _token_width(x, call.input(1))), ""


def paired_rope(call: Call) -> Converted:
    """Query and key in one call."""
    query, key = call.input(0), call.input(1)
    fields = _rows("rope", query, _token_width(query, call.input(2)))
    return {**fields, "hidden": fields["hidden"] + key.size // fields["tokens"]}, ""


def softmax(call: Call) -> Converted:
    return _last_axis(
        "softmax", call.input(0)
    ), "softmax is over the last axis, which the file does not record"


def quant(call: Call) -> Converted:
    if call.input(1).dims or call.outputs[0].dtype != "int8":
        raise Skipped("smoothed, or not to int8")
    return _last_axis("quant", call.input(0)), ""


def pad(call: Call) -> Converted:
    x = call.input(0)
    if len(x.dims) < 2 or call.outputs[0].dims != (-(-x.dims[0] // 16) * 16, *x.dims[1:]):
        raise Skipped("not a pad of the rows to the next multiple of 16")
    return _rows("pad", x, math.prod(x.dims[1:])), ""


def _binary(kind: str, call: Call) -> Converted:
    x, y = call.input(0), call.input(1)
    if x.dims != y.dims or not x.dims:
        raise Skipped("a broadcast or a scalar")
    if not x.dtype == y.dtype == call.outputs[0].dtype:
        raise Skipped("mixed or unsupported data types")
    if len(x.dims) == 1:
        raise Skipped("a flat tensor, with no token axis")
    return _rows(
        kind, x, math.prod(x.dims[-2:] if len(x.dims) >= 4 else x.dims[-1:])
    ), ""  # 4-D is heads by size.


def _last_axis(kind: str, x: Tensor) -> dict[str, Any]:
    return _rows(kind, x, math.prod(x.dims[-1:]))


def _weight_width(gamma: Tensor) -> int:
    if not gamma.dims:
        raise Skipped("an unfamiliar tensor layout")
    return gamma.size


def _token_width(x: Tensor, cosines: Tensor) -> int:
    """Heads times head size. In any 4-D layout, the heads are the axis over which the cosines are broadcast."""
    if len(x.dims) < 4:
        return math.prod(x.dims[1:])
    if len(cosines.dims) != len(x.dims):
        return x.dims[-2] * x.dims[-1]
    broadcast = [
        size for size, own in zip(x.dims[1:-1], cosines.dims[1:-1], strict=True) if own == 1 < size
    ]
    return math.prod(broadcast[-1:]) * x.dims[-1]


def _rows(kind: str, x: Tensor, hidden: int) -> dict[str, Any]:
    if x.dtype not in ("bf16", "fp16", "fp32"):
        raise Skipped("mixed or unsupported data types")
    if x.format not in _PLAIN_FORMATS or not x.dims or x.size % hidden:
        raise Skipped("an unfamiliar tensor layout")
    if max(x.size // hidden, hidden) > LARGEST_SIZE:
        raise Skipped(f"a size over {LARGEST_SIZE:,}")
    return {"kind": kind, "tokens": x.size // hidden, "hidden": hidden, "dtype": x.dtype}
