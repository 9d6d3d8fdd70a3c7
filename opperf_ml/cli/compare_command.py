"""`opperf-ml compare`."""

import argparse

from opperf_ml.cli.shared import columns, keywords, positive_float, report, shape_text
from opperf_ml.workflows import compare
from opperf_ml.workflows._compare import Compared

_SHOWN = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="a chip, a label, a bundle's path or an MLflow run's id")
    add("b", metavar="B", help="another")
    add("--op", required=True)
    add("--hardware", help="the chip whose labels are meant, if several have them")
    add("--dtype", help="only this data type")
    add(
        "--max-slowdown",
        type=positive_float,
        metavar="PCT",
        help="exit with 1 if B, or a changed shape, is this much slower",
    )
    add("--plot", metavar="FILE", help="draw each shape's ratio")


def run(args: argparse.Namespace) -> int:
    done = compare(**keywords(args))
    verdict = (
        ""
        if done.passed
        else f"\n\nB is over {args.max_slowdown:g}% slower, as a whole or on some shape."
    )
    report(args, done, _text(done) + verdict)
    return 0 if done.passed else 1


def _text(done: Compared) -> str:
    groups = {"all": {"shapes": done.shapes, "ratio": done.ratio, "changed": len(done.changed)}}
    groups |= {f"  {name}": each for name, each in (*done.by_regime.items(), *done.by_size.items())}
    rows = [
        (name, f"{each['shapes']:,}", f"{each['ratio']:.3f}", f"{each['changed']:,}")
        for name, each in groups.items()
    ]
    parts = [
        f"A: {done.a}\nB: {done.b}",
        columns([(done.op, "shapes", "B / A", "beyond noise"), *rows]),
    ]
    changed = [
        (
            shape_text(each["shape"]),
            f"{each['a_us']:,.1f}",
            f"{each['b_us']:,.1f}",
            f"{each['ratio']:.2f}",
        )
        for each in done.changed[:_SHOWN]
    ]
    if changed:
        parts.append(columns([("changed the most", "A us", "B us", "B / A"), *changed]))
    return "\n\n".join(parts)
