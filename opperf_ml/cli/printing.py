"""Printing results, as text for people or as JSON for programs."""

import argparse
import io
import json
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

# Of a result's attributes, the tables are for Python and the notes for the text.
_NOT_IN_JSON = ("table", "per_request", "notes")
_LINK_TITLES = {"runs": "Runs", "comparison": "Beside the run before"}


def report(args: argparse.Namespace, result: object, text: str) -> None:
    """Print `result` as JSON under --json, and `text` otherwise."""
    print(json.dumps(result, indent=2, default=_attributes) if args.json else text)


def _attributes(result: object) -> dict[str, Any]:
    return {name: value for name, value in vars(result).items() if name not in _NOT_IN_JSON}


def print_json_list(records: Iterable[dict[str, Any]]) -> None:
    """Print a JSON list one record at a time, because there may be millions."""
    separator = "["
    for record in records:
        print(separator)
        print(textwrap.indent(json.dumps(record, indent=2), "  "), end="")
        separator = ","
    print("\n]")


def table_out(args: argparse.Namespace) -> str | TextIO:
    """Return where a table goes: to --out, or else to standard output."""
    if args.out:
        return args.out
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A table is UTF-8 whatever the locale.
    return sys.stdout


def columns(rows: Sequence[Sequence[object]]) -> str:
    """Lay out rows as aligned text. The first row is the header."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in cells)
    return "\n".join(line.rstrip() for line in lines)


def paragraphs(*texts: str) -> str:
    """Join the texts that are not empty, with a blank line between them."""
    return "\n\n".join(text for text in texts if text)


def links_text(links: Mapping[str, str]) -> str:
    """List links into the MLflow UI, each after its title."""
    return "\n".join(f"  {_LINK_TITLES[name]}: {url}" for name, url in links.items())


def shape_text(shape: Mapping[str, Any]) -> str:
    """Write a shape as it is typed on the command line."""
    return " ".join(f"{name}={value}" for name, value in shape.items())
