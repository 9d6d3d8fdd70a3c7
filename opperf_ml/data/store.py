"""The measurement store: one SQLite file in the home, which several processes can share.

The rows of an op that a user defined are filed under its name and a digest of its definition, as
in "fused@1f2e3d4c". Rows of two definitions therefore never meet.
"""

import hashlib
import json
import math
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timezone
from itertools import chain
from pathlib import Path
from typing import Any

from opperf_ml.core.errors import StoreError
from opperf_ml.core.fields import Shape
from opperf_ml.core.migrations import latest_version
from opperf_ml.ops import FAMILIES, Family

_FIRST_SCHEMA = (
    """CREATE TABLE measurements (
        id INTEGER PRIMARY KEY, hardware TEXT NOT NULL, op TEXT NOT NULL, shape TEXT NOT NULL,
        latency_us REAL NOT NULL, spread REAL, repeats INTEGER NOT NULL, method TEXT NOT NULL,
        device TEXT NOT NULL, software TEXT NOT NULL, role TEXT NOT NULL, origin TEXT NOT NULL,
        flag TEXT NOT NULL, details TEXT NOT NULL, recorded_at TEXT NOT NULL,
        UNIQUE (hardware, op, shape, method, software, origin))""",
    """CREATE TABLE failures (
        hardware TEXT NOT NULL, op TEXT NOT NULL, shape TEXT NOT NULL, method TEXT NOT NULL,
        software TEXT NOT NULL, role TEXT NOT NULL, kind TEXT NOT NULL, reason TEXT NOT NULL,
        recorded_at TEXT NOT NULL,
        PRIMARY KEY (hardware, op, shape, method, software))""",
    # This table holds the probes. It keeps the name that it was released under.
    """CREATE TABLE calibrations (
        hardware TEXT NOT NULL, op TEXT NOT NULL, method TEXT NOT NULL, software TEXT NOT NULL,
        name TEXT NOT NULL, value TEXT NOT NULL,
        PRIMARY KEY (hardware, op, method, software, name))""",
)
# The statements of each change of the format. A new store goes through them too, and a released
# one is never edited.
MIGRATIONS: tuple[tuple[str, ...], ...] = ()

_SAME_SHAPE_AND_TIMING = (
    "(hardware, op, shape, method, software) = (:hardware, :op, :shape, :method, :software)"
)
_ADD_MEASUREMENT = """
    INSERT INTO measurements (
        hardware, op, shape, method, software, latency_us, spread, repeats,
        device, role, origin, flag, details, recorded_at)
    VALUES (
        :hardware, :op, :shape, :method, :software, :latency_us, :spread, :repeats,
        :device, :role, :origin, :flag, :details, :recorded_at)
    ON CONFLICT DO NOTHING"""
_REVISE_MEASUREMENT = f"""
    UPDATE measurements
    SET (latency_us, spread, repeats, device, flag, details, recorded_at)
        = (:latency_us, :spread, :repeats, :device, :flag, :details, :recorded_at)
    WHERE {_SAME_SHAPE_AND_TIMING} AND origin = :origin"""
_ADD_FAILURE = """
    INSERT OR REPLACE INTO failures
    VALUES (:hardware, :op, :shape, :method, :software, :role, :kind, :reason, :recorded_at)"""
_CLEAR_FAILURE = f"DELETE FROM failures WHERE {_SAME_SHAPE_AND_TIMING}"
_COUNT_ROWS = """
    SELECT hardware, op, method, software, kind, rows FROM (
        SELECT hardware, op, method, software,
            CASE flag WHEN '' THEN role ELSE 'flagged' END AS kind,
            count(*) AS rows, 0 AS failed, min(id) AS first
        FROM measurements GROUP BY hardware, op, method, software, kind
        UNION ALL
        SELECT hardware, op, method, software, 'failed', count(*), 1, min(rowid)
        FROM failures GROUP BY hardware, op, method, software)
    ORDER BY hardware, op, failed, first"""

_TEXT_COLUMNS = frozenset(
    {"hardware", "op", "method", "device", "role", "origin", "flag", "kind", "reason", "name"}
)
_LOCK_TIMEOUT_S = 120
_DIGEST_LENGTH = 8


@dataclass(frozen=True)
class Measurement:
    """The latency of one shape.

    Attributes:
        op: The name of the op family.
        shape: Every field, with the defaults filled in.
        latency_us: The median of the repeats.
        method: How it was timed, cache mode included.
        spread: The interquartile range of the repeats over their median, if known.
        repeats: How many times it was timed.
        device: The device that ran it, such as "npu:0".
        software: The versions of what ran it, by name.
        role: "train", or "holdout" for a row never shown to sampling, tuning or fitting.
        origin: A digest of the times that were imported. It is empty for a row measured here.
        flag: Why training leaves the row out, if it does.
        details: Whatever else is known of the measurement.
    """

    op: str
    shape: Shape
    latency_us: float
    method: str
    spread: float | None = None
    repeats: int = 1
    device: str = ""
    software: Mapping[str, str] = field(default_factory=dict)
    role: str = "train"
    origin: str = ""
    flag: str = ""
    details: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Failure:
    """A shape that could not be measured. `kind` is one word, and `reason` is the full message."""

    op: str
    shape: Shape
    method: str
    kind: str
    reason: str
    software: Mapping[str, str] = field(default_factory=dict)
    role: str = "train"


