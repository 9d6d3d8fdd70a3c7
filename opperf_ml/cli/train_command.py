"""`opperf-ml train`: train a model of one op, of every op, or of all that a deployment runs."""

import argparse
import shlex
from collections import defaultdict

from opperf_ml.cli.flags import with_flags
from opperf_ml.cli.measuring_options import add_measuring_arguments
from opperf_ml.cli.parsing import keywords, natural_int
from opperf_ml.cli.printing import columns, links_text, report, shape_text
from opperf_ml.cli.scores import add_timing_arguments, scores_text
from opperf_ml.core.home import Home
from opperf_ml.ops import FAMILIES
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.workflows import train
from opperf_ml.workflows._train.deployment import (
    DECODE_CONTEXT,
    DECODE_REQUESTS,
    PROMPT_TOKENS,
    DeploymentOp,
    TrainedDeployment,
)
from opperf_ml.workflows._train.one_op import Trained


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_input_arguments(parser)
    _add_fitting_arguments(parser)
    add_timing_arguments(parser)
    add_measuring_arguments(parser)


def _add_input_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", help=f"{', '.join(FAMILIES)}, your own, or all. Default: those that --model runs")
    add("--hardware", help="the chip; with no measuring option, its stored measurements are used")
    add(
        "--data",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="train on these files or folders, with no device",
    )
    add(
        "--holdout",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="score on these rows, which training never sees",
    )


def _add_fitting_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--from",
        dest="base",
        metavar="HARDWARE",
        help="adapt this chip's model, which takes far fewer shapes",
    )
    add(
        "--seed",
        type=natural_int,
        default=0,
        help="the same seed and rows give the same model (default: 0)",
    )
    add(
        "--trials",
        type=natural_int,
        metavar="N",
        help="Optuna trials; the first is the default settings (default: 8, or 2 with no --op)",
    )
    add("--force", action="store_true", help="replace the home's model even with a worse one")


def run(args: argparse.Namespace) -> None:
    result: Trained | list[Trained] | TrainedDeployment = train(**keywords(args))
    if isinstance(result, TrainedDeployment):
        paragraphs = [_steps_text(result), _ops_table(result.ops), _unmeasured_text(result.ops)]
        links = result.links
    else:
        op_results = result if isinstance(result, list) else [result]
        paragraphs = [_trained_text(trained) for trained in op_results]
        paragraphs.append(_next_commands(args, op_results[0]))
        links = op_results[0].links
    if links:
        heading = f"In MLflow, while `opperf-ml ui{_home_flag(args)}` runs:"
        paragraphs.append(f"{heading}\n{links_text(links)}")
    report(args, result, "\n\n".join(paragraphs))


def _trained_text(trained: Trained) -> str:
    basis = trained.error["basis"]
    lines = [
        f"{trained.op} on {trained.hardware}, trained on {trained.training_rows:,} shapes;"
        f" {basis} error:",
        scores_text(trained.error),
    ]
    if basis == "estimated":
        lines.append(
            "The base model was trained on nearly all of these shapes, so its own held-out error"
            " is added."
        )
    if trained.model:
        lines.append(f"Saved {trained.model}")
    if trained.kept_aside:
        path = trained.kept_aside["path"]
        for regime, compared in trained.kept_aside["regimes"].items():
            lines.append(
                f"{regime} is worse than the home's model on {compared['rows']} shapes that neither"
                f" has seen ({compared['new_mape_pct']:.1f}% against"
                f" {compared['home_mape_pct']:.1f}%), so it is kept aside in {path}."
                " Pass --force to use it."
            )
    return "\n".join(lines)


def _next_commands(args: argparse.Namespace, trained: Trained) -> str:
    flags = f"--op {trained.op} --hardware {trained.hardware}{_home_flag(args)}"
    question = f"{flags} {shape_text(trained.example)}"
    lines = ["Next:", f"opperf-ml predict {question}", f"opperf-ml explain {question}"]
    if tunable := Catalogue(Home.find(args.home)).family(trained.op).tunable:
        problem = {name: value for name, value in trained.example.items() if name not in tunable}
        lines.append(f"opperf-ml predict {flags} {shape_text(problem)} --top 3")
    return "\n  ".join(lines)


def _steps_text(deployment: TrainedDeployment) -> str:
    return (
        f"On {deployment.hardware}, {DECODE_REQUESTS} decodes at context {DECODE_CONTEXT:,} take"
        f" {deployment.decode_us / 1000:,.1f} ms, and a prompt of {PROMPT_TOKENS:,} tokens"
        f" {deployment.prefill_us / 1000:,.1f} ms, without the engine's host time."
    )


def _ops_table(ops: list[DeploymentOp]) -> str:
    rows = [["op", "of a decode", "of a prefill", "shapes", "held-out MAPE", "noise floor"]]
    for entry in ops:
        shares = [f"{entry.decode_share:.0%}", f"{entry.prefill_share:.0%}"]
        rows.append([entry.op, *shares, *_training_cells(entry.trained)])
    return columns(rows)


def _training_cells(trained: Trained | None) -> list[str]:
    """An op's count of shapes, its error, and its noise floor."""
    if not trained:
        return ["0", "", ""]
    error = trained.error
    mape = f"{error['mape_pct']:.1f}%"
    if error["basis"] != "held-out":
        mape += f" ({error['basis']})"
    noise = f"{error['noise_pct']:.1f}%" if "noise_pct" in error else ""
    return [str(trained.training_rows), mape, noise]


def _unmeasured_text(ops: list[DeploymentOp]) -> str:
    lines = []
    for entry in ops:
        operators_by_reason = defaultdict(list)
        for gap in entry.unmeasured:
            operators_by_reason[gap["why"]].append(gap["operator"])
        for reason, operators in operators_by_reason.items():
            lines.append(f"  {', '.join(operators)}: {with_flags(reason)}")
        if entry.trained and entry.trained.kept_aside:
            lines.append(
                f"  {entry.op}: in part worse than the home's model, and kept aside."
                " Pass --force to use it"
            )
    if not lines:
        return "Every operator of those two steps is measured."
    return "\n".join(["Still unmeasured:", *lines])


def _home_flag(args: argparse.Namespace) -> str:
    """The flag that a suggested command needs to find the same home, with a leading space."""
    return f" --home {shlex.quote(args.home)}" if args.home else ""
