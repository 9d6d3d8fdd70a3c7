"""Which measurements would remove most error from all the other shapes, for their cost.

The trend is a Gaussian process, so how much a measurement would lower its variance elsewhere is
known before the measurement is made. We score each candidate by that fall over a sample of the
shapes, the targets, pick the best, count it as measured, and score the rest again.
"""

from collections.abc import Mapping

import numpy as np

from opperf_ml.bundle.trend import distances, similarity
from opperf_ml.features import Description
from opperf_ml.fitting.gaussian_process import invert
from opperf_ml.fitting.smooth import SmoothFit
from opperf_ml.sampling.candidates import Pool

_MOST_CANDIDATES = 1200  # In each regime and round.
_TARGETS = slice(500)  # The first of those.
_LATEST_KNOWN = slice(-1500, None)  # Of the shapes that are measured or pending.
_ALREADY_PICKED = -1  # Less than any worth.


class Posterior:
    """The trend's covariance between candidates, given the known shapes and the picks so far.

    Attributes:
        to_targets: The covariance of each candidate with each of those that `targets` selects.
    """

    def __init__(
        self,
        smooth: SmoothFit,
        candidates: Description,
        pending: Description,
        targets: slice = _TARGETS,
    ) -> None:
        self._targets = targets
        trend = smooth.trend_fit.trend
        self._amplitude = smooth.trend_fit.amplitude
        self._noise = float(np.mean(smooth.trend_fit.noise))
        self._points = trend.points(smooth.roofline.inputs(candidates))
        known_inputs = np.vstack([smooth.inputs, smooth.roofline.inputs(pending)])
        known = trend.points(known_inputs)[_LATEST_KNOWN]

        inverse, _ = invert(self._prior(known, known) + self._noise * np.eye(len(known)))
        self._prior_to_known = self._prior(self._points, known)
        self._known_weights = self._prior_to_known @ inverse
        explained = np.einsum("ij,ij->i", self._known_weights, self._prior_to_known)
        self._variance = np.maximum(self._amplitude - explained, 0)
        self.to_targets = (
            self._prior(self._points, self._points[targets])
            - self._known_weights @ self._prior_to_known[targets].T
        ).astype(np.float32)
        # Each pick takes the outer product of one of these rows off the covariance.
        self._updates = np.empty((0, len(candidates)))

    @property
    def measured_variance(self) -> np.ndarray:
        """The variance of a measurement of each candidate, with its noise."""
        return self._variance + self._noise

    def gains(self, target_weights: np.ndarray) -> np.ndarray:
        """How far each candidate would lower the targets' mean standard deviation.

        The MAPE follows the standard deviation, not the variance.
        """
        slopes = target_weights / np.sqrt(self.measured_variance[self._targets])
        weighted_squares = np.square(self.to_targets) @ slopes.astype(np.float32)
        return weighted_squares / self.measured_variance

    def count_as_measured(self, candidate: int) -> None:
        prior = self._prior(self._points, self._points[[candidate]])[:, 0]
        covariance = prior - self._known_weights @ self._prior_to_known[candidate]
        covariance -= self._updates.T @ self._updates[:, candidate]
        update = covariance / np.sqrt(self._variance[candidate] + self._noise)
        self._updates = np.vstack([self._updates, update])
        self._variance = np.maximum(self._variance - update**2, 0)
        single_precision = update.astype(np.float32)
        self.to_targets -= np.outer(single_precision, single_precision[self._targets])

    def _prior(self, points: np.ndarray, others: np.ndarray) -> np.ndarray:
        return self._amplitude * similarity(distances(points, others))


class _Shortlist:
    """One regime's candidates in one round, and what each is worth."""

    def __init__(
        self, pool: Pool, rows: np.ndarray, posterior: Posterior, regime_importance: float
    ) -> None:
        self._rows = rows
        self._posterior = posterior
        self._regime_importance = regime_importance
        self._cost = pool.cost[rows]
        target_weights = np.sqrt(pool.importance[rows[_TARGETS]])
        self._target_weights = target_weights / target_weights.sum()
        self._is_picked = np.zeros(len(rows), bool)
        self.worths = self._appraise()

    def pick_best(self) -> int:
        """Take the worthiest candidate, and return its row of the pool."""
        best = int(self.worths.argmax())
        self._is_picked[best] = True
        self._posterior.count_as_measured(best)
        self.worths = self._appraise()
        return int(self._rows[best])

    def _appraise(self) -> np.ndarray:
        gains = self._regime_importance * self._posterior.gains(self._target_weights)
        return np.where(self._is_picked, _ALREADY_PICKED, gains / self._cost)


def most_informative(
    fits: Mapping[int, SmoothFit],
    pool: Pool,
    *,
    pending: Description,
    count: int,
    rng: np.random.Generator,
) -> list[int]:
    """Up to `count` open rows of the pool, from the regimes that have a trend.

    The `pending` shapes are being measured already, and so count as known.
    """
    shortlists = []
    for regime, smooth in fits.items():
        in_regime = pool.shapes.regimes == regime
        open_rows = np.flatnonzero(in_regime & pool.is_open)
        if len(open_rows) and smooth.trend_fit.amplitude:
            # Important shapes are the likelier to be among the candidates and the targets.
            draws = rng.exponential(size=len(open_rows)) / pool.importance[open_rows]
            rows = open_rows[np.argsort(draws)][:_MOST_CANDIDATES]
            posterior = Posterior(smooth, pool.shapes[rows], pending[pending.regimes == regime])
            shortlists.append(_Shortlist(pool, rows, posterior, pool.importance[in_regime].sum()))
    return _pick_greedily(shortlists, count)


def _pick_greedily(shortlists: list[_Shortlist], count: int) -> list[int]:
    available = sum(len(shortlist.worths) for shortlist in shortlists)
    chosen = []
    for _ in range(min(count, available)):
        worthiest = max(shortlists, key=lambda shortlist: shortlist.worths.max())
        chosen.append(worthiest.pick_best())
    return chosen
