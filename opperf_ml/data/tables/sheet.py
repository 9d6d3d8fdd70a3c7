"""Opening a CSV file, a Parquet file or a DataFrame as a header and a stream of numbered rows.

A column has a *title*, as the file spells it, and a *key*, as we do: `Latency (us)` is latency_us.
"""

import csv
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from opperf_ml.core import extras
from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import column_keys, is_blank, with_index_columns
from opperf_ml.data.tables import numerals

if TYPE_CHECKING:
    import pandas
    import pyarrow.parquet

Row = Sequence[Any]
NumberedRows = Iterator[tuple[int, Row]]
Table = Any  # A file's path or a DataFrame. The type is open because pandas is optional.

UTF8 = "utf-8-sig"
PARQUET_SUFFIXES = (".parquet", ".pq")

_DELIMITERS = ",;\t|"
_TOTAL_LABELS = ("total", "totals", "grand total", "合计", "总计")
_HEADER_WITHIN_LINES = 100
_LOOK_AHEAD_ROWS = 2000
_BATCH_ROWS = 8192

# The bytes that files of these kinds start with.
_PARQUET = b"PAR1"
_GIT_LFS_POINTER = b"version https://git-lfs"
_ZIP = b"PK\x03\x04"  # An .xlsx workbook is one too.
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_GZIP = b"\x1f\x8b"
_SIGNATURE_BYTES = 64


def is_frame(table: Table) -> bool:
    """Tell whether a table is a DataFrame, without importing pandas."""
    return hasattr(table, "columns") and hasattr(table, "iloc")


def table_name(table: Table) -> str:
    """Return what a message calls a table."""
    return "the DataFrame" if is_frame(table) else str(table)


@dataclass
class Sheet:
    """An open table, whose rows can be read once.

    Attributes:
        path: The file, or what messages call a DataFrame.
        header: The title of each column.
        rows: Each row with its number. A row is as long as the header, or longer if it overflows.
        keys: The key of each column.
        delimiter: What parts the cells. It is empty unless the table is text.
    """

    path: Path
    header: list[str]
    rows: NumberedRows
    keys: list[str]
    delimiter: str = ""

    def has(self, *keys: str) -> bool:
        """Tell whether the sheet has all of these columns."""
        return all(key in self.keys for key in keys)

    def find(self, *keys: str) -> int | None:
        """Return the position of the first of these columns that the sheet has."""
        for key in keys:
            count = self.keys.count(key)
            if count > 1:
                raise DataError(f"{self.path} has {count} columns named {key}; keep one")
            if count == 1:
                return self.keys.index(key)
        return None

    def positions(self, keys: Iterable[str]) -> dict[str, int]:
        """Return the position of each of these columns that the sheet has."""
        positions = {}
        for key in keys:
            position = self.find(key)
            if position is not None:
                positions[key] = position
        return positions

    def decimal_mark(self, positions: Iterable[int]) -> str | None:
        """Return the decimal mark of these columns, or None if the first rows do not show it."""
        rows = self._look_ahead()
        cells: list[Any] = []
        for position in positions:
            cells += [row[position] for row in rows]
        if mark := numerals.decimal_mark(cells, self.delimiter):
            return mark
        suspected = "," if any("," in str(cell) for cell in cells) else "."
        return suspected if _any_column_confirms(suspected, rows) else None

    def check_width(self, row: Row) -> None:
        """Refuse a row that has more cells than the header."""
        if len(row) > len(self.header):
            raise DataError(
                f"it has {len(row)} cells under {len(self.header)} titles;"
                f" is there an unquoted {self.delimiter!r}?"
            )

    def place(self, number: int) -> str:
        """Return what a message calls the row of this number."""
        return f"{self.path}, {'line' if self.delimiter else 'row'} {number}"

    def _look_ahead(self) -> list[Row]:
        """Return the next rows, and leave them to be read again."""
        ahead = list(islice(self.rows, _LOOK_AHEAD_ROWS))
        self.rows = chain(ahead, self.rows)
        return [row for _, row in ahead]


def _any_column_confirms(mark: str, rows: list[Row]) -> bool:
    texts = [cell for cell in chain.from_iterable(rows) if isinstance(cell, str)]
    if mark == ",":
        # A comma counts only after a zero, because 8,128 may be a tensor's shape.
        evidence = [text for text in texts if text.startswith("0,")]
    else:
        evidence = [text for text in texts if "." in text]
    # With semicolons, no mark is taken for granted.
    return numerals.decimal_mark(evidence, delimiter=";") == mark


