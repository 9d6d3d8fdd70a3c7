"""The Gaussian process behind the trend: its covariance, and how well that explains the rows.

    Symbol                    Name here        Meaning
    x [rows, inputs]          standard         The inputs, standardised
    y [rows]                  residuals        log(measured / roofline)
    s [inputs]                scales           Inverse length scales
    d = |s (x - x')|          distance
    k(d) = (1 + 8d)/(1 + d)^8 similarity       A scale mixture of Matern 3/2 kernels
    a                         amplitude        The prior variance
    f                         fixed_share      The share of a shape's time that is launch cost
    e = exp(b f)              envelope         b is `envelope_slope`
    v = exp(2 (c + g . x))    noise            A row's noise variance; g is `noise_slopes`
    u                         inflation        The Student-t weight on an outlier's variance
    K = a e e' k(d) + u v I                    The covariance of y
    L = (y' K^-1 y + log|K|) / 2               The negative log marginal likelihood
    K^-1 - K^-1 y y' K^-1     by_covariance    2 dL/dK. Each `by_z` is a derivative of L by z

The parameters are fitted as one vector, `logs`, which holds log s, g, b, half of log a, and c.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize

from opperf_ml.bundle.trend import DECAY_POWER, distances, eighth_power
from opperf_ml.core.constants import assumed, fitted
from opperf_ml.core.errors import DataError

PRIOR_SCALE = fitted(
    0.05,
    "The trend's prior inverse length scale for a standardised input, chosen while the method was "
    "developed on the public tables.",
)
PRIOR_SCALE_WIDTH = fitted(
    0.8,
    "The prior's width on the logarithm of a length scale, chosen while the method was developed "
    "on the public tables.",
)
_SIGNAL_TO_NOISE = assumed(
    3, "Before fitting, the noise is taken to be a third of the scatter of the residuals."
)
_LEAST_SCATTER = assumed(0.01, "No roofline is expected to explain real timings to within 1%.")
LEAST_NOISE = assumed(
    1e-5,
    "This variance, a scatter of 0.3%, is added to every row's noise, which also keeps the "
    "trend's weights small enough for single precision.",
)
_LOG_NOISE_RANGE = (-12, 1)  # Of a standard deviation.
_MOST_PRIOR_WIDTHS = 5  # How far the search may go from the prior.
_KERNEL_SLOPE = -DECAY_POWER * (DECAY_POWER - 1)  # k'(d) / d is this over (1 + d)^9.
_JITTERS = (0.0, 1e-12, 1e-10, 1e-8, 1e-6, 1e-4)  # Shares of the diagonal.


@dataclass(frozen=True)
class Observations:
    """The rows that the process is fitted to. The module's table defines each array."""

    standard: np.ndarray
    residuals: np.ndarray
    fixed_share: np.ndarray
    inflation: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Observations":
        return Observations(
            standard=self.standard[rows],
            residuals=self.residuals[rows],
            fixed_share=self.fixed_share[rows],
            inflation=self.inflation[rows],
        )


class Covariance(NamedTuple):
    """The parameters of K, as they apply to one set of rows."""

    scales: np.ndarray
    amplitude: float
    envelope_slope: float
    envelope: np.ndarray
    noise: np.ndarray

    @classmethod
    def from_logs(cls, logs: np.ndarray, rows: Observations) -> "Covariance":
        *per_input, envelope_slope, log_deviation, noise_level = logs
        log_scales, noise_slopes = np.split(np.array(per_input), 2)
        log_noise = np.clip(noise_level + rows.standard @ noise_slopes, *_LOG_NOISE_RANGE)
        return cls(
            scales=np.exp(log_scales),
            amplitude=float(np.exp(2 * log_deviation)),
            envelope_slope=float(envelope_slope),
            envelope=np.exp(envelope_slope * rows.fixed_share),
            noise=np.exp(2 * log_noise),
        )


