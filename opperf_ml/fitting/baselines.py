"""What simpler methods would answer from the same rows, to set a model's error against.

The baselines are the fitted roofline without its corrections, and an interpolated lookup table.
"""

import numpy as np
from scipy.interpolate import LinearNDInterpolator
from scipy.spatial import KDTree, QhullError

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.roofline import Roofline
from opperf_ml.data.rows import Rows
from opperf_ml.features import describe
from opperf_ml.query.scores import Scores

_MOST_AXES = 4  # Triangulation is out of reach above this.
_MOST_TRIANGULATED = 40_000
_LEAST_CODE = 0.5  # Stands for a code of 0, which has no logarithm.
_SHAKE = 1e-4
_STRETCH = 1.002  # Keeps a shape on the table's edge inside the hull of the shaken points.


def cross_validated_baselines(
    validated: Scores, folds: np.ndarray, roofline_us: np.ndarray
) -> dict[str, np.ndarray]:
    """Each baseline's answer for each row, from the other folds. The roofline's is at hand."""
    rows = validated.rows
    regimes = validated.regimes
    interpolated_us = np.empty(len(rows))
    for fold in np.unique(folds):
        left_out = folds == fold
        interpolated_us[left_out] = interpolate_us(
            rows[~left_out], regimes[~left_out], rows.codes[left_out], regimes[left_out]
        )
    return {"roofline": roofline_us, "interpolation": interpolated_us}


def held_out_baselines(bundle: Bundle, validated: Scores, held: Scores) -> dict[str, np.ndarray]:
    """Each baseline's answer for each held-out row, from all of the training rows."""
    interpolated_us = interpolate_us(
        validated.rows, validated.regimes, held.rows.codes, held.regimes
    )
    return {"roofline": _roofline_us(bundle, held), "interpolation": interpolated_us}


def _roofline_us(bundle: Bundle, held: Scores) -> np.ndarray:
    """Each row by the roofline of its own timing, or else its regime's, or else the profile's."""
    shapes = describe(bundle.family, bundle.hardware, held.rows.codes)
    timing_names = np.array(held.rows.timing)[held.rows.timed_by]
    roofline_us = Roofline.analytical(bundle.family, bundle.hardware).time_us(shapes)
    for regime, model in bundle.regimes.items():
        in_regime = held.regimes == regime
        roofline_us[in_regime] = model.layers[-1].roofline.time_us(shapes[in_regime])
        for alternative in model.alternatives:
            if alternative.timing:
                rows = in_regime & (timing_names == alternative.timing.name)
                roofline_us[rows] = alternative.layers[-1].roofline.time_us(shapes[rows])
    return roofline_us


def interpolate_us(
    known: Rows, known_regimes: np.ndarray, codes: np.ndarray, regimes: np.ndarray
) -> np.ndarray:
    """Interpolate each shape between the known rows of its regime, in log space.

    A regime that has no known row is interpolated between all of them.
    """
    log_us = np.empty(len(codes))
    for regime in np.unique(regimes):
        is_alike = known_regimes == regime
        table = known[is_alike] if is_alike.any() else known
        in_regime = regimes == regime
        log_us[in_regime] = _interpolate(
            points=_logarithms(table.codes),
            values=np.log(table.latency_us),
            asked=_logarithms(codes[in_regime]),
        )
    return np.exp(log_us)


def _logarithms(codes: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(codes, _LEAST_CODE))


def _interpolate(points: np.ndarray, values: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Interpolate linearly where that is possible, and take the nearest point elsewhere."""
    axes = _varying_axes(points)
    if len(axes) == 1:
        (axis,) = axes
        order = np.argsort(points[:, axis])
        return np.interp(asked[:, axis], points[order, axis], values[order])
    _, nearest = KDTree(points).query(asked)
    if 1 < len(axes) <= _MOST_AXES and len(points) <= _MOST_TRIANGULATED:
        inside = _triangulate(points[:, axes], values, asked[:, axes])
        return np.where(np.isnan(inside), values[nearest], inside)
    return values[nearest]


def _varying_axes(points: np.ndarray) -> list[int]:
    """The columns that vary. Equal ones, such as a prompt's q_len and kv_len, count once."""
    _, distinct = np.unique(points, axis=1, return_index=True)
    return [axis for axis in sorted(distinct) if np.ptp(points[:, axis]) > 0]


def _triangulate(points: np.ndarray, values: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Delaunay interpolation. It is NaN outside the points' hull, or if they have none."""
    # A grid's points are coplanar in many ways. Shaking them keeps the search for a simplex quick.
    shaken = points + np.random.default_rng(0).normal(0, _SHAKE, points.shape)
    centre = shaken.mean(axis=0)
    try:
        return LinearNDInterpolator(centre + _STRETCH * (shaken - centre), values)(asked)
    except QhullError:
        return np.full(len(asked), np.nan)
