"""`opperf-ml train`."""

import argparse
import shlex

from opperf_ml.cli.measuring_options import add_measuring_arguments
from opperf_ml.cli.scores import add_timing_arguments, scores_text
from opperf_ml.cli.shared import keywords, natural_int, report
from opperf_ml.ops import FAMILIES
from opperf_ml.workflows import train
from opperf_ml.workflows.training import Trained


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", required=True, help=f"{', '.join(FAMILIES)}, or all")
    add("--hardware", help="the chip; with no measuring option, its stored measurements are used")
    add("--data", nargs="+", action="extend", metavar="FILE", help="train on these files or folders, with no device")
    add("--holdout", nargs="+", action="extend", metavar="FILE", help="score on these rows, which training never sees")
    add("--from", dest="base", metavar="HARDWARE", help="adapt this chip's model, which takes far fewer shapes")
    add("--seed", type=natural_int, default=0, help="the same seed and rows give the same model (default: 0)")
    add("--trials", type=natural_int, metavar="N", help="Optuna trials; the first is the default settings (default: 8)")
    add("--force", action="store_true", help="replace the home's model even with a worse one")
    add_timing_arguments(parser)
    add_measuring_arguments(parser)


def run(args: argparse.Namespace) -> None:
    done = train(**keywords(args))
    results = done if isinstance(done, list) else [done]
    report(args, done, "\n\n".join([*map(_text, results), _next_steps(args, results[0])]))


def _text(done: Trained) -> str:
    lines = [
        f"{done.op} on {done.hardware}, trained on {done.training_rows:,} shapes; {done.error['basis']} error:",
        scores_text(done.error),
    ]
    if done.error["basis"] == "estimated":
        lines.append("The base model was trained on nearly all of these shapes, so its own held-out error is added.")
    if done.model:
        lines.append(f"Saved {done.model}")
    if aside := done.kept_aside:
        lines += [
            f"{name} is worse than the home's model on {each['rows']} shapes that neither has seen"
            f" ({each['new_mape_pct']:.1f}% against {each['home_mape_pct']:.1f}%), so it is kept aside in"
            f" {aside['path']}. Pass --force to use it."
            for name, each in aside["regimes"].items()
        ]
    return "\n".join(lines)


def _next_steps(args: argparse.Namespace, done: Trained) -> str:
    home = f" --home {shlex.quote(args.home)}" if args.home else ""
    shape = " ".join(f"{name}={value}" for name, value in done.example.items())
    target = f"--op {done.op} --hardware {done.hardware}{home} {shape}"
    return f"Next:\n  opperf-ml predict {target}\n  opperf-ml explain {target}\n  opperf-ml ui{home}"
