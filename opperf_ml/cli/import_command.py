"""`opperf-ml import`: add profiles and tables to the measurement store."""

import argparse
import shlex

from opperf_ml.cli.flags import with_flags
from opperf_ml.cli.shared import keywords, report
from opperf_ml.workflows import import_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="FILE", help="CSV or Parquet files, or folders that hold them")
    parser.add_argument("--hardware", help="the chip that was measured (default: the one accelerator in the store)")
    parser.add_argument("--op", help="take only this op; also names the op of a table whose columns fit several")


def run(args: argparse.Namespace) -> None:
    done = import_files(**keywords(args))
    op = max(done.shapes, key=done.shapes.__getitem__)
    train = ["opperf-ml", "train", "--op", op, "--hardware", args.hardware or done.hardware]
    lines = [
        *done.notes,
        f"New in the store for {done.hardware}: {done.added:,}."
        if done.added
        else f"{done.hardware} already has all of these.",
        f"Next: {shlex.join(train + (['--home', args.home] if args.home else []))}",
    ]
    report(args, done, with_flags("\n".join(lines)))
