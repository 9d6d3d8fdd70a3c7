"""Adding profiles and tables to the measurement store."""

import codecs
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError, counted
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.rows import LABEL, timing
from opperf_ml.data.store import Measurement, Store
from opperf_ml.data.tables.sheet import UTF8, Table
from opperf_ml.hardware import profile_or_placeholder
from opperf_ml.importers import read_measurements
from opperf_ml.importers.collective_logs import Group
from opperf_ml.importers.detect import Hints
from opperf_ml.importers.tally import KERNEL, kept_apart
from opperf_ml.ops import FAMILIES
from opperf_ml.workflows._arguments import named_hardware

_LONGEST_LABEL = 100
_CLASH = 1.5


@dataclass(frozen=True)
class Imported:
    hardware: str
    added: int  # Rows that the store did not have.
    shapes: dict[str, int]  # By op.
    taken: list[dict[str, Any]]
    skipped: list[dict[str, Any]]
    assumed: list[dict[str, Any]]
    skipped_files: list[str]
    unusable: int
    unusable_examples: list[str]
    notes: list[str] = field(repr=False)  # All of the above, in words.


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
    """`paths` is a file, a folder or a DataFrame, or a list of them. All of their rows are stored, or none.

    A `label` keeps the rows apart from others of the same shapes. `kind`, `ranks` and `nodes` describe a log.
    """
    folder = Home.find(home)
    store = Store(folder.store)
    profile = profile_or_placeholder(named_hardware(hardware) or _only_accelerator(store), folder)
    if label is not None and not 0 < len(label := str(label).strip()) <= _LONGEST_LABEL:
        raise UsageError(f"`label=` must have from 1 to {_LONGEST_LABEL} characters")
    sizes = [
        None if size is None else arguments.whole(name, size)
        for name, size in (("ranks", ranks), ("nodes", nodes))
    ]
    group = Group(
        kind and FAMILIES["collective"].canonical({"kind": kind})["kind"],
        sizes[0],
        sizes[1],
        profile.node_devices,
    )
    reading = read_measurements(paths, profile, op, Hints(_codec(encoding), group))
    if label and (
        others := {row.software.get(LABEL, label) for row in reading.file_rows} - {label}
    ):
        raise UsageError(
            f"the rows have labels of their own, such as {min(others)!r}; leave out `label=`"
        )
    rows = [
        replace(row, software={**row.software, LABEL: label}) if label else row
        for row in reading.file_rows
    ]
    stored = [
        row for name in {row.op for row in rows} for row in store.measurements(profile.name, name)
    ]
    rows = _apart_from_other_kernels(rows, stored)
    clashes = _clashes(rows, stored)
    return Imported(
        hardware=profile.name,
        # File by file, so that a file adds the same rows whichever others come with it.
        added=store.add(profile.name, rows),
        shapes=dict(Counter(row.op for row in reading.rows)),
        taken=[
            {"kernel": kernel, "op": name, "rows": rows}
            for (kernel, name), rows in reading.taken.most_common()
        ],
        skipped=[
            {"kernel": k, "reason": why, "rows": rows}
            for (k, why), rows in reading.skipped.most_common()
        ],
        assumed=[{"assumption": what, "rows": rows} for what, rows in reading.assumed.items()],
        skipped_files=reading.skipped_files,
        unusable=reading.unusable,
        unusable_examples=reading.unusable_examples,
        notes=reading.notes() + clashes,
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


def _repeat_key(row: Measurement) -> tuple[Any, ...]:
    return row.op, FAMILIES[row.op].key(row.shape), timing(row)


def _apart_from_other_kernels(
    rows: list[Measurement], stored: list[Measurement]
) -> list[Measurement]:
    kernels = {_repeat_key(row): row.details[KERNEL] for row in stored if KERNEL in row.details}
    named = ((row, row.details[KERNEL]) for row in rows if KERNEL in row.details)
    rivals = {kernel for row, kernel in named if kernels.get(_repeat_key(row), kernel) != kernel}
    return [kept_apart(row) if row.details.get(KERNEL) in rivals else row for row in rows]


def _clashes(rows: list[Measurement], stored: list[Measurement]) -> list[str]:
    """A shape's rows of one timing count as repeats, which is wrong for two versions of the software."""
    times = defaultdict(list)
    for row in chain(rows, stored):
        times[_repeat_key(row)].append(row.latency_us)
    keys = set(map(_repeat_key, rows))
    count = sum(max(times[key]) > _CLASH * min(times[key]) for key in keys)
    note = f"warning: {counted(count, 'shape')} took over {_CLASH:g} times as long in one file as in another."
    return [f"{note} They count as repeats; `label=` keeps two versions apart"] if count else []


def _only_accelerator(store: Store) -> str:
    names = sorted({hardware for hardware, _ in store.contents()} - {"cpu"})
    if len(names) != 1:
        known = f"the store has {', '.join(names)}" if names else 'as in `hardware="ascend-910b2"`'
        raise UsageError(f"say with `hardware=` which chip was measured; {known}")
    return names[0]
