"""Reading all of a profile's calls for `audit`: those that an import takes, and the rest too.

A sieve goes through the rows in their order, because some kernels take a size from an earlier one.
It keeps a server's own kernels, and the collectives of unknown size. The others go on to `tally`.
"""

import logging
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from opperf_ml.core.errors import DataError, ShapeError
from opperf_ml.core.fields import Shape
from opperf_ml.data.tables.complete import Completer
from opperf_ml.data.tables.sheet import NumberedRows, Row, Sheet, Table
from opperf_ml.hardware import Hardware
from opperf_ml.importers import detect, profiler
from opperf_ml.importers.cann import experts, kernels, serving
from opperf_ml.importers.cann.bounds import Bounds, GivenSizes, Surroundings
from opperf_ml.importers.cann.tensors import Call
from opperf_ml.importers.profiler import ProfileReader
from opperf_ml.importers.reading import Reading
from opperf_ml.importers.row_reader import RowReader, Skipped
from opperf_ml.importers.tally import tally
from opperf_ml.ops import FAMILIES

log = logging.getLogger(__name__)

_PROGRESS_ROWS = 250_000
_MOST_REMEMBERED_ROWS = 100_000


class KernelCalls(NamedTuple):
    """Every call of one kernel at one shape, or within one set of bounds.

    Attributes:
        name: The kernel's type in the profile, or else the op.
        op: The op's name.
        extremes: Complete shapes, as in `Bounds`.
        times_us: The time of each call.
        is_measurement: Whether an import would take them.
        includes_waiting: Whether a call's time includes waiting for other ranks.
        share: As in `Bounds`.
        assumed: As in `Bounds`.
    """

    name: str
    op: str
    extremes: tuple[Shape, ...]
    times_us: "array[float]"
    is_measurement: bool
    includes_waiting: bool
    share: float = 1.0
    assumed: str = ""


class Place(NamedTuple):
    """Where a collective of unknown size ran. Those in one place are taken to be of one size.

    Attributes:
        name: The kernel's type.
        reason: Why it cannot be judged.
        tensors: Stands for its own tensors, or if it records none, for those of the last kernel
            that computed before it.
    """

    name: str
    reason: str
    tensors: Hashable


@dataclass
class ProfileCalls:
    """What some profiles hold.

    Attributes:
        calls: The calls that can be judged, by an identity of their kernel and shapes.
        unsized: The times of the collectives that cannot.
        reading: The account of every other row.
    """

    calls: dict[Hashable, KernelCalls] = field(default_factory=dict)
    unsized: dict[Place, "array[float]"] = field(
        default_factory=lambda: defaultdict(lambda: array("d"))
    )
    reading: Reading = field(default_factory=Reading)


def read_profile_calls(
    tables: Iterable[Table], hardware: Hardware, given: GivenSizes
) -> ProfileCalls:
    """Read profiles, or any other tables of measurements.

    Raises:
        DataError: A named file cannot be read, or no row can be judged.
    """
    tables = list(tables)
    found = ProfileCalls()
    around = Surroundings(given, hardware.node_devices)

    def read(sheet: Sheet, reader: RowReader) -> None:
        if isinstance(reader, ProfileReader):
            sheet = replace(sheet, rows=_Sieve(sheet, reader, hardware, around, found).rest())
        tally(sheet, reader, hardware, None, found.reading, FAMILIES)

    found.reading.skipped_files = detect.read_each(tables, None, detect.Hints(), read)
    _add_measurements(found)
    if not found.calls:
        for place, times_us in found.unsized.items():
            found.reading.skipped[place.name, place.reason] += len(times_us)
        raise detect.no_usable_rows(found.reading, tables, None)
    return found


def _add_measurements(found: ProfileCalls) -> None:
    """Gather the calls that `tally` took from all of the files."""
    for kernel, row, times_us in found.reading.calls:
        family = FAMILIES[row.op]
        name = kernel or row.op
        identity = (name, row.op, family.key(row.shape))
        if identity in found.calls:
            found.calls[identity].times_us.extend(times_us)
        else:
            found.calls[identity] = KernelCalls(
                name=name,
                op=row.op,
                extremes=(row.shape,),
                times_us=array("d", times_us),
                is_measurement=True,
                includes_waiting=family.across_devices and row.method == profiler.METHOD,
            )


