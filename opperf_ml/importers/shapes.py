"""Reading a table of shapes to predict, and giving the same table back with its answers."""

import os
import pickle
import re
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.core.errors import DataError, ShapeError
from opperf_ml.core.fields import Shape, column_key, is_blank
from opperf_ml.data.tables.complete import Completer
from opperf_ml.data.tables.sheet import Row, Sheet, Table, open_sheet, table_name
from opperf_ml.data.tables.write import Column, Out, is_parquet, write_batches
from opperf_ml.hardware import Hardware
from opperf_ml.importers.own_table import MICROSECONDS_PER_UNIT, FieldCells
from opperf_ml.ops import FAMILIES, Family

BATCH_ROWS = 16_384

# This does not match 007, which is a label.
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,14})(?P<decimals>\.\d+)?")

_Answers = Mapping[str, np.ndarray]  # By column.


class ShapeBatch(NamedTuple):
    """Some rows of a table of shapes.

    Attributes:
        shapes: The complete shapes, by field.
        header: The table's own titles.
        cells: The table's own columns, untouched.
        is_text: Whether the table is a text file, whose cells have no types.
    """

    shapes: dict[str, Sequence[Any]]
    header: list[str]
    cells: list[Sequence[Any]]
    is_text: bool


def read_shapes(table: Table, family: Family, hardware: Hardware) -> list[Shape]:
    """Return the complete shapes of a table, in its order and with its duplicates."""
    shapes: list[Shape] = []
    for batch in shape_batches(table, family, hardware):
        shapes.extend(_by_row(batch.shapes))
    return shapes


def shape_batches(table: Table, family: Family, hardware: Hardware) -> Iterator[ShapeBatch]:
    """Read a table in batches. Every row must be a valid shape, as each is owed an answer."""
    is_empty = True
    with open_sheet(table, (*family.names, *MICROSECONDS_PER_UNIT)) as sheet:
        reader = _ShapeReader(sheet, family, hardware)
        while numbered_rows := list(islice(sheet.rows, BATCH_ROWS)):
            is_empty = False
            shapes = [reader.shape(number, row) for number, row in numbered_rows]
            rows = [row for _, row in numbered_rows]
            yield ShapeBatch(
                shapes={name: [shape[name] for shape in shapes] for name in family.names},
                header=sheet.header,
                cells=list(zip(*rows, strict=True)),
                is_text=bool(sheet.delimiter),
            )
    if is_empty:
        raise DataError(f"{table_name(table)} has a header but no rows")


class _ShapeReader:
    """Reads a complete shape from each row of one sheet."""

    def __init__(self, sheet: Sheet, family: Family, hardware: Hardware) -> None:
        self._sheet = sheet
        self._op = family.name
        self._complete = Completer(family, hardware)
        mark = sheet.decimal_mark(sheet.positions(MICROSECONDS_PER_UNIT).values())
        self._fields = FieldCells(sheet, family, mark)
        self._op_position = sheet.find("op")

    def shape(self, number: int, row: Row) -> Shape:
        try:
            self._sheet.check_width(row)
            if self._op_position is not None:
                self._check_op(column_key(str(row[self._op_position])))
            shape, _ = self._complete(self._fields(row))
        except (DataError, ShapeError) as error:
            raise type(error)(f"{self._sheet.place(number)}: {error}") from error
        return shape

    def _check_op(self, op: str) -> None:
        """Refuse a row of another op. Any other word in that column is the user's own label."""
        if op != self._op and op in FAMILIES:
            raise DataError(f"op is {op}, but {self._op} was asked for")


class AnsweredTable:
    """A table of shapes with their answers.

    It is kept in a temporary file, so that memory stays flat and nothing is written until every
    row has an answer.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._batch_offsets: list[int] = []
        self._used_positions: set[int] = set()  # Of the columns that have a title or a value.

    def add(self, batch: ShapeBatch, answers: _Answers) -> None:
        """Append a batch with its answers."""
        self._batch_offsets.append(self._file.seek(0, os.SEEK_END))
        pickle.dump((batch, answers), self._file)
        for position, cells in enumerate(batch.cells):
            if batch.header[position].strip() or not all(map(is_blank, cells)):
                self._used_positions.add(position)

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield each complete shape with its answers."""
        for batch, answers in self._batches():
            plain_answers = {name: values.tolist() for name, values in answers.items()}
            yield from _by_row(batch.shapes | plain_answers)

    def write(self, out: Out) -> None:
        """Write the table's own columns and then the answers, which replace any of their name."""
        number_types = self._number_types() if is_parquet(out) else {}

        def batches() -> Iterator[list[Column]]:
            for batch, answers in self._batches():
                yield self._columns(batch, answers, number_types)

        write_batches(out, batches)

    def _batches(self) -> Iterator[tuple[ShapeBatch, _Answers]]:
        for offset in self._batch_offsets:
            self._file.seek(offset)
            yield pickle.load(self._file)

    def _columns(
        self, batch: ShapeBatch, answers: _Answers, number_types: Mapping[int, type]
    ) -> list[Column]:
        columns: list[Column] = []
        for position, title in enumerate(batch.header):
            if position not in self._used_positions or column_key(title) in answers:
                continue
            cells = batch.cells[position]
            if number_type := number_types.get(position):
                cells = [number_type(cell) if cell else None for cell in cells]
            columns.append((title, cells))
        return [*columns, *answers.items()]

    def _number_types(self) -> dict[int, type]:
        """Return `int` or `float` for each column of text that holds only numbers, by position.

        CSV has only text, but whoever reads Parquet expects a column of numbers to be numbers.
        """
        cell_types: dict[int, set[type]] = defaultdict(set)
        for batch, _ in self._batches():
            if batch.is_text:
                for position, cells in enumerate(batch.cells):
                    cell_types[position].update(map(_cell_type, set(cells) - {""}))
        return {
            position: float if float in types else int
            for position, types in cell_types.items()
            if types and str not in types
        }


def _cell_type(cell: str) -> type:
    number = _NUMBER.fullmatch(cell)
    if number is None:
        return str
    return float if number["decimals"] else int


def _by_row(columns: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    for row in zip(*columns.values(), strict=True):
        yield dict(zip(columns, row, strict=True))
