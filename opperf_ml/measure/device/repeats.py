"""Repeating a timing until its median is stable."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

STABLE = 0.005  # The median's standard error, over the median.
LEAST, ENOUGH, MOST = 3, 10, 200


class Pace(NamedTuple):
    sample_us: (
        float  # Calls are batched to fill this, so that the cost of starting a batch is lost in it.
    )
    cap_us: float  # Device time after which repeating stops, stable or not.


ACCELERATOR_PACE, CPU_PACE = (
    Pace(sample_us=2_000, cap_us=500_000),
    Pace(sample_us=5_000, cap_us=80_000),
)


def seconds_to_measure(latency_us: float, on_cpu: bool) -> float:
    """Roughly: warm-ups, twice the repeats of a steady shape, and the round trip."""
    pace = CPU_PACE if on_cpu else ACCELERATOR_PACE
    repeats_us = min(
        2 * ENOUGH * max(latency_us, pace.sample_us), max(pace.cap_us, LEAST * latency_us)
    )
    return (repeats_us + 4 * latency_us) / 1e6 + (0.02 if on_cpu else 0.1)


def summary(samples_us: Sequence[float]) -> dict[str, Any]:
    low, median, high = (float(value) for value in np.percentile(samples_us, (25, 50, 75)))
    return {
        "latency_us": median,
        "spread": (high - low) / median if median else 0.0,
        "repeats": len(samples_us),
    }


def until_stable(batch_us: Callable[[], float], calls: int, cap_us: float) -> dict[str, Any]:
    """`batch_us` times `calls` calls. Only its answers decide when to stop, so ranks that share them stop together."""
    samples: list[float] = []
    while True:
        samples.append(batch_us() / calls)
        count = len(samples)
        # For normal noise the standard error of a median is 0.93 interquartile ranges over the root of the count.
        stable = count >= ENOUGH and 0.93 * summary(samples)["spread"] / math.sqrt(count) <= STABLE
        if stable or count >= MOST or (count >= LEAST and sum(samples) * calls >= cap_us):
            return {**summary(samples), "details": {"calls_per_repeat": calls, "stable": stable}}
