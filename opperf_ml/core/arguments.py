"""Checking a caller's arguments. Each check returns the value in its plain form."""

import inspect
import math
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from opperf_ml.core.errors import UnknownKeywordError, UsageError, nearest_name

LARGEST_SEED = 2**31 - 1


def whole(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """Check that the keyword `name` has a whole number within the bounds."""
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_whole and least <= int(value) <= most):
        raise _refusal(name, value, f"a whole number of at least {least}{_and_at_most(most)}")
    return int(value)


def positive(name: str, value: Any, most: float = math.inf) -> float:
    """Check that the keyword `name` has a finite number above 0."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and 0 < value < math.inf and value <= most):
        raise _refusal(name, value, f"a positive number{_and_at_most(most)}")
    return float(value)


def one_of(name: str, value: Any, options: Sequence[str]) -> str:
    """Check that the keyword `name` has one of `options`, in any case."""
    word = str(value).strip().lower()
    if word not in options:
        raise _refusal(name, value, f"one of {', '.join(options)}")
    return word


def path(name: str, value: Any) -> Path:
    """Check that the keyword `name` has a path. It need not exist."""
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise _refusal(name, value, "a path")
    return Path(value)


def known_keywords(
    names: Iterable[str], known: Collection[str], call: Callable[..., object] | None = None
) -> None:
    """Refuse a misspelt name in `**keywords`, which Python cannot check by itself.

    A misspelling of one of the named parameters of `call` lands there too, so those may be
    suggested as well.
    """
    for name in names:
        if name not in known:
            nearest = nearest_name(name, [*known, *_named_parameters(call)])
            raise UnknownKeywordError(f"there is no option `{name}=`; did you mean `{nearest}=`?")


def _named_parameters(call: Callable[..., object] | None) -> list[str]:
    if call is None:
        return []
    parameters = inspect.signature(call).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]


def _and_at_most(most: float) -> str:
    return f" and at most {most:,.0f}" if most < math.inf else ""


def _refusal(name: str, value: Any, allowed: str) -> UsageError:
    return UsageError(f"`{name}=` is {value!r:.60}; it must be {allowed}")
