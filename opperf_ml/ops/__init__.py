"""The op families: each kind of operator whose latency can be predicted.

A module of this folder that has a `FAMILY` is a family, and nothing else needs to list it. See
`family.Family` for what such a module must give. `defined` makes families of users' definitions.
"""

import importlib
import pkgutil
from collections.abc import Mapping

from opperf_ml.core.errors import ShapeError, nearest_name
from opperf_ml.core.fields import Shape
from opperf_ml.ops.family import Family

__all__ = ["FAMILIES", "Family", "Shape", "get_family", "op_name"]

# Lists and reports keep this order. Any other family follows, in the order of its file's name.
_RELEASED_ORDER = (
    "gemm",
    "grouped_gemm",
    "moe",
    "attention",
    "mla",
    "indexer",
    "sparse_attention",
    "linear_attention",
    "elementwise",
    "collective",
)


def _find_families() -> dict[str, Family]:
    families: dict[str, Family] = {}
    for entry in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{entry.name}")
        if not hasattr(module, "FAMILY"):
            continue
        name = module.FAMILY.name
        if name in families:
            raise ImportError(f"{module.__name__} defines a second op family named {name!r}")
        families[name] = module.FAMILY
    return {name: families[name] for name in _RELEASED_ORDER} | families


FAMILIES = _find_families()


def op_name(op: str) -> str:
    """Spell an op's name as we do. A user may give it in any case, and with hyphens."""
    return str(op).strip().lower().replace("-", "_")


def get_family(op: str, families: Mapping[str, Family] = FAMILIES) -> Family:
    """Find a family under any spelling of its name. By default it must be a built-in one."""
    name = op_name(op)
    if name not in families:
        raise ShapeError(
            f"op is {op!r} (nearest: {nearest_name(name, families)});"
            f" it must be one of {', '.join(families)}"
        )
    return families[name]
