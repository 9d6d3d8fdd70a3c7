"""Finding measurement files, and recognising the format of each."""

import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from opperf_ml.core.errors import DataError
from opperf_ml.data.tables.sheet import (
    UTF8,
    Sheet,
    Table,
    is_frame,
    open_sheet,
    open_text,
    table_name,
)
from opperf_ml.hardware import Hardware
from opperf_ml.importers import (
    aiconfigurator,
    aiconfigurator_npu,
    collective_logs,
    msmodeling,
    own_table,
    profiler,
    profiler_db,
)
from opperf_ml.importers.collective_logs import Group
from opperf_ml.importers.reading import Reading
from opperf_ml.importers.row_reader import RowReader
from opperf_ml.importers.tally import tally
from opperf_ml.ops import FAMILIES, Family, get_family

# They are tried in this order, so those with the more particular columns come first.
_OTHER_TOOLS = (aiconfigurator, aiconfigurator_npu, profiler, msmodeling)
_KNOWN_COLUMNS = own_table.COLUMNS.union(*(tool.COLUMNS for tool in _OTHER_TOOLS))

_TAKEN_FROM_FOLDERS = re.compile(
    r"""
      .* \. (csv|tsv|parquet|pq)
    | .* _perf \. txt                                                 # AIConfigurator's tables
    | .* (profiler|msprof) .* \. db                                   # The Ascend profiler's
    | .* (ccl|all.?reduce|gather|scatter|all.?to.?all) .* \. (txt|log)  # Logs of collectives
    """,
    re.IGNORECASE | re.VERBOSE,
)
_LOG_HEADER_WITHIN_BYTES = 2**20
_LISTED_CAUSES = 5


@dataclass(frozen=True)
class Hints:
    """What the user says of files that do not say it themselves, and the ops that they may hold."""

    encoding: str = UTF8
    group: Group = field(default_factory=Group)
    families: Mapping[str, Family] = field(default_factory=FAMILIES.copy)


class _Input(NamedTuple):
    table: Table
    is_named: bool  # False if it was only found in a folder.


def read_measurements(
    tables: Table | Iterable[Table],
    hardware: Hardware,
    op: str | None = None,
    hints: Hints | None = None,
) -> Reading:
    """Read measurements in any known format.

    Args:
        tables: A file, a folder or a DataFrame, or several of them.
        hardware: The chip that was measured. It gives the defaults, and the limits of a true time.
        op: The only op to keep. By default every op is kept.
        hints: What the files do not say of themselves.

    Returns:
        The measurements, and an account of the rows and files that were left.

    Raises:
        DataError: If a named file cannot be read, or if no row is usable.
    """
    hints = hints or Hints()
    op = op and get_family(op, hints.families).name
    tables = as_tables(tables)
    reading = Reading()

    def read(sheet: Sheet, reader: RowReader) -> None:
        tally(sheet, reader, hardware, op, reading, hints.families)

    reading.skipped_files = read_each(tables, op, hints, read)
    reading.finish()
    if not reading.rows:
        raise no_usable_rows(reading, tables, op)
    return reading


def read_each(
    tables: list[Table], op: str | None, hints: Hints, read: Callable[[Sheet, RowReader], None]
) -> list[str]:
    """Call `read` on each table in a known format, and say why the others were passed over."""
    skipped_files = []
    for table, is_named in _inputs(tables):
        is_recognised = False
        try:
            with _opened(table, op, hints) as (sheet, reader):
                is_recognised = True
                read(sheet, reader)
        except DataError as error:
            # A profiler's folder holds many other tables, which are passed over. A file that
            # breaks half-way is another matter.
            if is_named or is_recognised:
                raise
            skipped_files.append(str(error))
    return skipped_files


def as_tables(tables: Table | Iterable[Table]) -> list[Table]:
    """Return one table or several as a list, after checking that each is a path or a DataFrame."""
    is_single = is_frame(tables) or isinstance(tables, str | bytes | Mapping)
    listed = list(tables) if isinstance(tables, Iterable) and not is_single else [tables]
    if not listed:
        raise DataError("the list of tables is empty")
    for table in listed:
        if not (is_frame(table) or isinstance(table, str | os.PathLike)):
            raise DataError(f"a table is a path or a pandas DataFrame, not {table!r:.60}")
    return listed


def _inputs(tables: list[Table]) -> list[_Input]:
    """List each DataFrame and then each file once, with folders replaced by their files."""
    frames = [table for table in tables if is_frame(table)]
    paths = [Path(table) for table in tables if not is_frame(table)]
    inputs: dict[Hashable, _Input] = {id(frame): _Input(frame, is_named=True) for frame in frames}
    for path in paths:
        if path.is_dir():
            for file in _files_in(path):
                inputs.setdefault(file.resolve(), _Input(file, is_named=False))
        else:
            inputs[path.resolve()] = _Input(path, is_named=True)
    return list(inputs.values())


def _files_in(folder: Path) -> list[Path]:
    """Return the files, at any depth, whose names suggest measurements."""
    files = []
    for path in sorted(folder.rglob("*")):
        if _TAKEN_FROM_FOLDERS.fullmatch(path.name) and path.is_file():
            is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
            if not is_hidden:
                files.append(path)
    if not files:
        raise DataError(f"{folder} holds no CSV or Parquet file, profile or benchmark log")
    return files


@contextmanager
def _opened(table: Table, op: str | None, hints: Hints) -> Iterator[tuple[Sheet, RowReader]]:
    start = _first_bytes(table)
    if collective_logs.is_log(start.decode(hints.encoding, "ignore")):
        with open_text(table, hints.encoding) as lines:
            sheet = collective_logs.log_sheet(table, lines, hints.group)
            yield sheet, collective_logs.LogReader(hints.group)
    elif start.startswith(profiler_db.SIGNATURE):
        with profiler_db.open_sheet(table, hints.group.ranks) as sheet:
            yield sheet, _reader_for(sheet, op, hints.families)
    else:
        known = _KNOWN_COLUMNS.union(*(family.names for family in hints.families.values()))
        with open_sheet(table, known, hints.encoding) as sheet:
            yield sheet, _reader_for(sheet, op, hints.families)


def _first_bytes(table: Table) -> bytes:
    """Return the start of a regular file. A pipe gives nothing, as it can be read only once."""
    if is_frame(table) or not table.is_file():
        return b""
    with table.open("rb") as file:
        return file.read(_LOG_HEADER_WITHIN_BYTES)


def _reader_for(sheet: Sheet, op: str | None, families: Mapping[str, Family]) -> RowReader:
    # Only our own tables have that column, or hold an op that a user defined.
    if not sheet.has("latency_us") and not (op and families[op].definition):
        for tool in _OTHER_TOOLS:
            if reader := tool.reader_for(sheet):
                return reader
    return own_table.reader_for(sheet, op, families)


def no_usable_rows(reading: Reading, tables: list[Table], op: str | None) -> DataError:
    """Make the error for tables in which nothing was found, with the first few causes."""
    causes = ""
    for note in reading.losses()[:_LISTED_CAUSES]:
        if causes:
            causes += " " if causes.endswith(":") else "; "
        causes += note.strip()
    rows = f"{op} rows" if op else "rows"
    names = ", ".join(map(table_name, tables))
    return DataError(f"no usable {rows} in {names:.300}: {causes or 'no rows under the header'}")
