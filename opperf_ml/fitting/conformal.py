"""Conformal intervals from out-of-fold errors.

A model errs more on some shapes than on others, so we first fit a scale: the size of the error
that a shape should expect. Its logarithm is a ridge regression on the shape's inputs and on its
remoteness, which is the log distance to the nearest measurement. An error over its scale is a
score. The quantiles of the scores, times a new shape's scale, give that shape's interval.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from opperf_ml.bundle.calibration import LEVELS, NEAR, Calibration, laplace_quantiles
from opperf_ml.bundle.trend import Trend, distances
from opperf_ml.core.constants import assumed, fitted
from opperf_ml.fitting.trend import LEAST_SPREAD

THINNESS = fitted(
    0.3,
    "The prior for the power of the distance to the nearest measurement by which errors grow, "
    "chosen while the method was developed on the public tables.",
)
_PENALTIES = fitted(
    (10.0, 30.0, 100.0, 300.0, 1000.0),
    "The ridge penalties that are tried for an interval's scale, chosen while the method was "
    "developed on the public tables.",
)
_GAINS = fitted(
    (1.0, 1.15, 1.3),
    "The factors that are tried to undo the flattening of a scale's slopes, chosen while the "
    "method was developed on the public tables.",
)
_SIZE_OFFSET = fitted(
    0.15,
    "The share of the median error that is added to each error before its logarithm is taken, "
    "chosen while the method was developed on the public tables.",
)
_NEAREST_SHARE = fitted(
    0.25,
    "No shape counts as nearer to a measurement than this quantile of the rows' distances to "
    "other folds, chosen while the method was developed on the public tables.",
)
_LEAST_ROWS_FOR_SLOPES = assumed(
    15, "Fewer than 15 errors cannot show where a model errs more, so they give one scale."
)
_FEW_ROWS_ERROR = assumed(
    0.15,
    "A roofline that was fitted to a handful of rows can be off by 15% between them, whatever "
    "those rows say.",
)
_FEW_ROWS_PRIOR_WEIGHT = assumed(
    3, "The error that is expected of a model of a handful of rows counts as three of its own."
)
_OWN_QUANTILE_ROWS = assumed(
    150, "Fewer than 150 scores place a 5% tail badly, so all regimes' scores are pooled for them."
)
_SKEW_ROWS = assumed(300, "With 300 rows, half of the skew of the errors is believed.")
_LEAST_SCALE = assumed(0.002, "No timing is expected to repeat to better than 0.2%.")
_LEAST_SIZE = 1e-4  # Keeps the logarithm of an error finite.
_SAME_POINT = 1e-4  # Centres are kept in single precision.
_FARTHEST = 10.0

Key = TypeVar("Key")


class GroupErrors(NamedTuple):
    """One group's out-of-fold errors, and what their size may depend on."""

    inputs: np.ndarray
    trend: Trend  # It says how far apart two shapes are.
    folds: np.ndarray
    errors: np.ndarray  # log(measured / predicted)
    judged: np.ndarray | slice = slice(None)  # The rows whose errors count.


class Calibrated(NamedTuple):
    calibration: Calibration
    scales: np.ndarray  # Of the judged rows, each fitted without that row's own error.


class _Ridge(NamedTuple):
    slopes: np.ndarray
    left_out: np.ndarray  # Each row's prediction from the other rows.


class _LogScale(NamedTuple):
    """The log scale up to a constant: slopes . inputs + thinness x remoteness."""

    slopes: np.ndarray
    thinness: float
    by_shape: np.ndarray  # Each row's slopes . inputs.
    by_shape_left_out: np.ndarray  # The same, had the row been left out of the regression.

    def steepened(self, gain: float) -> "_LogScale":
        return _LogScale(
            slopes=gain * self.slopes,
            thinness=self.thinness,
            by_shape=gain * self.by_shape,
            by_shape_left_out=gain * self.by_shape_left_out,
        )

    def left_out(self, remoteness: np.ndarray) -> np.ndarray:
        return self.by_shape_left_out + self.thinness * remoteness


def calibrate(groups: Mapping[Key, GroupErrors]) -> dict[Key, Calibrated]:
    """Fit each group's scale, and find the quantiles of its scores."""
    errors = {key: group.errors[group.judged] for key, group in groups.items()}
    typical_error = float(np.abs(np.concatenate(list(errors.values()))).mean())
    scaled = {key: _fit_scale(group, typical_error) for key, group in groups.items()}
    scores = {key: errors[key] / scaled[key].scales for key in groups}
    pooled_scores = np.concatenate(list(scores.values()))
    calibrated = {}
    for key, (calibration, scales) in scaled.items():
        stands_alone = len(scales) >= _OWN_QUANTILE_ROWS
        quantiles = _conformal_quantiles(scores[key] if stands_alone else pooled_scores)
        calibrated[key] = Calibrated(replace(calibration, quantiles=quantiles), scales)
    return calibrated


def _fit_scale(group: GroupErrors, typical_error: float) -> Calibrated:
    """A calibration whose scale is fitted, and whose quantiles are still those of a Laplace."""
    sizes = np.abs(group.errors[group.judged])
    inputs = group.inputs[group.judged]
    if len(sizes) < _LEAST_ROWS_FOR_SLOPES:
        return _constant_scale(sizes, inputs.shape[1], typical_error)
    gaps = _distance_to_other_folds(group)[group.judged]
    least_distance = float(np.quantile(gaps, _NEAREST_SHARE))
    remoteness = np.log(NEAR + np.maximum(gaps, least_distance))
    log_scale = _steepen(_regress_log_size(sizes, inputs, remoteness), sizes, remoteness)

    # The level makes the mean size of a score 1.
    scales = np.exp(log_scale.left_out(remoteness))
    level = float(np.log(max((sizes / scales).mean(), _LEAST_SCALE / np.median(scales))))
    calibration = Calibration(
        slopes=log_scale.slopes,
        level=level,
        least=level + float(log_scale.by_shape.min()),
        most=level + float(log_scale.by_shape.max()),
        thinness=log_scale.thinness,
        quantiles=laplace_quantiles(),
        least_distance=least_distance,
    )
    return Calibrated(calibration, scales * np.exp(level))


