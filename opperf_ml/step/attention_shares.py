"""The attention time of unlike requests, from the times of uniform batches. This is compiled.

A request's curve gives the time of n requests like it, against n. Say that in 100 us the device
can serve 4 requests like A, or 2 like B. For that long, one A holds a quarter of the device and one
B a half. So A, A and B together fill it, and take 100 us.

A batch takes the time at which its requests' shares add up to 1. A uniform batch then gets its own
time, a launch is paid once, no batch is faster than its slowest request, and no request shortens a
step.
"""

from typing import Any

from opperf_ml.compiled.counting import count_up_to
from opperf_ml.compiled.jit import jitable
from opperf_ml.compiled.pointers import doubles

# The request counts at which a curve has its points.
COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 4096)
POINTS = len(COUNTS)
_INNER_POINTS = POINTS - 2
_TOLERANCE = 1e-11
_MOST_ROUNDS = 80


@jitable
def interval_of(knots: Any, length: int, value: float) -> tuple[int, float]:
    """The knot at or below `value`, and how far the value is towards the next."""
    low = 0
    span = length - 1
    while span > 1:
        half = span // 2
        low += half * (knots[low + half] <= value)  # With no branch to mispredict.
        span -= half
    return low, (value - knots[low]) / (knots[low + 1] - knots[low])


@jitable
def shared_us(counts: Any, curves: Any, requests: int) -> float:
    """The batch's time, by Newton's method within a bracket.

    `curves` is [requests, POINTS], and each curve rises strictly.
    """
    if not requests:
        return 0.0
    least_us, time_us, most_us = _bracket(counts, curves, requests)
    for _ in range(_MOST_ROUNDS):
        if most_us - least_us <= _TOLERANCE * most_us:
            break
        shares, falling = _shares(counts, curves, requests, time_us)
        if abs(shares - 1) <= _TOLERANCE:
            break
        if shares > 1:
            least_us = time_us
        else:
            most_us = time_us
        time_us += (shares - 1) * shares / falling
        if not least_us < time_us < most_us:
            time_us = (least_us + most_us) / 2
    return round(time_us, 3)  # To a nanosecond, so that the order of the requests does not show.


@jitable
def _bracket(counts: Any, curves: Any, requests: int) -> tuple[float, float, float]:
    """The least time, a first guess and the most, from uniform batches of as many requests."""
    point, between = interval_of(counts, POINTS, requests)
    slowest_alone_us = 0.0
    least_us = 1e300
    most_us = 0.0
    mean_us = 0.0
    for request in range(requests):
        curve = doubles(curves, request * POINTS)
        uniform_us = curve[point] + between * (curve[point + 1] - curve[point])
        slowest_alone_us = max(slowest_alone_us, curve[0])
        least_us = min(least_us, uniform_us)
        most_us = max(most_us, uniform_us)
        mean_us += uniform_us / requests
    least_us = max(least_us, slowest_alone_us)
    return least_us, max(mean_us, least_us), most_us


@jitable
def _shares(counts: Any, curves: Any, requests: int, time_us: float) -> tuple[float, float]:
    """The sum of the requests' shares at a time, and how fast it falls as the time rises."""
    shares = 0.0
    falling = 0.0
    for request in range(requests):
        curve = doubles(curves, request * POINTS)
        point = count_up_to(doubles(curve, 1), _INNER_POINTS, time_us)
        slope = (counts[point + 1] - counts[point]) / (curve[point + 1] - curve[point])
        share = 1 / (counts[point] + (time_us - curve[point]) * slope)
        shares += share
        falling += slope * share * share
    return shares, falling
