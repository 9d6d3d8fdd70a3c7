"""Parting a profile's time into waiting, work that is judged, and work that is not.

A kernel that exchanges data ends only when the last rank has joined it, so its time includes
waiting. Among like calls, the quickest waited least, and is taken to show the work. A lone
call has no like, but its work is at most the time of any larger message in the same group.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Hashable
from statistics import median_low
from typing import NamedTuple

from opperf_ml.importers.profile_calls import KernelCalls, ProfileCalls
from opperf_ml.workflows._audit.results import KernelTime

_WAITING = "waiting for other ranks"


class Accounts(NamedTuple):
    """A profile's time. Each call's time in `work` is without its waiting."""

    work: list[KernelCalls]
    waiting: list[KernelTime]
    unjudged: list[KernelTime]


class _Totals:
    """Adds up calls and time, by kernel and reason."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, str], int] = defaultdict(int)
        self._times_us: dict[tuple[str, str], float] = defaultdict(float)

    def add(self, name: str, reason: str, calls: int, time_us: float) -> None:
        self._calls[name, reason] += calls
        self._times_us[name, reason] += time_us

    def longest_first(self) -> list[KernelTime]:
        totals = [
            KernelTime(name, self._calls[name, reason], time_us, reason)
            for (name, reason), time_us in self._times_us.items()
            if time_us > 0
        ]
        return sorted(totals, key=lambda total: -total.time_us)


def accounts_of(profile: ProfileCalls) -> Accounts:
    """Account for all of the time of a profile's sound rows."""
    waiting = _Totals()

    def without_waiting(name: str, times_us: "array[float]", work_us: float) -> "array[float]":
        waiting_us = sum(time_us - work_us for time_us in times_us if time_us > work_us)
        waiting.add(name, _WAITING, len(times_us), waiting_us)
        return array("d", (min(time_us, work_us) for time_us in times_us))

    exchanges = _quickest_by_size(profile)
    work = []
    for calls in profile.calls.values():
        if calls.includes_waiting:
            times_us = without_waiting(calls.name, calls.times_us, _work_us(calls, exchanges))
            work.append(calls._replace(times_us=times_us))
        else:
            work.append(calls)

    unjudged = _Totals()
    for place, times_us in profile.unsized.items():
        # That these are of one size is only a guess, so their quickest is not trusted.
        work_us = sum(without_waiting(place.name, times_us, median_low(times_us)))
        unjudged.add(place.name, place.reason, len(times_us), work_us)
    for (name, reason), count in profile.reading.skipped.items():
        unjudged.add(name, reason, count, profile.reading.skipped_us[name, reason])
    return Accounts(work, waiting.longest_first(), unjudged.longest_first())


def _quickest_by_size(profile: ProfileCalls) -> dict[Hashable, dict[int, float]]:
    """For each kind of exchange and each size, return the least time at that size or a larger."""
    exchanges = [calls for calls in profile.calls.values() if calls.includes_waiting]
    quickest: dict[Hashable, dict[int, float]] = defaultdict(dict)
    least_so_far_us: dict[Hashable, float] = defaultdict(lambda: math.inf)
    for calls in sorted(exchanges, key=_message_bytes, reverse=True):
        kind = _kind_of_exchange(calls)
        least_so_far_us[kind] = min(least_so_far_us[kind], *calls.times_us)
        quickest[kind][_message_bytes(calls)] = least_so_far_us[kind]
    return quickest


def _work_us(calls: KernelCalls, exchanges: dict[Hashable, dict[int, float]]) -> float:
    if len(calls.times_us) > 1:
        return min(calls.times_us)
    return exchanges[_kind_of_exchange(calls)][_message_bytes(calls)]


def _message_bytes(calls: KernelCalls) -> int:
    return calls.extremes[0]["bytes"]


def _kind_of_exchange(calls: KernelCalls) -> Hashable:
    shape = calls.extremes[0]
    return calls.name, shape["kind"], shape["ranks"]
