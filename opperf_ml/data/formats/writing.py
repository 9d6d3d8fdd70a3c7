"""Writing columns as CSV or Parquet, whole or not at all."""

import csv
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from opperf_ml.core import extras
from opperf_ml.core.errors import DataError
from opperf_ml.core.files import replacing
from opperf_ml.data.formats.sheet import PARQUET_SUFFIXES

Column = tuple[str, Sequence[Any] | np.ndarray]

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SIGNED_NUMBER = re.compile(r"[+-][\d.,]+(?:[eE][+-]?\d+)?")


def is_parquet(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in PARQUET_SUFFIXES


def write_columns(path: Path | None, columns: Sequence[Column]) -> None:
    """The file's suffix picks the format. With no path, CSV goes to stdout."""
    if path is None:
        _write_text(sys.stdout, columns, ",")
        return
    if path.is_dir():
        raise DataError(f"{path} is a folder; name a CSV or Parquet file to write")
    with replacing(path) as scratch:
        if is_parquet(path):
            extras.require("train", f"writing {path}", "pyarrow")
            import pyarrow
            import pyarrow.parquet

            table = pyarrow.table([values for _, values in columns], names=[title for title, _ in columns])
            pyarrow.parquet.write_table(table, scratch)
        else:
            with scratch.open("w", encoding="utf-8", newline="") as text:
                _write_text(text, columns, "\t" if path.suffix.lower() == ".tsv" else ",")


def as_text(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def from_text(cell: str) -> str:
    """The inverse of `as_text`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def _write_text(stream: TextIO, columns: Sequence[Column], delimiter: str) -> None:
    writer = csv.writer(stream, delimiter=delimiter, lineterminator="\n")
    writer.writerow(as_text(title) for title, _ in columns)
    cells = (map(as_text, values.tolist() if isinstance(values, np.ndarray) else values) for _, values in columns)
    writer.writerows(zip(*cells, strict=True))
