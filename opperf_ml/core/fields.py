"""The fields of a shape: what each accepts, and the integer that stands for a value in compiled code."""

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

_TRUTH = {
    **dict.fromkeys(("true", "yes", "y", "t", "1", "1.0"), 1),
    **dict.fromkeys(("false", "no", "n", "f", "0", "0.0"), 0),
}


def is_blank(value: Any) -> bool:
    """pandas.NA is known by name, because prediction does not import pandas."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value.__class__.__name__ == "NAType"


@dataclass(frozen=True)
class Field:
    name: str
    default: Any = (
        None  # None if required, or if the family works the default out from the rest of the shape.
    )
    required: bool = False
    # True if it joined a released family. It comes last, and its default must be what older rows meant.
    added: bool = False

    def encode(self, value: Any) -> int:
        raise NotImplementedError

    def decode(self, code: int) -> Any:
        raise NotImplementedError

    @property
    def codes(self) -> tuple[int, int]:
        """The least and the greatest code."""
        raise NotImplementedError

    def canonical(self, value: Any) -> Any:
        return self.decode(self.encode(value))

    def is_absent(self, value: Any) -> bool:
        """An empty cell asks for the default. NaN is how a DataFrame of floats writes one."""
        return is_blank(value) or (
            not self.required and isinstance(value, float | np.floating) and math.isnan(value)
        )

    def refusal(self, value: Any, allowed: str) -> ShapeError:
        shown = value.item() if isinstance(value, np.generic) else value
        return ShapeError(f"{self.name} is {shown!r:.60}; it must be {allowed}")


@dataclass(frozen=True)
class Size(Field):
    least: int = 1
    most: int = LARGEST_SIZE

    def encode(self, value: Any) -> int:
        if self.least == 0 and isinstance(value, str) and value.strip().lower() == "none":
            return 0
        try:
            is_number = isinstance(value, str | Real | Decimal) and not isinstance(value, bool)
            number = float(value) if is_number else math.nan
        except (ValueError, OverflowError):
            number = math.nan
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
    options: tuple[
        str, ...
    ] = ()  # Bundles hold an option as its place here, so new ones go at the end.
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
    return tuple(Size(name, required=True) for name in names)


DTYPE = Choice("dtype", options=tuple(DTYPES), spellings=SPELLINGS)


@lru_cache(maxsize=4096)
def column_key(title: str) -> str:
    """`Latency (us)`, `LATENCY_US` and `latency-µs` are one column."""
    return re.sub(
        r"[\W_]+", "_", unicodedata.normalize("NFKC", title).lower().replace("\u03bc", "u")
    ).strip("_")


def column_keys(header: Iterable[str], known: Collection[str]) -> list[str]:
    """`kvHeads` is kv_heads, and `Top K` is topk."""
    joined = {key.replace("_", ""): key for key in known}
    return [joined.get(key.replace("_", ""), key) for key in map(column_key, header)]


def with_index_columns(frame: Any) -> Any:
    """A DataFrame whose named index levels, as `groupby` leaves them, are columns again."""
    names = getattr(getattr(frame, "index", None), "names", ())
    levels = [name for name in names if name is not None and name not in frame.columns]
    return frame.reset_index(levels) if levels else frame
