"""Fit a Gaussian process to the roofline's log residual.

Each input has its own length scale, the noise varies with the shape, and outliers are down-weighted as under a
Student-t likelihood.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize

from opperf_ml.model.trend import DIMENSIONS, MOST_CENTRES, Trend, distances, eighth_power, similarity

PRIOR_SCALE = 0.05  # Of a standardised input.
PRIOR_WIDTH = 0.8
NOISE_SLOPE_WIDTH = 0.05
_DEGREES_OF_FREEDOM = 4
_MOST_TUNING_ROWS = 512
_MOST_CENTRE_CANDIDATES = 4000
_LEAST_NOISE = 1e-5  # A variance. It also keeps the weights small enough for single precision.


class FittedTrend(NamedTuple):
    trend: Trend
    left_out: np.ndarray  # Each row's prediction from the other rows.
    amplitude: float  # Prior variance.
    noise: np.ndarray  # Each row's noise variance.


def fit_trend(inputs: np.ndarray, residuals: np.ndarray, noisy_columns: list[int]) -> FittedTrend:
    """`noisy_columns` are the inputs that are expected to say how noisy a row is."""
    origin, spread = inputs.mean(axis=0, dtype=np.float64), inputs.std(axis=0, dtype=np.float64)
    columns = np.flatnonzero(spread > 1e-3)
    if not len(columns):
        return FittedTrend(Trend.none(), np.zeros(len(inputs)), 0.0, np.full(len(inputs), _LEAST_NOISE))
    spread = np.maximum(spread[columns], 0.1)
    standard = (inputs - origin)[:, columns] / spread
    slope_widths = np.where(np.isin(columns, noisy_columns), 0.5, NOISE_SLOPE_WIDTH)
    order = np.random.default_rng(0).permutation(len(inputs))
    tuning = order[:_MOST_TUNING_ROWS]

    fixed_share = inputs[:, -1].astype(np.float64)
    inflation, logs = np.ones(len(inputs)), None
    for iterations in (25, 12):  # The second round no longer bends to the outliers.
        evidence = _Evidence(standard[tuning], residuals[tuning], inflation[tuning], slope_widths, fixed_share[tuning])
        logs = evidence.maximise(logs, iterations)
        scales, amplitude, noise, swell = _unpack(logs, standard)
        envelope = np.exp(swell * fixed_share)
        axes = _principal_axes(standard * scales)
        points = standard * scales @ axes
        centres = points[_representatives(points, order)]
        basis = similarity(distances(points, centres))
        for _ in range(3):
            variance = noise * inflation + _LEAST_NOISE
            weights, leverage = _regress(basis, centres, amplitude, variance / envelope**2, residuals / envelope)
            misfit = residuals - envelope * (basis @ weights)
            inflation = (_DEGREES_OF_FREEDOM + (misfit**2 + leverage * variance) / noise) / (_DEGREES_OF_FREEDOM + 1)
    projection: np.ndarray = np.zeros((inputs.shape[1], DIMENSIONS))
    projection[columns] = (scales / spread)[:, None] * axes
    origin, projection, centres, weights = (each.astype(np.float32) for each in (origin, projection, centres, weights))
    trend = Trend(origin, projection, centres, weights, swell)
    return FittedTrend(trend, residuals - misfit / (1 - leverage), amplitude, noise + _LEAST_NOISE)


def invert(matrix: np.ndarray) -> tuple[np.ndarray, float]:
    """The inverse of a positive definite matrix, and half of its log determinant."""
    factor, _ = lapack.dpotrf(matrix, lower=1)
    half_log_determinant = np.log(np.diag(factor)).sum()
    lower, _ = lapack.dpotri(factor, lower=1)
    return lower + np.tril(lower, -1).T, half_log_determinant


def _principal_axes(points: np.ndarray) -> np.ndarray:
    """[columns, DIMENSIONS]. Many features are products of others, so their logarithms span few directions."""
    axes = np.linalg.eigh(points.T @ points)[1][:, ::-1][:, :DIMENSIONS]
    return np.pad(axes, ((0, 0), (0, DIMENSIONS - axes.shape[1])))


def _regress(
    basis: np.ndarray, centres: np.ndarray, amplitude: float, variance: np.ndarray, residuals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The centres' weights, and each row's leverage. Exact while every row is a centre."""
    if len(centres) == len(basis):
        inverse, _ = invert(amplitude * basis + np.diag(variance))
        return amplitude * inverse @ residuals, 1 - variance * np.diag(inverse)
    prior = (similarity(distances(centres, centres)) + 1e-6 * np.eye(len(centres))) / amplitude
    weighted = basis / variance[:, None]
    inverse, _ = invert(basis.T @ weighted + prior)
    leverage = np.clip(np.einsum("ij,ij->i", basis @ inverse, weighted), 0, 0.99)
    return inverse @ (weighted.T @ residuals), leverage


