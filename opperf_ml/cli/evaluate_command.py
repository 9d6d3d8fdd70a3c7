"""`opperf-ml evaluate`."""

import argparse

from opperf_ml.cli.scores import add_timing_arguments, scores_text
from opperf_ml.cli.shared import keywords, positive_float, report
from opperf_ml.workflows import evaluate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", required=True)
    add("--hardware")
    add(
        "--data", nargs="+", action="extend", metavar="FILE",
        help="tables or profiles (default: the stored measurements of shapes that the model was not trained on)",
    )  # fmt: skip
    add("--max-error", type=positive_float, metavar="PCT", help="exit with 1 if the MAPE is above this")
    add_timing_arguments(parser)


def run(args: argparse.Namespace) -> int:
    done = evaluate(**keywords(args))
    answers = ", ".join(f"{count} {name}" for name, count in done.sources.items())
    lines = [f"{done.op} on {done.hardware} ({answers}):", scores_text(done.error)]
    if not done.passed:
        lines.append(f"The MAPE of {done.mape_pct:.1f}% is above the limit of {args.max_error:g}%.")
    report(args, done, "\n".join(lines))
    return 0 if done.passed else 1
