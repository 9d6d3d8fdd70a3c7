"""The attention time of unlike requests, from the times of uniform batches. Compiled.

A request's curve is the time of n requests like it, against n. If N such requests fit in a time T, one takes a share
1 / N of the device for that long. The batch takes the T at which all shares add up to 1. So a uniform batch gets its
own time, a launch is paid once, no batch is faster than its slowest request, and no request shortens a step.
"""

from typing import Any

from opperf_ml.compiled.jit import jitable
from opperf_ml.compiled.pointers import doubles

COUNTS = (
    1,
    2,
    3,
    4,
    6,
    8,
    12,
    16,
    24,
    32,
    48,
    64,
    96,
    128,
    192,
    256,
    384,
    512,
    1024,
    4096,
)  # A curve's points.
POINTS = len(COUNTS)
_TOLERANCE = 1e-11
_MOST_ROUNDS = 80


@jitable
def cell(knots: Any, length: int, value: float) -> tuple[int, float]:
    """The knot at or below `value`, and how far that is towards the next."""
    low, span = 0, length - 1
    while span > 1:
        half = span // 2
        low, span = low + half * (knots[low + half] <= value), span - half
    return low, (value - knots[low]) / (knots[low + 1] - knots[low])


@jitable
def shared_us(counts: Any, curves: Any, requests: int) -> float:
    """`curves` is [requests, POINTS], each strictly rising. Newton's method, kept within a bracket."""
    if not requests:
        return 0.0
    point, between = cell(counts, POINTS, requests)
    slowest_alone, least, most, time_us = 0.0, 1e300, 0.0, 0.0
    for request in range(requests):
        curve = doubles(curves, request * POINTS)
        uniform_us = curve[point] + between * (curve[point + 1] - curve[point])
        slowest_alone, least, most = (
            max(slowest_alone, curve[0]),
            min(least, uniform_us),
            max(most, uniform_us),
        )
        time_us += uniform_us / requests
    least = max(least, slowest_alone)
    time_us = max(time_us, least)
    for _ in range(_MOST_ROUNDS):
        if most - least <= _TOLERANCE * most:
            break
        shares, falling = _shares(counts, curves, requests, time_us)
        if abs(shares - 1) <= _TOLERANCE:
            break
        least, most = (time_us, most) if shares > 1 else (least, time_us)
        time_us += (shares - 1) * shares / falling
        if not least < time_us < most:
            time_us = (least + most) / 2
    return round(time_us, 3)  # To a nanosecond, so that the order of the requests does not show.


@jitable
def _shares(counts: Any, curves: Any, requests: int, time_us: float) -> tuple[float, float]:
    """Their sum, and how fast it falls as the time rises."""
    shares = falling = 0.0
    for request in range(requests):
        curve, point = doubles(curves, request * POINTS), 0
        for later in range(1, POINTS - 1):
            point += curve[later] <= time_us
        slope = (counts[point + 1] - counts[point]) / (curve[point + 1] - curve[point])
        share = 1 / (counts[point] + (time_us - curve[point]) * slope)
        shares, falling = shares + share, falling + slope * share * share
    return shares, falling
