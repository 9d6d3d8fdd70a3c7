"""Adding trees to a smooth fit, which completes a layer: a roofline with its corrections.

Only a share of the trend's correction is kept, and the trees learn the error that remains. That
error is taken with each row left out of the trend, because that is what the trend will miss in use.
"""

from collections.abc import Mapping
from dataclasses import replace

import xgboost

from opperf_ml.bundle.regime import Layer
from opperf_ml.fitting import trees
from opperf_ml.fitting.groups import LEAST_CORRECTED_ROWS, StartingPoint
from opperf_ml.fitting.smooth import SmoothFit

# "trend_share", and a value for each name in `trees.DEFAULTS`.
LayerSettings = Mapping[str, float]


def boost_remainder(
    smooth: SmoothFit, settings: LayerSettings, seed: int
) -> xgboost.Booster | None:
    """Trees on what the trend's share leaves. None if there are too few rows."""
    inputs, residuals = smooth.examples
    if len(residuals) < LEAST_CORRECTED_ROWS:
        return None
    remainder = residuals - settings["trend_share"] * smooth.trend_fit.left_out
    return trees.boost(inputs, remainder, settings, seed)


def fit_layer(start: StartingPoint, smooth: SmoothFit, settings: LayerSettings, seed: int) -> Layer:
    """A group's own layer, as it is stored."""
    layer = Layer(
        hardware=start.hardware,
        formulas=start.family.formulas,
        roofline=smooth.roofline,
        trend=smooth.trend_fit.trend,
    ).scaled(settings["trend_share"])
    booster = boost_remainder(smooth, settings, seed)
    if booster is None:
        return layer
    flat = trees.flatten(booster)
    return replace(layer, trees=flat.with_first_input_zero() if smooth.borrows else flat)
