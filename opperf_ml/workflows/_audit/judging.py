"""Holding one op's calls against its model.

An op's level is the factor by which all of its kernels in the profile differ from the model.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from opperf_ml.core.constants import assumed
from opperf_ml.importers.profile_calls import KernelCalls
from opperf_ml.ops import Shape
from opperf_ml.query.answers import Answers
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.records import SOURCES
from opperf_ml.workflows._audit.padding import faster_paddings
from opperf_ml.workflows._audit.results import AuditedKernel, Padding, RangedKernel
from opperf_ml.workflows._explain.costs import Limit, limits_of

log = logging.getLogger(__name__)

_SHAPES_FOR_LEVEL = assumed(
    6, "With fewer shapes of an op, an audited profile says too little of its level and scatter."
)
_REACH_IN_MEDIANS = assumed(
    3.5,
    "An audit's interval reaches this many median deviations to each side, a little over the 3.3"
    " that hold 90% of a Laplace distribution.",
)
_LEAST_REACH = assumed(
    1.1, "An audit narrows no interval below this factor, since smaller differences may be noise."
)
_STRAGGLER_RATIO = 1.4  # A call straggles if it takes this many times the median of its like.
_BATCH_SHAPES = 4096  # This keeps the memory for padded shapes small.
_PROGRESS_SHAPES = 8 * _BATCH_SHAPES


class Judgement(NamedTuple):
    """An op's level, its kernels that are worth listing, and those that lack a size."""

    level: float
    kernels: list[AuditedKernel]
    ranged: list[RangedKernel]


class _Expectation(NamedTuple):
    """What is expected of some calls, at the slowest shape that they may have had."""

    shape: Shape
    expected_us: float
    low_us: float
    high_us: float
    source: str
    limit: Limit
    padded: Padding | None


def judge_op(loaded: LoadedFamily, groups: Sequence[KernelCalls]) -> Judgement:
    """Judge all of an op's calls in a profile."""
    # Each group has a run of rows, one for each of its extreme shapes.
    shapes = [shape for calls in groups for shape in calls.extremes]
    counts = [len(calls.extremes) for calls in groups]
    runs = [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]
    codes = loaded.family.encode(shapes)
    answers = _scaled(loaded.answers(codes), np.repeat([calls.share for calls in groups], counts))
    level = _move_to_level(answers, groups, runs)

    predicted_us = answers.predicted_us.tolist()
    slowest = [max(run, key=predicted_us.__getitem__) for run in runs]
    expectations = _expectations(loaded, shapes, codes, answers, slowest)
    kernels: list[AuditedKernel] = []
    ranged = []
    for calls, run, expectation in zip(groups, runs, expectations, strict=True):
        kernels += _worth_listing(calls, expectation)
        if len(run) > 1:
            quickest = min(run, key=predicted_us.__getitem__)
            ranged.append(_ranged(calls, shapes[quickest], predicted_us[quickest], expectation))
    return Judgement(level, kernels, ranged)


def _scaled(answers: Answers, shares: np.ndarray) -> Answers:
    return replace(
        answers,
        predicted_us=answers.predicted_us * shares,
        low_us=answers.low_us * shares,
        high_us=answers.high_us * shares,
    )


def _move_to_level(answers: Answers, groups: Sequence[KernelCalls], runs: list[range]) -> float:
    """Return the op's level, and fit the answers to it in place.

    Only true measurements take part, since a size that was assumed says nothing of the level.
    """
    measured_us = {
        run.start: median(calls.times_us)
        for calls, run in zip(groups, runs, strict=True)
        if calls.is_measurement
    }
    if len(measured_us) < _SHAPES_FOR_LEVEL:
        return 1.0
    rows = np.array(list(measured_us))
    log_errors = np.log(list(measured_us.values())) - np.log(answers.predicted_us[rows])
    answers[rows] = _fit_to_profile(answers[rows], log_errors)
    return float(np.exp(np.median(log_errors)))


