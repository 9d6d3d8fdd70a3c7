"""Finding the measured shapes that are nearest to one shape.

The home's store has your own rows. A bundle has only a fingerprint of each shape that it was
fitted to, so for a shipped model the nearby shapes of the theory grid are tried against those.
"""

from itertools import product

import numpy as np

from opperf_ml.bundle.regime import RegimeModel
from opperf_ml.core.fields import Size
from opperf_ml.core.home import Home
from opperf_ml.data.store import Store
from opperf_ml.ops import Family, Shape
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.workflows._explain.results import MeasuredShape
from opperf_ml.workflows._trial_shapes import trial_times_us

_LISTED = 3
_GRID_DRAWS = 2000
_MOST_TRIED = 20_000  # More would make a chance match of a 32-bit fingerprint likely.


def nearest_measured(
    loaded: LoadedFamily, model: RegimeModel, shape: Shape, home: Home
) -> list[MeasuredShape]:
    """List the nearest shapes of the same regime, with their times where those are at hand."""
    family = loaded.family
    stored = Store(home.store, [family]).measurements(loaded.hardware.name, family.name)
    regime = family.regime(shape)
    rows = [row for row in stored if not row.flag and family.regime(row.shape) == regime]
    if rows:
        codes = family.encode(row.shape for row in rows)
    else:
        codes = _nearby_grid(family, model, shape)
        codes = codes[model.has_seen(family, codes)]

    nearest = np.argsort(_distances(family, codes, shape), kind="stable")[:_LISTED]
    predicted_us = trial_times_us(loaded, codes[nearest])
    return [
        MeasuredShape(
            shape=family.decode(codes[row]),
            measured_us=rows[row].latency_us if rows else None,
            timed_by=rows[row].method if rows else "",
            predicted_us=time_us,
        )
        for row, time_us in zip(nearest.tolist(), predicted_us.tolist(), strict=True)
        if time_us > 0  # A shape that breaks a rule can only have matched by chance.
    ]


def _distances(family: Family, codes: np.ndarray, shape: Shape) -> np.ndarray:
    """Sum the log ratios of the sizes, and count 1 for each other field that differs."""
    own = family.encode([shape])
    is_size = [isinstance(field, Size) for field in family.fields]
    log_ratios = abs(np.log(np.maximum(codes, 0.5) / np.maximum(own, 0.5)))
    return np.where(is_size, log_ratios, codes != own).sum(axis=1)


def _nearby_grid(family: Family, model: RegimeModel, shape: Shape) -> np.ndarray:
    """Return the codes of every combination of the usual sizes that are nearest to the shape's."""
    drawn = family.grid(np.random.default_rng(0), _GRID_DRAWS)
    (own_codes,) = family.encode([shape])
    choices = []
    for column, field in enumerate(family.fields):
        values = np.array([own_codes[column]])
        if isinstance(field, Size) and field.name in drawn:
            least, most = model.measured_range[:, column]
            coarse = model.grid[column][model.grid[column] > 0]
            usual = coarse if len(coarse) else np.append(drawn[field.name], values)
            usual = np.unique(np.clip(usual, least, most))
            values = usual[abs(np.log1p(usual) - np.log1p(values)).argsort()]
        choices.append(values.tolist())
    while np.prod([float(len(values)) for values in choices]) > _MOST_TRIED:
        max(choices, key=len).pop()
    return np.array(list(product(*choices)), dtype=np.float64)
