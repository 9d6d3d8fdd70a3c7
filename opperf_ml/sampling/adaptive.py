"""Choosing by the error that a measurement is expected to remove from all the other shapes, per unit of cost."""

from collections.abc import Mapping

import numpy as np

from opperf_ml.bundle.trend import distances, similarity
from opperf_ml.features import Description
from opperf_ml.fitting.smooth import Smooth
from opperf_ml.fitting.trend import invert

_MOST_CANDIDATES = 1200  # In each regime and round.
_MOST_TARGETS = 500
_MOST_KNOWN = 1500


class _Regime:
    """The trend's posterior covariance between candidates and targets, updated as shapes are picked."""

    def __init__(
        self,
        smooth: Smooth,
        pool: Description,
        rows: np.ndarray,
        pending: Description,
        weights: np.ndarray,
    ) -> None:
        fitted = smooth.fitted
        self.rows, self._amplitude = rows, fitted.amplitude
        self._points = fitted.trend.points(smooth.roofline.inputs(pool[rows]))
        known = fitted.trend.points(np.vstack([smooth.inputs, smooth.roofline.inputs(pending)]))[
            -_MOST_KNOWN:
        ]
        self._noise = float(np.mean(fitted.noise))
        inverse, _ = invert(self._covariance(known, known) + self._noise * np.eye(len(known)))
        self._to_known = self._covariance(self._points, known)
        self._solved = self._to_known @ inverse
        self._variance = np.maximum(
            self._amplitude - np.einsum("ij,ij->i", self._solved, self._to_known), 0
        )
        targets = slice(_MOST_TARGETS)
        covariance = (
            self._covariance(self._points, self._points[targets])
            - self._solved @ self._to_known[targets].T
        )
        self._to_targets = covariance.astype(np.float32)
        self._target_weights = weights[rows][targets] / weights[rows][targets].sum()
        self._updates = np.empty((0, len(rows)))

    def _covariance(self, points: np.ndarray, others: np.ndarray) -> np.ndarray:
        return self._amplitude * similarity(distances(points, others))

    def gains(self) -> np.ndarray:
        """For each candidate, the fall in the targets' mean standard deviation, which is what MAPE follows."""
        slopes = self._target_weights / np.sqrt(self._variance[:_MOST_TARGETS] + self._noise)
        return (
            np.square(self._to_targets) @ slopes.astype(np.float32) / (self._variance + self._noise)
        )

    def pick(self, index: int) -> None:
        column = (
            self._covariance(self._points, self._points[[index]])[:, 0]
            - self._solved @ self._to_known[index]
        )
        column -= self._updates.T @ self._updates[:, index]
        column /= np.sqrt(self._variance[index] + self._noise)
        self._updates = np.vstack([self._updates, column])
        self._variance = np.maximum(self._variance - column**2, 0)
        single = column.astype(np.float32)
        self._to_targets -= np.outer(single, single[:_MOST_TARGETS])


def most_informative(
    fits: Mapping[int, Smooth],
    pool: Description,
    pending: Description,
    weights: np.ndarray,
    cost: np.ndarray,
    allowed: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> list[int]:
    """Up to `count` rows of `pool`, from the regimes that have a trend. `pending` are being measured already."""
    regimes, shares = [], []
    for number, smooth in fits.items():
        rows = np.flatnonzero((pool.regimes == number) & allowed)
        if len(rows) and smooth.fitted.amplitude:
            # Important shapes are the likelier to be among the candidates and the targets.
            rows = rows[np.argsort(rng.exponential(size=len(rows)) / weights[rows])][
                :_MOST_CANDIDATES
            ]
            regimes.append(
                _Regime(smooth, pool, rows, pending[pending.regimes == number], np.sqrt(weights))
            )
            shares.append(weights[pool.regimes == number].sum())
    chosen: list[int] = []
    unpicked = allowed.copy()

    def worth(place: int) -> np.ndarray:
        rows = regimes[place].rows
        return np.where(unpicked[rows], shares[place] * regimes[place].gains() / cost[rows], -1)

    worths = [worth(place) for place in range(len(regimes))]
    for _ in range(min(count, sum(map(len, worths)))):
        place = int(np.argmax([each.max() for each in worths]))
        index = int(worths[place].argmax())
        chosen.append(int(regimes[place].rows[index]))
        unpicked[chosen[-1]] = False
        regimes[place].pick(index)
        worths[place] = worth(place)
    return chosen
