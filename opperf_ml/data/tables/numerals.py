"""Reading numbers as spreadsheets write them: with a decimal comma, or with grouped thousands.

A `mark` is a column's decimal mark, "." or ",". It is None if the file does not show which.
"""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import Size

_LARGEST_WHOLE_NUMBER = 2**40
_LONGEST_TIME = 1e15

# Such as 1,234, which is about one in some countries and about a thousand in others.
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}(?P<separator>[.,])\d{3}")
_WITH_DECIMALS = re.compile(
    r"""
    (?: [\d\s']+ | [\d,]+(?=\.) | [\d.]+(?=,) )  # The whole part, perhaps in groups.
    (?P<mark> [.,] )
    \d+ (?: [eE][+-]?\d+ )?
    """,
    re.VERBOSE,
)
_GROUPED_THOUSANDS = {  # By decimal mark.
    ".": re.compile(r"[1-9]\d{0,2}(?:[,\s'\u2019]\d{3})+(?:\.\d*)?"),
    ",": re.compile(r"[1-9]\d{0,2}(?:[.\s'\u2019]\d{3})+(?:,\d*)?"),
}


def decimal_mark(cells: Iterable[object], delimiter: str) -> str | None:
    """Return the mark that most of the cells use, or None if they leave it open."""
    texts = [cell.strip() for cell in cells if isinstance(cell, str)]
    marks = []
    for text in texts:
        number = _WITH_DECIMALS.fullmatch(text)
        if number and not _AMBIGUOUS.fullmatch(text):
            marks.append(number["mark"])
    if marks:
        return max(".,", key=marks.count)
    may_use_commas = delimiter == ";" or any("," in text for text in texts)
    return None if may_use_commas else "."


def plain_number(cell: Any, mark: str | None, name: str) -> Any:
    """Respell a number so that `float` reads it. What is not a number is left for the caller."""
    if not isinstance(cell, str) or cell.isdigit():
        return cell
    text = unicodedata.normalize("NFKC", cell).strip()
    if mark == "." and text.replace(".", "", 1).isdigit():
        return text
    if mark is None:
        mark = _mark_of_lone_number(text, name)
    if _GROUPED_THOUSANDS[mark].fullmatch(text):
        text = re.sub(rf"[^\d{mark}]", "", text)
    return text.replace(",", ".") if mark == "," else text


def _mark_of_lone_number(text: str, name: str) -> str:
    if ambiguous := _AMBIGUOUS.fullmatch(text):
        raise DataError(
            f"{name} is {text!r}, and the file does not show whether {ambiguous['separator']!r}"
            " marks decimals or thousands;"
            " save it with commas between columns, decimal points and no thousands separators"
        )
    return decimal_mark([text], delimiter="") or "."


def whole_number(cell: object, mark: str | None, name: str) -> int:
    """Read a cell as a whole number of at least 0. An error calls the cell `name`."""
    if type(cell) is int and cell >= 0:
        return cell
    return Size(name, least=0, most=_LARGEST_WHOLE_NUMBER).encode(plain_number(cell, mark, name))


def positive_time(cell: object, mark: str | None, name: str) -> float:
    """Read a cell as a positive, finite time in any unit. An error calls the cell `name`."""
    number = plain_number(cell, mark, name)
    try:
        time = float(number)
    except (TypeError, ValueError):
        time = math.nan
    if not 0 < time < _LONGEST_TIME:
        raise DataError(f"{name} is {cell!r:.60}; it must be a positive number")
    return time