@dataclass(frozen=True)
class Tally:
    """The number of stored rows of one kind: train, holdout, flagged or failed."""

    hardware: str
    op: str
    method: str
    software: Mapping[str, str]
    kind: str
    rows: int


class Store:
    """The measurements, failures and probes of every chip.

    A probe is a figure that the sampler learnt about a device's speed. Every write is one
    transaction, which is on disk before the call returns.

    Args:
        path: The SQLite file.
        families: The ops to know by name, beside the built-in ones. The rows of any other
            definition are only counted and listed, under the name that they are filed by.
    """

    def __init__(self, path: Path, families: Iterable[Family] = ()) -> None:
        self.path = path
        self._families = FAMILIES | {family.name: family for family in families}
        self._filed_as = {name: _filed_name(family) for name, family in self._families.items()}
        self._names = {filed: name for name, filed in self._filed_as.items()}

    def add(
        self, hardware: str, measurements: Iterable[Measurement], failures: Iterable[Failure] = ()
    ) -> int:
        """Store all of the rows and failures or none, and return how many rows were new.

        A row clears the failure of its shape.
        """
        added = 0
        with self._writing() as database:
            for failure in failures:
                database.execute(_ADD_FAILURE, self._encoded(hardware, failure))
            for row in measurements:
                cells = self._encoded(hardware, row)
                added += database.execute(_ADD_MEASUREMENT, cells).rowcount
                database.execute(_CLEAR_FAILURE, cells)
        return added

    def revise(self, hardware: str, row: Measurement) -> None:
        """Put a later measurement of a shape in the place of the stored one."""
        with self._writing() as database:
            database.execute(_REVISE_MEASUREMENT, self._encoded(hardware, row))

    def add_failure(self, hardware: str, failure: Failure) -> None:
        """Store a failure, in the place of any earlier one of its shape."""
        self.add(hardware, [], [failure])

    def add_probes(
        self,
        hardware: str,
        op: str,
        method: str,
        software: Mapping[str, str],
        figures: Mapping[str, Any],
    ) -> None:
        """Store probes by name. The first value of each name stands."""
        rows = [
            (hardware, self._filed(op), method, _json_text(software), name, json.dumps(value))
            for name, value in figures.items()
        ]
        with self._writing() as database:
            database.executemany(
                "INSERT INTO calibrations VALUES (?,?,?,?,?,?) ON CONFLICT DO NOTHING", rows
            )

    def probes(
        self, hardware: str, op: str, method: str, software: Mapping[str, str]
    ) -> dict[str, Any]:
        """Return the stored probes by name."""
        rows = self._read(
            "SELECT op, name, value FROM calibrations"
            " WHERE (hardware, op, method, software) = (?,?,?,?)",
            (hardware, self._filed(op), method, _json_text(software)),
        )
        return {row["name"]: row["value"] for row in rows}

    def measurements(self, hardware: str, op: str) -> list[Measurement]:
        """Return an op's measurements, oldest first, flagged and held-out rows included."""
        rows = self._read(
            "SELECT op, shape, latency_us, method, spread, repeats, device, software, role,"
            " origin, flag, details FROM measurements WHERE hardware = ? AND op = ? ORDER BY id",
            (hardware, self._filed(op)),
        )
        return [Measurement(**row) for row in rows]

    def failures(self, hardware: str, op: str) -> list[Failure]:
        """Return an op's failures, oldest first."""
        rows = self._read(
            "SELECT op, shape, method, kind, reason, software, role FROM failures"
            " WHERE hardware = ? AND op = ? ORDER BY rowid",
            (hardware, self._filed(op)),
        )
        return [Failure(**row) for row in rows]

    def contents(self) -> list[tuple[str, str]]:
        """Return each (hardware, op) that has a measurement or a failure."""
        rows = self._read(
            "SELECT hardware, op FROM measurements UNION SELECT hardware, op FROM failures"
            " ORDER BY hardware, op"
        )
        return [(row["hardware"], row["op"]) for row in rows]

    def tallies(self) -> list[Tally]:
        """Count the rows of each kind, oldest first, without loading them."""
        return [Tally(**row) for row in self._read(_COUNT_ROWS)]

    def _filed(self, op: str) -> str:
        return self._filed_as.get(op, op)

    def _encoded(self, hardware: str, row: Measurement | Failure) -> dict[str, Any]:
        """Return the cells that store a row, by column."""
        cells = vars(row).copy()
        cells["hardware"] = hardware
        cells["op"] = self._filed(row.op)
        cells["shape"] = _shape_text(self._families[row.op], row.shape)
        cells["software"] = _json_text(row.software)
        cells["recorded_at"] = datetime.now(timezone.utc).isoformat(timespec="seconds")
        if isinstance(row, Measurement):
            cells["details"] = _json_text(row.details)
        return cells

    def _decoded(self, stored: sqlite3.Row) -> dict[str, Any]:
        """Return a stored row by column, with every cell checked and its JSON parsed."""
        row = dict(stored)
        row["op"] = self._names.get(row["op"], row["op"])
        for column, cell in row.items():
            try:
                row[column] = _decoded_cell(column, cell, row, self._families)
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                raise _BadRow(f"a row's {column} is {cell!r:.200}") from error
        return row

    def _read(self, query: str, values: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
        """Yield the decoded rows of a query. A store that does not exist yet is not created."""
        if not self.path.exists():
            return
        with self._connected() as database:
            version = self._version(database)
            if version == 0:
                return
            if version < latest_version(MIGRATIONS):
                with self._writing():
                    pass  # Opening the store for writing has migrated it.
            yield from map(self._decoded, database.execute(query, values))

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction on a store of the latest format."""
        with self._connected(create=True) as database:
            database.execute("BEGIN IMMEDIATE")
            self._migrate(database)
            yield database
            database.execute("COMMIT")

    def _migrate(self, database: sqlite3.Connection) -> None:
        changes = (_FIRST_SCHEMA, *MIGRATIONS)
        pending = changes[self._version(database) :]
        if not pending:
            return
        for statement in chain.from_iterable(pending):
            database.execute(statement)
        database.execute(f"PRAGMA user_version = {latest_version(MIGRATIONS)}")

    @contextmanager
    def _connected(self, create: bool = False) -> Iterator[sqlite3.Connection]:
        """Open a connection, and turn whatever goes wrong with it into a `StoreError`."""
        database = self._connect(create)
        try:
            database.row_factory = sqlite3.Row
            yield database
        except sqlite3.Error as error:
            raise StoreError(
                f"measurement store {self.path}: {error}. Rows stored earlier are untouched"
            ) from error
        # SQLite's own message may quote damaged bytes, which then cannot be decoded.
        except (_BadRow, UnicodeDecodeError) as error:
            raise StoreError(
                f"the measurement store {self.path} is damaged, or from a newer opperf-ml:"
                f" {error}. It is left as it is"
            ) from error
        finally:
            database.close()  # This rolls back whatever was not committed.

    def _connect(self, create: bool) -> sqlite3.Connection:
        # The default rollback journal, not WAL: cluster homes are often on network file systems.
        try:
            if create:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            return sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_S, isolation_level=None)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot open the measurement store {self.path}: {error}") from error

    def _version(self, database: sqlite3.Connection) -> int:
        """Return the format of the store, which is 0 until it has tables."""
        version: int = database.execute("PRAGMA user_version").fetchone()[0]
        if not 0 <= version <= latest_version(MIGRATIONS):
            raise StoreError(
                f"{self.path} has format {version}, from a newer opperf-ml; upgrade to open it"
            )
        return version


def _filed_name(family: Family) -> str:
    if not family.definition:
        return family.name
    digest = hashlib.sha256(family.definition.encode()).hexdigest()
    return f"{family.name}@{digest[:_DIGEST_LENGTH]}"


def _shape_text(family: Family, shape: Shape) -> str:
    """Return the text of a shape, which is the same in every release.

    That is why it leaves out the fields that joined the family later and are at their default.
    """
    implied = family.added_defaults.items()
    stated = {name: value for name, value in shape.items() if (name, value) not in implied}
    return _json_text(stated)


def _json_text(mapping: Mapping[str, Any]) -> str:
    return json.dumps(dict(mapping), sort_keys=True, separators=(",", ":"))


class _BadRow(Exception):
    """A stored cell is not valid. SQLite keeps no checksums, so damage can show as any value."""


def _decoded_cell(
    column: str, cell: Any, row: Mapping[str, Any], families: Mapping[str, Family]
) -> Any:
    if column == "shape":
        return _complete_shape(families[row["op"]], json.loads(cell))
    if column == "value":
        return _checked_probe(families[row["op"]], row["name"], json.loads(cell))
    if column in ("software", "details"):
        return {**json.loads(cell)}  # Unlike dict(), this refuses all but a JSON object.
    if column in ("latency_us", "repeats"):
        return _positive(cell)
    if column in _TEXT_COLUMNS and not isinstance(cell, str):
        raise TypeError(column)
    return cell


def _checked_probe(family: Family, name: str, figure: Any) -> float | dict[str, Any]:
    """Check a probe, which is either the control shape with its time, or a ratio of times."""
    if name != "control":
        return _positive(figure)
    return {
        "shape": _complete_shape(family, figure["shape"]),
        "latency_us": _positive(figure["latency_us"]),
    }


def _positive(number: float) -> float:
    if not 0 < number < math.inf:
        raise ValueError(number)
    return number


def _complete_shape(family: Family, stored: Shape) -> Shape:
    shape = {**family.added_defaults, **stored}
    if len(shape) != len(family.names) or family.broken_rule(family.as_record(shape)) >= 0:
        raise ValueError(shape)
    return shape
