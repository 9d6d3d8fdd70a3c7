"""Checking where a plot is to go. This imports no matplotlib, so it can say that it is missing."""

from pathlib import Path

from opperf_ml.core import arguments, extras
from opperf_ml.core.errors import UsageError
from opperf_ml.core.files import PathOrName

_FORMATS = ("png", "svg", "pdf")


def picture_path(keyword: str, given: PathOrName) -> Path:
    """Check that a plot can be drawn to this path, which the caller gave as `keyword`."""
    extras.require("train", f"`{keyword}=`", "matplotlib")
    path = arguments.path(keyword, given)
    if path.suffix.lower().removeprefix(".") not in _FORMATS:
        endings = ", ".join(_FORMATS)
        raise UsageError(f"`{keyword}=` is {str(path)!r}; its name must end in {endings}")
    return path
