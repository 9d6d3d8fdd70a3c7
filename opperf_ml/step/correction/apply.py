"""From a step's times to its corrected time. This is compiled; `kalman` learns the figures."""

from typing import Any, NamedTuple

from opperf_ml.compiled.jit import jitable

# The token counts at which a gain is learned. Between them it is interpolated.
_KNOT_TOKENS = (1, 4, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 16384)
KNOTS = tuple(map(float, _KNOT_TOKENS))

# There are two kinds of step, and each has gains of its own.
DECODE_STEP = 0
PROMPT_STEP = 1

# A correction is an array of figures, in these places.
HOST_US = 0  # For every step.
REQUEST_US = 1  # For each request.
PROMPT_US = 2  # For a step with a prompt.
ATTENTION_GAINS = 3  # One for each kind of step.
KNOT_GAINS = ATTENTION_GAINS + 2  # For each kind of step, one at each knot.
FIGURES = KNOT_GAINS + 2 * len(KNOTS)
LEAST_GAIN = FIGURES  # It is not learned, but kept after the rest for the search's bounds.


class StepTimes(NamedTuple):
    """A batch's counts, and its times before any correction."""

    tokens: float
    requests: float
    prompt_tokens: float
    counted_us: float  # In the operators that a count drives.
    attention_us: float
    host_us: float
    floor_us: float  # The device takes no less, since it waits for the host to launch its kernels.

    @property
    def device_us(self) -> float:
        return self.counted_us + self.attention_us


@jitable
def kind_of(step: StepTimes) -> int:
    return PROMPT_STEP if step.prompt_tokens > 0 else DECODE_STEP


@jitable
def gain_place(step: StepTimes) -> tuple[int, float]:
    """The first of the two gains that a step lies between, and how far it is towards the second."""
    knot = 0
    while knot < len(KNOTS) - 2 and step.tokens >= KNOTS[knot + 1]:
        knot += 1
    between = min((step.tokens - KNOTS[knot]) / (KNOTS[knot + 1] - KNOTS[knot]), 1.0)
    return KNOT_GAINS + len(KNOTS) * kind_of(step) + knot, between


@jitable
def least_gain(correction: Any) -> float:
    return correction[LEAST_GAIN]


@jitable
def corrected_us(correction: Any, step: StepTimes) -> float:
    """It never falls as the attention time rises, which keeps the search's lower bounds safe."""
    place, between = gain_place(step)
    gain = correction[place] + between * (correction[place + 1] - correction[place])
    attention_gain = correction[ATTENTION_GAINS + kind_of(step)]
    device_us = gain * step.counted_us + attention_gain * step.attention_us
    overhead_us = correction[HOST_US] + correction[REQUEST_US] * step.requests
    if kind_of(step) == PROMPT_STEP:
        overhead_us += correction[PROMPT_US]
    return overhead_us + gain * step.host_us + max(device_us, gain * step.floor_us)
