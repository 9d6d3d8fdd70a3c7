"""What changed between two chips, labels, bundles or runs."""

import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opperf_ml.core import arguments
from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import DTYPE
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.ops import Family, Shape, get_family
from opperf_ml.sampling import grid
from opperf_ml.workflows._arguments import checked_picture
from opperf_ml.workflows._compare_sides import Side, find_side

_LEAST_NOISE, _MOST_SCATTER = np.log(1.05), np.log(1.25)
_ENOUGH_FOR_SCATTER = 20
_DRAWS = 2000
_SIZES_US = (30, 300, 3000)  # The edges of the size classes.


@dataclass(frozen=True)
class Compared:
    """Ratios are B's time over A's, and are summed up by their geometric mean."""

    op: str
    a: str  # What each side was taken to be.
    b: str
    shapes: int
    ratio: float
    by_regime: dict[str, dict[str, float]]
    by_size: dict[str, dict[str, float]]  # By A's time.
    changed: list[dict[str, Any]] = field(repr=False)  # Beyond noise, the greatest change first.
    passed: bool = True  # False if the whole, or a changed shape, is over `max_slowdown`.


def compare(
    op: str,
    a: PathOrName,
    b: PathOrName,
    *,
    hardware: PathOrName | None = None,
    dtype: str | None = None,
    max_slowdown: float | None = None,
    plot: PathOrName | None = None,
    home: PathOrName | None = None,
) -> Compared:
    """Each of `a` and `b` is a chip, a label, a bundle's path or an MLflow run's id. `max_slowdown` is in percent."""
    family, folder, picture = get_family(op), Home.find(home), checked_picture(plot)
    limit = (
        np.inf
        if max_slowdown is None
        else 1 + arguments.positive("max_slowdown", max_slowdown) / 100
    )
    sides = [find_side(each, family, hardware, folder) for each in (a, b)]
    shapes = _common_shapes(family, sides, dtype and DTYPE.canonical(dtype))
    (a_us, a_doubt), (b_us, b_doubt) = (side.times(shapes) for side in sides)
    changes, regimes = (
        np.log(b_us / a_us),
        np.array([family.regime(family.shape(each, sides[0].hardware)) for each in shapes]),
    )
    noise = np.maximum(
        np.hypot(a_doubt, b_doubt),
        _scatter(changes) if all(side.rows for side in sides) else _LEAST_NOISE,
    )
    is_changed = np.abs(changes) > noise
    changed = [
        {
            "shape": family.brief(shapes[at], sides[0].hardware),
            "a_us": a_us[at].item(),
            "b_us": b_us[at].item(),
        }
        | {"ratio": float(np.exp(changes[at]))}
        for at in np.argsort(-np.abs(changes), kind="stable")
        if is_changed[at]
    ]

    def figures(own: Any) -> dict[str, float]:
        return {
            "shapes": int(own.sum()),
            "ratio": float(np.exp(changes[own].mean())),
            "changed": int(is_changed[own].sum()),
        }

    if picture:
        from opperf_ml.plots.curves import draw_comparison

        draw_comparison(
            (os.path.basename(a), os.path.basename(b)), a_us, b_us, regimes, is_changed, picture
        )
    classes = np.searchsorted(_SIZES_US, a_us, side="right")
    names = [*(f"under {edge:,} us" for edge in _SIZES_US), f"from {_SIZES_US[-1]:,} us"]
    ratio = float(np.exp(changes.mean()))
    return Compared(
        op=family.name,
        a=sides[0].description,
        b=sides[1].description,
        shapes=len(shapes),
        ratio=ratio,
        by_regime={name: figures(regimes == name) for name in np.unique(regimes).tolist()},
        by_size={names[number]: figures(classes == number) for number in np.unique(classes)},
        changed=changed,
        passed=bool(max(ratio, np.exp(changes[is_changed]).max(initial=0)) <= limit),
    )


def _common_shapes(family: Family, sides: list[Side], dtype: str | None) -> list[Shape]:
    """The shapes that were measured. For two models, those of the grid that each knows best."""
    if measured := [side.rows for side in sides if side.rows]:
        shapes = [row.shape for key, row in measured[0].items() if key in measured[-1]]
        if shapes := [shape for shape in shapes if dtype in (None, shape.get("dtype", dtype))]:
            return shapes
        raise DataError(
            f"the two have no {dtype + ' ' if dtype else ''}{family.name} shape in common;"
            " train a model on each, and compare those runs"
        )
    first, second = (side.dtypes() for side in sides)
    dtypes = (
        [dtype]
        if dtype
        else sorted((first & second) or (first | second) or {sides[0].hardware.default_dtype})
    )
    settings = [{"dtype": each} for each in dtypes] if "dtype" in family.names else [{}]
    shapes = [
        shape
        for each in settings
        for shape in grid.candidates(family, sides[0].hardware, 0, each, _DRAWS)
    ]
    shapes = [
        family.brief(shape, sides[0].hardware) for shape in shapes
    ]  # So that each chip gets its own layout.
    doubts = sides[0].sources(shapes) + sides[1].sources(shapes)
    least = np.sort(doubts)[min(_ENOUGH_FOR_SCATTER, len(doubts) - 1)]
    return [shape for shape, doubt in zip(shapes, doubts, strict=True) if doubt <= least]


def _scatter(changes: np.ndarray) -> float:
    """Three deviations of the shapes that moved together. From their nearest quarter, as many may have changed."""
    if len(changes) < _ENOUGH_FOR_SCATTER:
        return _LEAST_NOISE
    deviation = (
        min(np.quantile(np.abs(changes - centre), 0.25) for centre in (0, np.median(changes)))
        / 0.319
    )
    return float(np.clip(3 * deviation, _LEAST_NOISE, _MOST_SCATTER))
