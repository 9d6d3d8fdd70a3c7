"""Adapting a model of another chip or software version, the base, to a few new rows.

A few rows can place a roofline, but cannot find the bumps that the base's trend and trees have
learnt. So the base's roofline is refitted under a firm prior, and its corrections are inherited.
Not all bumps carry over, so only the share of them that the new rows bear out is kept.
"""

from typing import NamedTuple

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.regime import Layer, RegimeModel
from opperf_ml.bundle.roofline import Roofline
from opperf_ml.core.constants import assumed, fitted
from opperf_ml.features import Description
from opperf_ml.fitting.roofline import Measured, fit_roofline
from opperf_ml.fitting.roofline_loss import RooflinePrior
from opperf_ml.ops import Family

INHERITED_PRIOR_STRENGTH = fitted(
    4.0,
    "How much more firmly a base model's roofline is held than a profile's, chosen while the "
    "method was developed on the public tables.",
)
_INHERITED_SHARES = assumed(
    (1.0, 0.75, 0.5, 0.25, 0.0),
    "A few rows cannot tell shares of a base's corrections apart that are closer than a quarter.",
)
_MOST_INHERITED_LAYERS = 2


class Backbone(NamedTuple):
    """What a group's trend and trees correct: its roofline, times any inherited corrections."""

    roofline: Roofline
    inherited: tuple[Layer, ...] = ()

    def log_us(self, family: Family, shapes: Description) -> np.ndarray:
        return np.log(self.roofline.time_us(shapes)) + _correction(family, self.inherited, shapes)

    def residuals(self, family: Family, measured: Measured) -> np.ndarray:
        """The logarithm of each measured time over the backbone's."""
        over_roofline = np.log(measured.latency_us / self.roofline.time_us(measured.shapes))
        return over_roofline - _correction(family, self.inherited, measured.shapes)


class _Attempt(NamedTuple):
    share: float
    roofline: Roofline
    mean_log_error: float


def base_models(base: Bundle | None) -> dict[int, RegimeModel]:
    """The model that each regime starts from, by the regime's number."""
    if base is None:
        return {}
    donors = [base.same_kernel(regime) for regime in base.family.regimes]
    return {number: base.regimes[donor] for number, donor in enumerate(donors) if donor}


def adapt(family: Family, base: RegimeModel, measured: Measured, expected: Roofline) -> Backbone:
    """Refit the roofline with each share of the base's corrections, and keep the closest fit."""
    layers = base.layers[-_MOST_INHERITED_LAYERS:]
    correction = _correction(family, layers, measured.shapes)
    prior = RooflinePrior(expected, INHERITED_PRIOR_STRENGTH)

    def attempt(share: float) -> _Attempt:
        uncorrected_us = measured.latency_us / np.exp(share * correction)
        roofline = fit_roofline(family, Measured(measured.shapes, uncorrected_us), prior, starts=1)
        errors = np.log(uncorrected_us / roofline.time_us(measured.shapes))
        return _Attempt(share, roofline, np.abs(errors).mean())

    # Of equal fits this takes the first, which inherits most.
    best = min(map(attempt, _INHERITED_SHARES), key=lambda fit: fit.mean_log_error)
    if best.share == 0:
        return Backbone(best.roofline)
    return Backbone(best.roofline, tuple(layer.scaled(best.share) for layer in layers))


def _correction(family: Family, layers: tuple[Layer, ...], shapes: Description) -> np.ndarray:
    """What these layers' trends and trees add to each shape's log time."""
    corrections = (layer.correction(family, shapes.codes) for layer in layers)
    return sum(corrections, start=np.zeros(len(shapes)))
