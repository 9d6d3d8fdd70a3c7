"""A field whose few values a definition lists."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opperf_ml.core.fields import Field

Value = bool | int | float | str


@dataclass(frozen=True)
class Listed(Field):
    """One of some numbers, words or truth values. Its code is its place among them."""

    options: tuple[Value, ...] = ()

    @cached_property
    def _codes_by_key(self) -> dict[float | str, int]:
        return {value_key(option): code for code, option in enumerate(self.options)}

    @property
    def has_words(self) -> bool:
        return isinstance(self.options[0], str)

    def encode(self, value: Any) -> int:
        code = self._codes_by_key.get(value_key(value))
        if code is None:
            raise self.refusal(value, f"one of {', '.join(map(str, self.options))}")
        return code

    def decode(self, code: int) -> Value:
        return self.options[int(code)]

    @property
    def codes(self) -> tuple[int, int]:
        return 0, len(self.options) - 1


def value_key(value: object) -> float | str:
    """What all spellings of a value share, such as 32, "32" and 32.0, or "NZ" and "nz"."""
    text = str(value).strip().lower()
    try:
        number = float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        return text
    return number if math.isfinite(number) else text
