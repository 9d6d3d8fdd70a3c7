"""Adding profiles and tables to the measurement store.

Rows of one op, shape and timing are repeats of each other, and training takes their median. So
rows that should not be averaged, as of two kernels or two versions of the software, are kept
apart by a mark in their timing.
"""

import codecs
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TypedDict, TypeVar

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError, counted
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.rows import LABEL, timing
from opperf_ml.data.store import Failure, Measurement, Store
from opperf_ml.data.tables.sheet import UTF8, Table
from opperf_ml.hardware import Hardware, profile_or_placeholder
from opperf_ml.importers import Reading, read_measurements
from opperf_ml.importers.collective_logs import Group
from opperf_ml.importers.detect import Hints
from opperf_ml.importers.reading import KERNEL, kept_apart
from opperf_ml.ops import collective
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.workflows._arguments import named_hardware

_LONGEST_LABEL = 100
_CLASHING_RATIO = 1.5  # Repeats whose times differ by more than this get a warning.

_Row = TypeVar("_Row", Measurement, Failure)


class TakenRows(TypedDict):
    """The rows of one kernel that became measurements.

    Attributes:
        kernel: The kernel's type as the file names it, or else the op.
        op: The op that they measure.
        rows: How many there were.
    """

    kernel: str
    op: str
    rows: int


class SkippedRows(TypedDict):
    """The sound rows of one kernel that measure none of our ops.

    Attributes:
        kernel: The kernel's type as the file names it, or else the op.
        reason: Why they were skipped.
        rows: How many there were.
    """

    kernel: str
    reason: str
    rows: int


class AssumedRows(TypedDict):
    """The rows for which a convention stood in for something that the file does not record.

    Attributes:
        assumption: What was assumed.
        rows: For how many rows.
    """

    assumption: str
    rows: int


@dataclass(frozen=True)
class Imported:
    """The result of `import_files`, which accounts for every row that was read.

    Attributes:
        hardware: The name that the chip's rows are stored under.
        added: How many rows the store did not have before.
        shapes: How many distinct shapes were read, by op.
        taken: The rows that became measurements, the commonest kernel first.
        skipped: The rows that measure none of our ops, the commonest kernel first.
        assumed: What had to be assumed.
        skipped_files: For each file of a folder that was passed over, why.
        unusable: How many rows could not be read.
        unusable_examples: What was wrong with the first few of them.
        ignored_columns: The columns of your own tables that were not read.
        false_repeats: How many shapes have rows that count as repeats, but differ both in such a
            column and in time.
        notes: All of the above in words, with any warning.
    """

    hardware: str
    added: int
    shapes: dict[str, int]
    taken: list[TakenRows]
    skipped: list[SkippedRows]
    assumed: list[AssumedRows]
    skipped_files: list[str]
    unusable: int
    unusable_examples: list[str]
    ignored_columns: list[str]
    false_repeats: int
    notes: list[str] = field(repr=False)


def import_files(
    paths: Table,
    *,
    hardware: PathOrName | None = None,
    op: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
    kind: str | None = None,
    ranks: int | None = None,
    nodes: int | None = None,
    home: PathOrName | None = None,
) -> Imported:
    """Add the measurements in tables, profiles or benchmark logs to the store: all, or none.

    Args:
        paths: A file, a folder or a DataFrame, or a list of them. Each one's format is detected.
        hardware: The chip that was measured. The default is $OPPERF_ML_HARDWARE, or else the one
            accelerator in the store.
        op: Take only this op. It also names the op of a table whose columns fit several.
        label: Keep the rows apart from others of the same shapes under this name, such as
            "cann-9.0". `compare` takes it as a side, and `train` as `only=`.
        encoding: The encoding of text files. The default is UTF-8.
        kind: For an hccl_test or nccl-tests log, the collective that it timed.
        ranks: For such a log, how many devices took part.
        nodes: For such a log, on how many machines. The default is as few as hold them.
        home: The folder of measurements and models. The default is `Predictor`'s.

    Returns:
        What was taken, skipped and assumed.

    Raises:
        DataError: A file cannot be read, or holds no measurement.

    Example:
        >>> from opperf_ml import workflows
        >>> workflows.import_files("examples/cpu-gemm.csv", hardware="cpu").shapes
        {'gemm': ...}
        >>> workflows.import_files("examples/cpu-gemm.csv", hardware="cpu").added
        0
    """
    home_folder = Home.find(home)
    families = Catalogue(home_folder).families()
    store = Store(home_folder.store, families.values())
    chip = named_hardware(hardware) or _only_accelerator(store)
    profile = profile_or_placeholder(chip, home_folder)
    label = _checked_label(label)
    group = _collective_group(profile, kind=kind, ranks=ranks, nodes=nodes)
    reading = read_measurements(paths, profile, op, Hints(_codec(encoding), group, families))

    # Repeats are merged file by file, so that a file adds the same rows whichever come with it.
    rows = _labelled(reading.file_rows, label) if label else reading.file_rows
    failures = _labelled(reading.failures, label) if label else reading.failures
    stored = _stored_rows(store, profile.name, ops={row.op for row in rows})
    rows = _apart_from_other_kernels(rows, stored)
    warnings = reading.warnings() + _clash_warnings(rows, stored)
    added = store.add(profile.name, rows, failures)
    return _account(reading, profile.name, added, warnings)