class Evidence:
    """How likely each choice of parameters makes the rows, with a Gaussian prior on the choice.

    The search moves in `steps`: distances from the prior's centre, in units of its widths. That
    conditions the problem.
    """

    def __init__(self, rows: Observations, noise_slope_widths: np.ndarray) -> None:
        self._rows = rows
        inputs = rows.standard.shape[1]
        scatter = max(float(rows.residuals.std()), _LEAST_SCATTER)
        log_scales = np.full(inputs, np.log(PRIOR_SCALE))
        noise_slopes = np.zeros(inputs)
        envelope_slope = 0.0
        scalars = [envelope_slope, *np.log([scatter, scatter / _SIGNAL_TO_NOISE])]
        self._centre = np.concatenate([log_scales, noise_slopes, scalars])
        self._widths = np.concatenate(
            [np.full(inputs, PRIOR_SCALE_WIDTH), noise_slope_widths, np.ones(len(scalars))]
        )

    def maximise(self, start: np.ndarray | None, iterations: int) -> np.ndarray:
        """The likeliest `logs` that are found from `start`, or else from the prior's centre."""
        if start is None:
            start = self._centre
        steps = (start - self._centre) / self._widths
        solution = minimize(
            self.loss_and_gradient,
            steps,
            jac=True,
            method="L-BFGS-B",
            bounds=[(-_MOST_PRIOR_WIDTHS, _MOST_PRIOR_WIDTHS)] * len(steps),
            options={"maxiter": iterations, "ftol": 1e-4},
        )
        return self._centre + solution.x * self._widths

    def loss_and_gradient(self, steps: np.ndarray) -> tuple[float, np.ndarray]:
        """L plus the prior's penalty, and the derivative of that sum by each step."""
        covariance = Covariance.from_logs(self._centre + steps * self._widths, self._rows)
        loss, gradient = _negative_log_likelihood(covariance, self._rows)
        return loss + 0.5 * steps @ steps, gradient * self._widths + steps


def _negative_log_likelihood(
    covariance: Covariance, rows: Observations
) -> tuple[float, np.ndarray]:
    """L, and its derivative by each of the `logs`."""
    points = rows.standard * covariance.scales
    distance = distances(points, points)
    reciprocal = 1 / (1 + distance)
    envelopes = np.outer(covariance.envelope, covariance.envelope)
    decay = covariance.amplitude * envelopes * eighth_power(reciprocal)
    signal = (1 + DECAY_POWER * distance) * decay
    noise = covariance.noise * rows.inflation
    loss, by_covariance = _loss_under(signal + np.diag(noise + LEAST_NOISE), rows.residuals)
    return loss, _gradient(
        rows,
        points,
        by_distance=_KERNEL_SLOPE * by_covariance * decay * reciprocal,
        by_size=(by_covariance * signal).sum(axis=1),
        by_noise=np.diag(by_covariance) * noise,
    )


def _loss_under(matrix: np.ndarray, residuals: np.ndarray) -> tuple[float, np.ndarray]:
    """L and 2 dL/dK, where `matrix` is K."""
    inverse, half_log_determinant = invert(matrix)
    solved = inverse @ residuals
    loss = 0.5 * residuals @ solved + half_log_determinant
    return loss, inverse - np.outer(solved, solved)


def _gradient(
    rows: Observations,
    points: np.ndarray,
    *,
    by_distance: np.ndarray,
    by_size: np.ndarray,
    by_noise: np.ndarray,
) -> np.ndarray:
    """The derivatives by the `logs`, from those by each distance and each row's size and noise."""
    # The sum over all pairs of by_distance x (point - other)^2, with the square multiplied out.
    squares = np.square(points).T @ by_distance.sum(axis=1)
    products = (points * (by_distance @ points)).sum(axis=0)
    by_scales = squares - products
    by_noise_slopes = rows.standard.T @ by_noise
    by_envelope_slope = by_size @ rows.fixed_share
    by_scalars = [by_envelope_slope, by_size.sum(), by_noise.sum()]
    return np.concatenate([by_scales, by_noise_slopes, by_scalars])


def invert(matrix: np.ndarray) -> tuple[np.ndarray, float]:
    """The inverse of a positive definite matrix, and half of its log determinant.

    Near-duplicate shapes can leave it indefinite by rounding. The least jitter on the diagonal
    that works repairs that.
    """
    if np.isfinite(matrix).all():
        for jitter in _JITTERS:
            jittered = matrix + np.diag(jitter * np.diag(matrix)) if jitter else matrix
            factor, failed = lapack.dpotrf(jittered, lower=1)
            if failed:
                continue
            lower, failed = lapack.dpotri(factor, lower=1)
            if not failed:
                return lower + np.tril(lower, -1).T, np.log(np.diag(factor)).sum()
    raise DataError(
        "the trend cannot be fitted to these rows: their covariance is not positive definite"
    )
