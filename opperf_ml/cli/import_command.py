"""`opperf-ml import`: add profiles and tables to the measurement store."""

import argparse
import os
import shlex
from collections import Counter

from opperf_ml.cli.shared import report
from opperf_ml.core.errors import UsageError
from opperf_ml.core.home import Home
from opperf_ml.data.formats import read_measurements
from opperf_ml.data.store import Store
from opperf_ml.hardware import profile_or_placeholder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="FILE", help="CSV or Parquet files, or folders that hold them")
    parser.add_argument("--hardware", help="the chip that was measured (default: the one accelerator in the store)")
    parser.add_argument("--op", help="take only this op; also names the op of a table whose columns fit several")


def run(args: argparse.Namespace) -> None:
    home = Home.find(args.home)
    store = Store(home.store)
    name = args.hardware or os.environ.get("OPPERF_ML_HARDWARE") or _only_accelerator(store)
    hardware = profile_or_placeholder(name, home)
    reading = read_measurements(args.paths, hardware, args.op)
    # File by file, so that a file adds the same rows whichever others come with it.
    added = store.add(hardware.name, reading.file_rows)
    shapes = Counter(row.op for row in reading.rows)
    result = {
        "hardware": hardware.name,
        "added": added,
        "shapes": dict(shapes),
        "taken": [{"kernel": kernel, "op": op, "rows": rows} for (kernel, op), rows in reading.taken.most_common()],
        "skipped": [{"kernel": k, "reason": why, "rows": rows} for (k, why), rows in reading.skipped.most_common()],
        "assumed": [{"assumption": what, "rows": rows} for what, rows in reading.assumed.items()],
        "skipped_files": reading.skipped_files,
        "unusable": reading.unusable,
        "unusable_examples": reading.unusable_examples,
    }
    train = ["opperf-ml", "train", "--op", shapes.most_common(1)[0][0], "--hardware", name]
    lines = [
        *reading.notes(),
        f"New in the store for {hardware.name}: {added:,}." if added else f"{hardware.name} already has all of these.",
        f"Next: {shlex.join(train + (['--home', args.home] if args.home else []))}",
    ]
    report(args, result, "\n".join(lines))


def _only_accelerator(store: Store) -> str:
    names = sorted({hardware for hardware, _ in store.contents()} - {"cpu"})
    if len(names) != 1:
        known = f"the store has {', '.join(names)}" if names else "as in --hardware ascend-910b2"
        raise UsageError(f"say with --hardware which chip was measured; {known}")
    return names[0]