@contextmanager
def open_sheet(table: Table, known: Collection[str], encoding: str = UTF8) -> Iterator[Sheet]:
    """Open a table. In text, the header is the line near the top with the most `known` keys."""
    if is_frame(table):
        yield _frame_sheet(table, known)
        return
    path = _existing_file(table)
    with open_text(path, encoding) as text:
        # A peek consumes nothing, so a pipe can be read too.
        start = text.buffer.peek(_SIGNATURE_BYTES)  # type: ignore[attr-defined]
        _refuse_other_formats(path, start)
        if start.startswith(_PARQUET):
            with _parquet_sheet(path, known) as sheet:
                yield sheet
        else:
            yield _text_sheet(path, text, known)


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open a text file, and turn a failure to decode any part of it into a `DataError`."""
    with path.open(encoding=encoding, newline="") as text:
        try:
            yield text
        except UnicodeError as error:
            if encoding != UTF8:
                raise DataError(
                    f"{path} is not {encoding} text; name another `encoding=`"
                ) from error
            raise DataError(
                f"{path} is not UTF-8 text; save it as CSV UTF-8,"
                ' or import it with `encoding="gbk"` if Chinese Excel saved it'
            ) from error


def _existing_file(table: Table) -> Path:
    if not isinstance(table, str | os.PathLike):
        raise DataError(f"a table is a file's path or a pandas DataFrame, not {table!r:.60}")
    path = Path(table)
    if not path.exists():
        raise DataError(f"{path} does not exist")
    if path.is_dir():
        raise DataError(f"{path} is a folder; name a CSV or Parquet file")
    return path


def _refuse_other_formats(path: Path, start: bytes) -> None:
    if start.startswith(_GIT_LFS_POINTER):
        raise DataError(
            f"{path} is a Git LFS pointer, not the data; run `git lfs pull` in its repository"
        )
    if start.startswith((_ZIP, _OLD_EXCEL, _GZIP)):
        raise DataError(f"{path} is a workbook or an archive; save or unpack it as CSV")


class _Header(NamedTuple):
    """A line of text, read as a header with one of the delimiters."""

    line_number: int
    delimiter: str
    titles: list[str]


def _text_sheet(path: Path, lines: Iterator[str], known: Collection[str]) -> Sheet:
    def known_columns(header: _Header) -> int:
        return len(set(column_keys(header.titles, known)).intersection(known))

    top = list(islice(lines, _HEADER_WITHIN_LINES))
    header = max(_possible_headers(top), key=known_columns, default=None)
    if header is None:
        raise DataError(f"{path} is empty")
    lines_below = chain(top[header.line_number :], lines)
    return Sheet(
        path=path,
        header=header.titles,
        rows=_text_rows(path, header, lines_below),
        keys=column_keys(header.titles, known),
        delimiter=header.delimiter,
    )


def _possible_headers(lines: list[str]) -> Iterator[_Header]:
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        # The csv module raises on a huge field or a NUL, and this line may be anything.
        readable = line[: csv.field_size_limit()].replace("\0", "")
        for delimiter in _DELIMITERS:
            titles = next(csv.reader([readable], delimiter=delimiter, skipinitialspace=True))
            yield _Header(line_number, delimiter, titles)


def _text_rows(path: Path, header: _Header, lines: Iterable[str]) -> NumberedRows:
    """Yield the rows that hold data, each with the number of the line that it starts on."""
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    titles = header.titles
    width = len(titles)
    first_line = header.line_number + 1
    line_number = first_line
    try:
        for row in reader:
            if _holds_data(row, titles):
                yield line_number, row if len(row) == width else _fitted_to_width(row, width)
            line_number = first_line + reader.line_num
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line_number}: not valid CSV ({error});"
            " look for a stray or missing quote"
        ) from error


def _holds_data(row: list[str], titles: list[str]) -> bool:
    """Rule out blank rows, totals, remarks, and the repeated header of files that were joined."""
    if not any(map(str.strip, row)):
        return False
    is_total = row[0].lower() in _TOTAL_LABELS
    is_remark = row[0].startswith("#") and len(row) < len(titles)
    return not (is_total or is_remark or row == titles)


def _fitted_to_width(row: list[str], width: int) -> list[str]:
    """Pad a short row, and trim a long one unless that would lose a value."""
    if any(map(str.strip, row[width:])):
        return row
    return (row + [""] * width)[:width]


def _frame_sheet(frame: "pandas.DataFrame", known: Collection[str]) -> Sheet:
    frame = with_index_columns(frame)
    header = [str(title) for title in frame.columns]
    numbered = enumerate(_frame_rows(frame))
    filled = ((number, row) for number, row in numbered if not all(map(is_blank, row)))
    return Sheet(Path(table_name(frame)), header, filled, column_keys(header, known))


def _frame_rows(frame: "pandas.DataFrame") -> Iterator[Row]:
    """Yield the rows as Python values, with None for a missing one."""
    for start in range(0, len(frame), _BATCH_ROWS):
        batch = frame.iloc[start : start + _BATCH_ROWS].astype(object)
        yield from batch.where(batch.notna(), None).itertuples(index=False, name=None)


@contextmanager
def _parquet_sheet(path: Path, known: Collection[str]) -> Iterator[Sheet]:
    extras.require("train", f"reading {path}", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            header = file.schema_arrow.names
            yield Sheet(path, header, enumerate(_parquet_rows(file), 1), column_keys(header, known))
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path} is a damaged Parquet file: {error}") from error


def _parquet_rows(file: "pyarrow.parquet.ParquetFile") -> Iterator[Row]:
    for batch in file.iter_batches(_BATCH_ROWS):
        columns = [column.to_pylist() for column in batch.columns]
        yield from zip(*columns, strict=True)
