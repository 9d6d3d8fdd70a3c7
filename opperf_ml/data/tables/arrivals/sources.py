"""Opening a request log as a sheet. Besides a table, it may be JSON or a dict of columns."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice, repeat
from os import PathLike
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import column_keys
from opperf_ml.data.tables.arrivals import layouts
from opperf_ml.data.tables.arrivals.layouts import KNOWN_KEYS
from opperf_ml.data.tables.sheet import (
    PARQUET_SUFFIXES,
    UTF8,
    NumberedRows,
    Sheet,
    Table,
    is_frame,
    open_sheet,
    open_text,
)

_NumberedRecords = Iterable[tuple[int, Any]]

_DICT_NAME = Path("the dict of columns")
_HEADER_RECORDS = 2000  # The names in so many records make the header.
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_PEEK_BYTES = 4096
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class _JsonLinesSheet(Sheet):
    def place(self, number: int) -> str:
        return f"{self.path}, line {number}"


@contextmanager
def open_log(table: Table, most_rows: int) -> Iterator[Sheet]:
    """Open a log. One that is plainly too long is refused before any request is parsed."""
    if isinstance(table, Mapping):
        yield _columns_sheet(_DICT_NAME, table, most_rows)
        return
    if is_frame(table):
        check_row_count("the DataFrame", len(table), most_rows)
    elif not isinstance(table, str | PathLike):
        raise DataError(
            f"a request log is a file's path, a DataFrame or a dict of columns, not {table!r:.60}"
        )
    elif Path(table).is_file():  # A pipe cannot be read twice, so it is taken for a table.
        path = Path(table)
        if path.suffix.lower() in _JSON_SUFFIXES or _starts_as_json(path):
            with open_text(path, UTF8) as text:
                yield _json_sheet(path, text, most_rows)
            return
        _check_table_length(path, most_rows)
    with open_sheet(table, KNOWN_KEYS) as sheet:
        yield sheet


def check_row_count(name: object, count: int, most_rows: int) -> None:
    if count > most_rows:
        raise DataError(f"{name} has over {most_rows:,} requests; simulate a part of it")


def _count_past(items: Iterable[object], most: int) -> int:
    """Count the items, but stop as soon as there are more than `most`."""
    return sum(1 for _ in islice(items, most + 1))


def _filled_lines(path: Path, most: int) -> int:
    with path.open("rb") as file:
        return _count_past((line for line in file if line.strip()), most)


def _check_table_length(path: Path, most_rows: int) -> None:
    # Lines are quicker to count, but a title or a quoted cell makes them more than the rows.
    if path.suffix.lower() in PARQUET_SUFFIXES or _filled_lines(path, most_rows) > most_rows:
        with open_sheet(path, KNOWN_KEYS) as sheet:
            check_row_count(path, _count_past(sheet.rows, most_rows), most_rows)


def _starts_as_json(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_PEEK_BYTES).removeprefix(_BYTE_ORDER_MARK)
    return b"".join(start.split()).startswith((b"{", b"[{", b"[]"))


def _json_sheet(path: Path, text: TextIO, most_rows: int) -> Sheet:
    """JSON holds a request on each line, or one list of requests, or one object of columns."""
    lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
    first_lines = list(islice(lines, 2))
    if not _has_a_value_on_each_line([line for _, line in first_lines]):
        text.seek(0)
        return _document_sheet(path, _parsed(path, text.read(), first_line=1), most_rows)
    check_row_count(path, _filled_lines(path, most_rows), most_rows)
    records = ((number, _parsed(path, line, number)) for number, line in chain(first_lines, lines))
    return _records_sheet(_JsonLinesSheet, path, records)


def _has_a_value_on_each_line(first_lines: list[str]) -> bool:
    return len(first_lines) > 1 and first_lines[0].rstrip().endswith("}")


def _parsed(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise DataError(f"{path}, line {line}: not valid JSON ({error.msg})") from error
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}, line {first_line}: not JSON that can be read") from error


def _document_sheet(path: Path, document: Any, most_rows: int) -> Sheet:
    if isinstance(document, list):
        check_row_count(path, len(document), most_rows)
        return _records_sheet(Sheet, path, enumerate(document, 1))
    if not isinstance(document, dict):
        raise DataError(f"{path} holds {document!r:.60}, and no requests")
    if _is_one_request(document):
        return _records_sheet(_JsonLinesSheet, path, [(1, document)])
    return _columns_sheet(path, document, most_rows, first_number=1)


def _is_one_request(record: dict[str, Any]) -> bool:
    prompt_keys = {layout.length_keys[0] for layout in layouts.LAYOUTS}
    values = zip(column_keys(record, KNOWN_KEYS), record.values(), strict=True)
    return any(key in prompt_keys and _cells(value) is None for key, value in values)


def _records_sheet(kind: type[Sheet], path: Path, records: _NumberedRecords) -> Sheet:
    records = iter(records)
    first_records = list(islice(records, _HEADER_RECORDS))
    objects = [record for _, record in first_records if isinstance(record, dict)]
    titles = list(dict.fromkeys(chain.from_iterable(objects)))
    sheet = kind(path, titles, iter(()), column_keys(titles, KNOWN_KEYS))
    if sheet.has("total_input_tokens", "input_lens"):
        raise DataError(f"{path} holds several benchmark runs; keep the line of one of them")
    # A record may leave these out, so the first to have one can come late.
    sparse_keys = [key for key in ("error", layouts.CACHED_KEY) if not sheet.has(key)]
    if not sheet.positions(layouts.PREFIX_KEYS):
        sparse_keys += layouts.PREFIX_KEYS
    sheet.keys += sparse_keys
    sheet.rows = _record_rows(sheet, titles + sparse_keys, chain(first_records, records))
    return sheet


def _record_rows(sheet: Sheet, titles: list[str], records: _NumberedRecords) -> NumberedRows:
    seen_titles = set(titles)
    for number, record in records:
        if not isinstance(record, dict):
            raise DataError(f"{sheet.place(number)}: a request is an object, not {record!r:.60}")
        if not seen_titles.issuperset(record):
            late_titles = [title for title in record if title not in seen_titles]
            _refuse_known_titles(sheet.place(number), late_titles)
            seen_titles.update(late_titles)
        yield number, [record.get(title) for title in titles]


def _refuse_known_titles(place: str, late_titles: list[str]) -> None:
    for title, key in zip(late_titles, column_keys(late_titles, KNOWN_KEYS), strict=True):
        if key in KNOWN_KEYS:
            raise DataError(
                f"{place}: it has {title}, which the first {_HEADER_RECORDS:,} requests lack;"
                " give that to the first request too, if only as null"
            )


def _columns_sheet(
    name: Path, values: Mapping[Any, Any], most_rows: int, first_number: int = 0
) -> Sheet:
    """A single value stands for a whole column of it."""
    titles = [str(title) for title in values]
    keys = column_keys(titles, KNOWN_KEYS)
    columns = [
        _cells(value) if key in KNOWN_KEYS else None
        for key, value in zip(keys, values.values(), strict=True)
    ]
    count = _common_length(name, dict(zip(titles, columns, strict=True)))
    check_row_count(name, count, most_rows)
    filled_columns = [
        repeat(value, count) if cells is None else cells
        for cells, value in zip(columns, values.values(), strict=True)
    ]
    return Sheet(name, titles, enumerate(zip(*filled_columns, strict=True), first_number), keys)


def _cells(value: Any) -> Sequence[Any] | None:
    """Return a column's cells as Python values, or None if this is a single value."""
    if isinstance(value, np.ndarray) and value.ndim:
        # Python's dates and durations stop at microseconds; finer ones would become bare numbers.
        if value.dtype.kind in "mM":
            value = value.astype(f"{value.dtype.kind}8[us]")
        return value.tolist()
    if isinstance(value, Mapping):  # As `DataFrame.to_dict` gives them.
        return list(value.values())
    if isinstance(value, str | bytes | np.ndarray) or not isinstance(value, Iterable):
        return None
    return value if isinstance(value, Sequence) else list(value)


def _common_length(name: Path, columns: dict[str, Sequence[Any] | None]) -> int:
    lengths = {title: len(cells) for title, cells in columns.items() if cells is not None}
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{title} has {length:,}" for title, length in lengths.items())
        raise DataError(f"{name} has columns of unlike lengths: {counts}")
    return max(lengths.values(), default=1)
