"""The op families."""

from opperf_ml.core.errors import ShapeError, nearest_name
from opperf_ml.core.fields import Shape
from opperf_ml.ops import (
    attention,
    collective,
    elementwise,
    gemm,
    grouped_gemm,
    indexer,
    linear_attention,
    mla,
    moe,
    sparse_attention,
)
from opperf_ml.ops.family import Family

__all__ = ["FAMILIES", "Family", "Shape", "get_family"]

_MODULES = (
    gemm,
    grouped_gemm,
    moe,
    attention,
    mla,
    indexer,
    sparse_attention,
    linear_attention,
    elementwise,
    collective,
)
FAMILIES: dict[str, Family] = {module.FAMILY.name: module.FAMILY for module in _MODULES}


def get_family(op: str) -> Family:
    name = str(op).strip().lower().replace("-", "_")
    if name not in FAMILIES:
        raise ShapeError(
            f"op is {op!r} (nearest: {nearest_name(name, FAMILIES)}); it must be one of {', '.join(FAMILIES)}"
        )
    return FAMILIES[name]
