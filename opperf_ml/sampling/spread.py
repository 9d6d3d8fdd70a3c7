"""The `spread` strategy, which needs no latencies.

It first covers the edges of the range, so that no shape lies beyond all measurements. It then
clusters the candidates by their features with k-means, and takes the middle of each cluster that no
measured shape stands for yet.
"""

import warnings

import numpy as np

from opperf_ml.bundle.trend import distances
from opperf_ml.core.constants import assumed, fitted
from opperf_ml.features import Description
from opperf_ml.sampling.candidates import Pool
from opperf_ml.sampling.history import one_thread
from opperf_ml.sampling.strategy import Strategy

_EDGE_SHARE = fitted(
    0.15,
    "The share of a budget that may go to the edges of the range, chosen while the method was "
    "developed on the public tables.",
)
_REGIME_SEPARATION = assumed(
    3.0,
    "Regimes are set three standard deviations of a feature apart, so clusters seldom mix them.",
)
_LEAST_SPREAD = 0.1  # A feature that varies less is not stretched further.
_MOST_AT_ONCE = 1000
_ROUND_GROWTH = 0.3
_LEAST_ROUND = 16


class SpreadStrategy(Strategy):
    """Spreads the shapes evenly over the space of their features."""

    def choose(self, most: int) -> list[int]:
        with one_thread():
            pool = self.candidates.pool()
            count = min(most, self.round_size(first_round=self.budget))
            return pool.places[self.spread_out(pool, count)].tolist()

    def round_size(self, first_round: int) -> int:
        """How many shapes to take now: the rest of the first round, or else a growing number."""
        taken = self.history.taken_count
        if taken < first_round:
            return first_round - taken
        return max(_LEAST_ROUND, round(_ROUND_GROWTH * taken))

    def spread_out(self, pool: Pool, count: int) -> list[int]:
        """Up to `count` open rows of the pool: its edges, and then the middles of clusters."""
        count = min(count, _MOST_AT_ONCE)
        affordable_edges = _edges(pool)[: int(_EDGE_SHARE * self.budget)]
        edges = [row for row in affordable_edges if pool.is_open[row]][:count]
        if len(edges) == count:
            return edges

        taken = self.history.describe([*self.history.measured, *self.history.pending])
        points, taken_points = np.split(_standardise(pool.shapes + taken), [len(pool.shapes)])
        centres = _neediest_centres(
            points,
            weights=pool.importance / np.sqrt(pool.cost),
            taken=np.vstack([taken_points, points[edges]]),
            count=count - len(edges),
            seed=self.seed,
        )
        is_open = pool.is_open.copy()
        is_open[edges] = False
        middles = _nearest_open_rows(centres, points, is_open)
        # In random order, so that a run that is cut short is still spread out.
        return edges + np.random.default_rng(self.seed).permutation(middles).tolist()


def _edges(pool: Pool) -> list[int]:
    """A few cheap rows that together reach each field's least and greatest value in each regime."""
    chosen = []
    for regime in np.unique(pool.shapes.regimes):
        rows = np.flatnonzero(pool.shapes.regimes == regime)
        codes = pool.shapes.codes[rows]
        # A column for each extreme that no chosen row has reached.
        reaches = np.hstack([codes == codes.min(axis=0), codes == codes.max(axis=0)])
        while reaches.any():
            # The row that reaches most of them, and of several the cheapest.
            best = np.lexsort((pool.cost[rows], -reaches.sum(axis=1)))[0]
            chosen.append(int(rows[best]))
            reaches = reaches[:, ~reaches[best]]
    return chosen


def _standardise(shapes: Description) -> np.ndarray:
    """Each shape as a point: its standardised features, and a column for each regime."""
    features = shapes.features.astype(np.float64)
    scaled = (features - features.mean(axis=0)) / np.maximum(features.std(axis=0), _LEAST_SPREAD)
    is_in_regime = shapes.regimes[:, None] == np.unique(shapes.regimes)
    return np.column_stack([scaled, np.where(is_in_regime, _REGIME_SEPARATION, 0.0)])


def _neediest_centres(
    points: np.ndarray, *, weights: np.ndarray, taken: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """The centres of the `count` clusters that weigh most and lie farthest from a taken point."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    clusters = min(count + len(taken), len(points))
    k_means = KMeans(clusters, n_init=1, max_iter=12, random_state=seed)
    with warnings.catch_warnings():
        # Distinct shapes may share their features, which leaves fewer clusters than were asked for.
        warnings.simplefilter("ignore", ConvergenceWarning)
        k_means.fit(points, sample_weight=weights)
    centres = k_means.cluster_centers_
    need = np.bincount(k_means.labels_, weights, clusters)
    if len(taken):
        need *= distances(centres, taken).min(axis=1) ** 2
    return centres[np.argsort(-need, kind="stable")[:count]]


def _nearest_open_rows(centres: np.ndarray, points: np.ndarray, is_open: np.ndarray) -> list[int]:
    """For each centre in turn, the nearest open point that no earlier centre has got."""
    gaps = distances(centres, points)
    gaps[:, ~is_open] = np.inf
    chosen = []
    for gaps_to_centre in gaps[: is_open.sum()]:
        nearest = int(gaps_to_centre.argmin())
        chosen.append(nearest)
        gaps[:, nearest] = np.inf
    return chosen