def _fit_to_profile(answers: Answers, log_errors: np.ndarray) -> Answers:
    """Move the answers to the profile's level, and narrow their intervals to its scatter.

    Much of a borrowed model's interval is for a level that all of an op's kernels share, and the
    profile shows that level. No answer leaves its interval, and no interval widens.
    """
    median_error = np.median(log_errors)
    lowest_level = np.median(np.log(answers.low_us / answers.predicted_us))
    highest_level = np.median(np.log(answers.high_us / answers.predicted_us))
    level = np.exp(np.clip(median_error, lowest_level, highest_level))
    moved_us = np.clip(answers.predicted_us * level, answers.low_us, answers.high_us)

    median_deviation = np.median(np.abs(log_errors - median_error))
    reach = np.exp(max(_REACH_IN_MEDIANS * median_deviation, np.log(_LEAST_REACH)))
    return replace(
        answers,
        predicted_us=moved_us,
        low_us=np.maximum(answers.low_us, moved_us / reach),
        high_us=np.minimum(answers.high_us, moved_us * reach),
    )


def _expectations(
    loaded: LoadedFamily, shapes: list[Shape], codes: np.ndarray, answers: Answers, rows: list[int]
) -> Iterator[_Expectation]:
    """Yield what is expected of each of these rows."""
    for start in range(0, len(rows), _BATCH_SHAPES):
        if start and start % _PROGRESS_SHAPES == 0:
            log.info(
                "judged %s of %s %s shapes", f"{start:,}", f"{len(rows):,}", loaded.family.name
            )
        batch = np.array(rows[start : start + _BATCH_SHAPES])
        limits = limits_of(loaded, codes[batch], answers.model_numbers[batch], serving=True)
        paddings = faster_paddings(loaded, codes[batch])
        for place, row in enumerate(batch.tolist()):
            expected_us = answers.predicted_us.item(row)
            padded = None
            if place in paddings:
                padded_codes, share = paddings[place]
                padded_shape = loaded.family.decode(padded_codes.tolist())
                padded = Padding(shape=padded_shape, expected_us=share * expected_us)
            yield _Expectation(
                shape=shapes[row],
                expected_us=expected_us,
                low_us=answers.low_us.item(row),
                high_us=answers.high_us.item(row),
                source=SOURCES[answers.source_codes.item(row)],
                limit=limits[place],
                padded=padded,
            )


def _worth_listing(calls: KernelCalls, expectation: _Expectation) -> Iterator[AuditedKernel]:
    for times_us in _stragglers_apart(calls.times_us, expectation.high_us):
        measured_us = fmean(times_us)
        if measured_us > expectation.expected_us or expectation.padded:
            yield AuditedKernel(
                name=calls.name,
                op=calls.op,
                shape=expectation.shape,
                calls=len(times_us),
                measured_us=measured_us,
                expected_us=expectation.expected_us,
                low_us=expectation.low_us,
                high_us=expectation.high_us,
                source=expectation.source,
                lost_us=len(times_us) * (measured_us - expectation.expected_us),
                marked=measured_us > expectation.high_us,
                limited_by=expectation.limit.term,
                padded=expectation.padded,
                bound=expectation.limit.kind,
                open_fields=_open_fields(calls.extremes),
            )


def _stragglers_apart(times_us: Sequence[float], high_us: float) -> list[Sequence[float]]:
    """Split a few slow calls from the many like them, whose mean would hide them."""
    if max(times_us) <= high_us or fmean(times_us) > high_us:
        return [times_us]
    slowest_usual_us = max(high_us, _STRAGGLER_RATIO * median(times_us))
    stragglers = [time_us for time_us in times_us if time_us > slowest_usual_us]
    usual = [time_us for time_us in times_us if time_us <= slowest_usual_us]
    return [part for part in (stragglers, usual) if part]


def _open_fields(extremes: Sequence[Shape]) -> tuple[str, ...]:
    first, *others = extremes
    if not others:
        return ()
    return tuple(name for name in first if any(other[name] != first[name] for other in others))


def _ranged(
    calls: KernelCalls, quickest: Shape, quickest_us: float, slowest: _Expectation
) -> RangedKernel:
    return RangedKernel(
        name=calls.name,
        op=calls.op,
        calls=len(calls.times_us),
        measured_us=fmean(calls.times_us),
        quickest=quickest,
        slowest=slowest.shape,
        quickest_us=quickest_us,
        slowest_us=slowest.expected_us,
    )
