"""`opperf-ml predict`: predict one shape, a sweep of one size, or a table of shapes."""

import argparse
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from opperf_ml.cli.parsing import keywords, positive_int
from opperf_ml.cli.printing import columns, print_json_list, report, shape_text, table_out
from opperf_ml.cli.shape_options import add_shape_arguments, typed_shape
from opperf_ml.core.errors import UsageError
from opperf_ml.core.home import Home
from opperf_ml.predict import OnDemand
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.workflows import Swept, predict_table, sweep

_RANGE = re.compile(r"(?P<first>\d{1,13}):(?P<last>\d{1,13})(?::(?P<step>\d{1,13}))?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    add = parser.add_argument
    add("--shapes", metavar="FILE", help="a table of shapes")
    add(
        "--out",
        metavar="FILE",
        help="where to write the table with its answers (default: standard output)",
    )
    add(
        "--plot",
        nargs="?",
        const="sweep.png",
        metavar="FILE",
        help="draw a size given as FIRST:LAST[:STEP] (sweep.png)",
    )
    add(
        "--quantile",
        type=float,
        metavar="Q",
        help="also give the time at this quantile, as quantile_us",
    )
    add("--top", type=positive_int, metavar="N", help="list the N quickest variants of your own op")
    add("--strict", action="store_true", help="refuse transferred and analytical answers")


def run(args: argparse.Namespace) -> None:
    if args.top:
        _rank_variants(args)
    elif args.shapes:
        _predict_table(args)
    elif args.plot or any(":" in word for word in args.fields):
        _predict_sweep(args)
    else:
        _predict_shape(args)


def _predict_shape(args: argparse.Namespace) -> None:
    if args.out:
        raise UsageError("--out goes with --shapes, or with a sweep")
    catalogue = Catalogue(Home.find(args.home))
    family = catalogue.family(args.op)
    fields = typed_shape(args)
    if missing := [name for name in family.tunable if name not in fields]:
        raise UsageError(f"{missing[0]} is missing; give it, or rank the variants with --top 3")
    shape = family.shape(fields, catalogue.hardware(args.hardware))
    predictor = OnDemand(args.hardware, home=args.home, strict=args.strict, timing=args.timing)
    estimate = predictor.estimate(family.name, shape)

    result: dict[str, object] = {"op": family.name, "hardware": predictor.hardware, "shape": shape}
    result |= dataclasses.asdict(estimate)
    text = (
        f"{estimate.predicted_us:,.2f} us on {predictor.hardware}"
        f" (90% interval {estimate.low_us:,.2f} to {estimate.high_us:,.2f}, {estimate.source})"
    )
    if args.quantile is not None:
        quantile_us = predictor.predict(family.name, shape, quantile=args.quantile)
        result["quantile_us"] = quantile_us
        text += f"\n{quantile_us:,.2f} us at quantile {args.quantile:g}"
    report(args, result, text)


def _rank_variants(args: argparse.Namespace) -> None:
    if args.shapes or args.out or args.plot or args.quantile is not None:
        raise UsageError("--top goes with none of --shapes, --out, --plot and --quantile")
    predictor = OnDemand(args.hardware, home=args.home, strict=args.strict, timing=args.timing)
    ranked = predictor.best_variants(args.op, typed_shape(args), top=args.top)
    rows = [("variant", "us", "90% interval", "source")]
    for entry in ranked:
        interval = f"{entry.low_us:,.2f} to {entry.high_us:,.2f}"
        rows.append(
            (shape_text(entry.variant), f"{entry.predicted_us:,.2f}", interval, entry.source)
        )
    report(args, ranked, columns(rows) if ranked else "No variant is expected to run this shape.")


def _predict_table(args: argparse.Namespace) -> None:
    if args.fields:
        raise UsageError("give either a shape or --shapes, not both")
    if args.plot:
        raise UsageError("--plot goes with a sweep, as in m=1:4096, and not with --shapes")
    options = keywords(args, "fields", "out")
    if args.json and not args.out:
        print_json_list(predict_table(**options).records())
        return
    answered = predict_table(**options, out=table_out(args))
    if args.out:
        sources = ", ".join(f"{count:,} {source}" for source, count in answered.sources.items())
        result = {"out": args.out, "rows": answered.rows, "sources": answered.sources}
        report(args, result, f"wrote {answered.rows:,} answers to {args.out}: {sources}")


def _predict_sweep(args: argparse.Namespace) -> None:
    shape = {
        name: _parse_range(name, value) if ":" in str(value) else value
        for name, value in typed_shape(args).items()
    }
    files = [path for path in (args.plot, args.out) if path]
    out = args.out if files or args.json else table_out(args)
    swept = sweep(shape=shape, **keywords(args, "fields", "out"), out=out)
    if args.json:
        print_json_list(_sweep_records(swept))
    elif files:
        times_us = swept.table["predicted_us"]
        print(
            f"{len(times_us):,} shapes on {swept.hardware},"
            f" from {times_us.min():,.2f} to {times_us.max():,.2f} us,"
            f" with {swept.measured:,} stored measurements among them. Wrote {' and '.join(files)}"
        )


def _sweep_records(swept: Swept) -> Iterator[dict[str, Any]]:
    by_column = [column.tolist() for column in swept.table.values()]
    for row in zip(*by_column, strict=True):
        yield swept.shape | dict(zip(swept.table, row, strict=True))


def _parse_range(name: str, text: str) -> range:
    """Read FIRST:LAST or FIRST:LAST:STEP. The range includes LAST."""
    if match := _RANGE.fullmatch("".join(text.split())):
        first, last, step = map(int, match.groups(default="1"))
        if first <= last and step > 0:
            return range(first, last + 1, step)
    raise UsageError(
        f"{name} is {text!r:.60}; a sweep is FIRST:LAST or FIRST:LAST:STEP, rising, as in 1:4096"
    )
