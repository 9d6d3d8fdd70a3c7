"""The measurement store: one SQLite file in the home, which several processes can share."""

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
from opperf_ml.ops import FAMILIES

_FIRST_SCHEMA = (
    """CREATE TABLE measurements (
        id INTEGER PRIMARY KEY, hardware TEXT NOT NULL, op TEXT NOT NULL, shape TEXT NOT NULL,
        latency_us REAL NOT NULL, spread REAL, repeats INTEGER NOT NULL, method TEXT NOT NULL,
        device TEXT NOT NULL, software TEXT NOT NULL, role TEXT NOT NULL, origin TEXT NOT NULL,
        flag TEXT NOT NULL, details TEXT NOT NULL, recorded_at TEXT NOT NULL,
        UNIQUE (hardware, op, shape, method, software, origin))""",
    """CREATE TABLE failures (
        hardware TEXT NOT NULL, op TEXT NOT NULL, shape TEXT NOT NULL, method TEXT NOT NULL, software TEXT NOT NULL,
        role TEXT NOT NULL, kind TEXT NOT NULL, reason TEXT NOT NULL, recorded_at TEXT NOT NULL,
        PRIMARY KEY (hardware, op, shape, method, software))""",
    """CREATE TABLE calibrations (
        hardware TEXT NOT NULL, op TEXT NOT NULL, method TEXT NOT NULL, software TEXT NOT NULL,
        name TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (hardware, op, method, software, name))""",
)
# The statements of each change of the format. A new store goes through them too. A released one is never edited.
MIGRATIONS: tuple[tuple[str, ...], ...] = ()

_TEXTS = ("hardware", "op", "method", "device", "role", "origin", "flag", "kind", "reason", "name")


@dataclass(frozen=True)
class Measurement:
    op: str
    shape: Shape  # Complete: every field, with its defaults filled in.
    latency_us: float
    method: str  # How it was timed, cache mode included.
    spread: float | None = None  # Interquartile range of the repeats over their median.
    repeats: int = 1
    device: str = ""
    software: Mapping[str, str] = field(default_factory=dict)
    role: str = "train"  # Or "holdout": never shown to sampling, tuning or fitting.
    origin: str = ""  # The digest of the file it was imported from; empty if measured here.
    flag: str = ""  # Why training leaves it out, if it does.
    details: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Failure:
    op: str
    shape: Shape
    method: str
    kind: str
    reason: str
    software: Mapping[str, str] = field(default_factory=dict)
    role: str = "train"


@dataclass(frozen=True)
class Tally:
    hardware: str
    op: str
    method: str
    software: Mapping[str, str]
    kind: str  # train, holdout, flagged or failed
    rows: int


