"""Fitting a roofline's coefficients to measured times.

`bundle.roofline` holds the formula. We fit the weight of each of its work terms, its fixed costs
and its cliff by least squares on log latency. The loss is robust, so that a wild row does not bend
it, and a weak prior settles whatever the rows leave open. The loss has several minima, so the
search starts from several places and keeps the best. `roofline_loss` holds the loss itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from opperf_ml.bundle.roofline import Roofline
from opperf_ml.core.constants import assumed, fitted
from opperf_ml.features import Description
from opperf_ml.fitting.roofline_loss import JointLoss, RooflineLoss, RooflinePrior
from opperf_ml.ops import Family

ROOFLINE_NOISE = fitted(
    0.04,
    "The log error beyond which a row counts linearly in a roofline's loss, chosen while the "
    "method was developed on the public tables.",
)
_STARTS = assumed(6, "Six starting points try each place of the cliff with and without host time.")
_JOINT_STARTS = assumed(4, "A joint roofline is refitted afterwards, so it needs fewer starts.")
_MOST_ROWS = 2000


class Measured(NamedTuple):
    """Shapes, and the time that each took."""

    shapes: Description
    latency_us: np.ndarray


def fit_roofline(
    family: Family, measured: Measured, prior: RooflinePrior, starts: int = _STARTS
) -> Roofline:
    """The roofline that explains the measurements best, of those found from `starts` places."""
    rng = np.random.default_rng(0)
    loss = _loss(family, measured, prior, rng)
    return loss.roofline(_minimise(loss, starts, rng))


def fit_jointly(
    family: Family, by_timing: Sequence[Measured], prior: RooflinePrior
) -> list[Roofline]:
    """One roofline for each timing method's measurements.

    They share the work terms' weights, and differ in level, fixed costs and the cliff's place.
    """
    rng = np.random.default_rng(0)
    loss = JointLoss([_loss(family, measured, prior, rng) for measured in by_timing])
    return loss.rooflines(_minimise(loss, _JOINT_STARTS, rng))


def _loss(
    family: Family, measured: Measured, prior: RooflinePrior, rng: np.random.Generator
) -> RooflineLoss:
    rows = rng.permutation(len(measured.shapes))[:_MOST_ROWS]
    # Features are logarithms, so this multiplies the noise by each feature that predicts scatter.
    noisy_columns = [family.features.index(name) for name in family.noisy]
    noise = ROOFLINE_NOISE * np.exp(measured.shapes.features[:, noisy_columns].sum(axis=1))
    return RooflineLoss(
        shapes=measured.shapes[rows],
        log_us=np.log(measured.latency_us[rows]),
        noise=noise[rows],
        prior=prior,
    )


def _minimise(loss: RooflineLoss | JointLoss, starts: int, rng: np.random.Generator) -> np.ndarray:
    """The best parameters that Levenberg-Marquardt reaches from any of the starting points."""
    solutions = [
        least_squares(
            loss.residuals,
            loss.starting_point(number, rng),
            loss.jacobian,
            method="lm",
            max_nfev=50,
            ftol=1e-4,
            x_scale=1.0,
        )
        for number in range(starts)
    ]
    return min(solutions, key=lambda solution: solution.cost).x
