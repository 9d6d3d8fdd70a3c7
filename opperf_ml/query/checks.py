"""The checks that `Predictor` and `StepModel` share: of a quantile, and of an answer's source."""

import sys
import warnings
from numbers import Real

from opperf_ml.core.errors import UnmeasuredError, UnmeasuredWarning, UsageError
from opperf_ml.query.records import SOURCES, TRANSFERRED

# The pairs of op and chip that this process has warned about.
warned: set[tuple[str, str]] = set()


def notice_unmeasured(op: str, hardware: str, source: int, strict: bool) -> None:
    """Warn of an answer that no measurement on the chip stands behind, once for each op and chip.

    Raises:
        UnmeasuredError: In place of the warning, and every time, if `strict`.
    """
    if source < TRANSFERRED or (not strict and (op, hardware) in warned):
        return
    message = (
        f"{op} on {hardware} is {SOURCES[source]}, not measured; training it on the chip fixes that"
    )
    if strict:
        raise UnmeasuredError(message)
    warned.add((op, hardware))
    warnings.warn(message, UnmeasuredWarning, stacklevel=_users_stack_level())


def _users_stack_level() -> int:
    """Return the `stacklevel`, for our caller, of the first frame outside this package."""
    level = 1
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("opperf_ml."):
        level += 1
        frame = frame.f_back
    return level


def checked_quantile(quantile: float) -> float:
    """Return a caller's quantile as a float, or refuse it."""
    # The first test is much the quicker, and this runs for every prediction at a quantile.
    if (quantile.__class__ is float or isinstance(quantile, Real)) and 0 < float(quantile) < 1:
        return float(quantile)
    raise UsageError(f"quantile is {quantile!r}; it must be above 0 and below 1, such as 0.9")
