"""How a deployment is expected to differ from its prediction, before any of its runs is seen."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opperf_ml.core.constants import assumed, fitted
from opperf_ml.step.correction.apply import (
    ATTENTION_GAINS,
    DECODE_STEP,
    FIGURES,
    KNOT_GAINS,
    KNOTS,
    PROMPT_STEP,
)
from opperf_ml.step.correction.run_fit import (
    FRONT_END_GAIN,
    FRONT_END_US,
    GAINS,
    OVERHEADS,
    UNKNOWNS,
)

FITTED_PRIOR = fitted(
    Path(__file__).with_name("run_prior.json"),
    "By experiments/fit_run_prior.py: the prior under which published closed loops are likeliest.",
)
_LOCAL_OCTAVES = assumed(4, "Steps share an error that fades over this many doublings of tokens.")

_KIND_OF_GAIN = np.concatenate(
    [(DECODE_STEP, PROMPT_STEP), np.repeat((DECODE_STEP, PROMPT_STEP), len(KNOTS))]
)
_ATTENTION = slice(ATTENTION_GAINS, KNOT_GAINS)
_BY_KNOT = slice(KNOT_GAINS, FIGURES)


class RunPrior(NamedTuple):
    """Standard deviations, but for the last. Any that is not in microseconds is relative."""

    step_us: float  # The host's time for each step,
    request_us: float  # for each request in it,
    prompt_us: float  # and for a step with a prompt.
    common_gain: float  # Shared by all steps.
    kind_gain: float  # Shared by decodes, or by steps with a prompt.
    attention_gain: float
    local_gain: float  # Shared by steps of one kind and of like token counts.
    front_end_us: float
    front_end_gain: float
    tpot_noise: float  # What no correction explains of a run's mean.
    ttft_noise: float
    split_share: float  # The correlation of the steps' errors between two degrees of tp.

    def covariance(self) -> np.ndarray:
        same_kind = _KIND_OF_GAIN[:, None] == _KIND_OF_GAIN
        octaves = np.log2(KNOTS)
        nearness = np.exp(-np.abs(octaves[:, None] - octaves) / _LOCAL_OCTAVES)
        overheads_us = np.array([self.step_us, self.request_us, self.prompt_us])

        covariance = np.zeros((UNKNOWNS, UNKNOWNS))
        covariance[OVERHEADS, OVERHEADS] = np.diag(overheads_us**2)
        covariance[GAINS, GAINS] = self.common_gain**2 + self.kind_gain**2 * same_kind
        covariance[_ATTENTION, _ATTENTION] += self.attention_gain**2 * np.eye(2)
        covariance[_BY_KNOT, _BY_KNOT] += self.local_gain**2 * np.kron(np.eye(2), nearness)
        covariance[FRONT_END_US, FRONT_END_US] = self.front_end_us**2
        covariance[FRONT_END_GAIN, FRONT_END_GAIN] = self.front_end_gain**2
        return covariance


@cache
def run_prior() -> RunPrior:
    return RunPrior(**json.loads(FITTED_PRIOR.read_bytes()))
