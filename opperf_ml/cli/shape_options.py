"""The flags that ask about one shape of an op, which `predict` and `explain` share."""

import argparse
from typing import Any

from opperf_ml.bundle.timing import MEASURED, TIMINGS
from opperf_ml.cli.parsing import assignments
from opperf_ml.core.home import Home
from opperf_ml.ops import FAMILIES
from opperf_ml.query.catalogue import Catalogue


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", required=True, help=f"{', '.join(FAMILIES)}, or one that you defined")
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


def typed_shape(args: argparse.Namespace) -> dict[str, Any]:
    """Return the fields that were typed, over those of a named shape if its name leads."""
    family = Catalogue(Home.find(args.home)).family(args.op)
    starts_with_name = args.fields and "=" not in args.fields[0]
    if starts_with_name and family.presets:
        name, *changes = args.fields
        return {**family.named(name.lower()), **assignments(changes)}
    return assignments(args.fields)
