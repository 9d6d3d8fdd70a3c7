"""Choosing the shapes on which two sides are compared."""

import numpy as np

from opperf_ml.core.errors import DataError
from opperf_ml.ops import Family, Shape
from opperf_ml.sampling import grid
from opperf_ml.workflows._compare.sides import MeasuredSide, PredictedSide, Side

_GRID_DRAWS = 2000
_FEWEST_GRID_SHAPES = 21  # Less trusted answers are let in until there are this many.


def common_shapes(family: Family, a: Side, b: Side, dtype: str | None) -> list[Shape]:
    """Return the shapes that were measured; for two models, those that both know best."""
    if isinstance(a, PredictedSide) and isinstance(b, PredictedSide):
        return _best_known_shapes(family, a, b, dtype)
    measured = [side for side in (a, b) if isinstance(side, MeasuredSide)]
    return _measured_shapes(family, measured, dtype)


def _measured_shapes(family: Family, sides: list[MeasuredSide], dtype: str | None) -> list[Shape]:
    first, *others = sides
    shapes = [
        row.shape for key, row in first.rows.items() if all(key in side.rows for side in others)
    ]
    if dtype is not None:  # An op that has no dtype keeps all of its shapes.
        shapes = [shape for shape in shapes if shape.get("dtype", dtype) == dtype]
    if not shapes:
        kind = f"{dtype} {family.name}" if dtype else family.name
        raise DataError(
            f"the two have no {kind} shape in common; train a model on each, and compare those runs"
        )
    return shapes


def _best_known_shapes(
    family: Family, a: PredictedSide, b: PredictedSide, dtype: str | None
) -> list[Shape]:
    """Draw shapes from the op's theory grid, and keep those with the most trusted sources."""
    fixed_fields: list[Shape] = [{}]
    if "dtype" in family.names:
        dtypes = [dtype] if dtype else _common_dtypes(a, b)
        fixed_fields = [{"dtype": name} for name in dtypes]
    shapes = []
    for fixed in fixed_fields:
        drawn = grid.candidates(family, a.hardware, seed=0, fixed=fixed, draws=_GRID_DRAWS)
        # Without the fields that are at their default, each chip gets its own layout.
        shapes += [family.brief(shape, a.hardware) for shape in drawn]

    distrust = a.answers(shapes).source_codes + b.answers(shapes).source_codes
    most_allowed = np.sort(distrust)[:_FEWEST_GRID_SHAPES].max()
    return [shapes[index] for index in np.flatnonzero(distrust <= most_allowed)]


def _common_dtypes(a: PredictedSide, b: PredictedSide) -> list[str]:
    """Return the dtypes that both were trained on; failing that, those that either was."""
    of_a = a.trained_dtypes()
    of_b = b.trained_dtypes()
    return sorted(of_a & of_b or of_a | of_b or {a.hardware.default_dtype})
