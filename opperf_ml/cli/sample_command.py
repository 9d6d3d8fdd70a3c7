"""`opperf-ml sample`: measure shapes on a device, or replay a table."""

import argparse

from opperf_ml.cli.measuring_options import add_measuring_arguments
from opperf_ml.cli.parsing import keywords, natural_int
from opperf_ml.cli.printing import columns, report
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
        result = sample(**keywords(args))
    except StoppedEarly as stopped:
        _report(args, stopped.finished)
        raise
    _report(args, result)


def _report(args: argparse.Namespace, result: Sampled | DryRun | list[Sampled | DryRun]) -> None:
    op_results = result if isinstance(result, list) else [result]
    texts = []
    for op_result in op_results:
        if isinstance(op_result, DryRun):
            texts.append(_dry_run_text(op_result))
        else:
            texts.append(_sampled_text(op_result, args.out))
    report(args, result, "\n".join(texts))


def _sampled_text(sampled: Sampled, out: str | None) -> str:
    text = (
        f"{sampled.op} on {sampled.hardware}: {sampled.measured} new;"
        f" {sampled.train_shapes} training shapes in all"
    )
    other_counts = {
        "held out": sampled.holdout_shapes,
        "flagged": sampled.flagged,
        "failed": len(sampled.failures),
    }
    for label, count in other_counts.items():
        if count:
            text += f", {count} {label}"
    return f"{text}. Written to {out}" if out else text


def _dry_run_text(dry_run: DryRun) -> str:
    shapes = dry_run.shapes
    summary = (
        f"{dry_run.op} on {dry_run.hardware}: {len(shapes)} shapes to measure,"
        f" in about {dry_run.expected_minutes:.1f} minutes"
    )
    if not shapes:
        return summary
    header = list(shapes[0])
    rows = [list(shape.values()) for shape in shapes]
    return f"{columns([header, *rows])}\n{summary}"
