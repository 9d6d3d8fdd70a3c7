"""Numbers as spreadsheets write them: with a decimal comma, or with grouped thousands."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import Size

_EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_DECIMALS = re.compile(r"(?:[\d\s']+|[\d,]+(?=\.)|[\d.]+(?=,))([.,])\d+(?:[eE][+-]?\d+)?")
_GROUPED = {
    ".": re.compile(r"[1-9]\d{0,2}(?:[,\s'\u2019]\d{3})+(?:\.\d*)?"),
    ",": re.compile(r"[1-9]\d{0,2}(?:[.\s'\u2019]\d{3})+(?:,\d*)?"),
}


def decimal_mark(cells: Iterable[Any], delimiter: str) -> str | None:
    """The mark that a column uses; None if the column leaves open whether 1,234 is about one or about a thousand."""
    texts = [cell.strip() for cell in cells if isinstance(cell, str)]
    marks = [
        found[1]
        for text in texts
        if (found := _DECIMALS.fullmatch(text)) and not _EITHER_WAY.fullmatch(text)
    ]
    if marks:
        return max(".,", key=marks.count)
    return None if delimiter == ";" or any("," in text for text in texts) else "."


def plain_number(cell: Any, mark: str | None, name: str) -> Any:
    """The cell as `float` reads it, if it is a number. Anything else comes back as it is."""
    if not isinstance(cell, str) or cell.isdigit():
        return cell
    text = unicodedata.normalize("NFKC", cell).strip()
    if mark == "." and text.replace(".", "", 1).isdigit():
        return text
    if mark is None:
        if _EITHER_WAY.fullmatch(text):
            raise DataError(
                f"{name} is {text!r}, and the file does not show whether {text[-4]!r} marks decimals or thousands;"
                " save it with commas between columns, decimal points and no thousands separators"
            )
        mark = decimal_mark([text], "") or "."
    if _GROUPED[mark].fullmatch(text):
        text = re.sub(rf"[^\d{mark}]", "", text)
    return text.replace(",", ".") if mark == "," else text


def whole_number(cell: Any, mark: str | None, name: str) -> int:
    if type(cell) is int and cell >= 0:
        return cell
    return Size(name, least=0, most=2**40).encode(plain_number(cell, mark, name))


def positive_time(cell: Any, mark: str | None, name: str) -> float:
    text = plain_number(cell, mark, name)
    try:
        time = float(text)
    except (TypeError, ValueError):
        time = math.nan
    if not 0 < time < 1e15:
        raise DataError(f"{name} is {cell!r:.60}; it must be a positive number")
    return time
