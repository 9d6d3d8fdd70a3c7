"""Reading a table of requests: when each arrives, and how long its prompt and its answer are."""

import math
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from opperf_ml.core.errors import DataError, ShapeError
from opperf_ml.core.fields import LARGEST_SIZE, Size
from opperf_ml.data.tables.numerals import plain_number
from opperf_ml.data.tables.sheet import Row, Sheet, Table, open_sheet, table_name

_MICROSECONDS_PER_UNIT = {"arrival_s": 1e6, "arrival_ms": 1e3, "arrival_us": 1.0}
_LATEST_ARRIVAL = 1e18
# Each is at most half, so that their sum is a valid context length.
_INPUT_TOKENS = Size("input_tokens", most=LARGEST_SIZE // 2)
_OUTPUT_TOKENS = Size("output_tokens", most=LARGEST_SIZE // 2)
_LENGTH_COLUMNS = (_INPUT_TOKENS.name, _OUTPUT_TOKENS.name)


class _Request(NamedTuple):
    arrival_us: float
    input_tokens: int
    output_tokens: int


def read_arrivals(table: Table, most_rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the microseconds since the first request, the input tokens and the output tokens.

    The requests are in the order of their arrival.
    """
    with open_sheet(table, (*_MICROSECONDS_PER_UNIT, *_LENGTH_COLUMNS)) as sheet:
        requests = _read_requests(sheet, most_rows)
    if not requests:
        raise DataError(f"{table_name(table)} has a header but no rows")
    requests.sort(key=attrgetter("arrival_us"))
    arrival_us, input_tokens, output_tokens = np.transpose(requests)
    return arrival_us - arrival_us[0], input_tokens.astype(np.int64), output_tokens.astype(np.int64)


def _read_requests(sheet: Sheet, most_rows: int) -> list[_Request]:
    reader = _RequestReader(sheet)
    requests = []
    for number, row in sheet.rows:
        try:
            sheet.check_width(row)
            requests.append(reader.request(row))
        except (DataError, ShapeError) as error:
            raise DataError(f"{sheet.place(number)}: {error}") from error
        if len(requests) > most_rows:
            raise DataError(f"{sheet.path} has over {most_rows:,} requests; simulate a part of it")
    return requests


class _RequestReader:
    """Reads a request from each row of one sheet."""

    def __init__(self, sheet: Sheet) -> None:
        time_positions = sheet.positions(_MICROSECONDS_PER_UNIT)
        self._length_positions = sheet.positions(_LENGTH_COLUMNS)
        if len(time_positions) != 1 or not sheet.has(*_LENGTH_COLUMNS):
            raise DataError(
                f"{sheet.path} needs {', '.join(_LENGTH_COLUMNS)}"
                f" and one of {', '.join(_MICROSECONDS_PER_UNIT)} as columns"
            )
        self._time_key, self._time_position = time_positions.popitem()
        self._mark = sheet.decimal_mark([self._time_position])

    def request(self, row: Row) -> _Request:
        input_tokens = self._length(row, _INPUT_TOKENS)
        output_tokens = self._length(row, _OUTPUT_TOKENS)
        return _Request(self._arrival_us(row), input_tokens, output_tokens)

    def _length(self, row: Row, field: Size) -> int:
        cell = row[self._length_positions[field.name]]
        return field.encode(plain_number(cell, self._mark, field.name))

    def _arrival_us(self, row: Row) -> float:
        cell = plain_number(row[self._time_position], self._mark, self._time_key)
        try:
            arrival = float(str(cell))
        except ValueError:
            arrival = math.nan
        if not 0 <= arrival < _LATEST_ARRIVAL:
            raise DataError(f"{self._time_key} is {cell!r:.60}; it must be a number of at least 0")
        return arrival * _MICROSECONDS_PER_UNIT[self._time_key]
