"""The fields of a shape, and what each accepts.

A code is the integer that stands for a field's value in compiled code and in saved models.
"""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from opperf_ml.core.dtypes import DTYPES, SPELLINGS
from opperf_ml.core.errors import ShapeError

Shape = dict[str, Any]

LARGEST_SIZE = 10_000_000

_TRUE_WORDS = ("true", "yes", "y", "t", "1", "1.0")
_FALSE_WORDS = ("false", "no", "n", "f", "0", "0.0")
_TRUTH = dict.fromkeys(_TRUE_WORDS, 1) | dict.fromkeys(_FALSE_WORDS, 0)


def is_blank(value: Any) -> bool:
    """Whether a table's cell is empty."""
    if isinstance(value, str):
        return not value.strip()
    # pandas.NA is known by name, because prediction does not import pandas.
    return value is None or value.__class__.__name__ == "NAType"


def _number_or_nan(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, str | Real | Decimal):
        return math.nan
    try:
        return float(value)
    except (ValueError, OverflowError):
        return math.nan


@dataclass(frozen=True)
class Field:
    """One named value of a shape.

    Attributes:
        name: What users and tables call it.
        default: None if it is required, or if the family works the default out from the rest of
            the shape.
        required: Whether a shape must give it.
        added: Whether it joined a released family. Such a field comes last, and its default must
            be what older rows meant.
    """

    name: str
    default: Any = None
    required: bool = False
    added: bool = False

    def encode(self, value: Any) -> int:
        """Check a value, and return its code."""
        raise NotImplementedError

    def decode(self, code: int) -> Any:
        """Return the value that a code stands for."""
        raise NotImplementedError

    @property
    def codes(self) -> tuple[int, int]:
        """The least and the greatest code."""
        raise NotImplementedError

    def canonical(self, value: Any) -> Any:
        """Check a value, and return it in the one spelling that we store."""
        return self.decode(self.encode(value))

    def is_absent(self, value: Any) -> bool:
        """Whether a value asks for the default, as an empty cell does."""
        if is_blank(value):
            return True
        # NaN is how a DataFrame of floats writes an empty cell.
        return not self.required and isinstance(value, float | np.floating) and math.isnan(value)

    def refusal(self, value: Any, allowed: str) -> ShapeError:
        """The error for a value that is not what `allowed` describes."""
        shown = value.item() if isinstance(value, np.generic) else value
        return ShapeError(f"{self.name} is {shown!r:.60}; it must be {allowed}")


@dataclass(frozen=True)
class Size(Field):
    """A whole number, which is its own code. Where 0 is allowed, "none" means 0."""

    least: int = 1
    most: int = LARGEST_SIZE

    def encode(self, value: Any) -> int:
        if self.least == 0 and isinstance(value, str) and value.strip().lower() == "none":
            return 0
        number = _number_or_nan(value)
        if not (self.least <= number <= self.most and number.is_integer()):
            raise self.refusal(value, f"a whole number from {self.least} to {self.most:,}")
        return int(number)

    def decode(self, code: int) -> int:
        return int(code)

    @property
    def codes(self) -> tuple[int, int]:
        return self.least, self.most


@dataclass(frozen=True)
class Flag(Field):
    """True or false, whose codes are 1 and 0."""

    def encode(self, value: Any) -> int:
        code = _TRUTH.get(str(value).strip().lower())
        if code is None:
            raise self.refusal(value, "true or false")
        return code

    def decode(self, code: int) -> bool:
        return bool(code)

    @property
    def codes(self) -> tuple[int, int]:
        return 0, 1


@dataclass(frozen=True)
class Choice(Field):
    """One of a few words. `spellings` maps other words to them."""

    # An option's code is its place here. Bundles hold the codes, so new options go at the end.
    options: tuple[str, ...] = ()
    spellings: Mapping[str, str] = field(default_factory=dict, compare=False)

    def encode(self, value: Any) -> int:
        word = str(value).strip().lower().removeprefix("torch.").replace("-", "_").replace(" ", "_")
        word = self.spellings.get(word, word)
        if word not in self.options:
            raise self.refusal(value, f"one of {', '.join(self.options)}")
        return self.options.index(word)

    def decode(self, code: int) -> str:
        return self.options[int(code)]

    @property
    def codes(self) -> tuple[int, int]:
        return 0, len(self.options) - 1


def sizes(*names: str) -> tuple[Size, ...]:
    """Make a required `Size` of each name."""
    return tuple(Size(name, required=True) for name in names)


DTYPE = Choice("dtype", options=tuple(DTYPES), spellings=SPELLINGS)


@lru_cache(maxsize=4096)
def column_key(title: str) -> str:
    """Make a column's title plain, so that `Latency (us)` and `latency-µs` are `latency_us`."""
    plain = unicodedata.normalize("NFKC", title).lower().replace("\N{GREEK SMALL LETTER MU}", "u")
    return re.sub(r"[\W_]+", "_", plain).strip("_")


def column_keys(header: Iterable[str], known: Collection[str]) -> list[str]:
    """Match titles to known keys, ignoring word breaks: `kvHeads` is kv_heads, and `Top K` topk."""
    by_letters = {key.replace("_", ""): key for key in known}
    return [by_letters.get(key.replace("_", ""), key) for key in map(column_key, header)]


def with_index_columns(frame: Any) -> Any:
    """Turn a DataFrame's named index levels, as `groupby` leaves them, into columns again.

    Any other kind of table comes back as it is.
    """
    names = getattr(getattr(frame, "index", None), "names", ())
    levels = [name for name in names if name is not None and name not in frame.columns]
    return frame.reset_index(levels) if levels else frame
