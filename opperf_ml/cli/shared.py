"""Argument types and output that the subcommands share."""

import argparse
import io
import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opperf_ml.core.errors import UsageError


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def natural_int(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {2**31 - 1}")
    return int(text)


def positive_float(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return number


def assignments(words: Iterable[str]) -> dict[str, str]:
    """Words such as `m=128` as a mapping."""
    pairs: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise UsageError(f"{word!r} is not of the form field=value, as in m=128")
        if pairs.setdefault(name.strip().lower(), value) != value:
            raise UsageError(f"{name} is given twice")
    return pairs


def keywords(args: argparse.Namespace, *left_out: str) -> dict[str, Any]:
    """The flags that were given, as a workflow's keywords."""
    own = ("run", "json", *left_out)
    return {
        name: value for name, value in vars(args).items() if name not in own and value is not None
    }


def table_out(args: argparse.Namespace) -> Any:
    """--out, or else standard output. A table is UTF-8 whatever the locale."""
    if not args.out and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    return args.out or sys.stdout


def report(args: argparse.Namespace, result: Any, text: str) -> None:
    """Print `result` as JSON under --json, and `text` otherwise."""
    print(json.dumps(result, indent=2, default=_as_json) if args.json else text)


def _as_json(result: Any) -> dict[str, Any]:
    """A result's `table` and `notes` are for Python and for the text."""
    return {name: value for name, value in vars(result).items() if name not in ("table", "notes")}


def columns(rows: Sequence[Sequence[object]]) -> str:
    """Rows as aligned text. The first row is the header."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def links_text(links: Mapping[str, str]) -> str:
    titles = {"runs": "Runs", "comparison": "Beside the run before"}
    return "\n".join(f"  {titles[name]}: {url}" for name, url in links.items())


def shape_text(shape: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in shape.items())