def _representatives(points: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Every row, or those that a pivoted Cholesky factorisation finds hardest to do without."""
    if len(points) <= MOST_CENTRES:
        return np.arange(len(points))
    pool = order[:_MOST_CENTRE_CANDIDATES]
    factor, unexplained, chosen = np.zeros((MOST_CENTRES, len(pool))), np.ones(len(pool)), []
    for step in range(MOST_CENTRES):
        pivot = int(unexplained.argmax())
        if unexplained[pivot] < 1e-6:
            break
        row = similarity(distances(points[pool[[pivot]]], points[pool]))[0]
        factor[step] = (row - factor[:step, pivot] @ factor[:step]) / np.sqrt(unexplained[pivot])
        unexplained -= factor[step] ** 2
        chosen.append(pivot)
    return pool[chosen]


def _unpack(logs: np.ndarray, standard: np.ndarray) -> tuple[np.ndarray, float, np.ndarray, float]:
    """Parameters are the log scales, the noise's slopes, the swell, the log amplitude and the log noise level."""
    log_scales, slopes = np.split(logs[:-3], 2)
    return (
        np.exp(log_scales),
        float(np.exp(2 * logs[-2])),
        np.exp(2 * np.clip(logs[-1] + standard @ slopes, -12, 1)),
        float(logs[-3]),
    )


class _Evidence:
    """The negative log marginal likelihood plus a prior, with its gradient."""

    def __init__(
        self,
        standard: np.ndarray,
        residuals: np.ndarray,
        inflation: np.ndarray,
        slope_widths: np.ndarray,
        fixed_share: np.ndarray,
    ) -> None:
        self.standard, self.residuals, self.inflation = standard, residuals, inflation
        self.fixed_share = fixed_share
        size, ones = max(float(residuals.std()), 0.01), np.ones(standard.shape[1])
        self.centre = np.concatenate([np.log(PRIOR_SCALE) * ones, 0 * ones, [0.0], np.log([size, size / 3])])
        self.widths = np.concatenate([PRIOR_WIDTH * ones, slope_widths, np.ones(3)])

    def maximise(self, start: np.ndarray | None, iterations: int) -> np.ndarray:
        # Searched in units of the prior's widths, which conditions the problem.
        first = np.zeros(len(self.centre)) if start is None else (start - self.centre) / self.widths
        options = {"maxiter": iterations, "ftol": 1e-4}
        found = minimize(self._loss, first, jac=True, method="L-BFGS-B", bounds=[(-5, 5)] * len(first), options=options)
        return self.centre + found.x * self.widths

    def _loss(self, steps: np.ndarray) -> tuple[float, np.ndarray]:
        scales, amplitude, noise, swell = _unpack(self.centre + steps * self.widths, self.standard)
        points, noise = self.standard * scales, noise * self.inflation
        distance = distances(points, points)
        reciprocal = 1 / (1 + distance)
        envelope = np.exp(swell * self.fixed_share)
        decay = amplitude * np.outer(envelope, envelope) * eighth_power(reciprocal)
        covariance = (1 + 8 * distance) * decay
        inverse, half_log_determinant = invert(covariance + np.diag(noise + _LEAST_NOISE))
        solved = inverse @ self.residuals
        pull = inverse - np.outer(solved, solved)
        by_distance = -56 * pull * decay * reciprocal
        by_scale = np.square(points).T @ by_distance.sum(axis=1) - (points * (by_distance @ points)).sum(axis=0)
        by_noise = np.diag(pull) * noise
        by_size = (pull * covariance).sum(axis=1)
        gradient = np.concatenate(
            [by_scale, self.standard.T @ by_noise, [by_size @ self.fixed_share, by_size.sum(), by_noise.sum()]]
        )
        loss = 0.5 * self.residuals @ solved + half_log_determinant + 0.5 * steps @ steps
        return loss, gradient * self.widths + steps
