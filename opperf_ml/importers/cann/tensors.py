"""The six columns in which Ascend's tools describe a kernel's inputs and outputs.

Each cell lists all the tensors of one side, parted by semicolons, as in "7,64;96,64".
"""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import column_key
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.importers.row_reader import Fields, Skipped

TITLES = (
    "Input Shapes",
    "Input Data Types",
    "Input Formats",
    "Output Shapes",
    "Output Data Types",
    "Output Formats",
)
KEYS = tuple(map(column_key, TITLES))

# A matrix in this format is cut into blocks. Its recorded shape is
# [..., column blocks, row blocks, rows of a block, columns of a block].
NZ = "FRACTAL_NZ"
NZ_BLOCK_ROWS = 16

FLOAT_DTYPES = ("bf16", "fp16", "fp32")

# Two reasons to skip a call.
UNFAMILIAR_LAYOUT = "an unfamiliar tensor layout"
UNSUPPORTED_DTYPES = "mixed or unsupported data types"

# Any other dtype has the same name on both sides, apart from its case.
_OUR_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float": "fp32", "float32": "fp32"}
_THEIR_DTYPES = {"bf16": "DT_BF16", "fp16": "FLOAT16", "fp32": "FLOAT", "": "DT_UNDEFINED"}


class Tensor(NamedTuple):
    """One input or output. A scalar has no dims, and nor has an optional input that is left out."""

    dims: tuple[int, ...] = ()
    dtype: str = ""
    format: str = "ND"

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.dims)


class Call(NamedTuple):
    """The tensors of one call. A tensor's slot gives its meaning, so an absent one keeps its."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]

    def input(self, slot: int) -> Tensor:
        """Return the input in a slot, which is an absent tensor past the last."""
        return self.inputs[slot] if slot < len(self.inputs) else Tensor()

    @property
    def output(self) -> Tensor:
        """The first output, which is the main one."""
        return self.outputs[0]

    def cells(self) -> dict[str, str]:
        """Return the six cells that describe the call, by title."""
        return dict(zip(TITLES, _cells(self.inputs) + _cells(self.outputs), strict=True))


class Converted(NamedTuple):
    """The shape that a call has as one of our ops, and anything that had to be assumed for it."""

    fields: Fields
    assumed: str = ""


class CallCells:
    """Reads a `Call` from each row of a sheet."""

    def __init__(self, sheet: Sheet) -> None:
        self._positions = sheet.positions(KEYS)
        if missing := [title for title in TITLES if column_key(title) not in self._positions]:
            raise DataError(
                f"{sheet.path} has no column {', '.join(missing)},"
                " which a kernel's sizes are read from"
            )

    def __call__(self, row: Row) -> Call:
        cells = [clean(row[position]) for position in self._positions.values()]
        input_shapes, input_dtypes, input_formats, *output_cells = cells
        if not input_shapes and not input_dtypes:
            raise Skipped(
                "no shapes are recorded; a profile needs profiler_level=ProfilerLevel.Level1"
            )
        return Call(_tensors(input_shapes, input_dtypes, input_formats), _tensors(*output_cells))


def clean(cell: object) -> str:
    """Return a cell's text.

    The profiler doubles its quotes, so that a pair survives CSV parsing. It writes N/A for nothing.
    """
    text = "" if cell is None else str(cell).strip().strip('"').strip()
    return "" if text.upper() == "N/A" else text


def whole_numbers(text: str) -> tuple[int, ...]:
    """Read a list such as "7,64", which may be empty."""
    if not text.strip():
        return ()
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise DataError(f"{text!r:.60} is not a list of whole numbers") from None


def _tensors(shapes: str, dtypes: str, formats: str) -> list[Tensor]:
    """Read the tensors of one side from its three cells."""
    tensors = []
    listed = zip_longest(shapes.split(";"), dtypes.split(";"), formats.split(";"), fillvalue="")
    for shape, dtype_text, format_text in listed:
        dtype = dtype_text.strip().lower().removeprefix("dt_")
        format_name = format_text.strip().upper().removeprefix("FORMAT_") or "ND"
        tensors.append(Tensor(whole_numbers(shape), _OUR_DTYPES.get(dtype, dtype), format_name))
    return tensors


def _cells(tensors: Sequence[Tensor]) -> list[str]:
    """Write the tensors of one side as its three cells."""
    shapes = [",".join(map(str, tensor.dims)) for tensor in tensors]
    dtypes = [_THEIR_DTYPES.get(tensor.dtype, tensor.dtype.upper()) for tensor in tensors]
    formats = [tensor.format if tensor.dtype else "NULL" for tensor in tensors]
    return [";".join(shapes), ";".join(dtypes), ";".join(formats)]
