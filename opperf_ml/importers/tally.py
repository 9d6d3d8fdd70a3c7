"""What the readers found: measurements, and an account of every row that did not become one."""

import hashlib
import math
import statistics
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.errors import DataError, ShapeError, counted
from opperf_ml.core.fields import Shape
from opperf_ml.data.store import Measurement
from opperf_ml.data.tables.complete import Completer
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.hardware import Hardware
from opperf_ml.ops import FAMILIES

PREDICTED = "predicted by opperf-ml"  # Marks exported rows, in every format.
KERNEL = "kernel"  # Among a row's details; and among its software, if another kernel has timed its shapes.
# How many times fewer bytes than we count may have moved: a kernel may keep less; routing may draw fewer experts.
_BYTES_MARGIN, _DRAWN_BYTES_MARGIN = 2.5, 6.0
_LISTED_ROWS = 10
_LISTED_KINDS = 8
_LISTED_FILES = 10


class Skipped(Exception):
    """A sound row that is not a measurement of one of our ops. The message says why."""


class Case(NamedTuple):
    """What a row measured, and how."""

    op: str
    fields: Mapping[str, Any]
    method: str
    software: Mapping[str, str] = {}
    role: str = "train"
    assumed: str = ""  # A convention that stood in for something that the file does not record.
    kernel: str = ""  # Where the file tells apart kernels that can do the same shape.


class Layout(NamedTuple):
    """How to read the rows of one file. `case` and `latency_us` raise Skipped, DataError or ShapeError."""

    label: Callable[[Row], str]  # The kernel type, or else the op.
    case: Callable[[Row], Case]
    latency_us: Callable[[Row], float]
    identity: Callable[[Row], Hashable] | None = (
        None  # The cells that `case` reads, where rows repeat a lot.
    )
    cores: Callable[[Row], str] | None = None  # In a profile, how many a call ran on.


def refusing_predictions(sheet: Sheet, case: Callable[[Row], Case]) -> Callable[[Row], Case]:
    """`case`, for every row but those that `export` predicted."""
    source = sheet.find("source")

    def measured_case(row: Row) -> Case:
        if source is not None and PREDICTED in str(row[source]).lower():
            raise Skipped(f"{PREDICTED}, not measured")
        return case(row)

    return measured_case


class Calls(NamedTuple):
    """One file's rows of one kernel at one shape."""

    kernel: str
    row: Measurement
    times_us: Sequence[float]


@dataclass
class Reading:
    calls: list[Calls] = field(default_factory=list)
    total_us: float = 0.0  # Of every row that has a time, taken or not.
    product_us_by_cores: Counter[str] = field(default_factory=Counter)
    file_rows: list[Measurement] = field(
        default_factory=list
    )  # Repeats are merged within each file only.
    taken: Counter[tuple[str, str]] = field(default_factory=Counter)  # By (label, op).
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)  # By (label, reason).
    assumed: Counter[str] = field(default_factory=Counter)
    unusable: int = 0
    unusable_examples: list[str] = field(default_factory=list)
    skipped_files: list[str] = field(default_factory=list)
    rows: list[Measurement] = field(default_factory=list)  # Repeats are merged across files too.

    def finish(self) -> None:
        """Where two kernels have timed one shape, the rows of the rarer are marked, so that they are never averaged."""
        counts, rivals = Counter(each.kernel for each in self.calls), dict[Hashable, list[str]]()
        for kernel, row, _ in self.calls:
            rivals.setdefault(_identity(row, row.shape), []).append(kernel)
        rarer = {
            kernel
            for own in rivals.values()
            for kernel in own
            if kernel != max(own, key=counts.__getitem__)
        }
        for kernel, row, times_us in self.calls:
            if kernel in rarer:
                self.assumed[
                    f"{kernel:.80} times shapes that another kernel does too, so it is kept apart"
                ] += len(times_us)
            named = replace(row, details={**row.details, KERNEL: kernel}) if kernel else row
            self.file_rows.append(kept_apart(named) if kernel in rarer else named)
        self.rows = merge_repeats(self.file_rows)

    def notes(self) -> list[str]:
        """What was taken and what was left, for the user to read."""
        notes = []
        for op, labels in _grouped(self.taken).items():
            shapes = sum(row.op == op for row in self.rows)
            kinds = "" if list(labels) == [op] else f": {_listing(labels)}"
            notes.append(
                f"took {counted(labels.total(), 'row')} as {counted(shapes, f'{op} shape')}{kinds}"
            )
        notes += [
            f"assumed for {counted(rows, 'row')}: {what}" for what, rows in self.assumed.items()
        ]
        return notes + self.losses()

    def losses(self) -> list[str]:
        notes = [
            f"skipped {counted(labels.total(), 'row')} ({reason}): {_listing(labels)}"
            for reason, labels in _grouped(self.skipped).items()
        ]
        notes += [f"skipped a file: {why}" for why in self.skipped_files[:_LISTED_FILES]]
        if len(self.skipped_files) > _LISTED_FILES:
            notes.append(f"skipped {counted(len(self.skipped_files) - _LISTED_FILES, 'more file')}")
        if self.unusable:
            first = f" (the first {_LISTED_ROWS} follow)" if self.unusable > _LISTED_ROWS else ""
            notes.append(f"left out {counted(self.unusable, 'unusable row')}{first}:")
            notes += [f"  {example}" for example in self.unusable_examples]
        return notes


