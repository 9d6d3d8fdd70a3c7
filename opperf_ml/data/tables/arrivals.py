"""A table of requests: when each arrives, and how long its prompt and its answer are."""

import math

import numpy as np

from opperf_ml.core.errors import DataError, ShapeError
from opperf_ml.core.fields import LARGEST_SIZE, Size
from opperf_ml.data.tables.numerals import plain_number
from opperf_ml.data.tables.sheet import Table, open_sheet, table_name

_MICROSECONDS = {"arrival_s": 1e6, "arrival_ms": 1e3, "arrival_us": 1.0}
_LENGTHS = tuple(Size(name, most=LARGEST_SIZE // 2) for name in ("input_tokens", "output_tokens"))


def read_arrivals(table: Table, most_rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Microseconds since the first, input tokens and output tokens, in the order of arrival."""
    names, rows = [each.name for each in _LENGTHS], []
    with open_sheet(table, (*_MICROSECONDS, *names)) as sheet:
        times, lengths = sheet.positions(_MICROSECONDS), sheet.positions(names)
        if len(times) != 1 or len(lengths) != len(names):
            raise DataError(
                f"{sheet.path} needs {', '.join(names)} and one of {', '.join(_MICROSECONDS)} as columns"
            )
        ((unit, column),) = times.items()
        mark = sheet.decimal_mark([column])
        for number, row in sheet.rows:
            try:
                sheet.check_width(row)
                sizes = [
                    each.encode(plain_number(row[lengths[each.name]], mark, each.name))
                    for each in _LENGTHS
                ]
                rows.append(
                    (
                        _moment(plain_number(row[column], mark, unit), unit) * _MICROSECONDS[unit],
                        *sizes,
                    )
                )
            except (DataError, ShapeError) as error:
                raise DataError(f"{sheet.place(number)}: {error}") from error
            if len(rows) > most_rows:
                raise DataError(
                    f"{sheet.path} has over {most_rows:,} requests; simulate a part of it"
                )
    if not rows:
        raise DataError(f"{table_name(table)} has a header but no rows")
    arrival_us, inputs, outputs = np.transpose(sorted(rows, key=lambda row: row[0]))
    return arrival_us - arrival_us[0], inputs.astype(np.int64), outputs.astype(np.int64)


def _moment(cell: object, name: str) -> float:
    try:
        moment = float(str(cell))
    except ValueError:
        moment = math.nan
    if not 0 <= moment < 1e18:
        raise DataError(f"{name} is {cell!r:.60}; it must be a number of at least 0")
    return moment
