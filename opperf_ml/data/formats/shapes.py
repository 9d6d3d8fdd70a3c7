"""Tables of shapes to predict, and the same tables with their answers."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.core.errors import DataError, ShapeError
from opperf_ml.core.fields import Shape
from opperf_ml.data.formats.completing import Completer
from opperf_ml.data.formats.sheet import Row, column_key, is_blank, open_sheet
from opperf_ml.data.formats.table import MICROSECONDS, FieldCells
from opperf_ml.data.formats.writing import Column, is_parquet, write_columns
from opperf_ml.hardware import Hardware
from opperf_ml.ops import FAMILIES, Family

_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,14})(\.\d+)?")  # Not 007, which is a label.


@dataclass(frozen=True)
class ShapeTable:
    shapes: list[Shape]  # Complete, in file order, duplicates kept.
    header: list[str]
    rows: list[Row]
    is_text: bool


def read_shapes(path: str | os.PathLike[str], family: Family, hardware: Hardware) -> ShapeTable:
    """Every row must be a valid shape, because every row is owed an answer."""
    shapes, rows, complete = [], [], Completer(family, hardware)
    with open_sheet(Path(path), (*family.names, *MICROSECONDS)) as sheet:
        fields = FieldCells(sheet, family, sheet.decimal_mark(sheet.positions(MICROSECONDS).values()))
        op_column = sheet.find("op")
        for number, row in sheet.rows:
            try:
                sheet.check_width(row)
                op = family.name if op_column is None else column_key(str(row[op_column]))
                if op != family.name and op in FAMILIES:
                    raise DataError(f"op is {op}, but {family.name} was asked for")
                shapes.append(complete(fields(row))[0])
            except (DataError, ShapeError) as error:
                raise type(error)(f"{sheet.place(number)}: {error}") from error
            rows.append(row)
    if not rows:
        raise DataError(f"{path} has a header but no rows")
    return ShapeTable(shapes, sheet.header, rows, is_text=bool(sheet.delimiter))


def write_answers(
    path: str | os.PathLike[str] | None, table: ShapeTable, columns: Mapping[str, Sequence[Any] | np.ndarray]
) -> None:
    """Write the table's rows plus `columns`, which replace any of the same name. With no path, write to stdout."""
    target = None if path is None else Path(path)
    own: list[Column] = [
        (title, _typed(cells) if table.is_text and is_parquet(target) else cells)
        for title, cells in zip(table.header, zip(*table.rows, strict=True), strict=True)
        if column_key(title) not in columns and (title.strip() or not all(map(is_blank, cells)))
    ]
    write_columns(target, [*own, *columns.items()])


def _typed(cells: Sequence[str]) -> Sequence[Any]:
    """CSV has only text, but whoever reads Parquet expects a column of numbers to be numbers."""
    numbers = [_NUMBER.fullmatch(cell) for cell in cells if cell]
    if not numbers or not all(numbers):
        return cells
    kind = float if any(number and number[1] for number in numbers) else int
    return [kind(cell) if cell else None for cell in cells]