def kept_apart(row: Measurement) -> Measurement:
    return replace(row, software={**row.software, KERNEL: row.details.get(KERNEL, "")})


class _Repeats(NamedTuple):
    case: Case
    shape: Shape
    arithmetic_us: float  # The least time that each of the two allows.
    memory_us: float
    latencies: "array[float]"


def tally(
    sheet: Sheet, layout: Layout, hardware: Hardware, op: str | None, reading: Reading
) -> None:
    """Add a file's rows to `reading`, in one pass that keeps 8 bytes for each repeat of a shape."""
    found: dict[Hashable, _Repeats] = {}
    completers = {name: Completer(family, hardware) for name, family in FAMILIES.items()}
    peaks, chip = (
        {dtype: hardware.credible_flops_per_us(dtype) for dtype in DTYPES},
        hardware.chip(),
    )
    bandwidth = chip.memory_rate if hardware.profiled and hardware.vendor != "cpu" else math.inf

    def repeats_of(row: Row) -> _Repeats:
        case = layout.case(row)
        if op not in (None, case.op):
            raise Skipped(f"not {op}")
        shape, record = completers[case.op](case.fields)
        family = FAMILIES[case.op]
        flops, moved = family.work(record)
        uncached = (moved - chip.l2_bytes) / (
            _DRAWN_BYTES_MARGIN if family.noisy else _BYTES_MARGIN
        )
        repeats = _Repeats(
            case, shape, flops / peaks[shape.get("dtype", "bf16")], uncached / bandwidth, array("d")
        )
        known = found.setdefault((_identity(case, shape), case.kernel), repeats)
        return known if known is repeats else repeats._replace(latencies=known.latencies)

    lookup = _remembering(repeats_of, layout.identity) if layout.identity else repeats_of
    for number, row in sheet.rows:
        try:
            sheet.check_width(row)
            case, _, arithmetic_us, memory_us, latencies = lookup(row)
            latency_us = layout.latency_us(row)
            if latency_us < arithmetic_us:
                raise DataError(
                    f"{latency_us:g} us is faster than the peak of {hardware.name} allows ({arithmetic_us:.4g} us);"
                    " check the unit and the hardware name"
                )
            if latency_us < memory_us:
                raise DataError(
                    f"{latency_us:g} us is far faster than {hardware.name}'s {hardware.bandwidth_tb_s:g} TB/s allows,"
                    " and no cache holds that much; check the unit, and for a window or another field that is missing"
                )
        except Skipped as reason:
            reading.skipped[layout.label(row), str(reason)] += 1
            with suppress(Skipped, DataError):
                reading.total_us += layout.latency_us(row)
        except (DataError, ShapeError) as error:
            reading.unusable += 1
            if len(reading.unusable_examples) < _LISTED_ROWS:
                reading.unusable_examples.append(f"{sheet.place(number)}: {error}")
        else:
            latencies.append(latency_us)
            reading.total_us += latency_us
            if layout.cores and case.op == "gemm":
                reading.product_us_by_cores[layout.cores(row)] += math.ceil(latency_us)
            reading.taken[layout.label(row), case.op] += 1
            if case.assumed:
                reading.assumed[case.assumed] += 1
    reading.calls += [
        Calls(each.case.kernel, _measurement(each), each.latencies)
        for each in found.values()
        if each.latencies
    ]


