"""The pass over a file's rows, which takes each one, skips it, or finds it unusable.

A profile may have millions of rows. They are read once, and a repeat of a shape costs 8 bytes.
"""

import math
from array import array
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import NamedTuple

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.errors import DataError, ShapeError
from opperf_ml.core.fields import Shape
from opperf_ml.data.store import Failure
from opperf_ml.data.tables.complete import Completer
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.hardware import Hardware
from opperf_ml.importers.ignored import IgnoredColumns
from opperf_ml.importers.reading import Calls, Reading
from opperf_ml.importers.repeats import measurement_of, repeat_key
from opperf_ml.importers.row_reader import Case, Failed, RowReader, Skipped
from opperf_ml.ops import Family

# A kernel may keep less than we count, and so move up to this many times fewer bytes.
_BYTES_MARGIN = 2.5
# The margin is wider where the work is drawn at random, since routing may draw fewer experts.
_RANDOM_BYTES_MARGIN = 6.0
_MOST_REMEMBERED_ROWS = 100_000


class _Repeats(NamedTuple):
    """The times that a file has given so far for one kernel at one shape.

    No true time is below `arithmetic_us` or `memory_us`, which the chip's two peak rates set.
    """

    case: Case
    shape: Shape
    arithmetic_us: float
    memory_us: float
    times_us: "array[float]"


def tally(
    sheet: Sheet,
    reader: RowReader,
    hardware: Hardware,
    op: str | None,
    reading: Reading,
    families: Mapping[str, Family],
) -> None:
    """Add a file's rows to `reading`. If `op` is given, the rows of other ops are skipped."""
    index = _RepeatsIndex(reader, hardware, op, families)
    ignored = IgnoredColumns()
    for number, row in sheet.rows:
        try:
            sheet.check_width(row)
            repeats = index.find(row)
            latency_us = reader.latency_us(row)
            if latency_us < repeats.arithmetic_us or latency_us < repeats.memory_us:
                raise _too_fast(latency_us, repeats, hardware)
        except Skipped as reason:
            reading.skipped[reader.label(row), str(reason)] += 1
            if isinstance(reason, Failed):
                reading.failures.append(_failure(repeats, sheet.place(number)))
            with suppress(Skipped, DataError):
                reading.skipped_us[reader.label(row), str(reason)] += reader.latency_us(row)
        except (DataError, ShapeError) as fault:
            reading.add_unusable(sheet.place(number), fault)
        else:
            case = repeats.case
            repeats.times_us.append(latency_us)
            reading.taken[reader.label(row), case.op] += 1
            if columns := reader.ignored_columns(case.op):
                ignored.note(columns, id(repeats.times_us), row, latency_us)
            if case.assumed:
                reading.assumed[case.assumed] += 1
            if reader.cores and families[case.op].fills_every_core:
                reading.product_us_by_cores[reader.cores(row)] += math.ceil(latency_us)
    reading.calls += index.calls()
    reading.ignored_columns |= ignored.titles
    reading.false_repeats += ignored.false_repeats()


def _failure(repeats: _Repeats, place: str) -> Failure:
    case = repeats.case
    return Failure(
        op=case.op,
        shape=repeats.shape,
        method=case.method,
        kind="imported",
        reason=f"{place} has no finite time",
        software=case.software,
        role=case.role,
    )


def _too_fast(latency_us: float, repeats: _Repeats, hardware: Hardware) -> DataError:
    if latency_us < repeats.arithmetic_us:
        return DataError(
            f"{latency_us:g} us is faster than the peak of {hardware.name} allows"
            f" ({repeats.arithmetic_us:.4g} us); check the unit and the hardware name"
        )
    return DataError(
        f"{latency_us:g} us is far faster than {hardware.name}'s {hardware.bandwidth_tb_s:g} TB/s"
        " allows, and no cache holds that much;"
        " check the unit, and for a window or another field that is missing"
    )


class _RepeatsIndex:
    """Finds the repeats that each row of one file belongs to."""

    def __init__(
        self, reader: RowReader, hardware: Hardware, op: str | None, families: Mapping[str, Family]
    ) -> None:
        self._families = families
        self._reader = reader
        self._op = op
        self._completers = {name: Completer(family, hardware) for name, family in families.items()}
        self._peaks = _Peaks(hardware)
        self._by_shape: dict[Hashable, _Repeats] = {}
        # What the cells of earlier rows came to: their repeats, or the reason to skip them.
        self._by_cells: dict[Hashable, _Repeats | str] = {}

    def find(self, row: Row) -> _Repeats:
        """Return the row's repeats, or raise as `RowReader.case` does."""
        if self._reader.case_cells is None:
            return self._convert(row)
        # A profile calls the same few kernels over and over, so each is converted once.
        cells = self._reader.case_cells(row)
        outcome = self._by_cells.get(cells) or self._remember(cells, row)
        if isinstance(outcome, str):
            raise Skipped(outcome)
        return outcome

    def calls(self) -> list[Calls]:
        """Return the calls of each kernel and shape that has a usable time."""
        calls = []
        for repeats in self._by_shape.values():
            if repeats.times_us:
                row = measurement_of(repeats.case, repeats.shape, repeats.times_us)
                calls.append(Calls(repeats.case.kernel, row, repeats.times_us))
        return calls

    def _remember(self, cells: Hashable, row: Row) -> _Repeats | str:
        if len(self._by_cells) >= _MOST_REMEMBERED_ROWS:
            self._by_cells.clear()
        try:
            self._by_cells[cells] = self._convert(row)
        except Skipped as reason:
            self._by_cells[cells] = str(reason)
        return self._by_cells[cells]

    def _convert(self, row: Row) -> _Repeats:
        case = self._reader.case(row)
        if self._op not in (None, case.op):
            raise Skipped(f"not {self._op}")
        shape, record = self._completers[case.op](case.fields)
        key = (repeat_key(case, shape), case.kernel)
        if known := self._by_shape.get(key):
            # The times are shared, but this row may rest on another assumption than the first.
            return known if known.case.assumed == case.assumed else known._replace(case=case)
        family = self._families[case.op]
        arithmetic_us, memory_us = self._peaks.least_times_us(family, shape, record)
        self._by_shape[key] = _Repeats(case, shape, arithmetic_us, memory_us, array("d"))
        return self._by_shape[key]


class _Peaks:
    """The rates that a chip cannot beat, which expose a wrong unit or a wrong chip."""

    def __init__(self, hardware: Hardware) -> None:
        chip = hardware.chip()
        self._flops_per_us = {dtype: hardware.credible_flops_per_us(dtype) for dtype in DTYPES}
        self._cache_bytes = chip.l2_bytes
        knows_bandwidth = hardware.profiled and hardware.vendor != "cpu"
        self._bytes_per_us = chip.memory_rate if knows_bandwidth else math.inf

    def least_times_us(
        self, family: Family, shape: Shape, record: tuple[float, ...]
    ) -> tuple[float, float]:
        """Return the least time for a shape's arithmetic, and the least for its memory traffic."""
        flops, moved_bytes = family.work(record)
        margin = _RANDOM_BYTES_MARGIN if family.noisy else _BYTES_MARGIN
        uncached_bytes = (moved_bytes - self._cache_bytes) / margin
        arithmetic_us = flops / self._flops_per_us[shape.get("dtype", "bf16")]
        return arithmetic_us, uncached_bytes / self._bytes_per_us
