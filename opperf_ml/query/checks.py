"""What `Predictor` and `StepModel` both check: a quantile, and whether anything measured stands behind an answer."""

import sys
import warnings
from numbers import Real
from typing import Any

from opperf_ml.core.errors import UnmeasuredError, UnmeasuredWarning, UsageError
from opperf_ml.query.records import SOURCES, TRANSFERRED

warned: set[tuple[str, str]] = set()  # (op, hardware)


def notice_unmeasured(op: str, hardware: str, source: int, strict: bool) -> None:
    """Warn, once for each op and chip, of an answer that no measurement on the chip stands behind."""
    if source < TRANSFERRED or (not strict and (op, hardware) in warned):
        return
    message = (
        f"{op} on {hardware} is {SOURCES[source]}, not measured; training it on the chip fixes that"
    )
    if strict:
        raise UnmeasuredError(message)
    warned.add((op, hardware))
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("opperf_ml."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, UnmeasuredWarning, stacklevel=level)


def checked_quantile(quantile: Any) -> float:
    if not (
        (quantile.__class__ is float or isinstance(quantile, Real)) and 0 < float(quantile) < 1
    ):
        raise UsageError(f"quantile is {quantile!r}; it must be above 0 and below 1, such as 0.9")
    return float(quantile)
