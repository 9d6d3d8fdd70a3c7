"""`opperf-ml import`: add profiles and tables to the measurement store."""

import argparse
import shlex

from opperf_ml.cli.flags import with_flags
from opperf_ml.cli.parsing import keywords, positive_int
from opperf_ml.cli.printing import report
from opperf_ml.workflows import Imported, import_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "paths",
        nargs="+",
        metavar="FILE",
        help="tables, profiles or benchmark logs, or their folders",
    )
    add("--hardware", help="the chip that was measured (default: the one accelerator in the store)")
    add("--op", help="take only this op; also names the op of a table whose columns fit several")
    add("--label", help="keep these rows apart under this name, such as cann-9.0")
    add("--encoding", help="of text files (default: utf-8); Chinese Excel saves gbk")
    add("--kind", help="the collective that an hccl_test or nccl-tests log timed")
    add("--ranks", type=positive_int, help="how many devices took part in it")
    add("--nodes", type=positive_int, help="on how many machines (default: as few as hold them)")


def run(args: argparse.Namespace) -> None:
    imported = import_files(**keywords(args))
    if imported.added:
        outcome = f"New in the store for {imported.hardware}: {imported.added:,}."
    else:
        outcome = f"{imported.hardware} already has all of these."
    lines = [*imported.notes, outcome, f"Next: {_train_command(args, imported)}"]
    report(args, imported, with_flags("\n".join(lines)))


def _train_command(args: argparse.Namespace, imported: Imported) -> str:
    """Suggest training the op of which the most shapes were imported."""
    op = max(imported.shapes, key=lambda name: imported.shapes[name])
    words = ["opperf-ml", "train", "--op", op, "--hardware", args.hardware or imported.hardware]
    if args.label:
        words += ["--only", args.label]
    if args.home:
        words += ["--home", args.home]
    return shlex.join(words)
