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

Column = tuple[str, Sequence[Any] | np.ndarray]
Batches = Callable[[], Iterable[Sequence[Column]]]  # It may be called twice.
Out = PathOrName | TextIO

# Whoever names one of these expects more than CSV under that name.
_OTHER_FORMATS = """
    .xlsx .xlsm .xlsb .xls .ods .numbers .json .jsonl .ndjson .xml .html .htm .yaml .yml .toml .md .pdf .png
    .gz .tgz .bz2 .xz .zst .lz4 .lzma .z .br .zip .tar .7z .rar
    .feather .arrow .orc .avro .h5 .hdf5 .npy .npz .pkl .pickle .db .sqlite
""".split()  # noqa: SIM905

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SIGNED_NUMBER = re.compile(r"[+-][\d.,]+(?:[eE][+-]?\d+)?")


def is_parquet(out: Out) -> bool:
    return isinstance(out, str | os.PathLike) and Path(out).suffix.lower() in PARQUET_SUFFIXES


def check_out(out: Out) -> None:
    """Call it before the work too, so that none is wasted."""
    if hasattr(out, "write"):
        return
    path = arguments.path("out", out)
    if path.is_dir():
        raise DataError(f"{path} is a folder; name a CSV or Parquet file to write")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise DataError(
            f"cannot write {path}: tables are written as .csv, .tsv or .parquet, not as {path.suffix}"
        )
    if is_parquet(path):
        extras.require("train", f"writing {path}", "pyarrow")


def write_columns(out: Out, columns: Sequence[Column]) -> None:
    write_batches(out, lambda: [columns])


def write_batches(out: Out, batches: Batches) -> None:
    """The file's suffix picks the format. A stream gets CSV."""
    check_out(out)
    if not isinstance(out, str | os.PathLike):
        _write_text(out, batches, ",")
        return
    try:
        with replacing(path := Path(out)) as scratch:
            if is_parquet(path):
                _write_parquet(scratch, batches)
            else:
                with scratch.open("w", encoding="utf-8", newline="") as text:
                    _write_text(text, batches, "\t" if path.suffix.lower() == ".tsv" else ",")
    except BrokenPipeError:
        raise
    except OSError as error:
        raise WriteError(f"cannot write {out}: {error}") from error


def as_text(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    is_formula = (
        isinstance(cell, str) and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell)
    )
    return f"'{cell}" if is_formula else cell


def from_text(cell: str) -> str:
    """The inverse of `as_text`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def _write_text(stream: TextIO, batches: Batches, delimiter: str) -> None:
    writer = csv.writer(stream, delimiter=delimiter, lineterminator="\n")
    for number, columns in enumerate(batches()):
        if not number:
            writer.writerow(as_text(title) for title, _ in columns)
        cells = (
            map(as_text, values.tolist() if isinstance(values, np.ndarray) else values)
            for _, values in columns
        )
        writer.writerows(zip(*cells, strict=True))


def _write_parquet(path: Path, batches: Batches) -> None:
    import pyarrow
    import pyarrow.parquet

    def tables() -> Iterator[Any]:
        for columns in batches():
            yield pyarrow.table(
                [values for _, values in columns], names=[title for title, _ in columns]
            )

    try:
        # A column may be empty in one batch, and so of no type there.
        schema = pyarrow.unify_schemas(
            [table.schema for table in tables()], promote_options="permissive"
        )
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for table in tables():
                writer.write_table(table.cast(schema))
    except (pyarrow.ArrowInvalid, pyarrow.ArrowTypeError) as error:
        raise DataError(
            f"the table cannot be written as Parquet ({error}); write it as CSV"
        ) from error