def _constant_scale(sizes: np.ndarray, input_count: int, typical_error: float) -> Calibrated:
    """One scale for every shape: the mean error, drawn towards a cautious expectation."""
    expected = max(typical_error, _FEW_ROWS_ERROR)
    total = sizes.sum() + _FEW_ROWS_PRIOR_WEIGHT * expected
    scale = total / (len(sizes) + _FEW_ROWS_PRIOR_WEIGHT)
    return Calibrated(Calibration.assumed(input_count, scale), np.full(len(sizes), scale))


def _regress_log_size(sizes: np.ndarray, inputs: np.ndarray, remoteness: np.ndarray) -> _LogScale:
    """Regress the errors' log size on the inputs and the remoteness, which is the last column."""
    # The prior thinness is taken out first, so that the penalty draws towards it and not to 0.
    target = np.log(sizes + _SIZE_OFFSET * np.median(sizes) + _LEAST_SIZE) - THINNESS * remoteness
    columns = np.column_stack([inputs, remoteness]).astype(np.float64)
    origin = columns.mean(axis=0)
    spread = np.maximum(columns.std(axis=0), LEAST_SPREAD)
    spread[-1] /= 2  # Remoteness is known to matter, so it is penalised less.
    ridge = _best_ridge((columns - origin) / spread, target)

    slopes = ridge.slopes / spread
    remoteness_slope = slopes[-1]
    by_shape = columns[:, :-1] @ slopes[:-1]
    left_out = ridge.left_out - target.mean() + origin @ slopes - remoteness_slope * remoteness
    return _LogScale(
        slopes=slopes[:-1],
        thinness=float(np.clip(THINNESS + remoteness_slope, 0, 1)),
        by_shape=by_shape,
        by_shape_left_out=np.clip(left_out, by_shape.min(), by_shape.max()),
    )


def _best_ridge(standard: np.ndarray, target: np.ndarray) -> _Ridge:
    """The ridge regression whose penalty gives the least leave-one-out error."""
    fits = [_ridge(standard, target, penalty) for penalty in _PENALTIES]
    return min(fits, key=lambda fit: np.square(fit.left_out - target).mean())


def _ridge(standard: np.ndarray, target: np.ndarray, penalty: float) -> _Ridge:
    penalised_gram = standard.T @ standard + penalty * np.eye(standard.shape[1])
    solver = np.linalg.solve(penalised_gram, standard.T)
    centred = target - target.mean()
    slopes = solver @ centred
    leverage = np.einsum("ij,ji->i", standard, solver) + 1 / len(target)
    return _Ridge(slopes, left_out=target - (centred - standard @ slopes) / (1 - leverage))


def _steepen(log_scale: _LogScale, sizes: np.ndarray, remoteness: np.ndarray) -> _LogScale:
    """Apply the gain under which the errors are likeliest, as draws from a Laplace distribution.

    The penalty and the offset in the regression's target both flatten the slopes.
    """

    def laplace_loss(candidate: _LogScale) -> float:
        log_scales = candidate.left_out(remoteness)
        return log_scales.mean() + np.log((sizes / np.exp(log_scales)).mean() + 1e-300)

    return min(map(log_scale.steepened, _GAINS), key=laplace_loss)


def _distance_to_other_folds(group: GroupErrors) -> np.ndarray:
    """How far each row was from the nearest measurement, when it was predicted."""
    centres = group.trend.centres
    if not len(centres):
        return np.zeros(len(group.inputs))
    gaps = distances(group.trend.points(group.inputs), centres.astype(np.float64))
    if len(centres) == len(group.inputs):
        gaps[group.folds[:, None] == group.folds] = np.inf
    else:
        # The centres are a subset of the rows, or include borrowed ones. Another fold would have
        # chosen its centres just as densely, so only the row itself is passed over.
        gaps[gaps < _SAME_POINT] = np.inf
    return np.minimum(gaps.min(axis=1), _FARTHEST)


def _conformal_quantiles(scores: np.ndarray) -> np.ndarray:
    """The quantiles of the scores at LEVELS, each at rank (n + 1) x level.

    Few scores give symmetric quantiles, and many give their own skewed ones. The median is pinned
    to the prediction.
    """
    count = len(scores)
    coverage = np.abs(2 * LEVELS - 1)  # Of the central interval that ends at each level.
    sizes = np.quantile(np.abs(scores), coverage, method="weibull")
    skewed = np.quantile(scores - np.median(scores), LEVELS, method="weibull")
    belief = count / (count + _SKEW_ROWS)
    quantiles = belief * skewed + (1 - belief) * np.sign(LEVELS - 0.5) * sizes

    # No sample says what lies beyond its own extremes, so a Laplace's tails are the least there.
    tails = laplace_quantiles()
    is_beyond = coverage > count / (count + 1)
    quantiles = np.where(is_beyond & (np.abs(tails) > np.abs(quantiles)), tails, quantiles)
    quantiles[len(LEVELS) // 2] = 0
    return np.sort(quantiles)
