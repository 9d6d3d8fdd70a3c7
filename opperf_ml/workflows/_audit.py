"""Finding the kernels of a profile that run slower than they should.

An op's level is the factor by which all of its kernels in the profile differ from the model.
"""

import logging
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import TypedDict

import numpy as np

from opperf_ml.bundle.timing import SERVING
from opperf_ml.core.constants import assumed
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.core.rounding import ceil_div
from opperf_ml.data.tables.sheet import Table, is_frame
from opperf_ml.hardware import Hardware, known_profiles
from opperf_ml.importers import Reading, read_measurements
from opperf_ml.importers.detect import as_tables
from opperf_ml.ops import FAMILIES, Shape
from opperf_ml.query.answers import Answers
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.workflows._explain import explain_loaded

log = logging.getLogger(__name__)

# A profile's folder holds the same calls in several forms. The first of these that it has is read.
_PROFILE_FILES = ("kernel_details.csv", "op_summary_*.csv", "*profiler*.db", "msprof*.db")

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
_ALIGNMENTS = (16, 128, 256)  # Padding is tried up to a multiple of each.
_WORTH_PADDING = 0.9  # The padded shape must take less than this share of the time.


class Padding(TypedDict):
    """A larger shape that would run faster.

    Attributes:
        shape: The padded shape.
        expected_us: The time that a call would then take.
    """

    shape: Shape
    expected_us: float


@dataclass(frozen=True)
class AuditedKernel:
    """The calls of one kernel at one shape. A few stragglers among them are listed apart.

    Attributes:
        name: The kernel's type in the profile, or else the op.
        op: The op's name.
        shape: The shape of the calls.
        calls: How many there were.
        measured_us: The mean time of a call.
        expected_us: The predicted time of a call, moved to the op's level in the profile.
        low_us: The lower end of the 90% interval.
        high_us: The upper end.
        source: The prediction's source, such as "model" or "transferred".
        lost_us: The time beyond the expected, summed over all the calls.
        marked: Whether the mean time is above the interval.
        limited_by: The largest cost of the shape, as `explain` names it.
        padded: A larger shape that would be a tenth faster or more, if there is one.
    """

    name: str
    op: str
    shape: Shape
    calls: int
    measured_us: float
    expected_us: float
    low_us: float
    high_us: float
    source: str
    lost_us: float
    marked: bool
    limited_by: str
    padded: Padding | None


@dataclass(frozen=True)
class Audited:
    """The result of `audit`.

    Attributes:
        hardware: The chip that the profile was judged as.
        judged_share: The share of the profile's device time that is in ops that we model.
        levels: By op, the median of measured over predicted time. It is 1 for an op with too few
            shapes to tell.
        kernels: Those that are slower than expected or worth padding, the most time lost first.
    """

    hardware: str
    judged_share: float
    levels: dict[str, float]
    kernels: list[AuditedKernel] = field(repr=False)


@dataclass(frozen=True)
class _KernelCalls:
    """Every call in the profile of one kernel at one shape."""

    name: str
    shape: Shape
    times_us: list[float] = field(default_factory=list)


def audit(
    profile: Table, *, hardware: PathOrName | None = None, home: PathOrName | None = None
) -> Audited:
    """List the kernels of a profile that run slower than predicted, or would gain from padding.

    Args:
        profile: A kernel_details.csv, a profiler's database, their folder, or a DataFrame of one.
        hardware: The chip that was profiled. The default is `Predictor`'s.
        home: The folder of measurements and models. The default is `Predictor`'s.

    Returns:
        The kernels, ranked by the time that they lose.

    Raises:
        DataError: The profile cannot be read, or holds none of our ops.
    """
    catalogue = Catalogue(Home.find(home))
    chip = catalogue.hardware(hardware)
    reading = _read_profile(profile, chip, catalogue.home)

    levels = {}
    kernels = []
    for op, groups in _calls_by_op(reading).items():
        loaded = catalogue.load(FAMILIES[op], chip, SERVING)
        levels[op], judged = _judge_op(loaded, groups)
        kernels += judged
    kernels.sort(key=lambda kernel: -kernel.lost_us)

    judged_us = sum(sum(calls.times_us) for calls in reading.calls)
    return Audited(
        hardware=chip.name,
        judged_share=judged_us / reading.total_us,
        levels=levels,
        kernels=kernels,
    )


def _read_profile(profile: Table, chip: Hardware, home: Home) -> Reading:
    tables = []
    for table in as_tables(profile):
        tables += _without_copies(table)
    reading = read_measurements(tables, chip)
    _warn_of_other_chip(reading, chip, home)
    for assumption in reading.assumed:
        log.info("note: %s", assumption)
    if reading.unusable:
        log.warning(
            "warning: %d rows could not be judged, such as %s",
            reading.unusable,
            reading.unusable_examples[0],
        )
    return reading


