"""What measured steps teach: a Kalman filter over a few overheads and gains.

    step = pace * (overheads + attention gain * attention + gain(tokens) * the other operators)

Steps that only decode and steps with a prompt each have their own gains and errors, because engines
replay graphs for one kind and launch eagerly for the other. Every gain stays positive, so no
traffic can teach it that more context is faster.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.core.constants import assumed
from opperf_ml.step.correction.apply import (
    ATTENTION_GAINS,
    DECODE_STEP,
    FIGURES,
    HOST_US,
    KNOT_GAINS,
    KNOTS,
    PROMPT_STEP,
    PROMPT_US,
    REQUEST_US,
    StepTimes,
    gain_place,
    kind_of,
)
from opperf_ml.step.correction.residuals import Pace, Residuals
from opperf_ml.step.correction.run_fit import GAINS, OVERHEADS, RunFit

# The prior's standard deviations. No measurement settles them, and a few steps outweigh them.
_OVERHEAD_US = assumed(1000, "An engine's unmodelled time for each step is about a millisecond.")
_OVERHEAD_SHARE = assumed(0.2, "To that, a slower model adds this share of one token's time.")
_OVERHEAD_MULTIPLES = assumed(
    (1, 1 / 200, 2), "The overheads of a step, a request and a prompt, in units of that time."
)
_COMMON_GAIN = assumed(0.4, "Most of a wrong prediction is wrong for every step alike.")
_KIND_GAIN = assumed(0.1, "Decodes and prompts may each be off by about a tenth more.")
_ATTENTION_GAIN = assumed(0.2, "Attention has kernels of its own, and so an error of its own.")
_LOCAL_GAIN = assumed(0.15, "Steps of like token counts share an error.")
_LOCAL_OCTAVES = assumed(4, "That error fades over this many doublings of the tokens.")

_FORGETTING = assumed(2e-4, "The share of the prior's uncertainty that comes back with each step.")
_FIRST_NOISE = assumed(0.03, "A step's time repeats within a few percent.")
LEAST_NOISE = assumed(0.005, "No step's time is trusted more closely than this.")
_NOISE_MEMORY_STEPS = assumed(30, "The noise is judged over about this many steps.")
_SURPRISE = assumed(2.5, "A step more than this many standard deviations off counts for less.")
_DRIFT_RUN = assumed(5, "This many surprises in a row on one side are a lasting change.")
_OUTLIER_FACTOR = assumed(4.0, "A step off by more than this factor is a stall or a warm-up.")
_OUTLIER_RUN = assumed(3.5, "Outliers are a lasting change once their fading count passes this.")
_OUTLIER_FADING = assumed(0.95, "What is left of that count after each step.")

_ATTENTION = slice(ATTENTION_GAINS, KNOT_GAINS)
_BY_KNOT = slice(KNOT_GAINS, FIGURES)

_UNCORRECTED = np.zeros(FIGURES)
_UNCORRECTED[GAINS] = 1.0
_LOWEST = _UNCORRECTED / 200

_MOST_KNOWN_MARGINS = 16

_BOTH_KINDS = -1
_KIND_OF_FIGURE = np.full(FIGURES, _BOTH_KINDS)
_KIND_OF_FIGURE[PROMPT_US] = PROMPT_STEP
_KIND_OF_FIGURE[_ATTENTION] = (DECODE_STEP, PROMPT_STEP)
_KIND_OF_FIGURE[_BY_KNOT] = np.repeat((DECODE_STEP, PROMPT_STEP), len(KNOTS))


class Margins(NamedTuple):
    """For each kind of step, the factor that takes a prediction to a quantile."""

    decode: float
    prompt: float


NO_MARGINS = Margins(1.0, 1.0)


class Errors(NamedTuple):
    """What is known of the errors in one kind of step. A count is negative for quick steps."""

    noise: float = _FIRST_NOISE  # The standard deviation of a measurement's relative error.
    surprises: int = 0  # In a row.
    outliers: float = 0.0  # A fading count.
    residuals: Residuals = Residuals()


class _Observation(NamedTuple):
    kind: int
    inputs: np.ndarray  # The time at a steady pace is this row times the state.
    steady_us: float
    ratio: float  # Measured over predicted.

    @property
    def side(self) -> int:
        return 1 if self.ratio > 1 else -1

    @property
    def bounded_ratio(self) -> float:
        return min(max(self.ratio, 1 / _OUTLIER_FACTOR), _OUTLIER_FACTOR)

    @property
    def is_outlier(self) -> bool:
        return self.bounded_ratio != self.ratio


class _Innovation(NamedTuple):
    """An observation against what the filter expected. Times are relative to the prediction."""

    inputs: np.ndarray
    prior: np.ndarray  # At the level that has been learned.
    covariance: np.ndarray
    error: float
    variance: float

    @property
    def surprise(self) -> float:
        """Above 1 for a step that is further off than the filter can explain."""
        return abs(self.error) / math.sqrt(self.variance) / _SURPRISE


@dataclass(frozen=True)
class Correction:
    """It is immutable, so that a thread can predict with one while another makes the next."""

    state: np.ndarray = field(default_factory=_UNCORRECTED.copy)
    covariance: np.ndarray | None = None  # None until a step has been learned from.
    errors: tuple[Errors, ...] = (Errors(), Errors())  # By kind of step.
    pace: Pace = field(default_factory=Pace)
    observations: int = 0
    run_fit: RunFit | None = None  # If the state was fitted to whole runs.
    address: int = field(init=False)  # Of the figures that compiled code reads.
    _figures: np.ndarray = field(init=False)
    _pace_factor: float = field(init=False)
    # A scheduler asks for the same margins in every call. They are by quantile and prior scale.
    _known_margins: dict[tuple[float, float], Margins] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        state = np.maximum(self.state, _LOWEST)
        factor = self.pace.factor(self.errors[DECODE_STEP].noise)
        figures = factor * np.append(state, state[_BY_KNOT].min())
        vars(self).update(
            state=state, address=figures.ctypes.data, _figures=figures, _pace_factor=factor
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy needs an address of its own."""
        learned = (self.state, self.covariance, self.errors, self.pace, self.observations)
        return Correction, (*learned, self.run_fit)

    @property
    def has_learned(self) -> bool:
        return self.observations > 0 or self.run_fit is not None

    def margins(self, quantile: float, prior_scale: float) -> Margins:
        margins = self._known_margins.get((quantile, prior_scale))
        if margins is None:
            margins = self._work_out_margins(quantile, prior_scale)
            if len(self._known_margins) < _MOST_KNOWN_MARGINS:
                self._known_margins[quantile, prior_scale] = margins
        return margins

    def _work_out_margins(self, quantile: float, prior_scale: float) -> Margins:
        scales = self.run_fit.step_scales if self.run_fit else (prior_scale, prior_scale)
        return Margins(
            self.errors[DECODE_STEP].residuals.margin(quantile, scales[DECODE_STEP]),
            self.errors[PROMPT_STEP].residuals.margin(quantile, scales[PROMPT_STEP]),
        )

    def sensitivity(self, step: StepTimes) -> np.ndarray:
        """The derivatives of the logarithm of a step's time, by each overhead and log gain."""
        inputs = self._inputs(step)
        derivatives = inputs / (inputs @ self.state)
        derivatives[GAINS] *= self.state[GAINS]
        return derivatives

    def after(self, step: StepTimes, measured_us: float, one_token_us: float) -> "Correction":
        """The correction that has also seen this step. `one_token_us` sets the overheads' scale."""
        observed = self._observation(step, measured_us)
        errors = _with_outlier_counted(self.errors[observed.kind], observed)
        if observed.is_outlier and observed.side * errors.outliers < _OUTLIER_RUN:
            return self._past_isolated_outlier(observed, errors)
        prior = _prior_covariance(one_token_us)
        if self.covariance is None:
            return self._started_at(observed, prior)
        innovation = _innovation(observed, errors.noise, self.covariance, prior)
        errors = _with_surprise_counted(errors, observed, innovation)
        errors = errors._replace(residuals=errors.residuals.after(observed.bounded_ratio))
        if observed.is_outlier or abs(errors.surprises) >= _DRIFT_RUN:
            return self._at_new_level(observed, innovation, errors)
        return self._robustly_updated(observed, innovation, errors)

    def _observation(self, step: StepTimes, measured_us: float) -> _Observation:
        inputs = self._inputs(step)
        steady_us = float(inputs @ self.state)
        ratio = measured_us / steady_us / self._pace_factor
        return _Observation(kind_of(step), inputs, steady_us, ratio)

    def _inputs(self, step: StepTimes) -> np.ndarray:
        place, between = gain_place(step)
        knots = slice(place, place + 2)
        knot_weights = np.array([1 - between, between])
        attention = ATTENTION_GAINS + kind_of(step)
        room_under_floor_us = knot_weights @ self.state[knots] * (step.floor_us - step.counted_us)
        inputs = np.zeros(FIGURES)
        inputs[HOST_US] = 1
        inputs[REQUEST_US] = step.requests
        inputs[PROMPT_US] = kind_of(step) == PROMPT_STEP
        if room_under_floor_us > self.state[attention] * step.attention_us:
            inputs[knots] = knot_weights * (step.host_us + step.floor_us)
        else:
            inputs[knots] = knot_weights * (step.host_us + step.counted_us)
            inputs[attention] = step.attention_us
        return inputs

    def _past_isolated_outlier(self, observed: _Observation, errors: Errors) -> "Correction":
        """It moves no prediction. Once there are enough residuals, it counts among them."""
        if errors.residuals.are_enough:
            errors = errors._replace(residuals=errors.residuals.after(observed.bounded_ratio))
        return self._next(observed, errors)

    def _started_at(self, observed: _Observation, prior: np.ndarray) -> "Correction":
        """The first step sets the level, and the filter starts from there."""
        ratio = observed.ratio
        return self._next(observed, Errors(), state=self.state * ratio, covariance=prior * ratio**2)

    def _at_new_level(
        self, observed: _Observation, innovation: _Innovation, errors: Errors
    ) -> "Correction":
        """After a lasting change, this kind of step is in doubt again. The other finds its own."""
        in_doubt = observed.kind == _KIND_OF_FIGURE
        if observed.kind == DECODE_STEP:
            in_doubt |= _KIND_OF_FIGURE == _BOTH_KINDS
        error = observed.bounded_ratio * self._pace_factor - 1
        new_doubt = min(4 * error**2, 1.0) * innovation.prior * np.outer(in_doubt, in_doubt)
        state, covariance = _kalman_update(
            self.state, innovation.covariance + new_doubt, innovation.inputs, error, errors.noise**2
        )
        return self._next(
            observed,
            errors._replace(surprises=0),
            state=state,
            covariance=covariance,
            pace=self.pace._replace(recent=0.0),
        )

    def _robustly_updated(
        self, observed: _Observation, innovation: _Innovation, errors: Errors
    ) -> "Correction":
        """No step moves the state further than one that only just surprises."""
        surprise = innovation.surprise
        noise_variance = errors.noise**2 + innovation.variance * max(surprise - 1, 0.0)
        state, covariance = _kalman_update(
            self.state, innovation.covariance, innovation.inputs, innovation.error, noise_variance
        )
        tamed_ratio = (1 + innovation.error / max(surprise, 1.0)) * self._pace_factor
        explained_ratio = float(innovation.inputs @ np.maximum(state, _LOWEST))
        return self._next(
            observed,
            errors._replace(noise=_adapted_noise(errors.noise, surprise)),
            state=state,
            covariance=covariance,
            pace=self.pace.after(math.log(tamed_ratio) - math.log(explained_ratio)),
        )

    def _next(self, observed: _Observation, errors: Errors, **changes: Any) -> "Correction":
        by_kind = list(self.errors)
        by_kind[observed.kind] = errors
        return replace(self, errors=tuple(by_kind), observations=self.observations + 1, **changes)


