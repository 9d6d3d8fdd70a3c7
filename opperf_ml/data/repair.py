"""Making a new store from the sound rows of a damaged one."""

import os
import shutil
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from opperf_ml.core.errors import StoreError
from opperf_ml.core.files import replacing
from opperf_ml.data import checksums
from opperf_ml.data.checksums import COLUMNS, Cells, Damage
from opperf_ml.data.store import DAMAGE_SIGNS, FIRST_SCHEMA, Store, connect

_UNREADABLE = (sqlite3.Error, *DAMAGE_SIGNS)
_LEAST_ROW_BYTES = 64
_PAGE_COUNT_OFFSET = 28  # In SQLite's header. Zero there stands for the file's own length.
# The columns that each table's index holds too, by table.
_KEYS = {
    "measurements": ("hardware", "op", "shape", "method", "software", "origin"),
    "failures": ("hardware", "op", "shape", "method", "software"),
    "calibrations": ("hardware", "op", "method", "software", "name"),
}


@dataclass(frozen=True)
class Salvage:
    """What became of a damaged store.

    Attributes:
        kept: The measurements in the new store.
        lost: The measurements that it lacks, or None if the record of their number is lost too.
        damaged_file: Where the damaged store now is, unchanged.
        had_checksums: Whether the rows could be checked in full, as those of format 1 cannot.
    """

    kept: int
    lost: int | None
    damaged_file: Path
    had_checksums: bool


def salvage(path: Path) -> Salvage:
    """Put a store of its sound rows in the place of a damaged one, which is kept beside it."""
    try:
        return _salvage(path)
    except OSError as error:
        raise StoreError(f"cannot repair {path}: {error}. It is left as it is") from error


def _salvage(path: Path) -> Salvage:
    state = _state(path)
    with replacing(path) as new_path, tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        # The work is on copies, since SQLite may write to a file that it opens.
        as_found = Path(shutil.copyfile(path, Path(scratch, "as-found")))
        mended = _with_sound_first_page(path, Path(scratch, "mended"))
        had_checksums = not _is_format_1(mended)
        new_store = Store(new_path)
        for table in COLUMNS:
            if had_checksums:
                rows = _sound_rows([mended, as_found], table)
            else:
                rows = _plausible_rows(mended, table, new_store)
            new_store.copy_in(table, rows)
        kept = new_store.check()
        lost = _count_lost(as_found, new_path) if had_checksums else None
        if _state(path) != state:
            raise StoreError(f"{path} was written during its repair; stop what uses it, and retry")
        shutil.copymode(path, new_path)
        damaged_file = _keep_aside(path)
    return Salvage(kept, lost, damaged_file, had_checksums)


def _state(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size


def _keep_aside(path: Path) -> Path:
    names = (path.with_suffix(f".damaged-{number}{path.suffix}") for number in count(1))
    aside = next(name for name in names if not os.path.lexists(name))
    with replacing(aside) as scratch:
        shutil.copy2(path, scratch)
    return aside


def _with_sound_first_page(path: Path, copy: Path) -> Path:
    """Copy a store, with a new header and list of tables, without which nothing can be read.

    Every store makes its tables in the same order, so they begin on the same pages.
    """
    with closing(connect(copy)) as database:
        database.execute("BEGIN")
        for statement in FIRST_SCHEMA:
            database.execute(statement)
        for table in COLUMNS:
            database.execute(f"ALTER TABLE {table} ADD COLUMN checksum INTEGER")
        database.execute("COMMIT")
        page_bytes = database.execute("PRAGMA page_size").fetchone()[0]
    first_page = bytearray(copy.read_bytes()[:page_bytes])
    first_page[_PAGE_COUNT_OFFSET : _PAGE_COUNT_OFFSET + 4] = bytes(4)
    shutil.copyfile(path, copy)
    with copy.open("r+b") as file:
        file.write(first_page)
    return copy


def _is_format_1(path: Path) -> bool:
    """Whether most rows have no place for a checksum. The header that would tell may be lost."""
    has_checksum = Counter[bool]()
    with closing(_opened(path)) as database:
        for table in COLUMNS:
            rows = _readable_rows(database, table, path.stat().st_size)
            has_checksum.update(checksum is not None for *_, checksum in rows)
    return has_checksum[False] > has_checksum[True]


def _opened(path: Path) -> sqlite3.Connection:
    database = connect(path)
    database.execute("PRAGMA writable_schema = ON")  # It then opens a file that is cut short.
    return database


def _sound_rows(paths: list[Path], table: str) -> Iterator[Cells]:
    """Yield the rows that pass their checksums, from each reading of a store."""
    for path in paths:
        with closing(_opened(path)) as database:
            for stored in _readable_rows(database, table, path.stat().st_size):
                with suppress(Damage):
                    yield checksums.checked(table, stored)


def _plausible_rows(path: Path, table: str, store: Store) -> Iterator[Cells]:
    """Yield those rows without checksums that are valid, and that their index does not gainsay."""
    with closing(_opened(path)) as database:
        for *cells, _ in _readable_rows(database, table, path.stat().st_size):
            row = dict(zip(COLUMNS[table], cells, strict=True))
            if store.is_plausible(row) and _is_indexed(database, table, row):
                yield row


def _is_indexed(database: sqlite3.Connection, table: str, row: Cells) -> bool:
    """Whether the index has the row's key. One that cannot be read gainsays nothing."""
    same_key = " AND ".join(f"{column} = :{column}" for column in _KEYS[table])
    with suppress(*_UNREADABLE):
        return bool(database.execute(f"SELECT 1 FROM {table} WHERE {same_key}", row).fetchone())
    return True


def _readable_rows(database: sqlite3.Connection, table: str, file_bytes: int) -> Iterator[Any]:
    """Yield each row that can be read, in order. Some may come twice.

    A scan ends at the first damage, so the rows after it are asked for one by one.
    """
    query = checksums.selecting(table)
    scanned = 0
    try:
        for stored in database.execute(f"{query} ORDER BY rowid"):
            yield stored
            scanned += 1
    except _UNREADABLE:
        for rowid in range(scanned, file_bytes // _LEAST_ROW_BYTES):
            with suppress(*_UNREADABLE):
                yield from database.execute(f"{query} WHERE rowid = ?", (rowid,)).fetchall()


def _count_lost(damaged: Path, repaired: Path) -> int | None:
    try:
        expected_count, expected_sum = _totals(damaged)
    except _UNREADABLE:
        return None
    kept_count, kept_sum = _totals(repaired)
    if kept_sum == expected_sum and kept_count:
        return 0
    return round(expected_count - kept_count) if expected_count > kept_count else None


def _totals(path: Path) -> tuple[float, int]:
    with closing(_opened(path)) as database:
        query = "SELECT total(row_count), sum(checksum_sum) FROM totals WHERE source = ?"
        return database.execute(query, ("measurements",)).fetchone()
