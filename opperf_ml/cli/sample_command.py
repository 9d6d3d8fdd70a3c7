"""`opperf-ml sample`: measure shapes on a device, or replay a table."""

import argparse

from opperf_ml.cli.measuring_options import add_measuring_arguments
from opperf_ml.cli.shared import columns, keywords, natural_int, report
from opperf_ml.workflows import sample
from opperf_ml.workflows._sample import DryRun, Sampled, StoppedEarly


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", required=True, help="an op family, or `all` for each that the device can run")
    add("--hardware", help="the name to store the rows under (default: the device's own)")
    add("--seed", type=natural_int, default=0, help="seed for the choice of shapes (default: 0)")
    add("--replay", metavar="FILE", help="let this table stand in for the device")
    add("--out", metavar="FILE", help="also write the sampled rows as a table (CSV or Parquet)")
    add(
        "--holdout-sweeps",
        action="store_true",
        help="also measure the held-out sweeps, as `train` does",
    )
    add(
        "--dry-run",
        action="store_true",
        help="list the shapes, with their expected time and memory",
    )
    add(
        "--from",
        dest="base",
        metavar="HARDWARE",
        help="prefer shapes that this chip's model was not trained on",
    )
    add_measuring_arguments(parser)


def run(args: argparse.Namespace) -> None:
    try:
        done = sample(**keywords(args))
    except StoppedEarly as early:
        _report(args, early.finished)
        raise
    _report(args, done)


def _report(args: argparse.Namespace, done: Sampled | DryRun | list[Sampled | DryRun]) -> None:
    results = done if isinstance(done, list) else [done]
    texts = [
        _plan_text(each) if isinstance(each, DryRun) else _text(each, args.out) for each in results
    ]
    report(args, done, "\n".join(texts))


def _text(done: Sampled, out: str | None) -> str:
    rest = {"held out": done.holdout_shapes, "flagged": done.flagged, "failed": len(done.failures)}
    text = f"{done.op} on {done.hardware}: {done.measured} new; {done.train_shapes} training shapes in all"
    text += "".join(f", {count} {what}" for what, count in rest.items() if count)
    return f"{text}. Written to {out}" if out else text


def _plan_text(plan: DryRun) -> str:
    shapes = plan.shapes
    table = (
        columns([list(shapes[0]), *(list(shape.values()) for shape in shapes)]) + "\n"
        if shapes
        else ""
    )
    work = f"{len(shapes)} shapes to measure, in about {plan.expected_minutes:.1f} minutes"
    return f"{table}{plan.op} on {plan.hardware}: {work}"
