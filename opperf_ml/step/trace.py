"""A trace: JSON lines of {"batch": [[new, cached], ...], "measured_us": ...}."""

import json
from collections.abc import Iterator
from pathlib import Path

from opperf_ml.core.errors import DataError, OpperfError
from opperf_ml.step.batch import checked_batch

MOST_BYTES = 64 * 2**20
_LONGEST_LINE = 2**22


class TraceWriter:
    """A full file becomes NAME.1, in place of the one before."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._file = path, path.open("a", encoding="utf-8", buffering=1)
        if self._file.tell():
            self._file.write("\n")  # A killed writer may have left half a line.

    def write(self, batch: list[tuple[int, int]], measured_us: float) -> None:
        if self._file.tell() >= MOST_BYTES:
            self._file.close()
            self._path.replace(self._path.with_name(f"{self._path.name}.1"))
            self._file = self._path.open("a", encoding="utf-8", buffering=1)
        self._file.write(
            json.dumps(
                {"batch": batch, "measured_us": round(measured_us, 1)}, separators=(",", ":")
            )
            + "\n"
        )

    def close(self) -> None:
        self._file.close()


def read_trace(path: Path, unusable: list[str]) -> Iterator[tuple[list[tuple[int, int]], float]]:
    """A line that is no step is described in `unusable`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                try:
                    yield from _step(line)
                except (OpperfError, ValueError, RecursionError) as error:
                    unusable.append(f"{path}, line {number}: {error}")
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"cannot read the trace {path} as UTF-8 text: {error}") from error


def _step(line: str) -> Iterator[tuple[list[tuple[int, int]], float]]:
    if not line.strip():
        return
    step = json.loads(line)
    fields = (
        {name.strip().lower(): value for name, value in step.items()}
        if isinstance(step, dict)
        else {}
    )
    if not {"batch", "measured_us"} <= fields.keys():
        raise DataError('a step is {"batch": [[new, cached], ...], "measured_us": ...}')
    if type(time_us := fields["measured_us"]) not in (int, float) or not 0 < time_us < 1e15:
        raise DataError(f"measured_us is {time_us!r:.60}; it must be a positive number")
    if batch := checked_batch(fields["batch"]):
        yield batch, float(time_us)