class Store:
    """Every write is one transaction, on disk before the call returns."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, hardware: str, measurements: Iterable[Measurement]) -> int:
        """Store all of the rows or none, and return how many were new. A row clears its shape's failure."""
        added = 0
        with self._writing() as database:
            for row in measurements:
                key = (
                    hardware,
                    row.op,
                    _shape_text(row.op, row.shape),
                    row.method,
                    _text(row.software),
                )
                rest = (
                    row.latency_us,
                    row.spread,
                    row.repeats,
                    row.device,
                    row.role,
                    row.origin,
                    row.flag,
                )
                added += database.execute(
                    "INSERT INTO measurements (hardware, op, shape, method, software, latency_us, spread, repeats,"
                    " device, role, origin, flag, details, recorded_at) VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?)"
                    " ON CONFLICT DO NOTHING",
                    (*key, *rest, _text(row.details), _now()),
                ).rowcount
                database.execute(
                    "DELETE FROM failures WHERE (hardware, op, shape, method, software) = (?,?,?,?,?)",
                    key,
                )
        return added

    def revise(self, hardware: str, row: Measurement) -> None:
        """Put a later timing of a measured shape in the place of the stored one."""
        key = (
            hardware,
            row.op,
            _shape_text(row.op, row.shape),
            row.method,
            _text(row.software),
            row.origin,
        )
        with self._writing() as database:
            database.execute(
                "UPDATE measurements SET (latency_us, spread, repeats, device, flag, details, recorded_at)"
                " = (?,?,?,?,?,?,?) WHERE (hardware, op, shape, method, software, origin) = (?,?,?,?,?,?)",
                (
                    row.latency_us,
                    row.spread,
                    row.repeats,
                    row.device,
                    row.flag,
                    _text(row.details),
                    _now(),
                    *key,
                ),
            )

    def add_failure(self, hardware: str, failure: Failure) -> None:
        key = (
            hardware,
            failure.op,
            _shape_text(failure.op, failure.shape),
            failure.method,
            _text(failure.software),
        )
        with self._writing() as database:
            values = (*key, failure.role, failure.kind, failure.reason, _now())
            database.execute("INSERT OR REPLACE INTO failures VALUES (?,?,?,?,?,?,?,?,?)", values)

    def add_probes(
        self,
        hardware: str,
        op: str,
        method: str,
        software: Mapping[str, str],
        figures: Mapping[str, Any],
    ) -> None:
        """Keep what the sampler learnt of a device's speed. The first value of each name stands."""
        rows = [
            (hardware, op, method, _text(software), name, json.dumps(value))
            for name, value in figures.items()
        ]
        with self._writing() as database:
            database.executemany(
                "INSERT INTO calibrations VALUES (?,?,?,?,?,?) ON CONFLICT DO NOTHING", rows
            )

    def probes(
        self, hardware: str, op: str, method: str, software: Mapping[str, str]
    ) -> dict[str, Any]:
        rows = self._read(
            "SELECT op, name, value FROM calibrations WHERE (hardware, op, method, software) = (?,?,?,?)",
            (hardware, op, method, _text(software)),
        )
        return {row["name"]: row["value"] for row in rows}

    def measurements(self, hardware: str, op: str) -> list[Measurement]:
        """Oldest first, flagged and held-out rows included."""
        rows = self._read(
            "SELECT op, shape, latency_us, method, spread, repeats, device, software, role, origin, flag, details"
            " FROM measurements WHERE hardware = ? AND op = ? ORDER BY id",
            (hardware, op),
        )
        return [Measurement(**row) for row in rows]

    def failures(self, hardware: str, op: str) -> list[Failure]:
        rows = self._read(
            "SELECT op, shape, method, kind, reason, software, role FROM failures"
            " WHERE hardware = ? AND op = ? ORDER BY rowid",
            (hardware, op),
        )
        return [Failure(**row) for row in rows]

    def contents(self) -> list[tuple[str, str]]:
        """Each (hardware, op) that has a measurement or a failure."""
        rows = self._read(
            "SELECT hardware, op FROM measurements UNION SELECT hardware, op FROM failures ORDER BY 1, 2"
        )
        return [(row["hardware"], row["op"]) for row in rows]

    def tallies(self) -> list[Tally]:
        """How many rows there are of each kind, oldest first. No row is loaded."""
        rows = self._read(
            "SELECT hardware, op, method, software, kind, rows FROM ("
            " SELECT hardware, op, method, software, CASE flag WHEN '' THEN role ELSE 'flagged' END AS kind,"
            "  count(*) AS rows, 0 AS failed, min(id) AS first FROM measurements GROUP BY 1, 2, 3, 4, 5"
            " UNION ALL SELECT hardware, op, method, software, 'failed', count(*), 1, min(rowid)"
            "  FROM failures GROUP BY 1, 2, 3, 4"
            ") ORDER BY hardware, op, failed, first"
        )
        return [Tally(**row) for row in rows]

    def _read(self, query: str, values: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
        if not self.path.exists():
            return
        with self._connected() as database:
            if not (version := self._version(database)):
                return
            if version < latest_version(MIGRATIONS):
                with self._writing():
                    pass
            yield from map(_decoded, database.execute(query, values))

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._connected(create=True) as database:
            database.execute("BEGIN IMMEDIATE")
            if pending := (_FIRST_SCHEMA, *MIGRATIONS)[self._version(database) :]:
                for statement in chain(
                    *pending, [f"PRAGMA user_version = {latest_version(MIGRATIONS)}"]
                ):
                    database.execute(statement)
            yield database
            database.execute("COMMIT")

    @contextmanager
    def _connected(self, create: bool = False) -> Iterator[sqlite3.Connection]:
        # The default rollback journal, not WAL: cluster homes are often on network file systems.
        try:
            if create:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            database = sqlite3.connect(self.path, timeout=120, isolation_level=None)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot open the measurement store {self.path}: {error}") from error
        try:
            database.row_factory = sqlite3.Row
            yield database
        except sqlite3.Error as error:
            raise StoreError(
                f"measurement store {self.path}: {error}. Rows stored earlier are untouched"
            ) from error
        except (
            _BadRow,
            UnicodeDecodeError,
        ) as error:  # SQLite's own message may quote damaged bytes.
            raise StoreError(
                f"the measurement store {self.path} is damaged, or from a newer opperf-ml: {error}. It is left as it is"
            ) from error
        finally:
            database.close()  # Rolls back whatever was not committed.

    def _version(self, database: sqlite3.Connection) -> int:
        version: int = database.execute("PRAGMA user_version").fetchone()[0]
        if not 0 <= version <= latest_version(MIGRATIONS):
            raise StoreError(
                f"{self.path} has format {version}, from a newer opperf-ml; upgrade to open it"
            )
        return version


class _BadRow(Exception):
    """SQLite keeps no checksums, so damage can show as any value in any column."""


def _decoded(stored: sqlite3.Row) -> dict[str, Any]:
    row = dict(stored)
    for name, value in row.items():
        try:
            row[name] = _decoded_cell(name, value, row)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise _BadRow(f"a row's {name} is {value!r:.200}") from error
    return row


def _decoded_cell(name: str, value: Any, row: Mapping[str, Any]) -> Any:
    if name == "shape":
        return _complete(row["op"], json.loads(value))
    if name == "value":  # A probe: a ratio of times, or the control shape with its time.
        figure = json.loads(value)
        if row["name"] != "control":
            return _positive(figure)
        return {
            "shape": _complete(row["op"], figure["shape"]),
            "latency_us": _positive(figure["latency_us"]),
        }
    if name in ("software", "details"):
        return {**json.loads(value)}
    if name in _TEXTS and not isinstance(value, str):
        raise TypeError(name)
    return _positive(value) if name in ("latency_us", "repeats") else value


def _positive(number: Any) -> Any:
    if not 0 < number < math.inf:
        raise ValueError(number)
    return number


def _complete(op: str, stored: Shape) -> Shape:
    family = FAMILIES[op]
    shape = {**family.added_defaults, **stored}
    if len(shape) != len(family.names) or family.broken_rule(family.as_record(shape)) >= 0:
        raise ValueError(shape)
    return shape


def _shape_text(op: str, shape: Shape) -> str:
    """Without the added fields that are at their default, so that a shape has one text in every release."""
    implied = FAMILIES[op].added_defaults.items()
    return _text({name: value for name, value in shape.items() if (name, value) not in implied})


def _text(mapping: Mapping[str, Any]) -> str:
    return json.dumps(dict(mapping), sort_keys=True, separators=(",", ":"))


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")
