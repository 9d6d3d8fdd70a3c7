"""`opperf-ml import`: add profiles and tables to the measurement store."""

import argparse
import shlex

from opperf_ml.cli.flags import with_flags
from opperf_ml.cli.shared import keywords, positive_int, report
from opperf_ml.workflows import import_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="FILE",
        help="tables, profiles or benchmark logs, or their folders",
    )
    parser.add_argument(
        "--hardware", help="the chip that was measured (default: the one accelerator in the store)"
    )
    parser.add_argument(
        "--op", help="take only this op; also names the op of a table whose columns fit several"
    )
    parser.add_argument("--label", help="keep these rows apart under this name, such as cann-9.0")
    parser.add_argument(
        "--encoding", help="of text files (default: utf-8); Chinese Excel saves gbk"
    )
    parser.add_argument("--kind", help="the collective that an hccl_test or nccl-tests log timed")
    parser.add_argument("--ranks", type=positive_int, help="how many devices took part in it")
    parser.add_argument(
        "--nodes", type=positive_int, help="on how many machines (default: as few as hold them)"
    )


def run(args: argparse.Namespace) -> None:
    done = import_files(**keywords(args))
    op = max(done.shapes, key=done.shapes.__getitem__)
    train = ["opperf-ml", "train", "--op", op, "--hardware", args.hardware or done.hardware]
    train += ["--only", args.label] if args.label else []
    lines = [
        *done.notes,
        f"New in the store for {done.hardware}: {done.added:,}."
        if done.added
        else f"{done.hardware} already has all of these.",
        f"Next: {shlex.join(train + (['--home', args.home] if args.home else []))}",
    ]
    report(args, done, with_flags("\n".join(lines)))
