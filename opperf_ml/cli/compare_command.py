"""`opperf-ml compare`: compare two chips, labels, bundles or MLflow runs."""

import argparse

from opperf_ml.cli.parsing import keywords, positive_float
from opperf_ml.cli.printing import columns, paragraphs, report, shape_text
from opperf_ml.workflows import ChangedShape, Compared, ComparedGroup, compare

_MOST_SHAPES_SHOWN = 15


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
    compared = compare(**keywords(args))
    parts = [f"A: {compared.a}\nB: {compared.b}", _groups_table(compared)]
    if compared.changed:
        parts.append(_changed_table(compared.changed[:_MOST_SHAPES_SHOWN]))
    if not compared.passed:
        parts.append(f"B is over {args.max_slowdown:g}% slower, as a whole or on some shape.")
    report(args, compared, paragraphs(*parts))
    return 0 if compared.passed else 1


def _groups_table(compared: Compared) -> str:
    whole = ComparedGroup(
        shapes=compared.shapes, ratio=compared.ratio, changed=len(compared.changed)
    )
    rows = [[compared.op, "shapes", "B / A", "beyond noise"], _group_row("all", whole)]
    for name, group in (compared.by_regime | compared.by_size).items():
        rows.append(_group_row(f"  {name}", group))
    return columns(rows)


def _group_row(title: str, group: ComparedGroup) -> list[str]:
    return [title, f"{group['shapes']:,}", f"{group['ratio']:.3f}", f"{group['changed']:,}"]


def _changed_table(changes: list[ChangedShape]) -> str:
    rows = [["changed the most", "A us", "B us", "B / A"]]
    for change in changes:
        times = [f"{change['a_us']:,.1f}", f"{change['b_us']:,.1f}"]
        rows.append([shape_text(change["shape"]), *times, f"{change['ratio']:.2f}"])
    return columns(rows)
