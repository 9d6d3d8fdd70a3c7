"""What counts as an empty cell in a request log."""

import math
from typing import Any

from opperf_ml.core.fields import is_blank

# How databases, spreadsheets and programs write that there is no value.
_WORDS_FOR_NOTHING = frozenset(["", "-", "none", "null", "nan", "na", "n/a", "#n/a", "\\n"])


def is_missing(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip().lower() in _WORDS_FOR_NOTHING
    return is_blank(cell) or (isinstance(cell, float) and math.isnan(cell))
