"""Turning the words of a command line into values, and parsed flags into a workflow's keywords."""

import argparse
import math
from collections.abc import Iterable
from typing import Any

from opperf_ml.core.arguments import LARGEST_SEED
from opperf_ml.core.errors import UsageError

_NOT_KEYWORDS = ("run", "json")  # The subcommand's function, and how its result is printed.


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def natural_int(text: str) -> int:
    if not text.isdecimal() or int(text) > LARGEST_SEED:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {LARGEST_SEED}")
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
    """Read words such as `m=128` into a mapping from field to value."""
    values: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise UsageError(f"{word!r} is not of the form field=value, as in m=128")
        first_value = values.setdefault(name.strip().lower(), value)
        if first_value != value:
            raise UsageError(f"{name} is given twice")
    return values


def keywords(args: argparse.Namespace, *left_out: str) -> dict[str, Any]:
    """Return the flags that were given, but for those `left_out`, as a workflow's keywords."""
    skipped = {*_NOT_KEYWORDS, *left_out}
    flags = vars(args).items()
    return {name: value for name, value in flags if name not in skipped and value is not None}
