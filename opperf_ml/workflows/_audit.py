"""Which kernels of a profile run slower than they should."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.bundle.timing import SERVING
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.tables.sheet import Table, is_frame
from opperf_ml.hardware import Hardware, known_profiles
from opperf_ml.importers import Reading, read_measurements
from opperf_ml.importers.detect import as_tables
from opperf_ml.ops import FAMILIES, Shape
from opperf_ml.query import entry_points as calls
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.records import SOURCES
from opperf_ml.workflows._explain import explain_served

log = logging.getLogger(__name__)

_COPIES = (
    "kernel_details.csv",
    "op_summary_*.csv",
    "*profiler*.db",
    "msprof*.db",
)  # Of the same calls, in a folder.
_ENOUGH_SHAPES = 6
_LEAST_REACH, _REACH_IN_MEDIANS = (
    np.log(1.1),
    3.5,
)  # Laplace's 95% quantile is 3.3 median deviations.
_STRAGGLER = 1.4  # Times the shape's own median.
_ALIGNMENTS, _WORTH_PADDING = (16, 128, 256), 0.9


@dataclass(frozen=True)
class Kernel:
    """Times are for one call, but for `lost_us`."""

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
    marked: bool  # Outside the interval.
    limited_by: str
    padded: dict[str, Any] | None  # A larger `shape` that would be faster, with its `expected_us`.


@dataclass(frozen=True)
class Audited:
    hardware: str
    judged_share: float  # Of the profile's device time.
    levels: dict[str, float]  # By op: how this profile's times lie to the model's.
    kernels: list[Kernel] = field(
        repr=False
    )  # Slower than expected or worth padding, the most time lost first.


def audit(
    profile: Table, *, hardware: PathOrName | None = None, home: PathOrName | None = None
) -> Audited:
    """`profile` is a profile's file or folder, or a DataFrame of it."""
    catalogue = Catalogue(Home.find(home))
    chip = catalogue.hardware(hardware)
    reading = read_measurements(
        [each for table in as_tables(profile) for each in _one_copy(table)], chip
    )
    _check_cores(reading, chip, catalogue.home)
    for assumption in reading.assumed:
        log.info("note: %s", assumption)
    if reading.unusable:
        log.warning(
            "warning: %d rows could not be judged, such as %s",
            reading.unusable,
            reading.unusable_examples[0],
        )
    times_us = defaultdict[str, dict[tuple[Any, ...], list[float]]](lambda: defaultdict(list))
    for name, row, own in reading.calls:
        times_us[row.op][(name or row.op, *FAMILIES[row.op].key(row.shape))] += own
    kernels, levels = list[Kernel](), {}
    for op, by_kernel in times_us.items():
        served = catalogue.load(FAMILIES[op], chip, SERVING)
        shapes = [dict(zip(served.family.names, key[1:], strict=True)) for key in by_kernel]
        answers = served.estimate_codes(served.family.encode(shapes))
        levels[op] = _fit_to_profile(
            answers, np.array([np.median(each) for each in by_kernel.values()])
        )
        for (key, own), shape, answer in zip(by_kernel.items(), shapes, answers, strict=True):
            kernels += _judged(served, key[0], shape, np.array(own), answer)
    kernels.sort(key=lambda each: -each.lost_us)
    return Audited(
        chip.name,
        sum(sum(each.times_us) for each in reading.calls) / reading.total_us,
        levels,
        kernels,
    )


def _one_copy(table: Table) -> list[Table]:
    copies = () if is_frame(table) else (sorted(Path(table).rglob(name)) for name in _COPIES)
    return next(filter(None, copies), [table])


def _check_cores(reading: Reading, chip: Hardware, home: Home) -> None:
    """Large products fill the chip."""
    for cores, _ in reading.product_us_by_cores.most_common(1):
        fitting = [
            each.name
            for each in known_profiles(home).values()
            if (each.vendor, str(each.cores)) == ("ascend", cores)
        ]
        if cores.isdecimal() and (
            int(cores) > chip.cores or (fitting and int(cores) != chip.cores)
        ):
            log.warning(
                "warning: the profile's products run on %s cores, and %s has %d. Is `hardware=` right?%s",
                *(
                    cores,
                    chip.name,
                    chip.cores,
                    f" These have {cores}: {', '.join(fitting)}" if fitting else "",
                ),
            )


def _fit_to_profile(answers: np.ndarray, measured_us: np.ndarray) -> float:
    """Much of a borrowed model's interval is for a level that all of an op's kernels share. With enough shapes the
    profile shows that level and the scatter about it, so the answers are moved and narrowed. They never widen."""
    if len(answers) < _ENOUGH_SHAPES:
        return 1.0
    low, predicted, high = answers[:, [calls.LOW, calls.TIME, calls.HIGH]].T
    errors = np.log(measured_us / predicted)
    level = np.clip(
        np.median(errors), np.median(np.log(low / predicted)), np.median(np.log(high / predicted))
    )
    reach = max(_REACH_IN_MEDIANS * np.median(np.abs(errors - np.median(errors))), _LEAST_REACH)
    moved = np.clip(predicted * np.exp(level), low, high)
    answers[:, calls.TIME] = moved
    answers[:, calls.LOW], answers[:, calls.HIGH] = (
        np.maximum(low, moved / np.exp(reach)),
        np.minimum(high, moved * np.exp(reach)),
    )
    return float(np.exp(np.median(errors)))


def _judged(
    served: LoadedFamily, name: str, shape: Shape, times_us: np.ndarray, answer: np.ndarray
) -> Iterator[Kernel]:
    """A few slow calls among many like them are listed apart, or the rest would hide them."""
    expected_us, low_us, high_us = answer[[calls.TIME, calls.LOW, calls.HIGH]].tolist()
    straggles = times_us > max(high_us, _STRAGGLER * np.median(times_us))
    padded = _padded(served, shape, expected_us)
    for own in (
        (times_us,) if times_us.mean() > high_us else (times_us[straggles], times_us[~straggles])
    ):
        if len(own) and ((measured_us := float(own.mean())) > expected_us or padded):
            yield Kernel(
                name, served.family.name, shape, len(own), measured_us, expected_us, low_us, high_us,
                source=SOURCES[int(answer[calls.SOURCE])], lost_us=len(own) * (measured_us - expected_us),
                marked=measured_us > high_us, limited_by=explain_served(served, shape)["limited_by"], padded=padded,
            )  # fmt: skip


def _padded(served: LoadedFamily, shape: Shape, expected_us: float) -> dict[str, Any] | None:
    if served.family.name != "gemm":
        return None
    choices = [
        sorted({shape[name], *(-(-shape[name] // step) * step for step in _ALIGNMENTS)})
        for name in "mnk"
    ]
    shapes = [{**shape, **dict(zip("mnk", sizes, strict=True))} for sizes in product(*choices)]
    times_us = served.estimate_codes(served.family.encode(shapes))[:, calls.TIME]
    if not (gain := np.nanmin(times_us) / times_us[0]) < _WORTH_PADDING:
        return None
    return {"shape": shapes[int(np.nanargmin(times_us))], "expected_us": float(gain * expected_us)}
