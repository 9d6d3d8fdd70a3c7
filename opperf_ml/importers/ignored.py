"""The columns of a table that an import does not read, and whether they seem to matter.

Rows that agree in every field count as repeats. They are *false repeats* if they differ both in an
ignored column and in time, as the variants in an autotuner's table do.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from opperf_ml.core.errors import counted
from opperf_ml.data.tables.sheet import Row

_DIFFERING_RATIO = 1.15  # True repeats seldom lie further apart.
_LISTED_COLUMNS = 12


class FalseRepeats(NamedTuple):
    """One shape's slowest time over its quickest, and the columns in which those rows differ."""

    ratio: float
    columns: list[str]


class _Seen(NamedTuple):
    latency_us: float
    cells: dict[str, str]


class IgnoredColumns:
    """Watches one file's ignored columns. Of each shape it keeps only two rows.

    Attributes:
        titles: The titles of those columns, as the keys of a dict, in the file's order.
    """

    def __init__(self) -> None:
        self.titles: dict[str, None] = {}
        self._quickest: dict[Hashable, _Seen] = {}
        self._slowest: dict[Hashable, _Seen] = {}

    def note(
        self, columns: Mapping[str, int], shape: Hashable, row: Row, latency_us: float
    ) -> None:
        """Note a row that was taken. `shape` is anything that only its repeats share."""
        seen = _Seen(
            latency_us, {title: str(row[place]).strip() for title, place in columns.items()}
        )
        self.titles.update(dict.fromkeys(columns))
        if latency_us < self._quickest.setdefault(shape, seen).latency_us:
            self._quickest[shape] = seen
        if latency_us > self._slowest.setdefault(shape, seen).latency_us:
            self._slowest[shape] = seen

    def false_repeats(self) -> list[FalseRepeats]:
        """Return an entry for each shape that has false repeats."""
        found = []
        for shape, quickest in self._quickest.items():
            slowest = self._slowest[shape]
            ratio = slowest.latency_us / quickest.latency_us
            columns = [
                title for title, cell in quickest.cells.items() if cell != slowest.cells[title]
            ]
            if columns and ratio > _DIFFERING_RATIO:
                found.append(FalseRepeats(ratio, columns))
        return found


def listing(titles: Sequence[str]) -> str:
    """List columns, but not all of a very wide table's."""
    text = ", ".join(f"{title:.60}" for title in titles[:_LISTED_COLUMNS])
    unlisted = len(titles) - _LISTED_COLUMNS
    return f"{text} and {unlisted} more" if unlisted > 0 else text


def false_repeats_warning(found: Sequence[FalseRepeats]) -> str:
    """Say which columns part the false repeats, the commonest first, and what to do about it."""
    counts = Counter(title for shape in found for title in shape.columns)
    columns = listing([title for title, _ in counts.most_common()])
    return (
        f"warning: at {counted(len(found), 'shape')}, rows that count as repeats differ in"
        f" {columns}, and by up to {max(shape.ratio for shape in found):.1f} times in latency."
        " Their median is taken. If they are variants of a kernel, list them in an op of your own"
        " (`opperf-ml define`)"
    )
