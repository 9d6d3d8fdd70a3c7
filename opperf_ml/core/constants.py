"""Saying where a constant of a prediction comes from.

Each function returns its value unchanged, so compiled code reads a plain number. The page
docs/constants.md is made from these calls, by `scripts/list_constants.py`.
"""

from typing import TypeVar

Value = TypeVar("Value")


def documented(value: Value, source: str) -> Value:
    """A fact that a vendor's documents or an engine's source state. `source` says where."""
    return value


def fitted(value: Value, source: str) -> Value:
    """A value taken from measurements. `source` says from which, and how."""
    return value


def assumed(value: Value, source: str) -> Value:
    """A value that no document or measurement settles. `source` says why it is plausible."""
    return value
