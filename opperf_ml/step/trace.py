"""A trace of measured steps: JSON lines of {"batch": [[new, cached], ...], "measured_us": ...}."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from opperf_ml.core.errors import DataError, OpperfError
from opperf_ml.step.batch import checked_batch

MOST_BYTES = 64 * 2**20
_LONGEST_LINE = 2**22
_LONGEST_STEP_US = 1e15


class TracedStep(NamedTuple):
    batch: list[tuple[int, int]]
    measured_us: float


class TraceWriter:
    """Appends to a trace. A full file becomes NAME.1, in place of the one before.

    Processes of one machine may share a trace, since each line is appended in one write.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._file = self._open()
        if self._size():
            self._file.write(b"\n")  # A killed writer may have left half a line.

    def write(self, batch: list[tuple[int, int]], measured_us: float) -> None:
        if self._size() >= MOST_BYTES:
            self._start_new_file()
        step = {"batch": batch, "measured_us": round(measured_us, 1)}
        self._file.write(json.dumps(step, separators=(",", ":")).encode() + b"\n")

    def close(self) -> None:
        self._file.close()

    def _open(self) -> BinaryIO:
        return self._path.open("ab", buffering=0)

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _start_new_file(self) -> None:
        """Of the writers that find a file full, only the first renames it."""
        import fcntl  # Reading a trace must work where this is missing.

        with self._file as full_file:
            fcntl.flock(full_file, fcntl.LOCK_EX)
            if self._is_at_its_path():
                self._path.replace(self._path.with_name(f"{self._path.name}.1"))
        self._file = self._open()

    def _is_at_its_path(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        except FileNotFoundError:
            return False


def read_trace(path: Path, unusable: list[str]) -> Iterator[TracedStep]:
    """Its steps. A line that is no step is described in `unusable`."""
    for number, line in enumerate(_lines(path), start=1):
        if not line.strip():
            continue
        try:
            step = _parsed(line)
        except (OpperfError, ValueError, RecursionError) as error:
            unusable.append(f"{path}, line {number}: {error}")
            continue
        if step.batch:
            yield step


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            while line := file.readline(_LONGEST_LINE):
                yield line
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"cannot read the trace {path} as UTF-8 text: {error}") from error


def _parsed(line: str) -> TracedStep:
    step = json.loads(line)
    items = step.items() if isinstance(step, dict) else ()
    fields = {name.strip().lower(): value for name, value in items}
    if "batch" not in fields or "measured_us" not in fields:
        raise DataError('a step is {"batch": [[new, cached], ...], "measured_us": ...}')
    measured_us = fields["measured_us"]
    if type(measured_us) not in (int, float) or not 0 < measured_us < _LONGEST_STEP_US:
        raise DataError(f"measured_us is {measured_us!r:.60}; it must be a positive number")
    return TracedStep(checked_batch(fields["batch"]), float(measured_us))
