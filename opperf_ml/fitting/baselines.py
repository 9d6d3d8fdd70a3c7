"""What a lookup table would answer from the same rows."""

from contextlib import suppress

import numpy as np
from scipy.interpolate import LinearNDInterpolator
from scipy.spatial import KDTree, QhullError

from opperf_ml.data.rows import Rows

_MOST_AXES = 4  # Triangulation is out of reach above this.
_MOST_TRIANGULATED = 40_000


def interpolate_us(
    known: Rows, known_regimes: np.ndarray, codes: np.ndarray, regimes: np.ndarray
) -> np.ndarray:
    """Delaunay interpolation in log space within each regime; the nearest row outside the hull."""
    log_us = np.empty(len(codes))
    for regime in np.unique(regimes):
        alike = known_regimes == regime
        table = known[alike] if alike.any() else known
        log_us[regimes == regime] = _interpolate(
            _logs(table.codes), np.log(table.latency_us), _logs(codes[regimes == regime])
        )
    return np.exp(log_us)


def _logs(codes: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(codes, 0.5))


def _interpolate(points: np.ndarray, values: np.ndarray, asked: np.ndarray) -> np.ndarray:
    nearest = values[KDTree(points).query(asked)[1]]
    distinct = np.unique(points, axis=1, return_index=True)[
        1
    ]  # A prompt's q_len and kv_len are one axis.
    axes = [axis for axis in sorted(distinct) if np.ptp(points[:, axis]) > 0]
    if len(axes) == 1:
        order = np.argsort(points[:, axes[0]])
        return np.interp(asked[:, axes[0]], points[order, axes[0]], values[order])
    if 1 < len(axes) <= _MOST_AXES and len(points) <= _MOST_TRIANGULATED:
        # Points of a grid are coplanar in many ways, and shaking them keeps the search for a simplex quick.
        shaken = points[:, axes] + np.random.default_rng(0).normal(
            0, 1e-4, (len(points), len(axes))
        )
        centre = shaken.mean(axis=0)
        with suppress(QhullError):
            inside = LinearNDInterpolator(centre + 1.002 * (shaken - centre), values)(
                asked[:, axes]
            )
            return np.where(np.isnan(inside), nearest, inside)
    return nearest