@cache
def _prior_covariance(one_token_us: float) -> np.ndarray:
    """Gains move together, those of one kind and of nearby token counts most of all."""
    overhead_us = _OVERHEAD_US + _OVERHEAD_SHARE * one_token_us
    same_kind = _KIND_OF_FIGURE[:, None] == _KIND_OF_FIGURE
    kind_variance = _KIND_GAIN**2 * same_kind
    octaves = np.tile(np.log2(KNOTS), 2)
    nearness = np.exp(-np.abs(octaves[:, None] - octaves) / _LOCAL_OCTAVES)

    prior = np.zeros((FIGURES, FIGURES))
    prior[OVERHEADS, OVERHEADS] = np.diag((np.array(_OVERHEAD_MULTIPLES) * overhead_us) ** 2)
    prior[GAINS, GAINS] = _COMMON_GAIN**2 + kind_variance[GAINS, GAINS]
    prior[_ATTENTION, _ATTENTION] += _ATTENTION_GAIN**2 + kind_variance[_ATTENTION, _ATTENTION]
    prior[_BY_KNOT, _BY_KNOT] += nearness * (_LOCAL_GAIN**2 + kind_variance[_BY_KNOT, _BY_KNOT])
    return prior


def _with_outlier_counted(errors: Errors, observed: _Observation) -> Errors:
    outliers = _OUTLIER_FADING * errors.outliers
    if observed.is_outlier:
        outliers += observed.side
    return errors._replace(outliers=outliers)


