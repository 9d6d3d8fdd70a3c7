"""Tables of shapes to predict, and the same tables with their answers."""

import pickle
import re
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.core.errors import DataError, ShapeError
from opperf_ml.core.fields import Shape, column_key, is_blank
from opperf_ml.data.tables.complete import Completer
from opperf_ml.data.tables.sheet import Row, Table, open_sheet, table_name
from opperf_ml.data.tables.write import Column, Out, is_parquet, write_batches
from opperf_ml.hardware import Hardware
from opperf_ml.importers.own_table import MICROSECONDS, FieldCells
from opperf_ml.ops import FAMILIES, Family

BATCH_ROWS = 16_384
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,14})(\.\d+)?")  # Not 007, which is a label.


class ShapeBatch(NamedTuple):
    shapes: dict[str, Sequence[Any]]  # Complete, by field.
    header: list[str]
    cells: list[Sequence[Any]]  # The table's own columns, untouched.
    is_text: bool


def read_shapes(table: Table, family: Family, hardware: Hardware) -> list[Shape]:
    """Complete, in the table's order, duplicates kept."""
    return [
        shape for batch in shape_batches(table, family, hardware) for shape in _by_row(batch.shapes)
    ]


def shape_batches(table: Table, family: Family, hardware: Hardware) -> Iterator[ShapeBatch]:
    """Every row must be a valid shape, because every row is owed an answer."""
    complete, is_empty = Completer(family, hardware), True
    with open_sheet(table, (*family.names, *MICROSECONDS)) as sheet:
        fields = FieldCells(
            sheet, family, sheet.decimal_mark(sheet.positions(MICROSECONDS).values())
        )
        op_column = sheet.find("op")

        def checked(number: int, row: Row) -> Shape:
            try:
                sheet.check_width(row)
                op = family.name if op_column is None else column_key(str(row[op_column]))
                if op != family.name and op in FAMILIES:
                    raise DataError(f"op is {op}, but {family.name} was asked for")
                return complete(fields(row))[0]
            except (DataError, ShapeError) as error:
                raise type(error)(f"{sheet.place(number)}: {error}") from error

        while numbered := list(islice(sheet.rows, BATCH_ROWS)):
            shapes, is_empty = [checked(*each) for each in numbered], False
            by_field: dict[str, Sequence[Any]] = {
                name: [shape[name] for shape in shapes] for name in family.names
            }
            cells = zip(*(row for _, row in numbered), strict=True)
            yield ShapeBatch(by_field, sheet.header, list(cells), is_text=bool(sheet.delimiter))
    if is_empty:
        raise DataError(f"{table_name(table)} has a header but no rows")


class AnsweredTable:
    """Kept in a temporary file, so that memory stays flat and nothing is written until every row has an answer."""

    def __init__(self) -> None:
        self._file, self._starts = tempfile.TemporaryFile(), list[int]()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._filled: set[int] = set()  # The columns that have a title or a value.

    def add(self, batch: ShapeBatch, answers: Mapping[str, np.ndarray]) -> None:
        self._starts.append(self._file.seek(0, 2))
        pickle.dump((batch, answers), self._file)
        for place, (title, cells) in enumerate(zip(batch.header, batch.cells, strict=True)):
            if title.strip() or not all(map(is_blank, cells)):
                self._filled.add(place)

    def records(self) -> Iterator[dict[str, Any]]:
        """Each complete shape with its answers."""
        for batch, answers in self._batches():
            yield from _by_row(
                {**batch.shapes, **{name: values.tolist() for name, values in answers.items()}}
            )

    def write(self, out: Out) -> None:
        """The table's own columns, then the answers, which replace any of the same name."""
        kinds = self._number_kinds() if is_parquet(out) else {}

        def batches() -> Iterator[list[Column]]:
            for batch, answers in self._batches():
                own = [
                    (
                        title,
                        [kinds[place](cell) if cell else None for cell in cells]
                        if place in kinds
                        else cells,
                    )
                    for place, (title, cells) in enumerate(
                        zip(batch.header, batch.cells, strict=True)
                    )
                    if place in self._filled and column_key(title) not in answers
                ]
                yield [*own, *answers.items()]

        write_batches(out, batches)

    def _batches(self) -> Iterator[tuple[ShapeBatch, Mapping[str, np.ndarray]]]:
        for start in self._starts:
            self._file.seek(start)
            yield pickle.load(self._file)

    def _number_kinds(self) -> dict[int, type]:
        """CSV has only text, but whoever reads Parquet expects a column of numbers to be numbers."""
        found: dict[int, set[type]] = {}
        for batch, _ in self._batches():
            for place, cells in enumerate(batch.cells if batch.is_text else ()):
                found.setdefault(place, set()).update(map(_kind, set(cells) - {""}))
        return {
            place: float if float in kinds else int
            for place, kinds in found.items()
            if kinds and str not in kinds
        }


def _kind(cell: str) -> type:
    if not (number := _NUMBER.fullmatch(cell)):
        return str
    return float if number[1] else int


def _by_row(columns: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
