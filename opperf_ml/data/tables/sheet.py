"""A CSV file, a Parquet file or a DataFrame as a header and a stream of numbered rows."""

import csv
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from opperf_ml.core import extras
from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import column_keys, is_blank, with_index_columns
from opperf_ml.data.tables.numerals import decimal_mark

Row = Sequence[Any]
Table = Any  # A file's path, or a DataFrame.

UTF8 = "utf-8-sig"
PARQUET_SUFFIXES = (".parquet", ".pq")
_DELIMITERS = ",;\t|"
_TOTALS = ("total", "totals", "grand total", "合计", "总计")
_HEADER_WITHIN_LINES = 100
_LOOK_AHEAD_ROWS = 2000
_BATCH_ROWS = 8192


def is_frame(table: Table) -> bool:
    return hasattr(table, "columns") and hasattr(table, "iloc")


def table_name(table: Table) -> str:
    return "the DataFrame" if is_frame(table) else str(table)


@dataclass
class Sheet:
    path: Path
    header: list[str]
    rows: Iterator[
        tuple[int, Row]
    ]  # Numbered. A row is as long as the header, or longer if it overflows.
    keys: list[str]  # The header in our own spelling.
    delimiter: str = ""  # Empty unless the table is text.

    def has(self, *keys: str) -> bool:
        return all(key in self.keys for key in keys)

    def find(self, *keys: str) -> int | None:
        """The position of the first of these columns that the file has."""
        for key in keys:
            if self.keys.count(key) > 1:
                raise DataError(
                    f"{self.path} has {self.keys.count(key)} columns named {key}; keep one"
                )
            if key in self.keys:
                return self.keys.index(key)
        return None

    def positions(self, keys: Iterable[str]) -> dict[str, int]:
        """Where those of the columns are that the file has."""
        return {key: position for key in keys if (position := self.find(key)) is not None}

    def decimal_mark(self, columns: Iterable[int]) -> str | None:
        ahead = list(islice(self.rows, _LOOK_AHEAD_ROWS))
        self.rows = chain(ahead, self.rows)
        cells = [row[column] for column in columns for _, row in ahead]
        if mark := decimal_mark(cells, self.delimiter):
            return mark
        # Other columns can confirm the sign that these use. A comma counts only after a zero: 8,128 may be a shape.
        sign = "0," if any("," in str(cell) for cell in cells) else "."
        others = (
            cell for _, row in ahead for cell in row if isinstance(cell, str) and sign in cell
        )
        confirmed = decimal_mark(
            (cell for cell in others if sign == "." or cell.startswith(sign)), ";"
        )
        return confirmed if confirmed == sign[-1] else None

    def check_width(self, row: Row) -> None:
        if len(row) > len(self.header):
            raise DataError(
                f"it has {len(row)} cells under {len(self.header)} titles; is there an unquoted {self.delimiter!r}?"
            )

    def place(self, number: int) -> str:
        return f"{self.path}, {'line' if self.delimiter else 'row'} {number}"


@contextmanager
def open_sheet(table: Table, known: Collection[str], encoding: str = UTF8) -> Iterator[Sheet]:
    """The header is the line near the top that names the most `known` columns."""
    if is_frame(table):
        yield _frame_sheet(table, known)
        return
    if not isinstance(table, str | os.PathLike):
        raise DataError(f"a table is a file's path or a pandas DataFrame, not {table!r:.60}")
    path = Path(table)
    if not path.exists():
        raise DataError(f"{path} does not exist")
    if path.is_dir():
        raise DataError(f"{path} is a folder; name a CSV or Parquet file")
    with open_text(path, encoding) as text:
        start = text.buffer.peek(64)  # type: ignore[attr-defined]
        if start.startswith(b"version https://git-lfs"):
            raise DataError(
                f"{path} is a Git LFS pointer, not the data; run `git lfs pull` in its repository"
            )
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise DataError(f"{path} is a workbook or an archive; save or unpack it as CSV")
        if start.startswith(b"PAR1"):
            with _parquet_sheet(path, known) as sheet:
                yield sheet
            return
        yield _text_sheet(path, text, known)


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    with path.open(encoding=encoding, newline="") as text:
        try:
            yield text
        except UnicodeError as error:
            if encoding != UTF8:
                raise DataError(
                    f"{path} is not {encoding} text; name another `encoding=`"
                ) from error
            cure = (
                'save it as CSV UTF-8, or import it with `encoding="gbk"` if Chinese Excel saved it'
            )
            raise DataError(f"{path} is not UTF-8 text; {cure}") from error


def _text_sheet(path: Path, lines: Iterator[str], known: Collection[str]) -> Sheet:
    top = list(islice(lines, _HEADER_WITHIN_LINES))
    choices = [
        (index, delimiter)
        for index, line in enumerate(top)
        if line.strip()
        for delimiter in _DELIMITERS
    ]
    if not choices:
        raise DataError(f"{path} is empty")

    def titles(choice: tuple[int, str]) -> list[str]:
        line = top[choice[0]][: csv.field_size_limit()].replace("\0", "")
        return next(csv.reader([line], delimiter=choice[1], skipinitialspace=True))

    index, delimiter = max(
        choices, key=lambda choice: len({*column_keys(titles(choice), known)} & {*known})
    )
    header = titles((index, delimiter))
    reader = csv.reader(
        chain(top[index + 1 :], lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = _text_rows(path, header, reader, lambda: index + 1 + reader.line_num)
    return Sheet(path, header, rows, column_keys(header, known), delimiter)


def _text_rows(
    path: Path, header: list[str], reader: Iterator[list[str]], lines_read: Callable[[], int]
) -> Iterator[tuple[int, Row]]:
    width, line = len(header), lines_read() + 1
    try:
        for row in reader:
            is_remark = row and (
                row[0].lower() in _TOTALS or (len(row) < width and row[0].startswith("#"))
            )
            if (
                any(map(str.strip, row)) and not is_remark and row != header
            ):  # Joined files repeat their header.
                if len(row) != width and not any(map(str.strip, row[width:])):
                    row = (row + [""] * width)[:width]
                yield line, row
            line = lines_read() + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: not valid CSV ({error}); look for a stray or missing quote"
        ) from error


def _frame_sheet(frame: Any, known: Collection[str]) -> Sheet:
    frame = with_index_columns(frame)

    def rows() -> Iterator[Row]:
        for start in range(0, len(frame), _BATCH_ROWS):
            batch = frame.iloc[start : start + _BATCH_ROWS].astype(object)
            yield from batch.where(batch.notna(), None).itertuples(index=False, name=None)

    header = [str(title) for title in frame.columns]
    filled = ((number, row) for number, row in enumerate(rows()) if not all(map(is_blank, row)))
    return Sheet(Path(table_name(frame)), header, filled, column_keys(header, known))


@contextmanager
def _parquet_sheet(path: Path, known: Collection[str]) -> Iterator[Sheet]:
    extras.require("train", f"reading {path}", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            batches = (
                [column.to_pylist() for column in batch.columns]
                for batch in file.iter_batches(_BATCH_ROWS)
            )
            rows = chain.from_iterable(zip(*columns, strict=True) for columns in batches)
            header = file.schema_arrow.names
            yield Sheet(path, header, enumerate(rows, 1), column_keys(header, known))
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path} is a damaged Parquet file: {error}") from error
