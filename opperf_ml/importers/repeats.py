"""Merging repeats, which are rows that measured the same shape in the same way."""

import hashlib
import statistics
from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from opperf_ml.core.fields import Shape
from opperf_ml.data.store import Measurement
from opperf_ml.importers.row_reader import Case

_FEWEST_REPEATS_FOR_SPREAD = 4


def repeat_key(row: Case | Measurement, shape: Shape) -> Hashable:
    """Return what repeats have in common: the op, shape, method, software and role."""
    return (
        row.op,
        tuple(map(shape.get, sorted(shape))),
        row.method,
        tuple(sorted(row.software.items())),
        row.role,
    )


def measurement_of(case: Case, shape: Shape, times_us: Iterable[float]) -> Measurement:
    """Return one measurement for the repeats of a shape in one file."""
    times_us = sorted(times_us)
    median_us = _median(times_us)
    spread = None
    if len(times_us) >= _FEWEST_REPEATS_FOR_SPREAD:
        low_us, _, high_us = statistics.quantiles(times_us, method="inclusive")
        spread = (high_us - low_us) / median_us
    return Measurement(
        op=case.op,
        shape=shape,
        latency_us=median_us,
        method=case.method,
        spread=spread,
        repeats=len(times_us),
        software=case.software,
        role=case.role,
        origin=_origin(case.role, times_us),
    )


def merge_repeats(rows: Iterable[Measurement]) -> list[Measurement]:
    """Return one row, at the median, for each shape, method, software and role."""
    groups: dict[Hashable, list[Measurement]] = {}
    for row in rows:
        groups.setdefault(repeat_key(row, row.shape), []).append(row)
    return [group[0] if len(group) == 1 else _merged(group) for group in groups.values()]


def _merged(group: list[Measurement]) -> Measurement:
    first = group[0]
    # One run may have been saved in two files, and it counts once.
    distinct = {(row.origin, row.latency_us): row for row in group}.values()
    if len(distinct) == 1:
        return first
    times_us = sorted(row.latency_us for row in distinct)
    return replace(
        first,
        latency_us=_median(times_us),
        repeats=sum(row.repeats for row in distinct),
        spread=None,
        origin=_origin(first.role, times_us),
    )


def _median(times_us: Sequence[float]) -> float:
    if len(times_us) == 1:
        return times_us[0]
    # Rounded, so that the mean of a middle pair is 31.94 and not 31.939999999999998.
    return float(f"{statistics.median(times_us):.12g}")


def _origin(role: str, times_us: Sequence[float]) -> str:
    """Return a digest of the times themselves, and not of their file.

    A file that is saved again, renamed or extended then adds only what is new to the store.
    """
    return hashlib.sha256(role.encode() + array("d", times_us).tobytes()).hexdigest()[:16]
