"""Measurements as arrays, and the rule that one model takes one timing method."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opperf_ml.core.errors import DataError
from opperf_ml.data.store import Failure, Measurement, Tally
from opperf_ml.ops import Family

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rows:
    """Distinct shapes in a fixed order, so that neither order nor repeats in a file change a model."""

    codes: np.ndarray  # [rows, fields]
    latency_us: np.ndarray
    timing: tuple[str, ...] = ()  # The methods and software behind them.

    @classmethod
    def of(cls, family: Family, measurements: Sequence[Measurement]) -> "Rows":
        repeats: dict[tuple[float, ...], list[float]] = {}
        for row in measurements:
            repeats.setdefault(family.as_record(row.shape), []).append(row.latency_us)
        shapes = sorted(repeats)
        latencies = [times[0] if len(times) == 1 else np.median(times) for times in map(repeats.__getitem__, shapes)]
        codes = np.array(shapes, np.float64).reshape(-1, len(family.fields))
        return cls(codes, np.array(latencies, np.float64), tuple(sorted({timing(row) for row in measurements})))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, chosen: np.ndarray) -> "Rows":
        return Rows(self.codes[chosen], self.latency_us[chosen], self.timing)

    def among(self, other: "Rows") -> np.ndarray:
        """Which of these shapes `other` has too."""
        theirs = set(map(bytes, other.codes))
        return np.array([bytes(row) in theirs for row in self.codes], dtype=bool)

    def digest(self) -> str:
        values = np.column_stack([self.codes, self.latency_us]).astype("<f8")
        return hashlib.sha256(values.tobytes()).hexdigest()[:16]


def timing(row: Measurement | Failure | Tally) -> str:
    return " ".join([row.method, *(f"{name}={version}" for name, version in sorted(row.software.items()))])


def one_timing(rows: Sequence[Measurement], only: str | None, mix: bool) -> list[Measurement]:
    """Unflagged rows of one timing method and software. `only` picks by part of its description."""
    usable = [row for row in rows if not row.flag]
    counts = Counter(map(timing, usable))
    listing = "; ".join(f"{name!r} ({count} rows)" for name, count in counts.most_common())
    kept = {name for name in counts if only is None or only.lower() in name.lower()}
    if only and only in counts:
        kept = {only}
    if counts and not kept:
        raise DataError(f"`only=` is {only!r}, which matches none of the rows, which are: {listing}")
    if len(kept) > 1 and not mix:
        raise DataError(
            f"the rows mix timing methods or software: {listing}. Pick one with `only=`, or pass `mix=True`"
        )
    if len(kept) > 1:
        log.warning("warning: mixing %s", "; ".join(sorted(kept)))
    return [row for row in usable if timing(row) in kept]
