"""Repeating a timing until its median is stable.

A sample is the time of a batch of calls, divided by their number. The spread of the samples is
their interquartile range over their median.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opperf_ml.measure.device.protocol import Message

LEAST_REPEATS = 3  # Even past the cap on time.
STEADY_REPEATS = 10  # The fewest that can count as stable.
MOST_REPEATS = 200
_STABLE_ERROR = 0.005  # The median's standard error, over the median.
# For normal noise, a median's standard error is this many interquartile ranges, over the root of
# the number of samples.
_MEDIAN_ERROR_PER_SPREAD = 0.93


class Pace(NamedTuple):
    """How much time to spend on a shape.

    Attributes:
        sample_us: Calls are batched to fill this, so that the cost of starting a batch is lost.
        cap_us: The device time after which repeating stops, stable or not.
        round_trip_s: Roughly what a request to the worker costs besides its calls.
    """

    sample_us: float
    cap_us: float
    round_trip_s: float


ACCELERATOR_PACE = Pace(sample_us=2_000, cap_us=500_000, round_trip_s=0.1)
CPU_PACE = Pace(sample_us=5_000, cap_us=80_000, round_trip_s=0.02)


def seconds_to_measure(latency_us: float, on_cpu: bool) -> float:
    """Estimate how long a shape takes to measure, allowing twice the repeats of a steady one."""
    pace = CPU_PACE if on_cpu else ACCELERATOR_PACE
    uncapped_us = 2 * STEADY_REPEATS * max(latency_us, pace.sample_us)
    capped_us = max(pace.cap_us, LEAST_REPEATS * latency_us)
    warm_ups_us = 4 * latency_us
    return (min(uncapped_us, capped_us) + warm_ups_us) / 1e6 + pace.round_trip_s


def summary(samples_us: Sequence[float]) -> Message:
    """The median, the spread and the number of the samples."""
    low, median, high = map(float, np.percentile(samples_us, (25, 50, 75)))
    return {
        "latency_us": median,
        "spread": (high - low) / median if median else 0.0,
        "repeats": len(samples_us),
    }


def until_stable(batch_us: Callable[[], float], calls: int, cap_us: float) -> Message:
    """Take samples until their median is stable or a limit is reached, and return the timing.

    `batch_us` times a batch of `calls` calls. Only its answers decide when to stop, so ranks that
    share them stop together.
    """
    samples_us: list[float] = []
    while True:
        samples_us.append(batch_us() / calls)
        is_stable = _is_stable(samples_us)
        is_out_of_time = len(samples_us) >= LEAST_REPEATS and sum(samples_us) * calls >= cap_us
        if is_stable or is_out_of_time or len(samples_us) >= MOST_REPEATS:
            details = {"calls_per_repeat": calls, "stable": is_stable}
            return {**summary(samples_us), "details": details}


def _is_stable(samples_us: Sequence[float]) -> bool:
    if len(samples_us) < STEADY_REPEATS:
        return False
    spread = summary(samples_us)["spread"]
    return _MEDIAN_ERROR_PER_SPREAD * spread / math.sqrt(len(samples_us)) <= _STABLE_ERROR
