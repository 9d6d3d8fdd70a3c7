"""The measurement store: one SQLite file in the home, which several processes can share.

The rows of an op that a user defined are filed under its name and a digest of its definition, as
in "fused@1f2e3d4c". Rows of two definitions therefore never meet.

Every row is checked as it is read: see `checksums`. `repair` keeps a damaged store's sound rows.
"""

import hashlib
import json
import math
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timezone
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from opperf_ml.core.errors import StoreError
from opperf_ml.core.fields import Shape
from opperf_ml.core.migrations import latest_version
from opperf_ml.data import checksums
from opperf_ml.data.checksums import Cells, Damage
from opperf_ml.ops import FAMILIES, Family

FIRST_SCHEMA = (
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
MIGRATIONS: tuple[tuple[str, ...], ...] = (tuple(checksums.adding_checksums()),)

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
_SAME_MEASUREMENT = f"{_SAME_SHAPE_AND_TIMING} AND origin = :origin"
_REVISE_MEASUREMENT = f"""
    UPDATE measurements
    SET (latency_us, spread, repeats, device, flag, details, recorded_at)
        = (:latency_us, :spread, :repeats, :device, :flag, :details, :recorded_at)
    WHERE {_SAME_MEASUREMENT}"""
_ADD_FAILURE = """
    INSERT INTO failures (hardware, op, shape, method, software, role, kind, reason, recorded_at)
    VALUES (:hardware, :op, :shape, :method, :software, :role, :kind, :reason, :recorded_at)
    ON CONFLICT DO NOTHING"""
_CLEAR_FAILURE = f"DELETE FROM failures WHERE {_SAME_SHAPE_AND_TIMING}"
_ADD_PROBE = """
    INSERT INTO calibrations (hardware, op, method, software, name, value)
    VALUES (:hardware, :op, :method, :software, :name, :value)
    ON CONFLICT DO NOTHING"""
_ADDING = {"measurements": _ADD_MEASUREMENT, "failures": _ADD_FAILURE, "calibrations": _ADD_PROBE}

_TEXT_COLUMNS = frozenset(
    {"hardware", "op", "method", "device", "role", "origin", "flag", "kind", "reason", "name"}
)
_LOCK_TIMEOUT_S = 120
_DIGEST_LENGTH = 8
# SQLite's words for what is wrong around a file, and not in it. Python 3.10 gives no error codes.
_OUTSIDE_CAUSE = re.compile(
    "database is locked|database or disk is full|disk I/O|attempt to write|unable to open|locking"
)
# SQLite's own message may quote damaged bytes, which then cannot be decoded.
DAMAGE_SIGNS = (Damage, UnicodeDecodeError)
_MOST_FORMATS = 99  # A greater number is damage, and no newer release.

_Record = TypeVar("_Record", "Measurement", "Failure")


class DamagedStoreError(StoreError):
    """The store does not hold what was written to it."""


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
                cells = self._encoded(hardware, failure)
                database.execute(_CLEAR_FAILURE, cells)  # A REPLACE would skip the totals' trigger.
                _insert(database, "failures", cells)
            for row in measurements:
                cells = self._encoded(hardware, row)
                added += _insert(database, "measurements", cells)
                database.execute(_CLEAR_FAILURE, cells)
        return added

    def revise(self, hardware: str, row: Measurement) -> None:
        """Put a later measurement of a shape in the place of the stored one."""
        cells = self._encoded(hardware, row)
        earlier = f"{checksums.selecting('measurements')} WHERE {_SAME_MEASUREMENT}"
        with self._writing() as database:
            # The new checksum must not vouch for a damaged cell that stays.
            for stored in database.execute(earlier, cells):
                checksums.checked("measurements", stored)
            database.execute(_REVISE_MEASUREMENT, cells)
            sealing = checksums.sealing("measurements")
            database.execute(f"{sealing} WHERE {_SAME_MEASUREMENT}", cells)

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
        timing = {
            "hardware": hardware,
            "op": self._filed(op),
            "method": method,
            "software": _json_text(software),
        }
        with self._writing() as database:
            for name, value in figures.items():
                cells = timing | {"name": name, "value": json.dumps(value)}
                _insert(database, "calibrations", cells)

    def probes(
        self, hardware: str, op: str, method: str, software: Mapping[str, str]
    ) -> dict[str, Any]:
        """Return the stored probes by name."""
        timing = (method, _json_text(software))
        with self._reading() as database:
            stored = checksums.checked_rows(database, "calibrations", (hardware, self._filed(op)))
            rows = [
                self._decoded(cells)
                for cells in stored
                if (cells["method"], cells["software"]) == timing
            ]
        return {row["name"]: row["value"] for row in rows}

    def measurements(self, hardware: str, op: str) -> list[Measurement]:
        """Return an op's measurements, oldest first, flagged and held-out rows included."""
        return self._records(Measurement, "measurements", hardware, op)

    def failures(self, hardware: str, op: str) -> list[Failure]:
        """Return an op's failures, oldest first."""
        return self._records(Failure, "failures", hardware, op)

    def contents(self) -> list[tuple[str, str]]:
        """Return each (hardware, op) that has a measurement or a failure."""
        with self._reading() as database:
            groups = checksums.checked_groups(database, "measurements")
            groups |= checksums.checked_groups(database, "failures")
        return [(hardware, self._named(op)) for hardware, op in sorted(groups)]

    def tallies(self) -> list[Tally]:
        """Count the rows of each kind, oldest first, checking each and keeping none in memory."""
        counts = Counter[tuple[str, ...]]()
        with self._reading() as database:
            for table in ("measurements", "failures"):
                counts.update(map(_tallied_as, checksums.checked_rows(database, table)))
        tallies = [
            Tally(hardware, op, method, json.loads(software), kind, rows)
            for (hardware, op, method, software, kind), rows in counts.items()
        ]
        tallies.sort(key=lambda tally: (tally.hardware, tally.op))
        return [replace(tally, op=self._named(tally.op)) for tally in tallies]

    def check(self) -> int:
        """Read the whole store, and return how many measurements it has.

        Raises:
            DamagedStoreError: Any row, total, trigger or index is damaged.
        """
        with self._reading() as database, _temporary() as new_store:
            checksums.check_structure(database)
            self._migrate(new_store)
            if _triggers(database) != _triggers(new_store):
                raise Damage("the triggers that keep its totals have changed")
            counts = Counter[str]()
            for table in checksums.COLUMNS:
                for group in checksums.checked_groups(database, table):
                    counts[table] += sum(1 for _ in checksums.checked_rows(database, table, group))
        return counts["measurements"]

    def copy_in(self, table: str, rows: Iterable[Cells]) -> int:
        """Store rows as another store held them, and return how many were new."""
        with self._writing() as database:
            return sum(_insert(database, table, cells) for cells in rows)

    def is_plausible(self, row: Cells) -> bool:
        """Whether a row without a checksum is valid. One of an unknown op cannot be judged."""
        if any(cell is None for column, cell in row.items() if column != "spread"):
            return False
        if self._named(row["op"]) not in self._families:
            return True
        try:
            self._decoded(row)
        except StoreError:
            return False
        return True

    def _records(self, kind: type[_Record], table: str, hardware: str, op: str) -> list[_Record]:
        names = [attribute.name for attribute in fields(kind)]
        with self._reading() as database:
            stored = checksums.checked_rows(database, table, (hardware, self._filed(op)))
            return [kind(**self._decoded({name: row[name] for name in names})) for row in stored]

    def _named(self, filed: str) -> str:
        return self._names.get(filed, filed)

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

    def _decoded(self, stored: Cells) -> dict[str, Any]:
        """Return a stored row by column, with every cell checked and its JSON parsed."""
        row = dict(stored)
        row["op"] = self._named(row["op"])
        for column, cell in row.items():
            try:
                row[column] = _decoded_cell(column, cell, row, self._families)
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                raise StoreError(
                    f"the measurement store {self.path} has a row whose {column} is {cell!r:.200},"
                    " perhaps from a newer opperf-ml. It is left as it is"
                ) from error
        return row

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction that only reads, on a store of the latest format.

        A temporary database stands in for a store that does not exist yet, which is not created,
        and for an older one that cannot be written.
        """
        with self._connected() if self.path.exists() else _temporary() as database:
            version = self._version(database)
            if 0 < version < latest_version(MIGRATIONS):
                version = self._try_to_upgrade(database)
            if version == latest_version(MIGRATIONS):
                database.execute("BEGIN")
                yield database
                return
            with _temporary() as copy:
                if version:
                    database.backup(copy)
                self._migrate(copy)
                yield copy

    def _try_to_upgrade(self, database: sqlite3.Connection) -> int:
        """Migrate the store unless it is read-only or its disk is full, and return its format."""
        try:
            database.execute("BEGIN IMMEDIATE")
            self._migrate(database)
            database.execute("COMMIT")
        except sqlite3.OperationalError as error:
            if _is_damage(error):
                raise
            database.rollback()
        return self._version(database)

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction on a store of the latest format."""
        with self._connected(create=True) as database:
            database.execute("BEGIN IMMEDIATE")
            self._migrate(database)
            yield database
            database.execute("COMMIT")

    def _migrate(self, database: sqlite3.Connection) -> None:
        version = self._version(database)
        pending = (FIRST_SCHEMA, *MIGRATIONS)[version:]
        if not pending:
            return
        if version == 1:
            self._check_without_checksums(database)
        for statement in chain.from_iterable(pending):
            database.execute(statement)
        database.execute(f"PRAGMA user_version = {latest_version(MIGRATIONS)}")

    def _check_without_checksums(self, database: sqlite3.Connection) -> None:
        """Look for damage in a store of format 1, which its new checksums would vouch for."""
        checksums.check_structure(database)
        for table, columns in checksums.COLUMNS.items():
            for cells in database.execute(f"SELECT {', '.join(columns)} FROM {table}"):
                if not self.is_plausible(dict(zip(columns, cells, strict=True))):
                    raise Damage(f"a row of its {table} is not valid")

    @contextmanager
    def _connected(self, create: bool = False) -> Iterator[sqlite3.Connection]:
        """Open a connection, and turn whatever goes wrong with it into a `StoreError`."""
        database = self._connect(create)
        try:
            yield database
        except (sqlite3.Error, *DAMAGE_SIGNS) as error:
            if _is_damage(error):
                raise DamagedStoreError(
                    f"the measurement store {self.path} is damaged: {error}. It is left as it is."
                    " `opperf-ml repair` keeps its sound rows"
                ) from error
            raise StoreError(
                f"measurement store {self.path}: {error}. Rows stored earlier are untouched"
            ) from error
        finally:
            database.close()  # This rolls back whatever was not committed.

    def _connect(self, create: bool) -> sqlite3.Connection:
        # The default rollback journal, not WAL: cluster homes are often on network file systems.
        try:
            if create:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            return connect(self.path)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot open the measurement store {self.path}: {error}") from error

    def _version(self, database: sqlite3.Connection) -> int:
        """Return the format of the store, which is 0 until it has tables."""
        version, has_tables = database.execute(
            "SELECT user_version, EXISTS (SELECT * FROM sqlite_master) FROM pragma_user_version"
        ).fetchone()
        if not 0 <= version <= _MOST_FORMATS or (has_tables and version == 0):
            raise Damage(f"its format is given as {version}")
        if version > latest_version(MIGRATIONS):
            raise StoreError(
                f"{self.path} has format {version}, from a newer opperf-ml; upgrade to open it"
            )
        return int(version)


def connect(path: Path | str) -> sqlite3.Connection:
    """Open a database that knows `checksum_of`, and begins no transaction by itself."""
    database = sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S, isolation_level=None)
    database.create_function("checksum_of", -1, checksums.checksum)
    return database


