"""`opperf-ml predict`."""

import argparse
import dataclasses
import json
import re
import textwrap
from collections.abc import Iterable
from typing import Any

from opperf_ml.bundle.timing import MEASURED, TIMINGS
from opperf_ml.cli.shared import assignments, keywords, report, table_out
from opperf_ml.core.errors import UsageError
from opperf_ml.core.home import Home
from opperf_ml.ops import FAMILIES, get_family
from opperf_ml.predict import OnDemand
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.workflows import predict_table, sweep


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", required=True, help=", ".join(FAMILIES))
    add("--hardware", help="a chip's name, or a profile's path")
    add(
        "--timing",
        type=str.lower,
        choices=TIMINGS,
        default=MEASURED,
        help="serving answers as inside a running model",
    )
    add(
        "fields",
        nargs="*",
        metavar="FIELD=VALUE",
        help="the shape, as in m=128 n=4096 k=7168; a named shape may lead",
    )


def given_shape(args: argparse.Namespace) -> dict[str, Any]:
    family, words = get_family(args.op), args.fields
    if words and "=" not in words[0] and family.presets:
        return {**family.named(words[0].lower()), **assignments(words[1:])}
    return assignments(words)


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
    add("--strict", action="store_true", help="refuse transferred and analytical answers")


def run(args: argparse.Namespace) -> None:
    if args.shapes and args.fields:
        raise UsageError("give either a shape or --shapes, not both")
    if args.plot and args.shapes:
        raise UsageError("--plot goes with a sweep, as in m=1:4096, and not with --shapes")
    if args.plot or any(":" in word for word in args.fields):
        _sweep(args)
        return
    if args.out and not args.shapes:
        raise UsageError("--out goes with --shapes, or with a sweep")
    if not args.shapes:
        _one(args)
        return
    as_json = args.json and not args.out
    done = predict_table(
        **keywords(args, "fields", "out"), out=None if as_json else table_out(args)
    )
    if as_json:
        _print_json_list(done.records())
    elif args.out:
        sources = ", ".join(f"{count:,} {name}" for name, count in done.sources.items())
        result = {"out": args.out, "rows": done.rows, "sources": done.sources}
        report(args, result, f"wrote {done.rows:,} answers to {args.out}: {sources}")


def _sweep(args: argparse.Namespace) -> None:
    shape = {
        name: _range(name, value) if ":" in str(value) else value
        for name, value in given_shape(args).items()
    }
    is_printed = not (args.json or args.plot or args.out)
    done = sweep(
        shape=shape,
        **keywords(args, "fields", "out"),
        out=table_out(args) if is_printed else args.out,
    )
    if args.json:
        rows = zip(*(column.tolist() for column in done.table.values()), strict=True)
        _print_json_list({**done.shape, **dict(zip(done.table, row, strict=True))} for row in rows)
    elif not is_printed:
        times, files = done.table["predicted_us"], " and ".join(filter(None, (args.plot, args.out)))
        print(
            f"{len(times):,} shapes on {done.hardware}, from {times.min():,.2f} to {times.max():,.2f} us, with"
            f" {done.measured:,} stored measurements among them. Wrote {files}"
        )


def _range(name: str, text: str) -> range:
    found = re.fullmatch(r"(\d{1,13}):(\d{1,13})(?::(\d{1,13}))?", "".join(text.split()))
    if not found or int(found[1]) > int(found[2]) or not int(found[3] or 1):
        raise UsageError(
            f"{name} is {text!r:.60}; a sweep is FIRST:LAST or FIRST:LAST:STEP, rising, as in 1:4096"
        )
    return range(int(found[1]), int(found[2]) + 1, int(found[3] or 1))


def _print_json_list(records: Iterable[dict[str, Any]]) -> None:
    """One at a time, because there may be millions."""
    opening = "["
    for record in records:
        print(opening, textwrap.indent(json.dumps(record, indent=2), "  "), sep="\n", end="")
        opening = ","
    print("\n]")


def _one(args: argparse.Namespace) -> None:
    family = get_family(args.op)
    op, shape = (
        family.name,
        family.shape(given_shape(args), Catalogue(Home.find(args.home)).hardware(args.hardware)),
    )
    predictor = OnDemand(args.hardware, home=args.home, strict=args.strict, timing=args.timing)
    answer = predictor.estimate(op, shape)
    result = {
        "op": op,
        "hardware": predictor.hardware,
        "shape": shape,
        **dataclasses.asdict(answer),
    }
    text = (
        f"{answer.predicted_us:,.2f} us on {predictor.hardware}"
        f" (90% interval {answer.low_us:,.2f} to {answer.high_us:,.2f}, {answer.source})"
    )
    if args.quantile is not None:
        result["quantile_us"] = predictor.predict(op, shape, quantile=args.quantile)
        text += f"\n{result['quantile_us']:,.2f} us at quantile {args.quantile:g}"
    report(args, result, text)
