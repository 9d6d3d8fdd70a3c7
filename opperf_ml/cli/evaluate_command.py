"""`opperf-ml evaluate`: score an op's model on fresh rows, or the step model on a trace."""

import argparse
from typing import Any

from opperf_ml.cli.parsing import keywords, positive_float
from opperf_ml.cli.printing import columns, report
from opperf_ml.cli.scores import add_timing_arguments, scores_text
from opperf_ml.cli.step_options import add_chip_arguments, add_step_arguments
from opperf_ml.workflows import Evaluated, EvaluatedSteps, evaluate

_STEP_HEADINGS = ["kind", "steps", "MAPE", "in 90% interval", "MAPE, observing", "in its interval"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", help="the op to score; or give --steps")
    add("--steps", metavar="TRACE", help="score --model on this trace of measured steps")
    add_step_arguments(parser)
    add_chip_arguments(parser)
    add(
        "--data",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="tables or profiles"
        " (default: the stored measurements of shapes that the model was not trained on)",
    )
    add(
        "--max-error",
        type=positive_float,
        metavar="PCT",
        help="exit with 1 if the MAPE is above this",
    )
    add_timing_arguments(parser)


def run(args: argparse.Namespace) -> int:
    evaluated = evaluate(**keywords(args))
    lines = _op_lines(evaluated) if isinstance(evaluated, Evaluated) else _step_lines(evaluated)
    if not evaluated.passed:
        lines.append(
            f"The MAPE of {evaluated.mape_pct:.1f}% is above the limit of {args.max_error:g}%."
        )
    report(args, evaluated, "\n".join(lines))
    return 0 if evaluated.passed else 1


def _op_lines(evaluated: Evaluated) -> list[str]:
    sources = ", ".join(f"{count} {source}" for source, count in evaluated.sources.items())
    return [f"{evaluated.op} on {evaluated.hardware} ({sources}):", scores_text(evaluated.error)]


def _step_lines(evaluated: EvaluatedSteps) -> list[str]:
    rows = [_STEP_HEADINGS]
    for kind, as_given in evaluated.error["by_kind"].items():
        observing = evaluated.observing["by_kind"][kind]
        rows.append([kind, f"{as_given['steps']:,}", *_shares(as_given), *_shares(observing)])
    lines = [f"{evaluated.error['steps']:,} steps on {evaluated.hardware}:", columns(rows)]
    if evaluated.unusable:
        lines.append(f"{evaluated.unusable:,} lines were left out.")
    return lines


def _shares(figures: dict[str, Any]) -> list[str]:
    return [f"{figures['mape_pct']:.1f}%", f"{figures['coverage_pct']:.1f}%"]
