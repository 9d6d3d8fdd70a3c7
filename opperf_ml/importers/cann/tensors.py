"""The six columns in which Ascend's tools describe a kernel's inputs and outputs."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import column_key
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.importers.tally import Skipped

TITLES = (
    "Input Shapes",
    "Input Data Types",
    "Input Formats",
    "Output Shapes",
    "Output Data Types",
    "Output Formats",
)
KEYS = tuple(map(column_key, TITLES))

_SPELLED = {"bf16": "DT_BF16", "fp16": "FLOAT16", "fp32": "FLOAT"}
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float": "fp32", "float32": "fp32"}


class Tensor(NamedTuple):
    dims: tuple[int, ...] = ()  # Empty for a scalar, and for an optional input that was left out.
    dtype: str = ""
    format: str = "ND"

    @property
    def size(self) -> int:
        return math.prod(self.dims)


class Call(NamedTuple):
    """Position carries meaning, so absent tensors keep their slots."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]

    def input(self, slot: int) -> Tensor:
        return self.inputs[slot] if slot < len(self.inputs) else Tensor()

    def cells(self) -> dict[str, str]:
        return dict(zip(TITLES, (*_cells(self.inputs), *_cells(self.outputs)), strict=True))


class CallCells:
    """Reads a `Call` from a row."""

    def __init__(self, sheet: Sheet) -> None:
        self.positions = sheet.positions(KEYS)
        if missing := [
            title for title, key in zip(TITLES, KEYS, strict=True) if key not in self.positions
        ]:
            raise DataError(
                f"{sheet.path} has no column {', '.join(missing)}, which a kernel's sizes are read from"
            )

    def __call__(self, row: Row) -> Call:
        cells = [clean(row[position]) for position in self.positions.values()]
        if not cells[0] and not cells[1]:
            raise Skipped(
                "no shapes are recorded; a profile needs profiler_level=ProfilerLevel.Level1"
            )
        return Call(_tensors(*cells[:3]), _tensors(*cells[3:]))


def clean(cell: Any) -> str:
    """The profiler doubles its quotes, so that a pair survives CSV parsing, and writes N/A for nothing."""
    text = "" if cell is None else str(cell).strip().strip('"').strip()
    return "" if text.upper() == "N/A" else text


def whole_numbers(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(","))) if text.strip() else ()
    except ValueError:
        raise DataError(f"{text!r:.60} is not a list of whole numbers") from None


def _tensors(shapes: str, dtypes: str, formats: str) -> list[Tensor]:
    tensors = []
    for shape, dtype, format_ in zip_longest(
        shapes.split(";"), dtypes.split(";"), formats.split(";"), fillvalue=""
    ):
        name = dtype.strip().lower().removeprefix("dt_")
        layout = format_.strip().upper().removeprefix("FORMAT_") or "ND"
        tensors.append(Tensor(whole_numbers(shape), _DTYPES.get(name, name), layout))
    return tensors


def _cells(tensors: Sequence[Tensor]) -> tuple[str, str, str]:
    return (
        ";".join(",".join(map(str, each.dims)) for each in tensors),
        ";".join(
            _SPELLED.get(each.dtype, each.dtype.upper() or "DT_UNDEFINED") for each in tensors
        ),
        ";".join(each.format if each.dtype else "NULL" for each in tensors),
    )
