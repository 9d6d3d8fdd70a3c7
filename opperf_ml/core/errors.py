"""Every error that a user can cause or cure. The command prints one as a line, and exits with 2.

A message names an option as a keyword in backticks: `budget=`, `mix=True` or `device="cpu"`. The
command shows that as its flag.
"""

import difflib
from collections.abc import Iterable


class OpperfError(Exception):
    """Base class of all opperf-ml errors."""


class ShapeError(OpperfError, ValueError):
    """An op, a field or a value that is not allowed."""


class HardwareError(OpperfError, ValueError):
    """A chip that is unknown or ambiguous, or a profile that cannot be used."""


class ConfigError(OpperfError, ValueError):
    """A model's config that cannot be read, or that asks for work the step model lacks."""


class DataError(OpperfError, ValueError):
    """A file, or a set of measurements, that cannot be used."""


class BundleError(OpperfError):
    """A saved model that is damaged or comes from a newer version."""


class NewerBundleError(BundleError):
    """A saved model that only a newer version can read, and that must be left as it is."""


class WriteError(OpperfError, OSError):
    """A file that cannot be written."""


class StoreError(OpperfError):
    """The measurement store cannot be read or written."""


class DeviceError(OpperfError):
    """A device that cannot be opened or cannot run the work."""


class UnmeasuredError(OpperfError):
    """A strict predictor was asked about something that was never measured on its chip."""


class UsageError(OpperfError, ValueError):
    """Arguments that are out of range or do not go together."""


class UnknownKeywordError(UsageError, TypeError):
    """A keyword that a call does not take. It is a `TypeError`, as Python's own is."""


class MissingExtraError(OpperfError, ImportError):
    """An optional dependency is not installed."""


class UnmeasuredWarning(UserWarning):
    """An answer is `transferred` or `analytical`."""


def nearest_name(name: str, known: Iterable[str]) -> str:
    """The known name that is most like a misspelt one."""
    return difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=0)[0]


def counted(number: int, noun: str) -> str:
    """Put a number before a noun whose plural ends in s: "1 row", or "2,000 rows"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
