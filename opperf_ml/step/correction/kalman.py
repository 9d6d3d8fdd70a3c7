"""What measured steps teach: a Kalman filter over a few overheads and gains.

    step = pace * (overheads + attention gain * attention + gain(tokens) * the other operators)

Steps that only decode and steps with a prompt are two kinds, each with its own gains and errors, because engines replay
graphs for one and launch eagerly for the other. The gain is piecewise linear in the token count. Every gain stays
positive, so no traffic can teach it that more context is faster.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.step.correction.apply import (
    ATTENTION_GAINS,
    GAINS,
    HOST_US,
    KNOTS,
    LEAST_GAIN,
    PROMPT_US,
    REQUEST_US,
    Step,
    knot_of,
)
from opperf_ml.step.correction.residuals import Pace, Residuals

DECODING, PROMPTING = range(2)
STATES = GAINS + 2 * len(KNOTS) - HOST_US  # The state is a correction's figures from HOST_US on.
_HOST, _REQUEST, _PROMPT, _ATTENTION, _GAINS = (
    each - HOST_US for each in (HOST_US, REQUEST_US, PROMPT_US, ATTENTION_GAINS, GAINS)
)
_START = np.array([0.0] * _ATTENTION + [1.0] * (STATES - _ATTENTION))
_LOWEST = _START / 200
_KIND = np.array(
    [-1, -1, PROMPTING, DECODING, PROMPTING, *np.repeat([DECODING, PROMPTING], len(KNOTS))]
)

_FORGETTING = 2e-4  # The share of the prior's uncertainty that comes back with each step.
_FIRST_NOISE, _LEAST_NOISE, _NOISE_MEMORY = 0.03, 0.005, 30
_SURPRISE = 2.5  # In standard deviations. A step further off than this counts for less...
_DRIFT_RUN = 5  # ...unless it ends a run of this many on the same side.
_ABSURD = 4.0  # A step off by more than this factor is a stall or a warm-up...
_ABSURD_RUN, _ABSURD_FADING = 3.5, 0.95  # ...unless a fading count of them on one side passes this.


class Kind(NamedTuple):
    """What is known of one kind of step."""

    noise: float = _FIRST_NOISE  # The standard deviation of a measurement's relative error.
    run: int = (
        0  # How many surprises in a row; negative for steps that were quicker than predicted.
    )
    absurdities: float = 0.0  # Signed likewise.
    residuals: Residuals = Residuals()


@cache
def _prior(decode_us: float) -> np.ndarray:
    """Gains move together, those of one kind and of nearby token counts most of all."""
    octaves, covariance = np.tile(np.log2(KNOTS), 2), np.zeros((STATES, STATES))
    overheads_us = np.array([1, 1 / 200, 2]) * (1000 + 0.2 * decode_us)
    covariance[:_ATTENTION, :_ATTENTION] = np.diag(overheads_us**2)
    same_kind = _KIND[_ATTENTION:, None] == _KIND[_ATTENTION:]
    covariance[_ATTENTION:, _ATTENTION:] = 0.4**2 + 0.1**2 * same_kind
    covariance[_ATTENTION:_GAINS, _ATTENTION:_GAINS] += 0.2**2 + 0.1**2 * np.eye(2)
    nearness = np.exp(-np.abs(octaves[:, None] - octaves) / 4)
    covariance[_GAINS:, _GAINS:] += nearness * (0.15**2 + 0.1**2 * same_kind[2:, 2:])
    return covariance


@dataclass(frozen=True)
class Correction:
    """Immutable, so that a thread can predict with one while another makes the next."""

    state: np.ndarray = field(default_factory=_START.copy)
    covariance: np.ndarray | None = None  # None until a step has been learned from.
    kinds: tuple[Kind, ...] = (Kind(), Kind())
    pace: Pace = field(default_factory=Pace)
    observations: int = 0
    address: int = field(init=False)
    _figures: np.ndarray = field(init=False)
    _factor: float = field(init=False)

    def __post_init__(self) -> None:
        state, factor = (
            np.maximum(self.state, _LOWEST),
            self.pace.factor(self.kinds[DECODING].noise),
        )
        figures = np.empty(HOST_US + STATES)
        figures[HOST_US:], figures[LEAST_GAIN] = factor * state, factor * state[_GAINS:].min()
        vars(self).update(
            state=state, _factor=factor, _figures=figures, address=figures.ctypes.data
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy needs an address of its own."""
        return Correction, (self.state, self.covariance, self.kinds, self.pace, self.observations)

    def margins(self, quantile: float, prior_scale: float) -> tuple[float, float]:
        """For each kind of step, the factor that takes a prediction to a quantile."""
        decoding, prompting = self.kinds
        return decoding.residuals.margin(quantile, prior_scale), prompting.residuals.margin(
            quantile, prior_scale
        )

    def after(self, step: Step, measured_us: float, decode_us: float) -> "Correction":
        """`decode_us` is the device's time for one token, which sets the scale of the overheads."""
        number, inputs = int(step.prompt_tokens > 0), self._inputs(step)
        kind, steady_us = self.kinds[number], float(inputs @ self.state)
        ratio = measured_us / steady_us / self._factor
        side, reachable = 1 if ratio > 1 else -1, min(max(ratio, 1 / _ABSURD), _ABSURD)
        kind = kind._replace(
            absurdities=_ABSURD_FADING * kind.absurdities + side * (reachable != ratio)
        )
        if reachable != ratio and side * kind.absurdities < _ABSURD_RUN:
            kind = (
                kind._replace(residuals=kind.residuals.after(reachable))
                if kind.residuals.suffice
                else kind
            )
            return self._with(number, kind)
        # Uncertainty is relative to the level that has been learned.
        state, prior, level = self.state, _prior(decode_us), steady_us / float(inputs @ _START)
        if (
            self.covariance is None
        ):  # The first step sets the level, and the filter starts from there.
            state, covariance = state * ratio, prior * ratio**2
            return self._with(number, Kind(), state=state, covariance=covariance)
        inputs, prior = inputs / steady_us, prior * level**2
        covariance = self.covariance + _FORGETTING * prior
        error, variance = reachable - 1, float(inputs @ covariance @ inputs) + kind.noise**2
        surprise = abs(error) / math.sqrt(variance) / _SURPRISE
        run = 0 if surprise <= 1 else kind.run + side if kind.run * side > 0 else side
        noise, pace = kind.noise, self.pace
        if (
            abs(run) >= _DRIFT_RUN or reachable != ratio
        ):  # A lasting change. The other kind finds its own.
            own = np.isin(_KIND, (number, -1) if number == DECODING else number)
            error, run, pace = reachable * self._factor - 1, 0, pace._replace(recent=0.0)
            covariance = covariance + min(4 * error**2, 1.0) * prior * np.outer(own, own)
            state, covariance = _updated(state, covariance, inputs, error, noise**2)
        else:
            doubt = variance * max(
                surprise - 1, 0.0
            )  # Caps the move at that of a step which just surprises.
            state, covariance = _updated(state, covariance, inputs, error, noise**2 + doubt)
            excess = min(surprise, 1.0) ** 2 * _SURPRISE**2 - 1
            noise = min(max(noise * math.sqrt(1 + excess / _NOISE_MEMORY), _LEAST_NOISE), 1.0)
            tamed = math.log((1 + error / max(surprise, 1.0)) * self._factor)
            pace = pace.after(tamed - math.log(float(inputs @ np.maximum(state, _LOWEST))))
        kind = kind._replace(noise=noise, run=run, residuals=kind.residuals.after(reachable))
        return self._with(number, kind, state=state, covariance=covariance, pace=pace)

    def _with(self, number: int, kind: Kind, **changes: Any) -> "Correction":
        kinds = tuple(kind if place == number else each for place, each in enumerate(self.kinds))
        return replace(self, kinds=kinds, observations=self.observations + 1, **changes)

    def _inputs(self, step: Step) -> np.ndarray:
        """The corrected time, at a steady pace, is this row times the state."""
        inputs, has_prompt, (knot, between) = (
            np.zeros(STATES),
            step.prompt_tokens > 0,
            knot_of(step),
        )
        weights, knots = np.array([1 - between, between]), slice(_GAINS + knot, _GAINS + knot + 2)
        attention_us = self.state[_ATTENTION + has_prompt] * step.attention_us
        waits = weights @ self.state[knots] * (step.floor_us - step.other_us) > attention_us
        inputs[[_HOST, _REQUEST, _PROMPT]] = 1, step.requests, has_prompt
        inputs[_ATTENTION + has_prompt] = 0.0 if waits else step.attention_us
        inputs[knots] = weights * (step.host_us + (step.floor_us if waits else step.other_us))
        return inputs


def _updated(
    state: np.ndarray,
    covariance: np.ndarray,
    inputs: np.ndarray,
    error: float,
    noise_variance: float,
) -> tuple[np.ndarray, np.ndarray]:
    spread = covariance @ inputs
    variance = inputs @ spread + noise_variance
    state = state + spread * (error / variance)
    covariance = covariance - np.outer(spread, spread) / variance
    # Bring a figure that fell too low back along the covariance, so that the others make up for it.
    for index in np.flatnonzero(state < _LOWEST)[:_GAINS]:
        state = state + covariance[index] * (
            max(_LOWEST[index] - state[index], 0.0) / covariance[index, index]
        )
    return state, covariance
