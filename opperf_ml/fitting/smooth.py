"""Everything short of the trees: each regime's roofline and trend, and what it inherits from another model."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from opperf_ml.features import Description
from opperf_ml.fitting.roofline import fit_roofline
from opperf_ml.fitting.trend import FittedTrend, fit_trend
from opperf_ml.hardware import Hardware
from opperf_ml.model.regime import Layer, RegimeModel
from opperf_ml.model.roofline import DERIVED_FEATURES, Roofline
from opperf_ml.model.trend import Trend
from opperf_ml.ops import Family

LEAST_CORRECTED_ROWS = 10  # Below this a regime gets a roofline only.
_SELF_SUFFICIENT_ROWS = 150  # Below this a regime leans on the roofline of all regimes together.
_POOLED_PRIOR_STRENGTH = 2.0
INHERITED_PRIOR_STRENGTH = 4.0
_INHERITED_SHARES = (1.0, 0.75, 0.5, 0.25, 0.0)
_MOST_INHERITED_LAYERS = 2


@dataclass(frozen=True)
class Smooth:
    inherited: tuple[Layer, ...]
    roofline: Roofline
    fitted: FittedTrend
    inputs: np.ndarray  # Of the rows it was fitted on.
    residuals: np.ndarray  # Log latency less `base_log_us`.

    def base_log_us(self, family: Family, shapes: Description) -> np.ndarray:
        return np.log(self.roofline.time_us(shapes)) + _inherited_correction(family, self.inherited, shapes)

    def predict_us(self, family: Family, shapes: Description) -> np.ndarray:
        return np.exp(self.base_log_us(family, shapes) + self.fitted.trend.predict(self.roofline.inputs(shapes)))


def fit_smooth(
    family: Family,
    hardware: Hardware,
    shapes: Description,
    latency_us: np.ndarray,
    bases: Mapping[int, RegimeModel] | None = None,
) -> dict[int, Smooth]:
    """By regime number. `bases` are models to adapt, in place of starting from the profile."""
    numbers, counts = np.unique(shapes.regimes, return_counts=True)
    pooled = None
    if len(numbers) > 1 and counts.min() < _SELF_SUFFICIENT_ROWS:
        pooled = fit_roofline(family, shapes, latency_us, Roofline.analytical(family, hardware))
    fits = {}
    for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
        own, own_us = shapes[shapes.regimes == number], latency_us[shapes.regimes == number]
        inherited: tuple[Layer, ...] = ()
        if bases and number in bases:
            inherited, roofline = _adapt(family, bases[number], own, own_us)
        elif pooled and count < _SELF_SUFFICIENT_ROWS:
            roofline = fit_roofline(family, own, own_us, pooled, prior_strength=_POOLED_PRIOR_STRENGTH)
        else:
            roofline = fit_roofline(family, own, own_us, Roofline.analytical(family, hardware, family.regimes[number]))
        inputs = roofline.inputs(own)
        residuals = np.log(own_us / roofline.time_us(own)) - _inherited_correction(family, inherited, own)
        if count >= LEAST_CORRECTED_ROWS:
            fitted = fit_trend(inputs, residuals, _noisy_columns(family))
        else:
            fitted = FittedTrend(Trend.none(), np.zeros(count), 0.0, np.zeros(count))
        fits[number] = Smooth(inherited, roofline, fitted, inputs, residuals)
    return fits


def _adapt(
    family: Family, base: RegimeModel, shapes: Description, latency_us: np.ndarray
) -> tuple[tuple[Layer, ...], Roofline]:
    """Refit the base's roofline, and keep as much of its corrections as the new rows bear out."""
    layers = base.layers[-_MOST_INHERITED_LAYERS:]
    correction, prior = _inherited_correction(family, layers, shapes), layers[-1].roofline_today(family)
    fits = []
    for share in _INHERITED_SHARES:
        target_us = latency_us / np.exp(share * correction)
        roofline = fit_roofline(family, shapes, target_us, prior, starts=1, prior_strength=INHERITED_PRIOR_STRENGTH)
        fits.append((np.abs(np.log(target_us / roofline.time_us(shapes))).mean(), -share, roofline))
    _, share, roofline = min(fits, key=lambda fit: fit[:2])
    return tuple(layer.scaled(-share) for layer in layers if share), roofline


def _inherited_correction(family: Family, layers: tuple[Layer, ...], shapes: Description) -> np.ndarray:
    return sum((layer.correction(family, shapes.codes) for layer in layers), np.zeros(len(shapes)))


def _noisy_columns(family: Family) -> list[int]:
    names = (*family.features, *DERIVED_FEATURES)
    return [names.index(name) for name in ("roofline", "fixed_share", *family.noisy)]