def _only_accelerator(store: Store) -> str:
    names = sorted({hardware for hardware, _ in store.contents()} - {"cpu"})
    if len(names) != 1:
        hint = f"the store has {', '.join(names)}" if names else 'as in `hardware="ascend-910b2"`'
        raise UsageError(f"say with `hardware=` which chip was measured; {hint}")
    return names[0]


def _checked_label(label: str | None) -> str | None:
    if label is None:
        return None
    label = str(label).strip()
    if not 0 < len(label) <= _LONGEST_LABEL:
        raise UsageError(f"`label=` must have from 1 to {_LONGEST_LABEL} characters")
    return label


def _collective_group(
    profile: Hardware, kind: str | None, ranks: int | None, nodes: int | None
) -> Group:
    """Check what the caller says of a collective benchmark's log."""
    return Group(
        ranks=None if ranks is None else arguments.whole("ranks", ranks),
        nodes=None if nodes is None else arguments.whole("nodes", nodes),
        kind=kind and collective.FAMILY.canonical({"kind": kind})["kind"],
        node_devices=profile.node_devices,
    )


def _codec(encoding: str | None) -> str:
    try:
        name = codecs.lookup(str(encoding or "utf-8")).name
        b"a".decode(name, "ignore")  # Some codecs are not of text.
    except (LookupError, ValueError):
        raise UsageError(
            f"`encoding=` is {encoding!r:.60}; it must be a text encoding, such as gbk or utf-16"
        ) from None
    return UTF8 if name == "utf-8" else name


def _labelled(rows: list[_Row], label: str) -> list[_Row]:
    other_labels = {row.software.get(LABEL, label) for row in rows} - {label}
    if other_labels:
        raise UsageError(
            f"the rows have labels of their own, such as {min(other_labels)!r}; leave out `label=`"
        )
    return [replace(row, software={**row.software, LABEL: label}) for row in rows]


def _stored_rows(store: Store, hardware: str, ops: set[str]) -> list[Measurement]:
    return list(chain.from_iterable(store.measurements(hardware, op) for op in ops))


def _repeat_key(row: Measurement) -> Hashable:
    return row.op, frozenset(row.shape.items()), timing(row)


def _apart_from_other_kernels(
    rows: list[Measurement], stored: list[Measurement]
) -> list[Measurement]:
    """Mark every row of a kernel that repeats a stored row of another kernel."""
    stored_kernels = {
        _repeat_key(row): row.details[KERNEL] for row in stored if KERNEL in row.details
    }
    rivals = set()
    for row in rows:
        kernel = row.details.get(KERNEL)
        if kernel is not None and stored_kernels.get(_repeat_key(row), kernel) != kernel:
            rivals.add(kernel)
    return [kept_apart(row) if row.details.get(KERNEL) in rivals else row for row in rows]


def _clash_warnings(rows: list[Measurement], stored: list[Measurement]) -> list[str]:
    """Warn of repeats that lie far apart, since they may be of two versions of the software."""
    times_us = defaultdict(list)
    for row in chain(rows, stored):
        times_us[_repeat_key(row)].append(row.latency_us)
    new_keys = {_repeat_key(row) for row in rows}
    clashes = sum(max(times_us[key]) > _CLASHING_RATIO * min(times_us[key]) for key in new_keys)
    if not clashes:
        return []
    return [
        f"warning: {counted(clashes, 'shape')} took over {_CLASHING_RATIO:g} times as long in one"
        " file as in another. They count as repeats; `label=` keeps two versions apart"
    ]


def _account(reading: Reading, hardware: str, added: int, warnings: list[str]) -> Imported:
    return Imported(
        hardware=hardware,
        added=added,
        shapes=dict(Counter(row.op for row in reading.rows)),
        taken=[
            TakenRows(kernel=kernel, op=op, rows=rows)
            for (kernel, op), rows in reading.taken.most_common()
        ],
        skipped=[
            SkippedRows(kernel=kernel, reason=reason, rows=rows)
            for (kernel, reason), rows in reading.skipped.most_common()
        ],
        assumed=[
            AssumedRows(assumption=assumption, rows=rows)
            for assumption, rows in reading.assumed.items()
        ],
        skipped_files=reading.skipped_files,
        unusable=reading.unusable,
        unusable_examples=reading.unusable_examples,
        ignored_columns=list(reading.ignored_columns),
        false_repeats=len(reading.false_repeats),
        notes=reading.notes() + warnings,
    )
