"""Adding profiles and tables to the measurement store."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from opperf_ml.core.errors import UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.formats import read_measurements
from opperf_ml.data.formats.sheet import Table
from opperf_ml.data.store import Store
from opperf_ml.hardware import profile_or_placeholder
from opperf_ml.workflows.inputs import named_hardware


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
    paths: Table, *, hardware: PathOrName | None = None, op: str | None = None, home: PathOrName | None = None
) -> Imported:
    """`paths` is a file, a folder or a DataFrame, or a list of them. All of their rows are stored, or none."""
    folder = Home.find(home)
    store = Store(folder.store)
    profile = profile_or_placeholder(named_hardware(hardware) or _only_accelerator(store), folder)
    reading = read_measurements(paths, profile, op)
    return Imported(
        hardware=profile.name,
        # File by file, so that a file adds the same rows whichever others come with it.
        added=store.add(profile.name, reading.file_rows),
        shapes=dict(Counter(row.op for row in reading.rows)),
        taken=[{"kernel": kernel, "op": name, "rows": rows} for (kernel, name), rows in reading.taken.most_common()],
        skipped=[{"kernel": k, "reason": why, "rows": rows} for (k, why), rows in reading.skipped.most_common()],
        assumed=[{"assumption": what, "rows": rows} for what, rows in reading.assumed.items()],
        skipped_files=reading.skipped_files,
        unusable=reading.unusable,
        unusable_examples=reading.unusable_examples,
        notes=reading.notes(),
    )


def _only_accelerator(store: Store) -> str:
    names = sorted({hardware for hardware, _ in store.contents()} - {"cpu"})
    if len(names) != 1:
        known = f"the store has {', '.join(names)}" if names else 'as in `hardware="ascend-910b2"`'
        raise UsageError(f"say with `hardware=` which chip was measured; {known}")
    return names[0]
