"""From the rows of a request log to its requests, in the order of their arrival."""

from array import array
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.core.errors import DataError, ShapeError
from opperf_ml.core.fields import LARGEST_SIZE, Size
from opperf_ml.data.tables.arrivals.cells import is_missing
from opperf_ml.data.tables.arrivals.layouts import CACHED_KEY, ERROR_KEYS, find_layout
from opperf_ml.data.tables.arrivals.prefixes import Prefix, PrefixReader
from opperf_ml.data.tables.arrivals.sources import check_row_count, open_log
from opperf_ml.data.tables.arrivals.targets import TargetReader
from opperf_ml.data.tables.arrivals.times import ArrivalTimes, find_time_column
from opperf_ml.data.tables.numerals import plain_number, whole_number
from opperf_ml.data.tables.sheet import Row, Sheet, Table

_MOST_TOKENS = LARGEST_SIZE // 2  # Of a prompt or an answer, so that their sum is a valid size.
_WORDS_FOR_NO_ERROR = frozenset(["0", "0.0", "false", "no", "ok", "success", "{}", "[]"])


class RequestLog(NamedTuple):
    """A log's requests in the order of their arrival, without those that failed.

    Attributes:
        arrival_us: The time since the first request. It is all zeros for a log with no times.
        input_tokens: The length of each prompt.
        output_tokens: The length of each answer.
        cached_tokens: How much of each prompt the log says was cached. The last token never is.
        prefixes: The start of each prompt that others may share, as `(key, tokens)` segments.
        failed: How many requests were left out because they failed.
        targets_us: A row for each request, with its own targets for TTFT and TPOT. One that is not
            given is infinite. It is None for a log with no such columns.
    """

    arrival_us: np.ndarray
    input_tokens: np.ndarray
    output_tokens: np.ndarray
    cached_tokens: np.ndarray
    prefixes: list[Prefix]
    failed: int
    targets_us: np.ndarray | None


def read_arrivals(table: Table, most_rows: int, needs_times: bool = True) -> RequestLog:
    """Read a request log in any of the known layouts.

    Args:
        table: A CSV, Parquet, JSON or JSON-lines file, a DataFrame, or a dict of columns.
        most_rows: A longer log is refused.
        needs_times: If false, times may be missing or unreadable. Readable ones give the order.
    """
    with open_log(table, most_rows) as sheet:
        requests = _Requests(sheet, needs_times)
        for count, (number, row) in enumerate(sheet.rows, 1):
            check_row_count(sheet.path, count, most_rows)
            try:
                requests.add(row)
            except (DataError, ShapeError) as error:
                raise DataError(f"{sheet.place(number)}: {error}") from error
        return requests.as_log()


class _Requests:
    """Gathers the requests of one sheet, a row at a time."""

    def __init__(self, sheet: Sheet, needs_times: bool) -> None:
        layout = find_layout(sheet)
        length_positions = list(sheet.positions(layout.length_keys).values())
        time_position = find_time_column(sheet, layout)
        time_positions = [] if time_position is None else [time_position]
        self._sheet = sheet
        self._layout = layout
        self._mark = sheet.decimal_mark(time_positions or length_positions)
        self._input_position, self._output_position = length_positions
        self._error_position = sheet.find(*ERROR_KEYS)
        self._cached_position = sheet.find(CACHED_KEY)
        self._prefix_reader = PrefixReader(sheet, layout, self._mark)

        self._times = ArrivalTimes(sheet, layout, self._mark, needs_times)
        self._input_tokens = array("q")
        self._output_tokens = array("q")
        self._cached_tokens = array("q")
        self._prefixes: list[Prefix] = []
        self._targets = TargetReader(sheet, self._mark)
        self._failed = 0

    def add(self, row: Row) -> None:
        if self._sheet.delimiter:
            self._sheet.check_width(row)
        lengths = self._lengths_unless_failed(row)
        if lengths is None:
            self._failed += 1
            return
        input_tokens, output_tokens = lengths
        self._times.add(row)
        self._input_tokens.append(input_tokens)
        self._output_tokens.append(output_tokens)
        self._cached_tokens.append(self._cached(row, input_tokens))
        self._prefixes.append(self._prefix_reader.prefix(row, input_tokens))
        self._targets.add(row)

    def as_log(self) -> RequestLog:
        if not self._prefixes:
            if self._failed:
                raise DataError(
                    f"every request of {self._sheet.path} failed: each has an error or 0 tokens"
                )
            raise DataError(f"{self._sheet.path} has a header but no rows")
        order, arrival_us = self._times.in_order(len(self._prefixes))
        return RequestLog(
            arrival_us=arrival_us,
            input_tokens=np.array(self._input_tokens, np.int64)[order],
            output_tokens=np.array(self._output_tokens, np.int64)[order],
            cached_tokens=np.array(self._cached_tokens, np.int64)[order],
            prefixes=[self._prefixes[number] for number in order],
            failed=self._failed,
            targets_us=self._targets.in_order(order),
        )

    def _lengths_unless_failed(self, row: Row) -> tuple[int, int] | None:
        if self._error_position is not None and _is_an_error(row[self._error_position]):
            return None
        output_tokens = self._length(row, self._output_position, least=0)
        if not output_tokens:
            return None
        # Elsewhere, an answer to no prompt is a mistake in the log.
        least_prompt = 0 if self._layout.empty_prompt_is_failure else 1
        input_tokens = self._length(row, self._input_position, least_prompt)
        return (input_tokens, output_tokens) if input_tokens else None

    def _length(self, row: Row, position: int, least: int) -> int:
        cell = row[position]
        # Most cells are plain whole numbers, and a log may have a million rows.
        if isinstance(cell, str) and cell.isdecimal() and len(cell) < 10:
            cell = int(cell)
        if type(cell) is int and least <= cell <= _MOST_TOKENS:
            return cell
        title = self._sheet.header[position]
        return Size(title, least=least, most=_MOST_TOKENS).encode(
            plain_number(cell, self._mark, title)
        )

    def _cached(self, row: Row, input_tokens: int) -> int:
        if self._cached_position is None or is_missing(row[self._cached_position]):
            return 0
        cached_tokens = whole_number(row[self._cached_position], self._mark, CACHED_KEY)
        if cached_tokens > input_tokens:
            raise DataError(
                f"{CACHED_KEY} is {cached_tokens:,}, but the prompt has {input_tokens:,} tokens;"
                " a prompt's length includes its cached tokens"
            )
        return min(cached_tokens, input_tokens - 1)


def _is_an_error(cell: Any) -> bool:
    return not is_missing(cell) and str(cell).strip().lower() not in _WORDS_FOR_NO_ERROR
