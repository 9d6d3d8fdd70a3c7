"""How far off a step may be before any has been observed."""

import math

from opperf_ml.bundle.calibration import HIGH_LEVEL, LEAST_TAIL
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.engine import fitted

_APPROXIMATED = 0.2  # Assumed: no published step is of a model that is only approximated.


def margin(quantile: float, scale: float) -> float:
    """The factor on a prediction at a quantile, for log errors of a Laplace distribution."""
    tail = max(min(quantile, 1 - quantile), LEAST_TAIL)
    return math.exp(math.copysign(scale * math.log(2 * tail), quantile - 0.5))


def prior_scale(on: Deployment, operators_high: float) -> float:
    """From the errors on published steps of the chip's generation. Where there are none, the operators' own doubt is
    added: `operators_high` is the high end of their intervals over their prediction."""
    scales = fitted()["scales"]
    operators = math.log(operators_high) / math.log(margin(HIGH_LEVEL, 1.0))
    scale = scales.get(on.hardware.generation) or math.hypot(max(scales.values()), operators)
    return math.hypot(scale, _APPROXIMATED) if on.model.assumptions else scale
