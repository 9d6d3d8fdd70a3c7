"""Finding the lowest rung at which an attempt succeeds, where higher rungs are easier.

A rung is a number of groups, or a step down in the rate.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

Result = TypeVar("Result")
Setting = TypeVar("Setting")


class Rungs(NamedTuple):
    lowest: int
    likely: int
    highest: int


def lowest_rung(attempt: Callable[[int], Result | None], rungs: Rungs) -> Result | None:
    """The result at the lowest rung that has one."""
    _, result = _climb_down(attempt, rungs) or (None, None)
    return result


def lowest_rung_of_any(
    attempt: Callable[[Setting, int], Result | None], settings: Sequence[Setting], rungs: Rungs
) -> Result | None:
    """The same, with whichever setting reaches lowest.

    A later setting matters only if it beats the best so far, so it begins one rung below that.
    """
    best = None
    for setting in settings:
        if found := _climb_down(partial(attempt, setting), rungs):
            rung, best = found
            rungs = rungs._replace(highest=rung - 1)
        rungs = rungs._replace(likely=rungs.highest)
    return best


def _climb_down(attempt: Callable[[int], Result | None], rungs: Rungs) -> tuple[int, Result] | None:
    """Stride out from the likely rung until the answer is enclosed, and then bisect."""
    highest_failed = rungs.lowest - 1
    lowest_passed = rungs.highest + 1
    found = None
    rung = min(max(rungs.likely, rungs.lowest), rungs.highest)
    stride = 1
    while highest_failed + 1 < lowest_passed:
        result = attempt(rung)
        if result is None:
            highest_failed = rung
        else:
            lowest_passed = rung
            found = (rung, result)
        if found is None:
            rung = min(rung + stride, rungs.highest)
        elif highest_failed < rungs.lowest:
            rung = max(rung - stride, rungs.lowest)
        else:
            rung = (highest_failed + lowest_passed) // 2
        stride *= 2
    return found
