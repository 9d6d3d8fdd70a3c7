"""Bringing a stored document up to today's format, one version at a time."""

from collections.abc import Callable, Sequence
from typing import Any

Document = dict[str, Any]
Migration = Callable[[Document], Document]


class NewerFormat(Exception):
    """Only a newer release can read the document. The message says what this one lacks."""


def latest_version(migrations: Sequence[object]) -> int:
    """The version that these migrations lead to. Formats start at 1, and each adds one."""
    return len(migrations) + 1


def migrated(document: Document, version: object, migrations: Sequence[Migration]) -> Document:
    """Bring a document of this version up to the latest."""
    if not (isinstance(version, int) and version >= 1):
        raise ValueError(f"its format version is {version!r:.20}")
    if version > latest_version(migrations):
        raise NewerFormat(f"format {version}")
    for migration in migrations[version - 1 :]:
        document = migration(document)
    return document
