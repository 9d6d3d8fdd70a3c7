"""What measured steps teach: a Kalman filter over a few overheads and gains.

    step = host + per request * requests + attention gain * attention + gain(tokens) * the other operators

The gain is piecewise linear in the token count, with one curve for steps that only decode and one for the rest,
because engines replay captured graphs for some sizes and launch eagerly for others. Every gain stays positive and
within a factor of the operator model, so no traffic can teach it that more work is faster.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.llm import kernels
from opperf_ml.llm.kernels import ATTENTION_GAIN, GAINS, HOST_US, KNOTS, LEAST_GAIN, REQUEST_US

MOST_GAIN = 4.0
MOST_HOST_US, MOST_REQUEST_US = 10_000.0, 50.0
RESIDUALS_KEPT = 256
LEAST_RESIDUALS = 20  # With fewer, quantiles still come from the operators.

# The state: host overhead and overhead per request in these units, the attention gain, then the gain at each knot.
_HOST, _REQUEST, _ATTENTION, _GAINS = range(4)
_HOST_UNIT_US, _REQUEST_UNIT_US = 1000.0, 10.0
STATES = _GAINS + 2 * len(KNOTS)
_START = np.array([0.0, 0.0] + [1.0] * (STATES - _ATTENTION))
_LOWEST = _START / MOST_GAIN
_LOWEST[_ATTENTION] /= 2  # An engine's cache may be narrower than the 16 bits that the operators assume.
_HIGHEST = np.array(
    [MOST_HOST_US / _HOST_UNIT_US, MOST_REQUEST_US / _REQUEST_UNIT_US, *(_START[_ATTENTION:] * MOST_GAIN)]
)

_FORGETTING = 2e-5  # The share of the prior's uncertainty that comes back with each step.
_FIRST_NOISE, _LEAST_NOISE, _NOISE_MEMORY = 0.03, 0.005, 50
_SURPRISE = 2.5  # In standard deviations. A step further off than this counts for less...
_DRIFT_RUN = 6  # ...unless it ends a run of this many on the same side.


def _prior() -> np.ndarray:
    """Gains move together, those of nearby token counts most of all."""
    octaves = np.tile(np.log2(KNOTS), 2)
    curves = np.repeat([0, 1], len(KNOTS))
    apart, same_curve = np.abs(octaves[:, None] - octaves), curves[:, None] == curves
    covariance = np.zeros((STATES, STATES))
    covariance[_HOST, _HOST], covariance[_REQUEST, _REQUEST] = 2.0**2, 0.5**2
    covariance[_ATTENTION:, _ATTENTION:] = 0.4**2
    covariance[_ATTENTION, _ATTENTION] += 0.2**2
    covariance[_GAINS:, _GAINS:] += np.exp(-apart / 4) * (0.15**2 + 0.1**2 * same_curve)
    return covariance


_PRIOR = _prior()


class Step(NamedTuple):
    """A batch as the operator model sees it."""

    tokens: float
    requests: float
    other_us: float
    attention_us: float


@dataclass(frozen=True)
class Correction:
    """Immutable, so that a thread can predict with one while another makes the next."""

    state: np.ndarray = field(default_factory=_START.copy)
    covariance: np.ndarray = field(default_factory=_PRIOR.copy)
    noise: float = _FIRST_NOISE  # The standard deviation of a measurement's relative error.
    run: int = 0  # How many surprises in a row; negative for steps that were quicker than predicted.
    residuals: np.ndarray = field(default_factory=lambda: np.empty(0))  # measured / predicted, oldest first
    observations: int = 0
    address: int = field(init=False)
    _figures: np.ndarray = field(init=False)
    _ranked: list[float] = field(init=False)

    def __post_init__(self) -> None:
        state = self.state.clip(_LOWEST, _HIGHEST)
        figures = np.empty(GAINS + 2 * len(KNOTS))
        figures[HOST_US], figures[REQUEST_US] = state[_HOST] * _HOST_UNIT_US, state[_REQUEST] * _REQUEST_UNIT_US
        figures[ATTENTION_GAIN], figures[LEAST_GAIN] = state[_ATTENTION], state[_GAINS:].min()
        figures[GAINS:] = state[_GAINS:]
        vars(self).update(
            state=state, _figures=figures, address=figures.ctypes.data, _ranked=np.sort(self.residuals).tolist()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy needs an address of its own."""
        return Correction, (self.state, self.covariance, self.noise, self.run, self.residuals, self.observations)

    def at_quantile(self, quantile: float) -> tuple[float, float]:
        """The quantile to ask the operators for (0 for their prediction), and the factor to put on the step."""
        ranked = self._ranked
        if len(ranked) < LEAST_RESIDUALS:
            return quantile, 1.0
        # The conformal rank: a new step falls below the k-th of n residuals with probability k / (n + 1).
        place = min(max(quantile * (len(ranked) + 1) - 1, 0.0), len(ranked) - 1.0)
        below = min(int(place), len(ranked) - 2)
        return 0.0, ranked[below] + (place - below) * (ranked[below + 1] - ranked[below])

    def after(self, step: Step, measured_us: float) -> "Correction":
        inputs = _inputs(step)
        predicted_us = float(inputs @ self.state)
        inputs /= predicted_us  # Errors are relative.
        ratio = measured_us / predicted_us
        reachable = min(max(ratio, float(inputs @ _LOWEST)), float(inputs @ _HIGHEST))
        error, side = reachable - 1, 1 if ratio > 1 else -1
        covariance = self.covariance + _FORGETTING * (_PRIOR - self.covariance)
        variance = float(inputs @ covariance @ inputs) + self.noise**2
        surprise = abs(error) / math.sqrt(variance) / _SURPRISE
        absurd = not 1 / MOST_GAIN < ratio < MOST_GAIN  # A stall, or a warm-up step.
        run = 0 if surprise <= 1 and not absurd else self.run + side if self.run * side > 0 else side
        state, noise = self.state, self.noise
        if abs(run) >= _DRIFT_RUN:
            covariance = covariance + min(4 * error**2, 1.0) * (_PRIOR - covariance)
            state, covariance = _updated(state, covariance, inputs, error, noise**2)
            run = 0
        elif not absurd:
            doubt = variance * max(surprise - 1, 0.0)  # Caps the move at that of a step which just surprises.
            state, covariance = _updated(state, covariance, inputs, error, noise**2 + doubt)
            excess = min(surprise, 1.0) ** 2 * _SURPRISE**2 - 1
            noise = min(max(noise * math.sqrt(1 + excess / _NOISE_MEMORY), _LEAST_NOISE), 1.0)
        # Only the later half is kept, because the first residuals are those of a correction that knew nothing.
        kept = min(max(self.observations // 2, LEAST_RESIDUALS), RESIDUALS_KEPT)
        residuals = np.append(self.residuals[1 - kept :], reachable)
        return Correction(state, covariance, noise, run, residuals, self.observations + 1)


def _inputs(step: Step) -> np.ndarray:
    """The corrected time is this row times the state."""
    inputs = np.zeros(STATES)
    inputs[:_GAINS] = _HOST_UNIT_US, _REQUEST_UNIT_US * step.requests, step.attention_us
    knot, between = kernels.knot_of(step.tokens, step.requests)
    inputs[_GAINS + knot : _GAINS + knot + 2] = step.other_us * (1 - between), step.other_us * between
    return inputs


def _updated(
    state: np.ndarray, covariance: np.ndarray, inputs: np.ndarray, error: float, noise_variance: float
) -> tuple[np.ndarray, np.ndarray]:
    spread = covariance @ inputs
    variance = inputs @ spread + noise_variance
    state = state + spread * (error / variance)
    covariance = covariance - np.outer(spread, spread) / variance
    # Bring a figure that left its bounds back along the covariance, so that the others make up for it.
    for index in np.flatnonzero((state < _LOWEST) | (state > _HIGHEST))[:_GAINS]:
        overshoot = state[index] - min(max(state[index], _LOWEST[index]), _HIGHEST[index])
        state = state - covariance[index] * (overshoot / covariance[index, index])
    return state, covariance
