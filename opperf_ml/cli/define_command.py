"""`opperf-ml define`: define an op of one's own."""

import argparse
import shlex

from opperf_ml.cli.flags import with_flags
from opperf_ml.cli.parsing import keywords
from opperf_ml.cli.printing import report
from opperf_ml.core.errors import counted
from opperf_ml.workflows import define


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("definition", metavar="FILE", help="a TOML file of fields, variants and formulas")
    add(
        "--keep-rows",
        action="store_true",
        help="carry over the rows of the definition that this one replaced",
    )


def run(args: argparse.Namespace) -> None:
    defined = define(**keywords(args))
    train = f"opperf-ml train --op {defined.op}"
    if args.home:
        train += f" --home {shlex.quote(args.home)}"
    lines = [
        f"Defined {defined.op}({', '.join(defined.fields)}),"
        f" with {counted(defined.variants, 'variant')}"
        f" and a grid of {counted(defined.grid_shapes, 'shape')}.",
        *map(with_flags, defined.notes),
        "Next, measure it or train on a table:",
        f"  {train} --kernel FILE:FUNCTION",
        f"  {train} --data FILE --hardware CHIP",
    ]
    report(args, defined, "\n".join(lines))
