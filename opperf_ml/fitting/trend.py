"""Fitting the trend: a Gaussian process on what the roofline gets wrong, in logarithms.

A roofline misses in ways that change smoothly with the shape, so measured neighbours can correct
it. Each input has its own length scale, the noise varies with the shape, and outliers are
down-weighted as under a Student-t likelihood. The result is a weighted sum of kernels around a
bounded number of rows, the centres. `gaussian_process` defines the symbols.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opperf_ml.bundle.roofline import fixed_share_of
from opperf_ml.bundle.trend import MOST_CENTRES, Trend, distances, similarity
from opperf_ml.compiled.vectors import DIMENSIONS
from opperf_ml.core.constants import assumed, fitted
from opperf_ml.fitting.gaussian_process import (
    LEAST_NOISE,
    Covariance,
    Evidence,
    Observations,
    invert,
)

NOISE_SLOPE_WIDTH = fitted(
    0.05,
    "The prior's width on how far an ordinary input changes the log noise, chosen while the "
    "method was developed on the public tables.",
)
NOISY_INPUT_SLOPE_WIDTH = fitted(
    0.5,
    "The prior's width on how far an input that is known to predict scatter changes the log "
    "noise, chosen while the method was developed on the public tables.",
)
_DEGREES_OF_FREEDOM = assumed(
    4, "Four degrees of freedom are the customary choice for robust Student-t regression."
)
LEAST_SPREAD = assumed(
    0.1,
    "An input whose logarithm varies by less than 0.1 is not stretched further when it is "
    "standardised, so that tiny differences stay tiny.",
)
_CONSTANT_SPREAD = 1e-3  # An input that varies less than this is left out.
# The search's iterations in each round. The second round no longer bends to the outliers.
_ITERATIONS_BY_ROUND = (25, 12)
_REWEIGHTINGS = 3
_MOST_TUNING_ROWS = 512
_MOST_CENTRE_CANDIDATES = 4000
_MOST_LEVERAGE = 0.99
_NEGLIGIBLE_VARIANCE = 1e-6  # As a share of the amplitude.


class FittedTrend(NamedTuple):
    """A trend, and what the trees and the adaptive sampler need to know of its fit."""

    trend: Trend
    left_out: np.ndarray  # Each row's prediction from the other rows.
    amplitude: float  # The prior variance.
    noise: np.ndarray  # Each row's noise variance.

    @classmethod
    def none(cls, rows: int, noise: float = 0.0) -> "FittedTrend":
        """A trend that corrects nothing."""
        return cls(Trend.none(), np.zeros(rows), amplitude=0.0, noise=np.full(rows, noise))


class _Scaling(NamedTuple):
    """How inputs are standardised."""

    origin: np.ndarray  # Of every input.
    columns: np.ndarray  # The inputs that vary.
    spread: np.ndarray  # Of those.

    @classmethod
    def of(cls, inputs: np.ndarray) -> "_Scaling":
        origin = inputs.mean(axis=0, dtype=np.float64)
        spread = inputs.std(axis=0, dtype=np.float64)
        columns = np.flatnonzero(spread > _CONSTANT_SPREAD)
        return cls(origin, columns, np.maximum(spread[columns], LEAST_SPREAD))

    def standardise(self, inputs: np.ndarray) -> np.ndarray:
        return (inputs - self.origin)[:, self.columns] / self.spread


class _Kernels(NamedTuple):
    """Where the kernels stand."""

    axes: np.ndarray  # [columns, DIMENSIONS]: the space that distances are taken in
    centres: np.ndarray  # [centres, DIMENSIONS]
    basis: np.ndarray  # [rows, centres]: each kernel's value at each row


class _Posterior(NamedTuple):
    weights: np.ndarray  # Of the centres.
    left_out: np.ndarray  # Each row's prediction from the other rows.
    inflation: np.ndarray


def fit_trend(inputs: np.ndarray, residuals: np.ndarray, noisy_columns: list[int]) -> FittedTrend:
    """Fit a trend. `noisy_columns` are the inputs that are expected to say how noisy a row is."""
    scaling = _Scaling.of(inputs)
    if not len(scaling.columns):
        return FittedTrend.none(len(inputs), noise=LEAST_NOISE)
    rows = Observations(
        standard=scaling.standardise(inputs),
        residuals=residuals,
        fixed_share=fixed_share_of(inputs),
        inflation=np.ones(len(inputs)),
    )
    noise_slope_widths = np.where(
        np.isin(scaling.columns, noisy_columns), NOISY_INPUT_SLOPE_WIDTH, NOISE_SLOPE_WIDTH
    )
    shuffled = np.random.default_rng(0).permutation(len(inputs))

    logs = None
    for iterations in _ITERATIONS_BY_ROUND:
        evidence = Evidence(rows[shuffled[:_MOST_TUNING_ROWS]], noise_slope_widths)
        logs = evidence.maximise(logs, iterations)
        covariance = Covariance.from_logs(logs, rows)
        kernels = _place_kernels(rows.standard * covariance.scales, shuffled)
        posterior = _robust_posterior(rows, covariance, kernels)
        rows = replace(rows, inflation=posterior.inflation)

    return FittedTrend(
        trend=_as_stored(scaling, covariance, kernels, posterior.weights),
        left_out=posterior.left_out,
        amplitude=covariance.amplitude,
        noise=covariance.noise + LEAST_NOISE,
    )


def _place_kernels(scaled: np.ndarray, shuffled: np.ndarray) -> _Kernels:
    axes = _principal_axes(scaled)
    points = scaled @ axes
    centres = points[_rows_for_centres(points, shuffled)]
    return _Kernels(axes, centres, basis=similarity(distances(points, centres)))


def _principal_axes(points: np.ndarray) -> np.ndarray:
    """The directions in which the points spread most, as [columns, DIMENSIONS].

    Many features are products of others, so their logarithms span few directions.
    """
    _, narrowest_first = np.linalg.eigh(points.T @ points)
    axes = narrowest_first[:, ::-1][:, :DIMENSIONS]
    return np.pad(axes, ((0, 0), (0, DIMENSIONS - axes.shape[1])))


def _rows_for_centres(points: np.ndarray, shuffled: np.ndarray) -> np.ndarray:
    """Every row, or those that a pivoted Cholesky factorisation finds hardest to do without."""
    if len(points) <= MOST_CENTRES:
        return np.arange(len(points))
    pool = shuffled[:_MOST_CENTRE_CANDIDATES]
    factor = np.zeros((MOST_CENTRES, len(pool)))
    unexplained = np.ones(len(pool))  # Each row's variance, given the centres so far.
    pivots = []
    for step in range(MOST_CENTRES):
        pivot = int(unexplained.argmax())
        if unexplained[pivot] < _NEGLIGIBLE_VARIANCE:
            break
        (to_pivot,) = similarity(distances(points[pool[[pivot]]], points[pool]))
        explained = factor[:step, pivot] @ factor[:step]
        factor[step] = (to_pivot - explained) / np.sqrt(unexplained[pivot])
        unexplained -= factor[step] ** 2
        pivots.append(pivot)
    return pool[pivots]


def _robust_posterior(rows: Observations, covariance: Covariance, kernels: _Kernels) -> _Posterior:
    """Fit the weights several times, each time inflating the noise of the rows that fit badly."""
    envelope = covariance.envelope
    inflation = rows.inflation
    for _ in range(_REWEIGHTINGS):
        variance = covariance.noise * inflation + LEAST_NOISE
        weights, leverage = _regress(
            kernels,
            covariance.amplitude,
            variance=variance / envelope**2,
            targets=rows.residuals / envelope,
        )
        misfit = rows.residuals - envelope * (kernels.basis @ weights)
        surprise = (misfit**2 + leverage * variance) / covariance.noise
        inflation = (_DEGREES_OF_FREEDOM + surprise) / (_DEGREES_OF_FREEDOM + 1)
    left_out = rows.residuals - misfit / (1 - leverage)
    return _Posterior(weights, left_out, inflation)


def _regress(
    kernels: _Kernels, amplitude: float, *, variance: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The centres' weights, and each row's leverage: its share in its own prediction.

    This is the exact process while every row is a centre, and a subset of regressors beyond that.
    """
    _, centres, basis = kernels
    if len(centres) == len(basis):
        inverse, _ = invert(amplitude * basis + np.diag(variance))
        return amplitude * inverse @ targets, 1 - variance * np.diag(inverse)
    jitter = _NEGLIGIBLE_VARIANCE * np.eye(len(centres))
    prior_precision = (similarity(distances(centres, centres)) + jitter) / amplitude
    weighted = basis / variance[:, None]
    inverse, _ = invert(basis.T @ weighted + prior_precision)
    leverage = np.clip(np.einsum("ij,ij->i", basis @ inverse, weighted), 0, _MOST_LEVERAGE)
    return inverse @ (weighted.T @ targets), leverage


def _as_stored(
    scaling: _Scaling, covariance: Covariance, kernels: _Kernels, weights: np.ndarray
) -> Trend:
    """The trend in single precision, with one matrix that standardises, scales and projects."""
    projection = np.zeros((len(scaling.origin), DIMENSIONS))
    projection[scaling.columns] = (covariance.scales / scaling.spread)[:, None] * kernels.axes
    return Trend(
        origin=scaling.origin.astype(np.float32),
        projection=projection.astype(np.float32),
        centres=kernels.centres.astype(np.float32),
        weights=weights.astype(np.float32),
        envelope_slope=covariance.envelope_slope,
    )
