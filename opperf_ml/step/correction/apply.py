"""A step's times to its corrected time. Compiled; `correction` learns the figures."""

from typing import Any, NamedTuple

from opperf_ml.compiled.jit import jitable

# A correction: these figures, then a gain at each knot for steps that only decode, then those for other steps.
# PROMPT_US is for any step with a prompt. The attention gains are also for those two kinds of step.
LEAST_GAIN, HOST_US, REQUEST_US, PROMPT_US, ATTENTION_GAINS = range(5)
GAINS = ATTENTION_GAINS + 2
KNOTS = (
    1.0,
    4.0,
    16.0,
    32.0,
    64.0,
    96.0,
    128.0,
    192.0,
    256.0,
    384.0,
    512.0,
    768.0,
    1024.0,
    2048.0,
    4096.0,
    16384.0,
)


class Step(NamedTuple):
    """A batch as the operator model sees it."""

    tokens: float
    requests: float
    prompt_tokens: float
    other_us: float
    attention_us: float
    host_us: float
    floor_us: float  # The step takes no less on the device, which waits for the host to launch its kernels.


@jitable
def knot_of(step: Step) -> tuple[int, float]:
    """The first of the two gains that a step lies between, and how far it is towards the second."""
    knot = 0
    while knot < len(KNOTS) - 2 and step.tokens >= KNOTS[knot + 1]:
        knot += 1
    between = min((step.tokens - KNOTS[knot]) / (KNOTS[knot + 1] - KNOTS[knot]), 1.0)
    return knot + len(KNOTS) * (step.prompt_tokens > 0), between


@jitable
def least_gain(correction: Any) -> float:
    return correction[LEAST_GAIN]


@jitable
def corrected_us(correction: Any, step: Step) -> float:
    """It never falls as the attention time rises, which keeps the search's lower bounds safe."""
    knot, between = knot_of(step)
    gain = correction[GAINS + knot] + between * (
        correction[GAINS + knot + 1] - correction[GAINS + knot]
    )
    has_prompt = step.prompt_tokens > 0
    device_us = gain * step.other_us + correction[ATTENTION_GAINS + has_prompt] * step.attention_us
    overhead_us = (
        correction[HOST_US]
        + correction[REQUEST_US] * step.requests
        + correction[PROMPT_US] * has_prompt
    )
    return overhead_us + gain * step.host_us + max(device_us, gain * step.floor_us)
