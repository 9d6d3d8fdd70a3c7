"""Every error a user can cause or cure. The command line prints these as one line and exits with 2.

A message names an option as a keyword in backticks: `budget=`, `mix=True` or `device="cpu"`. The command line shows
that as its flag.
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
    """A model's config that cannot be read, or that describes work the step model does not cover."""


class DataError(OpperfError, ValueError):
    """A file, or a set of measurements, that cannot be used."""


class BundleError(OpperfError):
    """A saved model that is damaged or comes from a newer version."""


class NewerBundleError(BundleError):
    """A saved model that only a newer version can read, and that must therefore be left as it is."""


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
    return difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=0)[0]


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
