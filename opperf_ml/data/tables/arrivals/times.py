"""Reading when a log's requests arrived, from numbers in a known unit or from dates."""

import math
import re
from array import array
from datetime import datetime, timedelta, timezone
from typing import Any

import numpy as np

from opperf_ml.core.errors import DataError
from opperf_ml.data.tables.arrivals.layouts import TIME_UNITS_US, UNITLESS_TIME_KEYS, Layout
from opperf_ml.data.tables.numerals import plain_number
from opperf_ml.data.tables.sheet import Row, Sheet

_LATEST_ARRIVAL = 1e18
_MICROSECOND = timedelta(microseconds=1)
_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=timezone.utc)
_OUR_COLUMNS = "arrival_s, arrival_ms or arrival_us"

# The year comes first, because 03/04/2025 is March in some countries and April in others.
_DATE_AND_TIME = re.compile(
    r"""
    (\d{4}) [-/.] (\d\d?) [-/.] (\d\d?) [T\s]+ (\d\d?) : (\d\d) : (\d\d)
    (?: [.,] (?P<fraction> \d+ ) )?
    \s* (?P<zone> Z | UTC | (?P<sign> [+-] ) (?P<hours> \d\d ) :? (?P<minutes> \d\d )? )?
    """,
    re.VERBOSE | re.IGNORECASE,
)


def find_time_column(sheet: Sheet, layout: Layout) -> int | None:
    """Our own names come first, so that renaming a column always settles its unit."""
    positions = sheet.positions(TIME_UNITS_US)
    if len(positions) > 1:
        raise DataError(f"{sheet.path} has {' and '.join(positions)} as columns; keep one")
    return sheet.find(*positions, layout.time_key, *UNITLESS_TIME_KEYS)


class ArrivalTimes:
    """Gathers the time of each row. Times that are not needed give an order if they can."""

    def __init__(self, sheet: Sheet, layout: Layout, mark: str | None, needed: bool) -> None:
        self._needed = needed
        self._mark = mark
        self._times_us = array("d")
        self._kind = ""  # Of the first time. The others must be of the same kind.
        self._unit_is_known = True
        self._position = find_time_column(sheet, layout)
        if self._position is None:
            if needed:
                raise DataError(
                    f"{sheet.path} has no arrival times; give `rate=` or `concurrency=` to replay"
                    f" its lengths, or name the column of its times {_OUR_COLUMNS}"
                )
            return
        self._title = sheet.header[self._position]
        units_us = {layout.time_key: layout.time_unit_us, **TIME_UNITS_US}
        self._unit_us = units_us.get(sheet.keys[self._position])

    def add(self, row: Row) -> None:
        if self._position is None:
            return
        try:
            self._times_us.append(self._time_us(row[self._position]))
        except DataError:
            if self._needed:
                raise
            self._position = None

    def in_order(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' order of arrival, and in that order the time since the first."""
        if self._position is None:
            return np.arange(count), np.zeros(count)
        times_us = np.array(self._times_us)
        order = np.argsort(times_us, kind="stable")
        if not self._unit_is_known:
            return order, np.zeros(count)
        return order, times_us[order] - times_us.min()

    def _time_us(self, cell: Any) -> float:
        if isinstance(cell, str) and ":" in cell:
            cell = self._date(cell)
        if isinstance(cell, datetime) and cell == cell:  # pandas' missing date is unlike itself.
            self._check_kind("a date with a time zone" if cell.tzinfo else "a date with no zone")
            return (cell - (_UTC_EPOCH if cell.tzinfo else _EPOCH)) / _MICROSECOND
        if isinstance(cell, timedelta):
            self._check_kind("a duration")
            return cell / _MICROSECOND
        number = self._number(cell)
        self._check_kind("a number")
        if self._unit_us is not None:
            return number * self._unit_us
        if self._needed:
            raise DataError(
                f"{self._title} is {cell!r:.60}, and this log's layout does not settle its unit;"
                f" rename the column to {_OUR_COLUMNS}"
            )
        self._unit_is_known = False
        return number

    def _check_kind(self, kind: str) -> None:
        self._kind = self._kind or kind
        if kind != self._kind:
            raise DataError(f"{self._title} is {kind}, but the first request's is {self._kind}")

    def _number(self, cell: Any) -> float:
        try:
            number = float(str(plain_number(cell, self._mark, self._title)))
        except ValueError:
            number = math.nan
        if not 0 <= number < _LATEST_ARRIVAL:
            raise self._refusal(cell)
        return number

    def _date(self, text: str) -> datetime:
        parts = _DATE_AND_TIME.fullmatch(text.strip())
        if not parts:
            raise self._refusal(text)
        year, month, day, hour, minute, second = map(int, parts.groups()[:6])
        microsecond = int((parts["fraction"] or "").ljust(6, "0")[:6])
        try:
            return datetime(year, month, day, hour, minute, second, microsecond, _zone(parts))
        except ValueError as error:
            raise self._refusal(text) from error

    def _refusal(self, cell: Any) -> DataError:
        return DataError(
            f"{self._title} is {cell!r:.60}; it must be a number of at least 0,"
            " or a date and time like 2025-03-04 09:00:00.13"
        )


def _zone(parts: re.Match[str]) -> timezone | None:
    if not parts["zone"]:
        return None
    offset = timedelta(hours=int(parts["hours"] or 0), minutes=int(parts["minutes"] or 0))
    return timezone(-offset if parts["sign"] == "-" else offset)
