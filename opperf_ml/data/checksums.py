"""How the store notices damage, which SQLite by itself can show as any value.

Each row has a checksum of its cells, which shows a changed row. The table `totals` has the count
and the sum of the checksums for each chip and op, which shows a row that is missing or read twice.
Triggers keep the totals.
"""

import json
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

# The columns that a checksum covers, by table. They are part of the format.
_COLUMN_LISTS = {
    "measurements": (
        "hardware, op, shape, latency_us, spread, repeats, method, device, software, role, origin,"
        " flag, details, recorded_at"
    ),
    "failures": "hardware, op, shape, method, software, role, kind, reason, recorded_at",
    "calibrations": "hardware, op, method, software, name, value",
}
COLUMNS = {table: tuple(names.split(", ")) for table, names in _COLUMN_LISTS.items()}

Cells = dict[str, Any]

_as_text = json.JSONEncoder(default=list).encode  # A blob is written as the list of its bytes.


class Damage(Exception):
    """The store does not hold what was written to it. The message says how that shows."""


def checksum(*cells: object) -> int:
    """The checksum of a row's cells, as SQLite gives them back. SQL has it as `checksum_of`."""
    return zlib.crc32(_as_text(cells).encode())


def sealing(table: str) -> str:
    """The statement that gives every row of a table its checksum. A WHERE may follow it."""
    return f"UPDATE {table} SET checksum = checksum_of({_COLUMN_LISTS[table]})"


def adding_checksums() -> Iterator[str]:
    """Yield the statements that lead from format 1 to format 2."""
    yield """CREATE TABLE totals (
        source TEXT NOT NULL, hardware TEXT NOT NULL, op TEXT NOT NULL,
        row_count INTEGER NOT NULL, checksum_sum INTEGER NOT NULL,
        PRIMARY KEY (source, hardware, op)) WITHOUT ROWID"""
    for table in COLUMNS:
        yield f"ALTER TABLE {table} ADD COLUMN checksum INTEGER NOT NULL DEFAULT 0"
        yield sealing(table)
        yield f"""INSERT INTO totals
            SELECT '{table}', hardware, op, count(*), sum(checksum) FROM {table}
            GROUP BY hardware, op"""
        added = _counting(table, "NEW", sign="")
        removed = _counting(table, "OLD", sign="-")
        for event, body in (("INSERT", added), ("DELETE", removed), ("UPDATE", removed + added)):
            name = f"{table}_{event.lower()}"
            yield f"CREATE TRIGGER {name} AFTER {event} ON {table} BEGIN {body} END"


def _counting(table: str, row: str, sign: str) -> str:
    return (
        f"INSERT INTO totals VALUES ('{table}', {row}.hardware, {row}.op, {sign}1,"
        f" {sign}{row}.checksum) ON CONFLICT (source, hardware, op) DO UPDATE SET"
        " row_count = row_count + excluded.row_count,"
        " checksum_sum = checksum_sum + excluded.checksum_sum;"
    )


def selecting(table: str) -> str:
    """The query for a table's checked cells, and their checksums. A WHERE may follow it."""
    return f"SELECT {_COLUMN_LISTS[table]}, checksum FROM {table}"


def checked(table: str, stored: Sequence[Any]) -> Cells:
    """Return a row of `selecting(table)` by column, if it is as it was written."""
    *cells, written = stored
    if checksum(*cells) != written:
        raise Damage(f"a row of its {table} fails its checksum")
    return dict(zip(COLUMNS[table], cells, strict=True))


def checked_rows(
    database: sqlite3.Connection, table: str, hardware_and_op: tuple[str, ...] = ()
) -> Iterator[Cells]:
    """Yield a table's rows, or those of one op on one chip, oldest first.

    Only at their end is it known that none was missing, so read them all, in one transaction.
    """
    wanted = "(hardware, op) = (?, ?)" if hardware_and_op else "1"
    totals = database.execute(
        "SELECT ifnull(sum(row_count), 0), ifnull(sum(checksum_sum), 0) FROM totals"
        f" WHERE source = ? AND {wanted}",
        (table, *hardware_and_op),
    ).fetchone()
    row_count = 0
    checksum_sum = 0
    query = f"{selecting(table)} WHERE {wanted} ORDER BY rowid"
    for stored in database.execute(query, hardware_and_op):
        yield checked(table, stored)
        row_count += 1
        checksum_sum += stored[-1]
    if (row_count, checksum_sum) != tuple(totals):
        raise Damage(f"its {table} do not add up to their totals")


def checked_groups(database: sqlite3.Connection, table: str) -> set[tuple[str, str]]:
    """Return each (hardware, op) that has rows in a table, without reading the rows."""
    counted = database.execute(f"SELECT hardware, op, count(*) FROM {table} GROUP BY hardware, op")
    recorded = database.execute(
        "SELECT hardware, op, row_count FROM totals WHERE source = ? AND row_count != 0", (table,)
    )
    groups = set(map(tuple, counted))
    if groups != set(map(tuple, recorded)):
        raise Damage(f"its {table} do not add up to their totals")
    return {(hardware, op) for hardware, op, _ in groups}


def check_structure(database: sqlite3.Connection) -> None:
    """Run SQLite's own check, which compares each table with its index."""
    verdict = database.execute("PRAGMA integrity_check(1)").fetchone()[0]
    if verdict != "ok":
        raise Damage(verdict.splitlines()[-1])
