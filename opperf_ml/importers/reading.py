"""The result of an import: the measurements, and an account of the rows that did not become one."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from opperf_ml.core.errors import counted
from opperf_ml.data.store import Failure, Measurement
from opperf_ml.importers.ignored import FalseRepeats, false_repeats_warning, listing
from opperf_ml.importers.repeats import merge_repeats, repeat_key

# The key of the kernel's name in a row's details. The name is in the row's software too, if
# another kernel has timed the same shapes.
KERNEL = "kernel"

# The notes list no more than this of each.
_LISTED_ROWS = 10
_LISTED_LABELS = 8
_LISTED_FILES = 10


class Calls(NamedTuple):
    """One file's calls of one kernel at one shape: their merged row, and the time of each."""

    kernel: str
    row: Measurement
    times_us: Sequence[float]


@dataclass
class Reading:
    """What was found in some files. `finish` fills in `file_rows` and `rows`.

    A label is what a file calls a row: its kernel type, or else its op.

    Attributes:
        calls: The rows that were taken, by file, kernel and shape.
        product_us_by_cores: The time of a profile's matrix products, by the number of cores that
            they ran on. They fill every core, so this shows which chip ran them.
        file_rows: The measurements, with repeats merged within each file only.
        taken: The number of rows taken, by (label, op).
        skipped: The number of sound rows that are not for us, by (label, reason).
        skipped_us: The sum of their times.
        assumed: The number of rows that rest on each assumption.
        unusable: The number of broken rows.
        unusable_examples: The place and the fault of the first few of them.
        skipped_files: Why each file of a folder that was passed over could not be read.
        rows: The measurements, with repeats merged across files too.
        failures: The shapes at which a table says that a variant failed.
        ignored_columns: The titles of the columns that were not read, as the keys of a dict.
        false_repeats: The shapes whose repeats differ both in such a column and in time.
    """

    calls: list[Calls] = field(default_factory=list)
    product_us_by_cores: Counter[str] = field(default_factory=Counter)
    file_rows: list[Measurement] = field(default_factory=list)
    taken: Counter[tuple[str, str]] = field(default_factory=Counter)
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)
    skipped_us: dict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))
    assumed: Counter[str] = field(default_factory=Counter)
    unusable: int = 0
    unusable_examples: list[str] = field(default_factory=list)
    skipped_files: list[str] = field(default_factory=list)
    rows: list[Measurement] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    ignored_columns: dict[str, None] = field(default_factory=dict)
    false_repeats: list[FalseRepeats] = field(default_factory=list)

    def add_unusable(self, place: str, fault: Exception) -> None:
        """Count a broken row, and keep it as an example if it is among the first."""
        self.unusable += 1
        if len(self.unusable_examples) < _LISTED_ROWS:
            self.unusable_examples.append(f"{place}: {fault}")

    def finish(self) -> None:
        """Turn the calls into measurements, once every file has been read.

        Where two kernels have timed one shape, the rows of the rarer kernel are marked, so that
        the two are never averaged.
        """
        rarer_kernels = self._rarer_kernels()
        for kernel, row, times_us in self.calls:
            if kernel:
                row = replace(row, details={**row.details, KERNEL: kernel})
            if kernel in rarer_kernels:
                row = kept_apart(row)
                note = f"{kernel:.80} times shapes that another kernel does too"
                self.assumed[f"{note}, so it is kept apart"] += len(times_us)
            self.file_rows.append(row)
        self.rows = merge_repeats(self.file_rows)

    def notes(self) -> list[str]:
        """Say what was taken, what was assumed and what was left, one line at a time."""
        notes = [self._taken_note(op, labels) for op, labels in _by_outcome(self.taken).items()]
        for assumption, rows in self.assumed.items():
            notes.append(f"assumed for {counted(rows, 'row')}: {assumption}")
        if titles := list(self.ignored_columns):
            notes.append(f"ignored {counted(len(titles), 'column')}: {listing(titles)}")
        return notes + self.losses()

    def warnings(self) -> list[str]:
        """Say what may make the measurements mislead."""
        return [false_repeats_warning(self.false_repeats)] if self.false_repeats else []

    def losses(self) -> list[str]:
        """Say which rows and files were left, and why."""
        skipped_rows = [
            f"skipped {counted(labels.total(), 'row')} ({reason}): {_listing(labels)}"
            for reason, labels in _by_outcome(self.skipped).items()
        ]
        return skipped_rows + self._skipped_file_notes() + self._unusable_notes()

    def _rarer_kernels(self) -> set[str]:
        """Return the kernels that share a shape with a kernel that has timed more shapes."""
        shape_counts = Counter(calls.kernel for calls in self.calls)
        kernels_by_shape: dict[Hashable, list[str]] = {}
        for kernel, row, _ in self.calls:
            kernels_by_shape.setdefault(repeat_key(row, row.shape), []).append(kernel)
        rarer: set[str] = set()
        for kernels in kernels_by_shape.values():
            if len(kernels) > 1:
                commonest = max(kernels, key=lambda kernel: shape_counts[kernel])
                rarer |= set(kernels) - {commonest}
        return rarer

    def _taken_note(self, op: str, labels: Counter[str]) -> str:
        shapes = sum(row.op == op for row in self.rows)
        note = f"took {counted(labels.total(), 'row')} as {counted(shapes, f'{op} shape')}"
        return note if list(labels) == [op] else f"{note}: {_listing(labels)}"

    def _skipped_file_notes(self) -> list[str]:
        notes = [f"skipped a file: {reason}" for reason in self.skipped_files[:_LISTED_FILES]]
        unlisted = len(self.skipped_files) - _LISTED_FILES
        if unlisted > 0:
            notes.append(f"skipped {counted(unlisted, 'more file')}")
        return notes

    def _unusable_notes(self) -> list[str]:
        if not self.unusable:
            return []
        heading = f"left out {counted(self.unusable, 'unusable row')}"
        if self.unusable > _LISTED_ROWS:
            heading += f" (the first {_LISTED_ROWS} follow)"
        return [f"{heading}:"] + [f"  {example}" for example in self.unusable_examples]


def kept_apart(row: Measurement) -> Measurement:
    """Name the row's kernel in its software, so that it is no repeat of another kernel's row."""
    return replace(row, software={**row.software, KERNEL: row.details.get(KERNEL, "")})


def _by_outcome(counts: Counter[tuple[str, str]]) -> dict[str, Counter[str]]:
    """Regroup counts of (label, outcome) by the outcome, which is an op or a reason to skip."""
    by_outcome: dict[str, Counter[str]] = {}
    for (label, outcome), rows in counts.most_common():
        by_outcome.setdefault(outcome, Counter())[label] = rows
    return by_outcome


def _listing(labels: Counter[str]) -> str:
    commonest = labels.most_common(_LISTED_LABELS)
    text = ", ".join(f"{label:.60} {rows:,}" for label, rows in commonest)
    unlisted = len(labels) - len(commonest)
    return f"{text} and {unlisted} more types" if unlisted else text
