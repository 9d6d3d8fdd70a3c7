"""The checks that `Predictor` and `StepModel` share: of a quantile, and of an answer's source."""

import sys
import warnings
from collections.abc import Callable
from numbers import Real

from opperf_ml.core.errors import UnmeasuredError, UnmeasuredWarning, UsageError
from opperf_ml.query.answers import Answers
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.records import TRANSFERRED
from opperf_ml.query.unmeasured import unmeasured_message

# The pairs of op and chip that this process has warned about.
warned: set[tuple[str, str]] = set()


def notice_unmeasured(
    loaded: LoadedFamily, source: int, strict: bool, find_regime: Callable[[], str]
) -> None:
    """Warn of an answer that no measurement on the chip stands behind, once for each op and chip.

    `find_regime` names the answer's regime. It may be slow, and is called only for a message.

    Raises:
        UnmeasuredError: In place of the warning, and every time, if `strict`.
    """
    op_and_chip = (loaded.family.name, loaded.hardware.name)
    if source < TRANSFERRED or (not strict and op_and_chip in warned):
        return
    message = unmeasured_message(loaded, find_regime())
    if strict:
        raise UnmeasuredError(message)
    warned.add(op_and_chip)
    warnings.warn(message, UnmeasuredWarning, stacklevel=_users_stack_level())


def notice_answers(loaded: LoadedFamily, answers: Answers, strict: bool) -> None:
    """Do as `notice_unmeasured` does, for the least trusted of some answers."""
    source = answers.least_trusted_code
    notice_unmeasured(loaded, source, strict, lambda: loaded.least_trusted_regime(answers))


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
