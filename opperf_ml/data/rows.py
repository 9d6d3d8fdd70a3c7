"""Measurements as arrays, each with the timing method behind it."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opperf_ml.core.errors import DataError
from opperf_ml.data.store import Failure, Measurement, Tally
from opperf_ml.ops import Family

AGAIN_US = "again_us"  # Among a row's details: a second timing of its shape.
LABEL = "label"  # Among a row's software: the user's own name for it.
MIXED = "mixed of="  # Opens the name of several timings that count as one.


@dataclass(frozen=True)
class Rows:
    """Each timing's distinct shapes in a fixed order, so that neither order nor repeats in a file change a model."""

    codes: np.ndarray  # [rows, fields]
    latency_us: np.ndarray
    timing: tuple[str, ...] = (
        "table",
    )  # The methods and software behind them, the preferred one first.
    timed_by: np.ndarray = field(
        default_factory=lambda: np.zeros((), np.intp)
    )  # [rows], an index into `timing`

    def __post_init__(self) -> None:
        object.__setattr__(self, "timed_by", np.broadcast_to(self.timed_by, len(self.codes)))

    @classmethod
    def of(cls, family: Family, measurements: Sequence[Measurement], mix: bool = False) -> "Rows":
        """The timing with most shapes is preferred. With `mix`, all timings count as one."""
        pooled = MIXED + "; ".join(sorted({timing(row) for row in measurements})) if mix else ""
        repeats: dict[tuple[str, tuple[float, ...]], list[float]] = {}
        for row in measurements:
            name = pooled if "; " in pooled else timing(row)
            repeats.setdefault((name, family.as_record(row.shape)), []).append(row.latency_us)
        counts = Counter(name for name, _ in repeats)
        names = sorted(counts, key=lambda name: (-counts[name], name))
        keys = sorted(repeats, key=lambda key: (names.index(key[0]), key[1]))
        latencies = [
            times[0] if len(times) == 1 else np.median(times)
            for times in map(repeats.__getitem__, keys)
        ]
        codes = np.array([record for _, record in keys], np.float64).reshape(-1, len(family.fields))
        timed_by = np.array([names.index(name) for name, _ in keys], np.intp)
        return cls(codes, np.array(latencies, np.float64), tuple(names), timed_by)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, chosen: Any) -> "Rows":
        return Rows(self.codes[chosen], self.latency_us[chosen], self.timing, self.timed_by[chosen])

    def among(self, other: "Rows") -> np.ndarray:
        """Which of these shapes `other` has too."""
        theirs = set(map(bytes, other.codes))
        return np.array([bytes(row) in theirs for row in self.codes], dtype=bool)

    def digest(self) -> str:
        values = np.column_stack([self.codes, self.latency_us]).astype("<f8")
        return hashlib.sha256(values.tobytes()).hexdigest()[:16]


def timing(row: Measurement | Failure | Tally) -> str:
    return " ".join(
        [row.method, *(f"{name}={version}" for name, version in sorted(row.software.items()))]
    )


def noise_pct(rows: Sequence[Measurement]) -> float | None:
    """The MAPE that a perfect model would show, from the shapes that were timed twice."""
    ratios = [row.details[AGAIN_US] / row.latency_us for row in rows if AGAIN_US in row.details]
    return round(float(100 * np.abs(np.log(ratios)).mean() / np.sqrt(2)), 3) if ratios else None


def usable(rows: Sequence[Measurement], only: str | None) -> list[Measurement]:
    """The unflagged rows. `only` picks timings by part of their description."""
    unflagged = [row for row in rows if not row.flag]
    counts = Counter(map(timing, unflagged))
    kept = {
        timing(row) for row in unflagged if only and only in (timing(row), row.software.get(LABEL))
    }
    kept = kept or {name for name in counts if str(only or "").lower() in name.lower()}
    if counts and not kept:
        listing = "; ".join(f"{name!r} ({count} rows)" for name, count in counts.most_common())
        raise DataError(f"`only=` is {only!r}, which matches none of the rows. They are: {listing}")
    return [row for row in unflagged if timing(row) in kept]