def _with_surprise_counted(
    errors: Errors, observed: _Observation, innovation: _Innovation
) -> Errors:
    if innovation.surprise <= 1:
        return errors._replace(surprises=0)
    continues_a_run = errors.surprises * observed.side > 0
    earlier = errors.surprises if continues_a_run else 0
    return errors._replace(surprises=earlier + observed.side)


def _innovation(
    observed: _Observation, noise: float, covariance: np.ndarray, prior: np.ndarray
) -> _Innovation:
    level = observed.steady_us / float(observed.inputs @ _UNCORRECTED)
    prior = prior * level**2
    inputs = observed.inputs / observed.steady_us
    covariance = covariance + _FORGETTING * prior
    variance = max(float(inputs @ covariance @ inputs), 0.0) + noise**2  # Rounding can pass zero.
    return _Innovation(inputs, prior, covariance, observed.bounded_ratio - 1, variance)


def _adapted_noise(noise: float, surprise: float) -> float:
    """It grows after a step that was further off than expected, and shrinks after any other."""
    excess = min(surprise, 1.0) ** 2 * _SURPRISE**2 - 1
    adapted = noise * math.sqrt(1 + excess / _NOISE_MEMORY_STEPS)
    return min(max(adapted, LEAST_NOISE), 1.0)


def _kalman_update(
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
    # A figure that fell too low comes back along the covariance, so that the others make up for it.
    # Only the first few do, which bounds the time of a call. Any others are clipped later.
    for figure in np.flatnonzero(state < _LOWEST)[:KNOT_GAINS]:
        deficit = max(_LOWEST[figure] - state[figure], 0.0)
        state = state + covariance[figure] * (deficit / covariance[figure, figure])
    return state, covariance
