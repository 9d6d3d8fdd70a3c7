"""Our method with its default settings and no tuning, whole and with each of its parts removed."""

from collections.abc import Sequence

import numpy as np

from opperf_ml.bundle.roofline import DERIVED_FEATURES
from opperf_ml.data.rows import Rows
from opperf_ml.features import Description, describe
from opperf_ml.fitting.groups import StartingPoint
from opperf_ml.fitting.smooth import SmoothFit, fit_smooth
from opperf_ml.fitting.trees import boost
from opperf_ml.fitting.trend import fit_trend
from opperf_ml.fitting.tuning import DEFAULTS
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family

WHOLE = "opperf-ml"
NO_TILING_FEATURES = "no tiling features"
NO_ROOFLINE = "no roofline"
NO_TREND = "no trend"
NO_TREES = "no trees"
VARIANTS = (WHOLE, NO_TILING_FEATURES, NO_ROOFLINE, NO_TREND, NO_TREES)

# How much of the trend's correction is kept. Without the trees or the roofline, it has to carry
# its whole load.
_TREND_SHARES = {
    WHOLE: DEFAULTS["trend_share"],
    NO_TILING_FEATURES: DEFAULTS["trend_share"],
    NO_ROOFLINE: 1.0,
    NO_TREND: 0.0,
    NO_TREES: 1.0,
}


def predict_us(
    family: Family, hardware: Hardware, known: Rows, codes: np.ndarray, variants: Sequence[str]
) -> dict[str, np.ndarray]:
    """Predict some shapes with each variant. A regime with no known row gets the median latency."""
    known_shapes = describe(family, hardware, known.codes)
    shapes = describe(family, hardware, codes)
    times_us = {variant: np.full(len(codes), np.median(known.latency_us)) for variant in variants}
    start = StartingPoint(family, hardware)
    for group, smooth in fit_smooth(start, known_shapes, known.latency_us, known.timed_by).items():
        known_us = known.latency_us[known_shapes.regimes == group.regime]
        in_regime = shapes.regimes == group.regime
        for variant in variants:
            log_us = _predict_log_us(variant, family, smooth, known_us, shapes[in_regime])
            times_us[variant][in_regime] = np.exp(log_us)
    return times_us


def _predict_log_us(
    variant: str, family: Family, smooth: SmoothFit, known_us: np.ndarray, shapes: Description
) -> np.ndarray:
    """Predict shapes of one regime: a backbone, plus a share of the trend, plus the trees."""
    if variant == NO_ROOFLINE:
        backbone_log_us = np.log(known_us).mean()
        residuals = np.log(known_us) - backbone_log_us
    else:
        backbone_log_us = np.log(smooth.roofline.time_us(shapes))
        residuals = smooth.examples.residuals

    visible = _visible_inputs(variant, family)
    known_inputs = smooth.inputs * visible
    inputs = smooth.roofline.inputs(shapes) * visible
    trend_fit = smooth.trend_fit
    if variant in (NO_TILING_FEATURES, NO_ROOFLINE):
        trend_fit = fit_trend(known_inputs, residuals, [])

    share = _TREND_SHARES[variant]
    log_us = backbone_log_us + share * trend_fit.trend.predict(inputs)
    if variant == NO_TREES:
        return log_us
    trees = boost(known_inputs, residuals - share * trend_fit.left_out, DEFAULTS, seed=0)
    return log_us + trees.inplace_predict(inputs)


def _visible_inputs(variant: str, family: Family) -> np.ndarray:
    """Return 1 for each input that the variant's corrections may read, and 0 for the others."""
    features = [variant != NO_TILING_FEATURES or name in family.names for name in family.features]
    from_roofline = [variant != NO_ROOFLINE] * len(DERIVED_FEATURES)
    return np.array(features + from_roofline, np.float32)
