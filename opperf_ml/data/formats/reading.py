"""Finding measurement files, and recognising each by its columns."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from opperf_ml.core.errors import DataError
from opperf_ml.data.formats import aiconfigurator, aiconfigurator_npu, msmodeling, profiler, table
from opperf_ml.data.formats.sheet import PARQUET_SUFFIXES, Sheet, Table, is_frame, open_sheet, table_name
from opperf_ml.data.formats.tally import Layout, Reading, merge_repeats, tally
from opperf_ml.hardware import Hardware
from opperf_ml.ops import get_family

_SUFFIXES = (".csv", ".tsv", *PARQUET_SUFFIXES)
_OTHER_TOOLS = (aiconfigurator, aiconfigurator_npu, profiler, msmodeling)  # The more particular columns first.
_KNOWN_COLUMNS = table.COLUMNS.union(*(tool.COLUMNS for tool in _OTHER_TOOLS))


def read_measurements(tables: Table | Iterable[Table], hardware: Hardware, op: str | None = None) -> Reading:
    """Read files, folders and DataFrames in any known format, keeping the rows of `op`, or of every op."""
    op = op and get_family(op).name
    given = as_tables(tables)
    reading = Reading()
    for path, is_named in _files(given):
        recognised = False
        try:
            with open_sheet(path, _KNOWN_COLUMNS) as sheet:
                layout = _layout(sheet, op)
                recognised = True
                tally(sheet, layout, hardware, op, reading)
        except DataError as error:
            # A profiler's folder holds many other tables. A file that breaks half-way is another matter.
            if is_named or recognised:
                raise
            reading.skipped_files.append(str(error))
    reading.rows = merge_repeats(reading.file_rows)
    if not reading.rows:
        causes = "; ".join(note.strip() for note in reading.losses()[:5]).replace(":; ", ": ")
        names = ", ".join(map(table_name, given))
        raise DataError(
            f"no usable {op + ' ' if op else ''}rows in {names:.300}: {causes or 'no rows under the header'}"
        )
    return reading


def as_tables(given: Table | Iterable[Table]) -> list[Table]:
    """One table or several, as a list."""
    several = isinstance(given, Iterable) and not (is_frame(given) or isinstance(given, str | bytes | Mapping))
    tables = list(given) if several else [given]
    for each in tables:
        if not (is_frame(each) or isinstance(each, str | os.PathLike)):
            raise DataError(f"a table is a path or a pandas DataFrame, not {each!r:.60}")
    if not tables:
        raise DataError("the list of tables is empty")
    return tables


def _layout(sheet: Sheet, op: str | None) -> Layout:
    for tool in () if sheet.has("latency_us") else _OTHER_TOOLS:
        if layout := tool.layout(sheet):
            return layout
    return table.layout(sheet, op)


def _files(given: list[Table]) -> list[tuple[Table, bool]]:
    """Each table once, and whether it was named or only found in a folder."""
    files: dict[object, tuple[Table, bool]] = {id(each): (each, True) for each in given if is_frame(each)}
    for path in (Path(each) for each in given if not is_frame(each)):
        if not path.is_dir():
            files[path.resolve()] = path, True
            continue
        found = [
            each
            for each in sorted(path.rglob("*"))
            if each.suffix.lower() in _SUFFIXES
            and each.is_file()
            and not any(part.startswith(".") for part in each.relative_to(path).parts)
        ]
        if not found:
            raise DataError(f"{path} holds no CSV or Parquet file")
        for each in found:
            files.setdefault(each.resolve(), (each, False))
    return list(files.values())
