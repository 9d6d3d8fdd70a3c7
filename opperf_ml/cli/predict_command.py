"""`opperf-ml predict`."""

import argparse
import dataclasses
import json
import logging
from collections import Counter
from pathlib import Path
from typing import Any

from opperf_ml.cli.shared import assignments, report
from opperf_ml.core.errors import UsageError
from opperf_ml.core.home import Home
from opperf_ml.data import formats
from opperf_ml.ops import FAMILIES, Family, get_family
from opperf_ml.predict import Predictor
from opperf_ml.serving.catalogue import Catalogue

log = logging.getLogger(__name__)


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", required=True, help=", ".join(FAMILIES))
    add("--hardware", help="a chip's name, or a profile's path")
    add("fields", nargs="*", metavar="FIELD=VALUE", help="the shape, as in m=128 n=4096 k=7168; a named shape may lead")


def given_shape(family: Family, words: list[str]) -> dict[str, Any]:
    if words and "=" not in words[0] and family.presets:
        return {**family.named(words[0].lower()), **assignments(words[1:])}
    return assignments(words)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    add = parser.add_argument
    add("--shapes", metavar="FILE", help="a table of shapes")
    add("--out", metavar="FILE", help="where to write the table with its answers (default: standard output)")
    add("--quantile", type=float, metavar="Q", help="also give the time at this quantile, as quantile_us")
    add("--strict", action="store_true", help="refuse transferred and analytical answers")


def run(args: argparse.Namespace) -> None:
    family = get_family(args.op)
    if args.shapes and args.fields:
        raise UsageError("give either a shape or --shapes, not both")
    if args.out and not args.shapes:
        raise UsageError("--out goes with --shapes")
    hardware = Catalogue(Home.find(args.home)).hardware(args.hardware)
    if not args.shapes:
        shape = family.shape(given_shape(family, args.fields), hardware)
        _one(args, Predictor(args.hardware, home=args.home, strict=args.strict), family.name, shape)
        return
    table = formats.read_shapes(Path(args.shapes), family, hardware)
    predictor = Predictor(args.hardware, home=args.home, strict=args.strict)
    shapes = {name: [shape[name] for shape in table.shapes] for name in family.names}
    answers = {name: values.tolist() for name, values in vars(predictor.estimate_many(family.name, shapes)).items()}
    if args.quantile is not None:
        answers["quantile_us"] = predictor.predict_many(family.name, shapes, quantile=args.quantile).tolist()
    if args.json and not args.out:
        rows = zip(table.shapes, *answers.values(), strict=True)
        print(json.dumps([shape | dict(zip(answers, values, strict=True)) for shape, *values in rows], indent=2))
        return
    formats.write_answers(Path(args.out) if args.out else None, table, answers)
    if args.out:
        sources = Counter(answers["source"])
        text = (
            f"wrote {len(table.shapes):,} answers to {args.out}: {', '.join(f'{n:,} {s}' for s, n in sources.items())}"
        )
        report(args, {"out": args.out, "rows": len(table.shapes), "sources": sources}, text)


def _one(args: argparse.Namespace, predictor: Predictor, op: str, shape: dict[str, Any]) -> None:
    answer = predictor.estimate(op, shape)
    result = {"op": op, "hardware": predictor.hardware, "shape": shape, **dataclasses.asdict(answer)}
    text = (
        f"{answer.predicted_us:,.2f} us on {predictor.hardware}"
        f" (90% interval {answer.low_us:,.2f} to {answer.high_us:,.2f}, {answer.source})"
    )
    if args.quantile is not None:
        result["quantile_us"] = predictor.predict(op, shape, quantile=args.quantile)
        text += f"\n{result['quantile_us']:,.2f} us at quantile {args.quantile:g}"
    report(args, result, text)
