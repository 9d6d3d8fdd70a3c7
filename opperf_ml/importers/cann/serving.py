"""The table of a server's kernels that `audit` can judge, though `import` cannot take them.

They are no measurements of our ops, because the profile lacks one of their sizes, or because the
op that stands for them does only like work.
"""

import re
from collections.abc import Callable

from opperf_ml.core.rounding import ceil_div
from opperf_ml.importers.cann import attention, experts
from opperf_ml.importers.cann.bounds import Bounds, Surroundings
from opperf_ml.importers.cann.tensors import (
    FLOAT_DTYPES,
    UNFAMILIAR_LAYOUT,
    UNSUPPORTED_DTYPES,
    Call,
    Tensor,
)
from opperf_ml.importers.row_reader import Fields, Skipped

Rule = Callable[[Call, Surroundings], Bounds]

_FROM_PROJECTION = (
    "the fused norm and RoPE records no shapes, so it takes those of the product before it"
)


def gating(call: Call, around: Surroundings) -> Bounds:
    """Convert the choice of experts, whose input has a score for each token and expert."""
    return _by_rows("gating", call.input(0))


def _routing(call: Call, around: Surroundings) -> Bounds:
    """Convert the copying of each token to the rows of its experts."""
    return _by_rows("routing", call.output._replace(dtype=call.input(0).dtype))


def _static_quant(call: Call, around: Surroundings) -> Bounds:
    return _by_rows("static_quant", call.input(0))


def _kv_norm_rope(call: Call, around: Surroundings) -> Bounds:
    return _by_rows("kv_norm_rope", call.input(0))


def _cache_write(call: Call, around: Surroundings) -> Bounds:
    """Take the copy of keys and values as a sum that moves as many bytes, as a step does."""
    keys = call.input(0)
    if len(keys.dims) < 2:
        raise Skipped(UNFAMILIAR_LAYOUT)
    tokens = keys.dims[0]
    moved = 4 * keys.size // tokens  # Keys and values are each read and written.
    as_sum = keys._replace(dims=(tokens, ceil_div(moved, 3)))
    return _by_rows("add", as_sum)


def qk_norm_rope(projection: Call, around: Surroundings) -> Bounds:
    """Bound the fused norm and RoPE, given the product that made its queries, keys and values."""
    fields = _row_fields("qk_norm_rope", projection.output)
    # It leaves the values alone, and they are at most a third of the width.
    narrowest = fields | {"hidden": ceil_div(2 * fields["hidden"], 3)}
    return Bounds("elementwise", [narrowest, fields], _FROM_PROJECTION)


def _by_rows(kind: str, tensor: Tensor) -> Bounds:
    return Bounds("elementwise", [_row_fields(kind, tensor)])


def _row_fields(kind: str, tensor: Tensor) -> Fields:
    if len(tensor.dims) < 2 or not tensor.size:
        raise Skipped(UNFAMILIAR_LAYOUT)
    if tensor.dtype not in FLOAT_DTYPES:
        raise Skipped(UNSUPPORTED_DTYPES)
    hidden = tensor.dims[-1]
    return {"kind": kind, "tokens": tensor.size // hidden, "hidden": hidden, "dtype": tensor.dtype}


# By a pattern for the kernel's type, in lower case and without a version such as V2.
_RULES: dict[str, Rule] = {
    r"fusedinferattentionscore|pagedattention\w*": attention.attention,
    r"lightningindexer": attention.indexer,
    r"sparseflashattention": attention.sparse_attention,
    r"groupedmatmul(swigluquant)?": experts.grouped_matmul,
    r"moedistributedispatch": experts.dispatch,
    r"moedistributecombine": experts.combine,
    r"moegatingtopk(softmax)?": gating,
    r"moeinitrouting(custom)?": _routing,
    r"ascendquant": _static_quant,
    r"kvrmsnormropecache": _kv_norm_rope,
    r"scatterpakvcache|reshapeandcache\w*": _cache_write,
    r"split_qkv_rmsnorm_rope_kernel(_\d+)?": qk_norm_rope,
}


def rule_for(kernel: str) -> Rule | None:
    """Return the function that bounds a kernel's calls, if it is one of this table's."""
    for pattern, rule in _RULES.items():
        if re.fullmatch(rf"({pattern})(v\d)?", kernel, re.IGNORECASE):
            return rule
    return None
