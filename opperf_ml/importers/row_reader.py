"""What a file format must supply for its rows to be imported.

To add a format, write a module with a `RowReader`, the `COLUMNS` that mark its header, and a
`reader_for(sheet)` that returns None for the files of other tools. Then list it in `detect`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from opperf_ml.data.tables.sheet import Row

# Marks the rows that we export, in every format.
PREDICTED = "predicted by opperf-ml"

# Rows that differ in one of these columns timed different kernels, whatever their shapes.
KERNEL_COLUMNS = (
    "kernel",
    "kernel_source",
    "backend",
    "implementation",
    "attn_dtype",
    "mla_dtype",
    "distribution",
)

# A larger group may span machines, and most formats do not record how many.
_MOST_RANKS_IN_ONE_MACHINE = 8

Fields = dict[str, Any]  # A shape as a file gives it: not yet checked, and without defaults.


class Skipped(Exception):
    """A sound row is not a measurement of one of our ops. The message says why."""


class Failed(Skipped):
    """A row says that a variant of a defined op could not run its shape."""


class Case(NamedTuple):
    """What a row measured, and how.

    Attributes:
        op: The name of the op family.
        fields: The shape, as far as the row gives it.
        method: How it was timed.
        software: The versions of what ran it, by name.
        role: "train" or "holdout".
        assumed: A convention that stood in for something that the file does not record.
        kernel: The kernel's name, if the file tells apart kernels that can run the same shape.
    """

    op: str
    fields: Fields
    method: str
    software: Mapping[str, str] = {}
    role: str = "train"
    assumed: str = ""
    kernel: str = ""


class RowReader(ABC):
    """Reads the rows of one file.

    `case` and `latency_us` raise `Skipped` for a row that is not for us, and `DataError` or
    `ShapeError` for one that is broken.

    Attributes:
        case_cells: Picks out the cells that `case` depends on. A format whose rows repeat a lot
            sets it, so that `case` runs once for each distinct row.
        cores: In a profile, gives the number of cores that a call ran on.
    """

    case_cells: Callable[[Row], Hashable] | None = None
    cores: Callable[[Row], str] | None = None

    @abstractmethod
    def label(self, row: Row) -> str:
        """Return what the report calls the row: its kernel type, or else its op."""

    @abstractmethod
    def case(self, row: Row) -> Case:
        """Return what the row measured."""

    @abstractmethod
    def latency_us(self, row: Row) -> float:
        """Return the time that it took."""

    def ignored_columns(self, op: str) -> Mapping[str, int]:
        """Return the position, by title, of each column that an op's rows leave unread.

        Only a table of the user's own making names any. Another tool's has dozens, all known.
        """
        return {}


def skip_if_predicted(row: Row, source_position: int | None) -> None:
    """Skip a row that `export` wrote, so that a prediction never passes for a measurement."""
    if source_position is not None and PREDICTED in str(row[source_position]).lower():
        raise Skipped(f"{PREDICTED}, not measured")


def skip_if_across_machines(ranks: int) -> None:
    """Skip a collective that may span machines, in a format that does not count them."""
    if ranks > _MOST_RANKS_IN_ONE_MACHINE:
        raise Skipped(
            f"more than {_MOST_RANKS_IN_ONE_MACHINE} ranks,"
            " on a number of machines that is not recorded"
        )
