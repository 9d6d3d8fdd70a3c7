"""`opperf-ml evaluate`."""

import argparse

from opperf_ml.cli.scores import add_timing_arguments, scores_text
from opperf_ml.cli.shared import columns, keywords, positive_float, report
from opperf_ml.cli.step_options import add_chip_arguments, add_step_arguments
from opperf_ml.workflows import evaluate
from opperf_ml.workflows._evaluate_steps import EvaluatedSteps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", help="the op to score; or give --steps")
    add("--steps", metavar="TRACE", help="score --model on this trace of measured steps")
    add_step_arguments(parser)
    add_chip_arguments(parser)
    add(
        "--data", nargs="+", action="extend", metavar="FILE",
        help="tables or profiles (default: the stored measurements of shapes that the model was not trained on)",
    )  # fmt: skip
    add(
        "--max-error",
        type=positive_float,
        metavar="PCT",
        help="exit with 1 if the MAPE is above this",
    )
    add_timing_arguments(parser)


def run(args: argparse.Namespace) -> int:
    done = evaluate(**keywords(args))
    if args.steps:
        lines = [f"{done.error['steps']:,} steps on {done.hardware}:", _steps_text(done)]
    else:
        answers = ", ".join(f"{count} {name}" for name, count in done.sources.items())
        lines = [f"{done.op} on {done.hardware} ({answers}):", scores_text(done.error)]
    if not done.passed:
        lines.append(f"The MAPE of {done.mape_pct:.1f}% is above the limit of {args.max_error:g}%.")
    report(args, done, "\n".join(lines))
    return 0 if done.passed else 1


def _steps_text(done: EvaluatedSteps) -> str:
    rows: list[tuple[str, ...]] = [
        ("kind", "steps", "MAPE", "in 90% interval", "MAPE, observing", "in its interval")
    ]
    for kind, given in done.error["by_kind"].items():
        shares = (
            f"{each[name]:.1f}%"
            for each in (given, done.observing["by_kind"][kind])
            for name in ("mape_pct", "coverage_pct")
        )
        rows.append((kind, f"{given['steps']:,}", *shares))
    return columns(rows) + (f"\n{done.unusable:,} lines were left out." if done.unusable else "")
