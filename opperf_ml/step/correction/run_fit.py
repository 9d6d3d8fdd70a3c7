"""What a fit to whole serving runs adds to a correction, and the unknowns that it solves for.

The unknowns are the correction's figures, and then two for the server's front end. Those that are
times are in microseconds. The steps' gains are logarithms, so that they stay positive. The front
end's gain is a plain excess over 1: it is in much doubt, and as a logarithm it would cheaply grow
tenfold to explain a short prompt's TTFT, which would ruin a long prompt's.
"""

import math
from typing import NamedTuple

import numpy as np

from opperf_ml.core.constants import assumed
from opperf_ml.step.correction.apply import ATTENTION_GAINS, FIGURES

OVERHEADS = slice(0, ATTENTION_GAINS)
GAINS = slice(ATTENTION_GAINS, FIGURES)
FRONT_END_US = FIGURES
FRONT_END_GAIN = FIGURES + 1
UNKNOWNS = FIGURES + 2
IS_TIME = np.zeros(UNKNOWNS, bool)
IS_TIME[OVERHEADS] = True
IS_TIME[FRONT_END_US] = True

_LEAST_FRONT_END_GAIN = assumed(0.05, "No front end is over twenty times as quick as the usual.")
LOWEST = np.where(IS_TIME, 0.0, -np.inf)
LOWEST[FRONT_END_GAIN] = _LEAST_FRONT_END_GAIN - 1

# A normal error's mean size, over its standard deviation.
_SCALE_OVER_DEVIATION = math.sqrt(2 / math.pi)


class Posterior(NamedTuple):
    """What is believed of the unknowns."""

    unknowns: np.ndarray
    covariance: np.ndarray
    noise_factor: float = 1.0  # This deployment's runs stray so many times as far as is usual.
    carried_share: float = 1.0  # Below 1 if it was learned on another split.


class RunFit(NamedTuple):
    """The part of a posterior that a correction's figures do not hold."""

    front_end_us: float  # It is added to each request's wait.
    front_end_gain: float  # It multiplies the usual wait.
    covariance: np.ndarray
    noise_factor: float
    carried_share: float
    step_scales: tuple[float, ...]  # The mean log error that is expected of each kind of step.


def error_scale(posterior: Posterior | RunFit, sensitivity: np.ndarray, noise: float) -> float:
    """The mean log error of a time whose logarithm has these derivatives by the unknowns."""
    variance = max(float(sensitivity @ posterior.covariance @ sensitivity), 0.0)
    return _SCALE_OVER_DEVIATION * math.sqrt(variance + (posterior.noise_factor * noise) ** 2)
