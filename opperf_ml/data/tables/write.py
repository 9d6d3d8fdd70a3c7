"""Writing columns as CSV or Parquet, whole or not at all."""

import csv
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from opperf_ml.core import arguments, extras
from opperf_ml.core.errors import DataError, WriteError
from opperf_ml.core.files import PathOrName, replacing
from opperf_ml.data.tables.sheet import PARQUET_SUFFIXES

Cells = Sequence[Any] | np.ndarray
Column = tuple[str, Cells]  # A title, and the cells under it.
# Gives a long table, some rows at a time. It is a function because Parquet reads the table twice.
Batches = Callable[[], Iterable[Sequence[Column]]]
Out = PathOrName | TextIO

# Whoever names a file with one of these suffixes expects something other than CSV in it.
_OTHER_FORMATS = """
    .xlsx .xlsm .xlsb .xls .ods .numbers
    .json .jsonl .ndjson .xml .html .htm .yaml .yml .toml .md .pdf .png
    .gz .tgz .bz2 .xz .zst .lz4 .lzma .z .br .zip .tar .7z .rar
    .feather .arrow .orc .avro .h5 .hdf5 .npy .npz .pkl .pickle .db .sqlite
""".split()  # noqa: SIM905

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SIGNED_NUMBER = re.compile(r"[+-][\d.,]+(?:[eE][+-]?\d+)?")


def is_parquet(out: Out) -> bool:
    """Tell whether `out` names a Parquet file."""
    return isinstance(out, str | os.PathLike) and Path(out).suffix.lower() in PARQUET_SUFFIXES


def check_out(out: Out) -> None:
    """Refuse a place that cannot take a table. Call it before long work, so that none is wasted."""
    if hasattr(out, "write"):
        return
    path = arguments.path("out", out)
    if path.is_dir():
        raise DataError(f"{path} is a folder; name a CSV or Parquet file to write")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise DataError(
            f"cannot write {path}: tables are written as .csv, .tsv or .parquet,"
            f" not as {path.suffix}"
        )
    if is_parquet(path):
        extras.require("train", f"writing {path}", "pyarrow")


def write_columns(out: Out, columns: Sequence[Column]) -> None:
    """Write a table that fits in memory, as `write_batches` does."""
    write_batches(out, lambda: [columns])


def write_batches(out: Out, batches: Batches) -> None:
    """Write a table in the format of the file's suffix. A stream gets CSV."""
    check_out(out)
    if not isinstance(out, str | os.PathLike):
        _write_text(out, batches, delimiter=",")
        return
    try:
        _write_file(Path(out), batches)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise WriteError(f"cannot write {out}: {error}") from error


def escape_formula(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def unescape_formula(cell: str) -> str:
    """Take away the apostrophe that `escape_formula` added."""
    bare = cell.removeprefix("'")
    return bare if bare != cell and _FORMULA.match(bare) else cell


def _write_file(path: Path, batches: Batches) -> None:
    with replacing(path) as scratch:
        if is_parquet(path):
            _write_parquet(scratch, batches)
        else:
            delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
            with scratch.open("w", encoding="utf-8", newline="") as text:
                _write_text(text, batches, delimiter)


def _write_text(stream: TextIO, batches: Batches, delimiter: str) -> None:
    writer = csv.writer(stream, delimiter=delimiter, lineterminator="\n")
    for number, columns in enumerate(batches()):
        if number == 0:
            writer.writerow(escape_formula(title) for title, _ in columns)
        escaped_columns = [_escaped(cells) for _, cells in columns]
        writer.writerows(zip(*escaped_columns, strict=True))


def _escaped(cells: Cells) -> Iterator[object]:
    return map(escape_formula, cells.tolist() if isinstance(cells, np.ndarray) else cells)


def _write_parquet(path: Path, batches: Batches) -> None:
    import pyarrow
    import pyarrow.parquet

    def tables() -> Iterator[pyarrow.Table]:
        for columns in batches():
            titles = [title for title, _ in columns]
            yield pyarrow.table([cells for _, cells in columns], names=titles)

    try:
        # A column may be empty in one batch, and so have no type there.
        schemas = [table.schema for table in tables()]
        schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for table in tables():
                writer.write_table(table.cast(schema))
    except (pyarrow.ArrowInvalid, pyarrow.ArrowTypeError) as error:
        raise DataError(
            f"the table cannot be written as Parquet ({error}); write it as CSV"
        ) from error
