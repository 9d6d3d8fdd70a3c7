"""Finding measurement files, and recognising each by its columns."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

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
    profiler,
    profiler_db,
)
from opperf_ml.importers import own_table as table
from opperf_ml.importers.collective_logs import Group
from opperf_ml.importers.tally import Layout, Reading, tally
from opperf_ml.ops import get_family

_TAKEN_FROM_FOLDERS = re.compile(
    r".*\.(csv|tsv|parquet|pq)|.*_perf\.txt|.*(profiler|msprof).*\.db|.*(ccl|all.?reduce|gather|scatter|all.?to.?all).*\.(txt|log)",
    re.IGNORECASE,
)
_LOG_HEADER_WITHIN_BYTES = 2**20
_OTHER_TOOLS = (
    aiconfigurator,
    aiconfigurator_npu,
    profiler,
    msmodeling,
)  # The more particular columns first.
_KNOWN_COLUMNS = table.COLUMNS.union(*(tool.COLUMNS for tool in _OTHER_TOOLS))


@dataclass(frozen=True)
class Hints:
    """What files do not say of themselves."""

    encoding: str = UTF8
    group: Group = field(default_factory=Group)


def read_measurements(
    tables: Table | Iterable[Table],
    hardware: Hardware,
    op: str | None = None,
    hints: Hints | None = None,
) -> Reading:
    """Read files, folders and DataFrames in any known format, keeping the rows of `op`, or of every op."""
    op = op and get_family(op).name
    given = as_tables(tables)
    reading = Reading()
    for path, is_named in _files(given):
        recognised = False
        try:
            with _opened(path, op, hints or Hints()) as (sheet, layout):
                recognised = True
                tally(sheet, layout, hardware, op, reading)
        except DataError as error:
            # A profiler's folder holds many other tables. A file that breaks half-way is another matter.
            if is_named or recognised:
                raise
            reading.skipped_files.append(str(error))
    reading.finish()
    if not reading.rows:
        causes = "; ".join(note.strip() for note in reading.losses()[:5]).replace(":; ", ": ")
        names = ", ".join(map(table_name, given))
        raise DataError(
            f"no usable {op + ' ' if op else ''}rows in {names:.300}: {causes or 'no rows under the header'}"
        )
    return reading


@contextmanager
def _opened(table: Table, op: str | None, hints: Hints) -> Iterator[tuple[Sheet, Layout]]:
    start = b""
    if not is_frame(table) and table.is_file():  # A pipe can be read only once.
        with table.open("rb") as file:
            start = file.read(_LOG_HEADER_WITHIN_BYTES)
    if collective_logs.is_log(start.decode(hints.encoding, "ignore")):
        with open_text(table, hints.encoding) as lines:
            yield collective_logs.log_sheet(table, lines, hints.group)
        return
    is_database = start.startswith(profiler_db.SIGNATURE)
    ranks, encoding = hints.group.ranks, hints.encoding
    with (
        profiler_db.open_sheet(table, ranks)
        if is_database
        else open_sheet(table, _KNOWN_COLUMNS, encoding) as sheet
    ):
        yield sheet, _layout(sheet, op)


def as_tables(given: Table | Iterable[Table]) -> list[Table]:
    """One table or several, as a list."""
    several = isinstance(given, Iterable) and not (
        is_frame(given) or isinstance(given, str | bytes | Mapping)
    )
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
    files: dict[object, tuple[Table, bool]] = {
        id(each): (each, True) for each in given if is_frame(each)
    }
    for path in (Path(each) for each in given if not is_frame(each)):
        if not path.is_dir():
            files[path.resolve()] = path, True
            continue
        found = [
            each
            for each in sorted(path.rglob("*"))
            if _TAKEN_FROM_FOLDERS.fullmatch(each.name)
            and each.is_file()
            and not any(part.startswith(".") for part in each.relative_to(path).parts)
        ]
        if not found:
            raise DataError(f"{path} holds no CSV or Parquet file, profile or benchmark log")
        for each in found:
            files.setdefault(each.resolve(), (each, False))
    return list(files.values())