def _without_copies(table: Table) -> list[Table]:
    """For a profile's folder, return the files of one form, so that no call counts twice."""
    if not is_frame(table):
        for pattern in _PROFILE_FILES:
            if paths := sorted(Path(table).rglob(pattern)):
                return paths
    return [table]


def _warn_of_other_chip(reading: Reading, chip: Hardware, home: Home) -> None:
    """Large matrix products fill the chip, so the cores that they ran on hint at which it was."""
    if not reading.product_us_by_cores:
        return
    ((cores, _),) = reading.product_us_by_cores.most_common(1)
    if not cores.isdecimal() or int(cores) == chip.cores:
        return
    fitting_chips = [
        profile.name
        for profile in known_profiles(home).values()
        if profile.vendor == "ascend" and str(profile.cores) == cores
    ]
    if fitting_chips or int(cores) > chip.cores:
        hint = f" These have {cores}: {', '.join(fitting_chips)}" if fitting_chips else ""
        log.warning(
            "warning: the profile's products run on %s cores, and %s has %d."
            " Is `hardware=` right?%s",
            cores,
            chip.name,
            chip.cores,
            hint,
        )


def _calls_by_op(reading: Reading) -> dict[str, list[_KernelCalls]]:
    """Gather the calls of each kernel and shape from all of the files."""
    groups: dict[tuple[object, ...], _KernelCalls] = {}
    by_op = defaultdict(list)
    for calls in reading.calls:
        op = calls.row.op
        name = calls.kernel or op
        key = (op, name, FAMILIES[op].key(calls.row.shape))
        if key not in groups:
            shape = {field: calls.row.shape[field] for field in FAMILIES[op].names}
            groups[key] = _KernelCalls(name, shape)
            by_op[op].append(groups[key])
        groups[key].times_us.extend(calls.times_us)
    return by_op


def _judge_op(
    loaded: LoadedFamily, groups: list[_KernelCalls]
) -> tuple[float, list[AuditedKernel]]:
    """Return an op's level, and those of its kernels that are worth listing."""
    answers = loaded.answers(loaded.family.encode(calls.shape for calls in groups))
    level = 1.0
    if len(groups) >= _SHAPES_FOR_LEVEL:
        measured_us = np.array([np.median(calls.times_us) for calls in groups])
        log_errors = np.log(measured_us / answers.predicted_us)
        level = float(np.exp(np.median(log_errors)))
        answers = _fit_to_profile(answers, log_errors)
    kernels = []
    for index, calls in enumerate(groups):
        kernels += _judge_kernel(loaded, calls, answers[index : index + 1])
    return level, kernels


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


def _judge_kernel(
    loaded: LoadedFamily, calls: _KernelCalls, answer: Answers
) -> list[AuditedKernel]:
    expected_us = answer.predicted_us.item()
    high_us = answer.high_us.item()
    padded = _faster_padding(loaded, calls.shape, expected_us)
    kernels = []
    for times_us in _stragglers_apart(np.array(calls.times_us), high_us):
        measured_us = float(times_us.mean())
        if measured_us > expected_us or padded:
            kernel = AuditedKernel(
                name=calls.name,
                op=loaded.family.name,
                shape=calls.shape,
                calls=len(times_us),
                measured_us=measured_us,
                expected_us=expected_us,
                low_us=answer.low_us.item(),
                high_us=high_us,
                source=answer.sources.item(),
                lost_us=len(times_us) * (measured_us - expected_us),
                marked=measured_us > high_us,
                limited_by=explain_loaded(loaded, calls.shape)["limited_by"],
                padded=padded,
            )
            kernels.append(kernel)
    return kernels


def _stragglers_apart(times_us: np.ndarray, high_us: float) -> list[np.ndarray]:
    """Split a few slow calls from the many like them, whose mean would hide them."""
    if times_us.mean() > high_us:
        return [times_us]
    straggles = times_us > max(high_us, _STRAGGLER_RATIO * np.median(times_us))
    return [part for part in (times_us[straggles], times_us[~straggles]) if len(part)]


def _faster_padding(loaded: LoadedFamily, shape: Shape, expected_us: float) -> Padding | None:
    names = loaded.family.paddable
    if not names:
        return None
    all_sizes = product(*(_padded_sizes(shape[name]) for name in names))
    shapes = [shape | dict(zip(names, sizes, strict=True)) for sizes in all_sizes]
    times_us = loaded.answers(loaded.family.encode(shapes)).predicted_us
    fastest = int(np.nanargmin(times_us))  # A shape that breaks one of the op's rules is NaN.
    share = times_us[fastest] / times_us[0]  # The first shape is the unpadded one.
    if share < _WORTH_PADDING:
        return Padding(shape=shapes[fastest], expected_us=float(share * expected_us))
    return None


def _padded_sizes(size: int) -> list[int]:
    """Return the size itself, and then each larger one that is aligned."""
    aligned = {ceil_div(size, alignment) * alignment for alignment in _ALIGNMENTS}
    return sorted({size, *aligned})
