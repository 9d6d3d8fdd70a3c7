"""Conformal intervals from out-of-fold errors, normalised by a fitted scale that depends on the shape."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from opperf_ml.bundle.calibration import LEVELS, NEAR, Calibration, laplace_quantiles
from opperf_ml.bundle.trend import Trend, distances

THINNESS = 0.3  # Prior for the exponent of the distance to the nearest measurement.
_LEAST_ROWS_FOR_SLOPES = 15
_PENALTIES = (10.0, 30.0, 100.0, 300.0, 1000.0)
_GAINS = (1.0, 1.15, 1.3)
_OWN_QUANTILE_ROWS = 150
_SKEW_ROWS = 300  # With this many rows, half of the errors' skew is believed.
_LEAST_SCALE = 0.002
_SAME_POINT = 1e-4  # Centres are kept in single precision.
_NEAREST_SHARE = 0.25  # Of the rows: those nearest to another fold, whose scale is the least that any shape gets.

Key = TypeVar("Key")


class RegimeErrors(NamedTuple):
    inputs: np.ndarray
    trend: Trend
    folds: np.ndarray
    errors: np.ndarray  # log(measured / predicted), out of fold
    judged: np.ndarray | slice = slice(None)  # The rows whose errors count.


def calibrate(regimes: Mapping[Key, RegimeErrors]) -> dict[Key, tuple[Calibration, np.ndarray]]:
    """Each regime's calibration, and its judged rows' scales, each fitted without that row's own error."""
    errors = {number: each.errors[each.judged] for number, each in regimes.items()}
    typical = float(np.abs(np.concatenate(list(errors.values()))).mean())
    scaled = {number: _fit_scale(each, typical) for number, each in regimes.items()}
    scores = {number: errors[number] / scales for number, (_, scales) in scaled.items()}
    pooled = np.concatenate(list(scores.values()))
    found = {}
    for number, (calibration, scales) in scaled.items():
        quantiles = _conformal_quantiles(
            scores[number] if len(scales) >= _OWN_QUANTILE_ROWS else pooled
        )
        found[number] = dataclasses.replace(calibration, quantiles=quantiles), scales
    return found


def _fit_scale(regime: RegimeErrors, typical: float) -> tuple[Calibration, np.ndarray]:
    sizes, (rows, inputs) = np.abs(regime.errors[regime.judged]), regime.inputs[regime.judged].shape
    if rows < _LEAST_ROWS_FOR_SLOPES:
        # A roofline fitted to a handful of rows can be far off between them, whatever those rows say.
        scale = (sizes.sum() + 3 * max(typical, 0.15)) / (rows + 3)
        return Calibration.assumed(inputs, scale), np.full(rows, scale)
    gaps = _distance_to_other_folds(regime)[regime.judged]
    least_distance = float(np.quantile(gaps, _NEAREST_SHARE))
    thin = np.log(NEAR + np.maximum(gaps, least_distance))
    target = np.log(sizes + 0.15 * np.median(sizes) + 1e-4) - THINNESS * thin
    raw = np.column_stack([regime.inputs[regime.judged], thin]).astype(np.float64)
    origin, spread = raw.mean(axis=0), np.maximum(raw.std(axis=0), 0.1)
    spread[-1] /= 2  # Thinness is known to matter, so it is penalised less.
    slopes, left_out = min(
        (_ridge((raw - origin) / spread, target, penalty) for penalty in _PENALTIES),
        key=lambda fit: np.square(fit[1] - target).mean(),
    )
    slopes /= spread
    thinness = float(np.clip(THINNESS + slopes[-1], 0, 1))
    by_shape = raw[:, :-1] @ slopes[:-1]
    shape_left_out = left_out - target.mean() + origin @ slopes - slopes[-1] * thin
    shape_left_out = np.clip(shape_left_out, by_shape.min(), by_shape.max())

    def laplace_loss(gain: float) -> float:
        log_scales = gain * shape_left_out + thinness * thin
        return log_scales.mean() + np.log((sizes / np.exp(log_scales)).mean() + 1e-300)

    gain = min(
        _GAINS, key=laplace_loss
    )  # The penalty and the offset in the target both flatten the slopes.
    slopes, by_shape, scales = (
        gain * slopes,
        gain * by_shape,
        np.exp(gain * shape_left_out + thinness * thin),
    )
    level = float(np.log(max((sizes / scales).mean(), _LEAST_SCALE / np.median(scales))))
    least, most = level + float(by_shape.min()), level + float(by_shape.max())
    calibration = Calibration(
        slopes[:-1], level, least, most, thinness, laplace_quantiles(), least_distance
    )
    return calibration, scales * np.exp(level)


def _ridge(
    standard: np.ndarray, target: np.ndarray, penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """The slopes, and each row's leave-one-out prediction."""
    solver = np.linalg.solve(
        standard.T @ standard + penalty * np.eye(standard.shape[1]), standard.T
    )
    slopes = solver @ (target - target.mean())
    leverage = np.einsum("ij,ji->i", standard, solver) + 1 / len(target)
    return slopes, target - (target - target.mean() - standard @ slopes) / (1 - leverage)


def _distance_to_other_folds(regime: RegimeErrors) -> np.ndarray:
    """How thin the data was around each row when it was predicted."""
    if not len(regime.trend.centres):
        return np.zeros(len(regime.inputs))
    gaps = distances(regime.trend.points(regime.inputs), regime.trend.centres.astype(np.float64))
    if gaps.shape[0] == gaps.shape[1]:
        gaps[regime.folds[:, None] == regime.folds] = np.inf
    else:  # The centres are a subset or hold borrowed rows, which another fold would have chosen just as densely.
        gaps[gaps < _SAME_POINT] = np.inf
    return np.minimum(gaps.min(axis=1), 10.0)


def _conformal_quantiles(scores: np.ndarray) -> np.ndarray:
    """Quantiles of the scores at LEVELS, at rank (n + 1) x level. The median is pinned to the prediction."""
    count, tails = len(scores), laplace_quantiles()
    sizes = np.quantile(np.abs(scores), np.abs(2 * LEVELS - 1), method="weibull")
    signed = np.quantile(scores - np.median(scores), LEVELS, method="weibull")
    skew = count / (count + _SKEW_ROWS)
    quantiles = skew * signed + (1 - skew) * np.sign(LEVELS - 0.5) * sizes
    # No sample says what lies beyond its own extremes.
    beyond = np.abs(2 * LEVELS - 1) > count / (count + 1)
    quantiles = np.where(beyond & (np.abs(tails) > np.abs(quantiles)), tails, quantiles)
    quantiles[len(LEVELS) // 2] = 0
    return np.sort(quantiles)