def merge_repeats(rows: Iterable[Measurement]) -> list[Measurement]:
    """One row, at the median, for each shape, method, software and role."""
    groups: dict[Hashable, list[Measurement]] = {}
    for row in rows:
        groups.setdefault(_identity(row, row.shape), []).append(row)
    return [group[0] if len(group) == 1 else _merged(group) for group in groups.values()]


def _merged(group: list[Measurement]) -> Measurement:
    distinct = {
        (row.origin, row.latency_us): row for row in group
    }.values()  # One run may be saved in two files.
    if len(distinct) == 1:
        return group[0]
    latencies = sorted(row.latency_us for row in distinct)
    repeats = sum(row.repeats for row in distinct)
    origin = _digest(group[0].role, latencies)
    return replace(
        group[0], latency_us=_median(latencies), repeats=repeats, spread=None, origin=origin
    )


def _identity(row: Case | Measurement, shape: Shape) -> Hashable:
    return (
        row.op,
        tuple(map(shape.get, FAMILIES[row.op].names)),
        row.method,
        tuple(sorted(row.software.items())),
        row.role,
    )


def _remembering(
    convert: Callable[[Row], _Repeats], identity: Callable[[Row], Hashable]
) -> Callable[[Row], _Repeats]:
    """A profile calls the same few kernels over and over, so each is converted once."""

    @lru_cache(maxsize=100_000)
    def memory(_: Hashable) -> list[_Repeats | str]:
        return []

    def lookup(row: Row) -> _Repeats:
        outcome = memory(identity(row))
        if not outcome:
            try:
                outcome.append(convert(row))
            except Skipped as reason:
                outcome.append(str(reason))
        if isinstance(outcome[0], str):
            raise Skipped(outcome[0])
        return outcome[0]

    return lookup


def _measurement(repeats: _Repeats) -> Measurement:
    case, latencies = repeats.case, sorted(repeats.latencies)
    median, spread = _median(latencies), None
    if len(latencies) >= 4:
        low, _, high = statistics.quantiles(latencies, method="inclusive")
        spread = (high - low) / median
    origin = _digest(case.role, latencies)
    return Measurement(
        case.op,
        repeats.shape,
        median,
        case.method,
        spread,
        len(latencies),
        "",
        case.software,
        case.role,
        origin,
    )


def _median(latencies: Sequence[float]) -> float:
    """Rounded, so that the mean of a middle pair is 31.94 and not 31.939999999999998."""
    return latencies[0] if len(latencies) == 1 else float(f"{statistics.median(latencies):.12g}")


def _digest(role: str, latencies: Sequence[float]) -> str:
    """Of the times themselves, so that a file saved again, renamed or extended adds only what is new."""
    return hashlib.sha256(role.encode() + array("d", latencies).tobytes()).hexdigest()[:16]


def _grouped(counts: Counter[tuple[str, str]]) -> dict[str, Counter[str]]:
    groups: dict[str, Counter[str]] = {}
    for (label, group), rows in counts.most_common():
        groups.setdefault(group, Counter())[label] = rows
    return groups


def _listing(labels: Counter[str]) -> str:
    listed = ", ".join(f"{label:.60} {rows:,}" for label, rows in labels.most_common(_LISTED_KINDS))
    return listed + (
        f" and {len(labels) - _LISTED_KINDS} more types" if len(labels) > _LISTED_KINDS else ""
    )
