"""Turning shapes that are given by column into the rows of codes that compiled code takes."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from opperf_ml.core.errors import ShapeError
from opperf_ml.core.fields import Choice, Field, Size, column_keys, with_index_columns
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family

CHUNK_ROWS = 8192  # This keeps the codes in the cache, and memory flat.
_ABSENT = -np.inf  # The code of a blank, until the field's default takes its place.
_UNREADABLE = np.nan  # The code of a value that the field cannot have. The kernel refuses it.


class DataFrame(Protocol):
    """What is needed of a DataFrame here, since prediction does not import pandas."""

    @property
    def columns(self) -> Any: ...

    def __getitem__(self, title: Any, /) -> Any: ...


# Many shapes: a DataFrame, or by field an array of values or one value for all.
GivenColumns = Mapping[str, Any] | DataFrame


class Columns:
    """A caller's shapes, checked for their layout. A DataFrame's other columns are ignored.

    Attributes:
        row_count: How many shapes there are.
    """

    def __init__(self, family: Family, hardware: Hardware, shapes: GivenColumns) -> None:
        self._family = family
        self._hardware = hardware
        self._columns = _arrays_by_field(family, shapes)
        self._varying = {name: values for name, values in self._columns.items() if values.ndim}
        self.row_count = _common_length(self._varying)

    def chunks(self) -> Iterator[slice]:
        """Split the rows into runs of at most CHUNK_ROWS."""
        for start in range(0, self.row_count, CHUNK_ROWS):
            yield slice(start, min(start + CHUNK_ROWS, self.row_count))

    def codes(self, rows: slice) -> np.ndarray:
        """Encode these rows, as [rows, fields]. A value that cannot be read becomes NaN."""
        if not self._only_required_sizes_vary():
            return self._encode_every_field(rows)
        # This is the usual case, in which the first row gives all the other fields.
        first_row = self._encode_every_field(slice(rows.start, rows.start + 1))
        codes = np.repeat(first_row, rows.stop - rows.start, axis=0)
        for name, values in self._varying.items():
            codes[:, self._family.names.index(name)] = values[rows]
        return codes

    def refusal(self, row: int) -> ShapeError:
        """Make the error that says what is wrong with a row that the kernel refused."""
        shape = {
            name: values[row] if values.ndim else values[()]
            for name, values in self._columns.items()
        }
        try:
            self._family.shape(shape, self._hardware)
        except ShapeError as error:
            return ShapeError(f"row {row}: {error}")
        return ShapeError(f"row {row} is not a valid {self._family.name} shape")

    def _only_required_sizes_vary(self) -> bool:
        return all(
            field.required and isinstance(field, Size) and _is_numeric(self._varying[field.name])
            for field in self._family.fields
            if field.name in self._varying
        )

    def _encode_every_field(self, rows: slice) -> np.ndarray:
        by_field = np.empty((len(self._family.fields), rows.stop - rows.start))
        for index, field in enumerate(self._family.fields):
            values = self._columns.get(field.name)
            if values is None:
                by_field[index] = _ABSENT
            else:
                by_field[index] = _encode(field, values[rows] if values.ndim else values)
        self._fill_in_defaults(by_field)
        return by_field.T.copy()

    def _fill_in_defaults(self, by_field: np.ndarray) -> None:
        """Replace the blanks among the codes, which are [fields, rows].

        Defaults depend on a row's choices: a quantised weight has another layout, for example.
        """
        family = self._family
        for example, is_alike in self._groups_by_choices(by_field):
            choices = {
                field.name: field.decode(code)
                for field, code in zip(family.fields, by_field[:, example], strict=True)
                if isinstance(field, Choice) and code >= 0
            }
            for name, default in family.defaults(choices, self._hardware).items():
                index = family.names.index(name)
                codes = by_field[index]
                codes[is_alike & (codes == _ABSENT)] = family.fields[index].encode(default)

    def _groups_by_choices(self, by_field: np.ndarray) -> Iterator[tuple[int, np.ndarray | bool]]:
        """For each set of rows that make the same choices, yield one of them and a mask of all."""
        varying = [
            index
            for index, field in enumerate(self._family.fields)
            if isinstance(field, Choice) and field.name in self._varying
        ]
        if not varying:
            yield 0, True
            return
        _, examples = np.unique(by_field[varying], axis=1, return_index=True)
        for example in examples:
            choices = by_field[varying]
            yield example, (choices == choices[:, [example]]).all(axis=0)


def _arrays_by_field(family: Family, shapes: GivenColumns) -> dict[str, np.ndarray]:
    """Make an array of each column. One value for all rows becomes an array with no dimension."""
    if hasattr(shapes, "columns"):
        shapes = _field_columns(family, with_index_columns(shapes))
    if not isinstance(shapes, Mapping):
        raise ShapeError(
            f"shapes is a {type(shapes).__name__}; it must be a dict of columns or a DataFrame"
        )
    arrays = {name: _as_array(values) for name, values in family.named(shapes).items()}
    for name in family.required:
        if name not in arrays:
            raise ShapeError(f"{name} is missing; {family.name} needs {', '.join(family.required)}")
    return arrays


def _field_columns(family: Family, frame: DataFrame) -> dict[str, ArrayLike]:
    """Pick a frame's fields. Titles are matched as in a file, so `Dtype` and `KV heads` count."""
    titles = list(frame.columns)
    columns: dict[str, ArrayLike] = {}
    for title, key in zip(titles, column_keys(map(str, titles), family.names), strict=True):
        if key in columns:
            raise ShapeError(f"shapes has several columns named {key}; keep one")
        if key in family.names:
            columns[key] = frame[title]
    return columns


def _as_array(values: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ShapeError(f"a column must be a flat list of values ({error})") from error


def _common_length(columns: Mapping[str, np.ndarray]) -> int:
    """Return the length that all these columns have. With none, there is a single shape."""
    if not columns:
        return 1
    dimensions = {name: values.shape for name, values in columns.items()}
    first = next(iter(columns.values()))
    if first.ndim > 1 or len(set(dimensions.values())) > 1:
        raise ShapeError(
            f"the columns have shapes {dimensions}; "
            "they must be flat and equally long, or single values"
        )
    return len(first)


def _is_numeric(values: np.ndarray) -> bool:
    return values.dtype.kind in "iuf"  # Integers, unsigned ones and floats, but not booleans.


def _encode(field: Field, values: np.ndarray) -> ArrayLike:
    """Encode one column. Numeric sizes are their own codes, and the kernel checks them."""
    if isinstance(field, Size) and _is_numeric(values):
        if field.required or values.dtype.kind != "f":
            return values
        # NaN is a blank. A caller's own -inf must stay invalid, and not pass for _ABSENT.
        return np.where(np.isnan(values), _ABSENT, np.maximum(values, -1))
    cells = values.reshape(-1).tolist()
    try:
        code_of = {cell: _encode_cell(field, cell) for cell in set(cells)}
    except TypeError:  # A cell, such as a list, cannot be hashed.
        return _UNREADABLE
    return [code_of[cell] for cell in cells]


def _encode_cell(field: Field, cell: object) -> float:
    try:
        return _ABSENT if field.is_absent(cell) else field.encode(cell)
    except ShapeError:
        return _UNREADABLE