def _temporary() -> AbstractContextManager[sqlite3.Connection]:
    return closing(connect(""))


def _is_damage(error: Exception) -> bool:
    """Whether an error comes of the file's bytes, and not of its disk, a lock or a refused row."""
    if isinstance(error, sqlite3.OperationalError):
        return not _OUTSIDE_CAUSE.match(str(error))
    return type(error) in (sqlite3.DatabaseError, sqlite3.DataError, *DAMAGE_SIGNS)


def _triggers(database: sqlite3.Connection) -> set[tuple[str]]:
    return set(database.execute("SELECT sql FROM sqlite_master WHERE type = 'trigger'"))


def _insert(database: sqlite3.Connection, table: str, cells: Cells) -> bool:
    """Add a row unless its key is taken, and return whether it was added."""
    inserted = database.execute(_ADDING[table], cells)
    if not inserted.rowcount:
        return False
    # The checksum is of the stored cells, since SQLite may have turned a 12 into 12.0.
    database.execute(f"{checksums.sealing(table)} WHERE rowid = ?", (inserted.lastrowid,))
    return True


def _tallied_as(row: Cells) -> tuple[str, ...]:
    return row["hardware"], row["op"], row["method"], row["software"], _kind(row)


def _kind(row: Cells) -> str:
    if "reason" in row:
        return "failed"
    return "flagged" if row["flag"] else row["role"]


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
