"""Choosing without any latencies: cover the edges of the range, then spread out by k-means in feature space."""

import warnings

import numpy as np

from opperf_ml.bundle.trend import distances
from opperf_ml.features import Description

_REGIME_SEPARATION = 3.0  # In standard deviations of a feature.


def standardise(shapes: Description) -> np.ndarray:
    features = shapes.features.astype(np.float64)
    scaled = (features - features.mean(axis=0)) / np.maximum(features.std(axis=0), 0.1)
    return np.column_stack(
        [scaled, _REGIME_SEPARATION * (shapes.regimes[:, None] == np.unique(shapes.regimes))]
    )


def edges(shapes: Description, cost: np.ndarray) -> list[int]:
    """A few cheap shapes that between them reach each field's least and greatest value in each regime."""
    chosen = []
    for regime in np.unique(shapes.regimes):
        rows = np.flatnonzero(shapes.regimes == regime)
        codes = shapes.codes[rows]
        reaches = np.hstack([codes == codes.min(axis=0), codes == codes.max(axis=0)])
        while reaches.any():
            best = np.lexsort((cost[rows], -reaches.sum(axis=1)))[0]
            chosen.append(int(rows[best]))
            reaches = reaches[:, ~reaches[best]]
    return chosen


def spread(
    points: np.ndarray,
    weights: np.ndarray,
    taken: np.ndarray,
    allowed: np.ndarray,
    count: int,
    seed: int,
) -> list[int]:
    """`count` rows of `points`, each the middle of a cluster that none of the `taken` points stands for."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    clusters = min(count + len(taken), len(points))
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore", ConvergenceWarning
        )  # Distinct shapes may share their features.
        fit = KMeans(clusters, n_init=1, max_iter=12, random_state=seed).fit(
            points, sample_weight=weights
        )
    centres = fit.cluster_centers_
    need = np.bincount(fit.labels_, weights, clusters)
    need *= distances(centres, taken).min(axis=1) ** 2 if len(taken) else 1
    gaps = distances(centres[np.argsort(-need, kind="stable")[:count]], points)
    gaps[:, ~allowed] = np.inf
    chosen = []
    for row in gaps[: allowed.sum()]:
        chosen.append(int(row.argmin()))
        gaps[:, chosen[-1]] = np.inf
    # In random order, so that a run that is cut short is still spread out.
    return np.random.default_rng(seed).permutation(chosen).tolist()
