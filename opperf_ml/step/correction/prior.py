"""How far off a step's prediction may be before any step has been observed.

Log errors are taken to follow a Laplace distribution, whose scale is their mean size.
"""

import json
import math
from functools import cache
from pathlib import Path

from opperf_ml.bundle.calibration import HIGH_LEVEL, LEAST_TAIL
from opperf_ml.core.constants import assumed, fitted
from opperf_ml.llm.deployment import Deployment

FITTED_SCALES = fitted(
    Path(__file__).with_name("prior_scales.json"),
    "By experiments/fit_engines.py, from the errors on each chip generation's published steps.",
)
_APPROXIMATED_SCALE = assumed(0.2, "No published step is of a model that is only approximated.")


def margin(quantile: float, scale: float) -> float:
    """The factor that takes a prediction to a quantile."""
    tail = max(min(quantile, 1 - quantile), LEAST_TAIL)
    return math.exp(math.copysign(scale * math.log(2 * tail), quantile - 0.5))


def prior_scale(deployment: Deployment, high_over_predicted: float) -> float:
    """The scale for a deployment whose operators' intervals end so far above their predictions.

    Those intervals count only on a generation of chips that has no published steps.
    """
    scales = _scales_by_generation()
    scale = scales.get(deployment.hardware.generation)
    if not scale:
        operators_scale = math.log(high_over_predicted) / math.log(margin(HIGH_LEVEL, 1.0))
        scale = math.hypot(max(scales.values()), operators_scale)
    if deployment.model.assumptions:
        return math.hypot(scale, _APPROXIMATED_SCALE)
    return scale


@cache
def _scales_by_generation() -> dict[str, float]:
    return json.loads(FITTED_SCALES.read_bytes())
