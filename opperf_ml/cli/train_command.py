"""`opperf-ml train`."""

import argparse
import shlex
from collections import defaultdict

from opperf_ml.cli.flags import with_flags
from opperf_ml.cli.measuring_options import add_measuring_arguments
from opperf_ml.cli.scores import add_timing_arguments, scores_text
from opperf_ml.cli.shared import columns, keywords, links_text, natural_int, report, shape_text
from opperf_ml.ops import FAMILIES
from opperf_ml.workflows import train
from opperf_ml.workflows._train.deployment import CONTEXT, DECODES, PROMPT, TrainedDeployment
from opperf_ml.workflows._train.one_op import Trained


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", help=f"{', '.join(FAMILIES)}, or all. Without it, every op that --model runs")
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
    add_timing_arguments(parser)
    add_measuring_arguments(parser)


def run(args: argparse.Namespace) -> None:
    done = train(**keywords(args))
    if isinstance(done, TrainedDeployment):
        report(args, done, _deployment_text(done) + _links(args, done.links))
        return
    results = done if isinstance(done, list) else [done]
    report(
        args,
        done,
        "\n\n".join([*map(_text, results), _next_steps(args, results[0])])
        + _links(args, results[0].links),
    )


def _text(done: Trained) -> str:
    lines = [
        f"{done.op} on {done.hardware}, trained on {done.training_rows:,} shapes; {done.error['basis']} error:",
        scores_text(done.error),
    ]
    if done.error["basis"] == "estimated":
        lines.append(
            "The base model was trained on nearly all of these shapes, so its own held-out error is added."
        )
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


def _deployment_text(done: TrainedDeployment) -> str:
    rows: list[tuple[object, ...]] = [
        ("op", "of a decode", "of a prefill", "shapes", "held-out MAPE", "noise floor")
    ]
    notes = []
    for each in done.ops:
        error = each.trained.error if each.trained else {}
        basis = "" if error.get("basis") in (None, "held-out") else f" ({error['basis']})"
        mape, noise = (
            f"{error[name]:.1f}%" if name in error else "" for name in ("mape_pct", "noise_pct")
        )
        shapes = each.trained.training_rows if each.trained else 0
        rows.append(
            (
                each.op,
                f"{each.decode_share:.0%}",
                f"{each.prefill_share:.0%}",
                shapes,
                mape + basis,
                noise,
            )
        )
        by_reason = defaultdict(list)
        for one in each.unmeasured:
            by_reason[one["why"]].append(one["operator"])
        notes += [f"  {', '.join(names)}: {with_flags(why)}" for why, names in by_reason.items()]
        if each.trained and each.trained.kept_aside:
            notes.append(
                f"  {each.op}: in part worse than the home's model, and kept aside. Pass --force to use it"
            )
    steps = (
        f"On {done.hardware}, {DECODES} decodes at context {CONTEXT:,} take {done.decode_us / 1000:,.1f} ms, and a"
        f" prompt of {PROMPT:,} tokens {done.prefill_us / 1000:,.1f} ms, without the engine's host time."
    )
    unmeasured = (
        ["Still unmeasured:", *notes]
        if notes
        else ["Every operator of those two steps is measured."]
    )
    return "\n\n".join([steps, columns(rows), "\n".join(unmeasured)])


def _home(args: argparse.Namespace) -> str:
    return f" --home {shlex.quote(args.home)}" if args.home else ""


def _next_steps(args: argparse.Namespace, done: Trained) -> str:
    target = f"--op {done.op} --hardware {done.hardware}{_home(args)} {shape_text(done.example)}"
    return f"Next:\n  opperf-ml predict {target}\n  opperf-ml explain {target}"


def _links(args: argparse.Namespace, links: dict[str, str]) -> str:
    return (
        f"\n\nIn MLflow, while `opperf-ml ui{_home(args)}` runs:\n{links_text(links)}"
        if links
        else ""
    )