class _Sieve:
    """Takes out of one profile's rows those that an import would skip and an audit needs."""

    def __init__(
        self,
        sheet: Sheet,
        reader: ProfileReader,
        hardware: Hardware,
        around: Surroundings,
        found: ProfileCalls,
    ) -> None:
        self._sheet = sheet
        self._reader = reader
        self._around = around
        self._found = found
        self._completers = {name: Completer(family, hardware) for name, family in FAMILIES.items()}
        self._rule_for = lru_cache(maxsize=None)(serving.rule_for)
        # What earlier rows came to among the same neighbours: their calls, or a reason to skip.
        self._outcomes: dict[Hashable, KernelCalls | str] = {}
        self._previous: Row | None = None  # The last kernel that was no collective.
        self._gating: Row | None = None
        self._dispatch: Row | None = None

    def rest(self) -> NumberedRows:
        """Go through the rows, and yield those that it does not keep."""
        for count, (number, row) in enumerate(self._sheet.rows, 1):
            if count % _PROGRESS_ROWS == 0:
                log.info("read %s rows of %s", f"{count:,}", self._sheet.path)
            try:
                is_kept = self._keep(row)
            except (DataError, ShapeError) as fault:
                self._found.reading.add_unusable(self._sheet.place(number), fault)
                continue
            if not is_kept:
                yield number, row

    def _keep(self, row: Row) -> bool:
        self._sheet.check_width(row)
        name = self._reader.label(row)
        if kernels.is_collective(name):
            return self._keep_if_unsized(name, row)
        rule = self._rule_for(name)
        try:
            if rule:
                self._add(name, rule, row)
        finally:
            self._note_neighbour(rule, row)
        return rule is not None

    def _keep_if_unsized(self, name: str, row: Row) -> bool:
        try:
            self._reader.case(row)
        except Skipped as reason:
            time_us = self._reader.latency_us(row)
            place = Place(name, str(reason), self._cells(self._previous))
            self._found.unsized[place].append(time_us)
            return True
        return False

    def _note_neighbour(self, rule: serving.Rule | None, row: Row) -> None:
        self._previous = row
        if rule is serving.gating:
            self._gating = row
            self._dispatch = None
        elif rule is experts.dispatch:
            self._dispatch = row

    def _add(self, name: str, rule: serving.Rule, row: Row) -> None:
        time_us = self._reader.latency_us(row)
        sized_by = self._previous if rule is serving.qk_norm_rope else row
        key = (name, *map(self._cells, (sized_by, self._gating, self._dispatch)))
        if key not in self._outcomes:
            if len(self._outcomes) >= _MOST_REMEMBERED_ROWS:
                self._outcomes.clear()
            try:
                self._outcomes[key] = self._calls_within(name, self._bounds(rule, sized_by))
            except Skipped as reason:
                self._outcomes[key] = str(reason)
        outcome = self._outcomes[key]
        if not isinstance(outcome, str):
            outcome.times_us.append(time_us)
        elif rule in (experts.dispatch, experts.combine):  # Judged or not, these wait.
            self._found.unsized[Place(name, outcome, self._cells(row))].append(time_us)
        else:
            self._found.reading.skipped[name, outcome] += 1
            self._found.reading.skipped_us[name, outcome] += time_us

    def _bounds(self, rule: serving.Rule, row: Row | None) -> Bounds:
        is_borrowed = rule is serving.qk_norm_rope
        if row is None or (is_borrowed and not kernels.is_product(self._reader.label(row))):
            raise Skipped("it records no shapes, and follows no product that does")
        call = self._reader.call(row)
        if any(size < 1 for tensor in call.inputs[:2] for size in tensor.dims):
            raise Skipped(kernels.EMPTY_TENSOR)
        around = self._around._replace(
            gating=self._neighbour(self._gating), dispatch=self._neighbour(self._dispatch)
        )
        return rule(kernels.without_empty_inputs(call), around)

    def _neighbour(self, row: Row | None) -> Call | None:
        """Return an earlier row's call. A fault in that row was reported when it was read."""
        try:
            return None if row is None else self._reader.call(row)
        except (Skipped, DataError):
            return None

    def _calls_within(self, name: str, bounds: Bounds) -> KernelCalls:
        family = FAMILIES[bounds.op]
        shapes = [self._completers[bounds.op](fields)[0] for fields in bounds.extremes]
        distinct = {family.key(shape): shape for shape in shapes}
        calls = KernelCalls(
            name=name,
            op=bounds.op,
            extremes=tuple(distinct.values()),
            times_us=array("d"),
            is_measurement=False,
            includes_waiting=family.across_devices,
            share=bounds.share,
            assumed=bounds.assumed,
        )
        return self._found.calls.setdefault((name, bounds.op, *distinct), calls)

    def _cells(self, row: Row | None) -> Hashable:
        return None if row is None else self._reader.cells(row)
