"""Fit a Gaussian process to the roofline's log residual.

Each input has its own length scale, the noise varies with the shape, and outliers are down-weighted as under a
Student-t likelihood.

    Symbol                    Name here           Meaning
    x [rows, inputs]          standard            The inputs, standardised
    y [rows]                  residuals           log(measured / roofline)
    s [inputs]                scales              Inverse length scales
    d = |s (x - x')|          distance
    k(d) = (1 + 8d)/(1 + d)^8 similarity          A scale mixture of Matern 3/2 kernels
    a                         amplitude           The prior variance
    f                         fixed_share         The share of a shape's time that is launch cost
    e = exp(b f)              envelope            b is `envelope_slope`
    v = exp(2 (c + g . x))    noise               A row's noise variance; g is `noise_slopes`
    u                         inflation           The Student-t weight on an outlier's variance
    K = a e e' k(d) + u v I                       The covariance of y
    L = (y' K^-1 y + log|K|) / 2                  The negative log marginal likelihood
    K^-1 - K^-1 y y' K^-1     by_covariance       2 dL/dK. Each `by_z` is a derivative of L by z
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize

from opperf_ml.bundle.roofline import fixed_share_of
from opperf_ml.bundle.trend import (
    DECAY_POWER,
    MOST_CENTRES,
    Trend,
    distances,
    eighth_power,
    similarity,
)
from opperf_ml.compiled.vectors import DIMENSIONS
from opperf_ml.core.errors import DataError

PRIOR_SCALE = 0.05  # Of a standardised input.
PRIOR_WIDTH = 0.8
NOISE_SLOPE_WIDTH = 0.05
_DEGREES_OF_FREEDOM = 4
_MOST_TUNING_ROWS = 512
_MOST_CENTRE_CANDIDATES = 4000
_LEAST_NOISE = 1e-5  # A variance. It also keeps the weights small enough for single precision.
_LOG_NOISE_RANGE = (-12, 1)  # Of a standard deviation.
_KERNEL_SLOPE = -DECAY_POWER * (DECAY_POWER - 1)  # k'(d) / d is this over (1 + d)^9.
_JITTERS = (0.0, 1e-12, 1e-10, 1e-8, 1e-6, 1e-4)  # Shares of the diagonal.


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
        return FittedTrend(
            Trend.none(), np.zeros(len(inputs)), 0.0, np.full(len(inputs), _LEAST_NOISE)
        )
    spread = np.maximum(spread[columns], 0.1)
    standard = (inputs - origin)[:, columns] / spread
    slope_widths = np.where(np.isin(columns, noisy_columns), 0.5, NOISE_SLOPE_WIDTH)
    order = np.random.default_rng(0).permutation(len(inputs))
    tuning = order[:_MOST_TUNING_ROWS]

    fixed_share = fixed_share_of(inputs)
    inflation, logs = np.ones(len(inputs)), None
    for iterations in (25, 12):  # The second round no longer bends to the outliers.
        evidence = _Evidence(
            standard[tuning],
            residuals[tuning],
            inflation[tuning],
            slope_widths,
            fixed_share[tuning],
        )
        logs = evidence.maximise(logs, iterations)
        scales, amplitude, noise, envelope_slope = _unpack(logs, standard)
        envelope = np.exp(envelope_slope * fixed_share)
        axes = _principal_axes(standard * scales)
        points = standard * scales @ axes
        centres = points[_representatives(points, order)]
        basis = similarity(distances(points, centres))
        for _ in range(3):
            variance = noise * inflation + _LEAST_NOISE
            weights, leverage = _regress(
                basis, centres, amplitude, variance / envelope**2, residuals / envelope
            )
            misfit = residuals - envelope * (basis @ weights)
            inflation = (_DEGREES_OF_FREEDOM + (misfit**2 + leverage * variance) / noise) / (
                _DEGREES_OF_FREEDOM + 1
            )
    projection: np.ndarray = np.zeros((inputs.shape[1], DIMENSIONS))
    projection[columns] = (scales / spread)[:, None] * axes
    origin, projection, centres, weights = (
        each.astype(np.float32) for each in (origin, projection, centres, weights)
    )
    trend = Trend(origin, projection, centres, weights, envelope_slope)
    return FittedTrend(trend, residuals - misfit / (1 - leverage), amplitude, noise + _LEAST_NOISE)


def invert(matrix: np.ndarray) -> tuple[np.ndarray, float]:
    """The inverse of a positive definite matrix, and half of its log determinant.

    Near-duplicate shapes can leave it indefinite by rounding, which the least jitter that works repairs.
    """
    for jitter in _JITTERS if np.isfinite(matrix).all() else ():
        factor, failed = lapack.dpotrf(
            matrix + np.diag(jitter * np.diag(matrix)) if jitter else matrix, lower=1
        )
        if not failed:
            lower, failed = lapack.dpotri(factor, lower=1)
        if not failed:
            return lower + np.tril(lower, -1).T, np.log(np.diag(factor)).sum()
    raise DataError(
        "the trend cannot be fitted to these rows: their covariance is not positive definite"
    )


def _principal_axes(points: np.ndarray) -> np.ndarray:
    """[columns, DIMENSIONS]. Many features are products of others, so their logarithms span few directions."""
    axes = np.linalg.eigh(points.T @ points)[1][:, ::-1][:, :DIMENSIONS]
    return np.pad(axes, ((0, 0), (0, DIMENSIONS - axes.shape[1])))


def _regress(
    basis: np.ndarray,
    centres: np.ndarray,
    amplitude: float,
    variance: np.ndarray,
    residuals: np.ndarray,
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
    """(s, a, v, b), from log s, g, b, half of log a, and c."""
    *per_input, envelope_slope, log_deviation, log_noise = logs
    log_scales, noise_slopes = np.split(np.array(per_input), 2)
    noise = np.exp(2 * np.clip(log_noise + standard @ noise_slopes, *_LOG_NOISE_RANGE))
    return np.exp(log_scales), float(np.exp(2 * log_deviation)), noise, float(envelope_slope)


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
        self.centre = np.concatenate(
            [np.log(PRIOR_SCALE) * ones, 0 * ones, [0.0], np.log([size, size / 3])]
        )
        self.widths = np.concatenate([PRIOR_WIDTH * ones, slope_widths, np.ones(3)])

    def maximise(self, start: np.ndarray | None, iterations: int) -> np.ndarray:
        # Searched in units of the prior's widths, which conditions the problem.
        first = np.zeros(len(self.centre)) if start is None else (start - self.centre) / self.widths
        options = {"maxiter": iterations, "ftol": 1e-4}
        found = minimize(
            self._loss,
            first,
            jac=True,
            method="L-BFGS-B",
            bounds=[(-5, 5)] * len(first),
            options=options,
        )
        return self.centre + found.x * self.widths

    def _loss(self, steps: np.ndarray) -> tuple[float, np.ndarray]:
        scales, amplitude, noise, envelope_slope = _unpack(
            self.centre + steps * self.widths, self.standard
        )
        points, noise = self.standard * scales, noise * self.inflation
        distance = distances(points, points)
        reciprocal = 1 / (1 + distance)
        envelope = np.exp(envelope_slope * self.fixed_share)
        decay = amplitude * np.outer(envelope, envelope) * eighth_power(reciprocal)
        covariance = (1 + DECAY_POWER * distance) * decay
        inverse, half_log_determinant = invert(covariance + np.diag(noise + _LEAST_NOISE))
        solved = inverse @ self.residuals
        by_covariance = inverse - np.outer(solved, solved)
        by_distance = _KERNEL_SLOPE * by_covariance * decay * reciprocal
        by_scale = np.square(points).T @ by_distance.sum(axis=1) - (
            points * (by_distance @ points)
        ).sum(axis=0)
        by_noise = np.diag(by_covariance) * noise
        by_size = (by_covariance * covariance).sum(axis=1)
        gradient = np.concatenate(
            [
                by_scale,
                self.standard.T @ by_noise,
                [by_size @ self.fixed_share, by_size.sum(), by_noise.sum()],
            ]
        )
        loss = 0.5 * self.residuals @ solved + half_log_determinant + 0.5 * steps @ steps
        return loss, gradient * self.widths + steps
