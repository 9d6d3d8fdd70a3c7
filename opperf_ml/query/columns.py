"""Shapes given by column, turned into the engine's rows of codes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opperf_ml.core.errors import ShapeError
from opperf_ml.core.fields import Choice, Field, Size, column_keys, with_index_columns
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family

CHUNK_ROWS = 8192  # Keeps the codes in the cache, and memory flat.
_ABSENT = -np.inf


class Columns:
    """A mapping of arrays and scalars, or a DataFrame. A DataFrame's other columns are ignored."""

    def __init__(self, family: Family, hardware: Hardware, given: Any) -> None:
        self._family, self._hardware = family, hardware
        if hasattr(given, "columns"):
            given = _field_columns(family, with_index_columns(given))
        if not isinstance(given, Mapping):
            raise ShapeError(
                f"shapes is a {type(given).__name__}; it must be a dict of columns or a DataFrame"
            )
        self._columns = {name: _as_array(values) for name, values in family.named(given).items()}
        for name in family.required:
            if name not in self._columns:
                raise ShapeError(
                    f"{name} is missing; {family.name} needs {', '.join(family.required)}"
                )
        lengths = {name: values.shape for name, values in self._columns.items() if values.ndim}
        if len(set(lengths.values())) > 1 or any(len(shape) > 1 for shape in lengths.values()):
            raise ShapeError(
                f"the columns have shapes {lengths}; they must be flat and equally long, or single values"
            )
        self.rows = next(iter(lengths.values()), (1,))[0]

    def chunks(self) -> Iterator[slice]:
        return (
            slice(start, min(start + CHUNK_ROWS, self.rows))
            for start in range(0, self.rows, CHUNK_ROWS)
        )

    def codes(self, rows: slice) -> np.ndarray:
        """[rows, fields]. A value that cannot be read becomes NaN, which the engine refuses."""
        family = self._family
        arrays = {name: values[rows] for name, values in self._columns.items() if values.ndim}
        sizes = {each.name for each in family.fields if each.required and isinstance(each, Size)}
        if not all(name in sizes and values.dtype.kind in "iuf" for name, values in arrays.items()):
            return self._any_codes(rows)
        # Usually only required sizes vary, and the first row gives all the rest.
        codes = np.repeat(
            self._any_codes(slice(rows.start, rows.start + 1)), rows.stop - rows.start, axis=0
        )
        for name, values in arrays.items():
            codes[:, family.names.index(name)] = values
        return codes

    def _any_codes(self, rows: slice) -> np.ndarray:
        family = self._family
        codes = np.empty((len(family.fields), rows.stop - rows.start))
        for index, each in enumerate(family.fields):
            values = self._columns.get(each.name)
            codes[index] = (
                _ABSENT
                if values is None
                else _encode(each, values[rows] if values.ndim else values)
            )
        choices = [index for index, each in enumerate(family.fields) if isinstance(each, Choice)]
        varying = [index for index in choices if np.ndim(self._columns.get(family.names[index], 0))]
        groups = np.unique(codes[varying], axis=1, return_index=True)[1] if varying else [0]
        for (
            first
        ) in groups:  # Defaults depend on the choices: a quantised weight has another layout.
            alike = (codes[varying] == codes[varying, first, None]).all(axis=0) if varying else True
            known = (index for index in choices if codes[index, first] >= 0)
            chosen = {
                family.names[index]: family.fields[index].decode(codes[index, first])
                for index in known
            }
            for name, default in family.defaults(chosen, self._hardware).items():
                column = codes[index := family.names.index(name)]
                column[alike & (column == _ABSENT)] = family.fields[index].encode(default)
        return codes.T.copy()

    def refusal(self, row: int) -> ShapeError:
        try:
            self._family.shape(
                {name: v[row] if v.ndim else v[()] for name, v in self._columns.items()},
                self._hardware,
            )
        except ShapeError as error:
            return ShapeError(f"row {row}: {error}")
        return ShapeError(f"row {row} is not a valid {self._family.name} shape")


def _field_columns(family: Family, frame: Any) -> dict[str, Any]:
    """Titles are matched as in a file, so `Dtype` and `KV heads` are fields."""
    titles, columns = list(frame.columns), {}
    for title, key in zip(titles, column_keys(map(str, titles), family.names), strict=True):
        if key in columns:
            raise ShapeError(f"shapes has several columns named {key}; keep one")
        if key in family.names:
            columns[key] = frame[title]
    return columns


def _as_array(values: Any) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ShapeError(f"a column must be a flat list of values ({error})") from error


def _encode(field: Field, values: np.ndarray) -> Any:
    if isinstance(field, Size) and values.dtype.kind in "iuf":
        may_be_blank = values.dtype.kind == "f" and not field.required
        return (
            np.where(np.isnan(values), _ABSENT, np.maximum(values, -1)) if may_be_blank else values
        )
    cells = values.reshape(-1).tolist()
    try:
        known = {cell: _encode_cell(field, cell) for cell in set(cells)}
    except TypeError:
        return np.nan
    return [known[cell] for cell in cells]


def _encode_cell(field: Field, cell: Any) -> float:
    try:
        return _ABSENT if field.is_absent(cell) else field.encode(cell)
    except ShapeError:
        return np.nan
