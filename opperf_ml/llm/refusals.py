"""Errors that a caller can get past, as `approximate=True` does, and then has to quote."""

from opperf_ml.core.errors import ConfigError, OpperfError, UsageError


class Refusal(OpperfError):
    """An error that holds why it was raised apart from what the user can do about it."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason, remedy)
        self.reason = reason
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.reason}; {self.remedy}"


class NotCoveredError(Refusal, ConfigError):
    """The config describes work that the step model does not cover."""


class NoArithmeticError(Refusal, UsageError):
    """The chip cannot multiply in a type of the weights."""


class CutBlockError(Refusal, UsageError):
    """The split gives two devices parts of a block or a group of weights that has one scale."""


def reason_of(error: OpperfError) -> str:
    return error.reason if isinstance(error, Refusal) else str(error)
