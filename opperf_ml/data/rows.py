"""Measurements as arrays, ready to fit or to score.

A row's *timing* is its method and its software together, such as "graph-cold cann=8.5". Rows of
different timings are not comparable, so each row here remembers its own.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from opperf_ml.core.errors import DataError
from opperf_ml.data.store import Failure, Measurement, Tally
from opperf_ml.ops import Family

# The key, in a row's details, of a second measurement of its shape.
AGAIN_US = "again_us"
# The key, in a row's software, of the user's own name for it.
LABEL = "label"
# The start of the name of several timings that count as one.
MIXED = "mixed of="

_BETWEEN_TIMINGS = "; "

_Codes = tuple[float, ...]


@dataclass(frozen=True)
class Rows:
    """The distinct shapes of each timing, with their latencies.

    They are in a fixed order, so that neither the order nor the repeats of a file change a model.

    Attributes:
        codes: The shapes as numbers, [rows, fields].
        latency_us: The median latency of each row.
        timing: The names of the timings, the preferred one first.
        timed_by: For each row, an index into `timing`.
    """

    codes: np.ndarray
    latency_us: np.ndarray
    timing: tuple[str, ...] = ("table",)
    timed_by: np.ndarray = field(default_factory=lambda: np.zeros((), np.intp))

    def __post_init__(self) -> None:
        object.__setattr__(self, "timed_by", np.broadcast_to(self.timed_by, len(self.codes)))

    @classmethod
    def of(cls, family: Family, measurements: Sequence[Measurement], mix: bool = False) -> "Rows":
        """Merge the repeats of each shape, and prefer the timing that has the most shapes.

        With `mix`, all timings count as one.
        """
        by_timing = _latencies_by_timing(family, measurements, mix)
        timings = sorted(by_timing, key=lambda name: (-len(by_timing[name]), name))
        codes = []
        latency_us = []
        timed_by = []
        for index, name in enumerate(timings):
            for shape_codes, repeats in sorted(by_timing[name].items()):
                codes.append(shape_codes)
                latency_us.append(repeats[0] if len(repeats) == 1 else np.median(repeats))
                timed_by.append(index)
        return cls(
            codes=np.array(codes, np.float64).reshape(-1, len(family.fields)),
            latency_us=np.array(latency_us, np.float64),
            timing=tuple(timings),
            timed_by=np.array(timed_by, np.intp),
        )

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, chosen: np.ndarray | slice | list[int] | list[bool]) -> "Rows":
        return Rows(self.codes[chosen], self.latency_us[chosen], self.timing, self.timed_by[chosen])

    def among(self, other: "Rows") -> np.ndarray:
        """Return a mask of the rows whose shape is in `other` too."""
        other_shapes = set(map(bytes, other.codes))
        return np.array([bytes(shape) in other_shapes for shape in self.codes], dtype=bool)

    def digest(self) -> str:
        """Return a short hash of the shapes and their latencies."""
        values = np.column_stack([self.codes, self.latency_us]).astype("<f8")
        return hashlib.sha256(values.tobytes()).hexdigest()[:16]


def _latencies_by_timing(
    family: Family, measurements: Sequence[Measurement], mix: bool
) -> dict[str, dict[_Codes, list[float]]]:
    """Group the latencies by timing, and then by shape."""
    mixed_name = _mixed_name(measurements) if mix else None
    by_timing: dict[str, dict[_Codes, list[float]]] = defaultdict(dict)
    for row in measurements:
        by_shape = by_timing[mixed_name or timing(row)]
        by_shape.setdefault(family.as_record(row.shape), []).append(row.latency_us)
    return by_timing


def _mixed_name(measurements: Sequence[Measurement]) -> str | None:
    """Return one name for all of the rows' timings, or None if there are not several."""
    listing = _BETWEEN_TIMINGS.join(sorted(set(map(timing, measurements))))
    return MIXED + listing if _BETWEEN_TIMINGS in listing else None


def timing(row: Measurement | Failure | Tally) -> str:
    """Return the name of a row's timing: its method, and then the versions of its software."""
    versions = [f"{name}={version}" for name, version in sorted(row.software.items())]
    return " ".join([row.method, *versions])


def noise_pct(rows: Sequence[Measurement]) -> float | None:
    """Return the mean error that a perfect model would show, from the shapes measured twice."""
    ratios = [row.details[AGAIN_US] / row.latency_us for row in rows if AGAIN_US in row.details]
    if not ratios:
        return None
    # A ratio holds the noise of two measurements, which is sqrt(2) times the noise of one.
    return round(float(100 * np.abs(np.log(ratios)).mean() / np.sqrt(2)), 3)


def usable(rows: Sequence[Measurement], only: str | None) -> list[Measurement]:
    """Return the rows that are not flagged. With `only`, keep just the timings that it names."""
    unflagged = [row for row in rows if not row.flag]
    if not only or not unflagged:
        return unflagged
    chosen = _timings_named(only, unflagged)
    return [row for row in unflagged if timing(row) in chosen]


def _timings_named(only: str, rows: Sequence[Measurement]) -> set[str]:
    """Return the timings whose name or label is `only`, or else those whose name contains it."""
    exact = {timing(row) for row in rows if only in (timing(row), row.software.get(LABEL))}
    if exact:
        return exact
    row_counts = Counter(map(timing, rows))
    partial = {name for name in row_counts if str(only).lower() in name.lower()}
    if partial:
        return partial
    listing = "; ".join(f"{name!r} ({count} rows)" for name, count in row_counts.most_common())
    raise DataError(f"`only=` is {only!r}, which matches none of the rows. They are: {listing}")
