"""A quick `Family.shape` for long tables, where the same few values come back in every column."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from opperf_ml.core.fields import Shape, Size
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family

_REMEMBERED_CELLS = 100_000


class _Coded(NamedTuple):
    """A field's canonical value, and the number that stands for it in a record."""

    value: Any
    code: float


class Completer:
    """Turns the cells of a row into a complete shape.

    It checks each distinct cell once, and works out the defaults once for each set of choices. The
    choices are the fields that are not sizes, such as the dtype.
    """

    def __init__(self, family: Family, hardware: Hardware) -> None:
        self._family = family
        self._hardware = hardware
        self._fields = {field.name: field for field in family.fields}
        self._choice_names = [field.name for field in family.fields if not isinstance(field, Size)]
        # Typed, because True equals 1 and yet is not a size.
        self._cached_cell = lru_cache(maxsize=_REMEMBERED_CELLS, typed=True)(self._coded_cell)
        self._cached_defaults = lru_cache(maxsize=None)(self._coded_defaults)

    def __call__(self, cells: Mapping[str, Any]) -> tuple[Shape, tuple[float, ...]]:
        """Return the complete shape, and the same shape as the family's record."""
        family = self._family
        try:
            fields = self._coded_fields(cells)
            values, codes = zip(*[fields[name] for name in family.names], strict=True)
            record = family.record(*codes)
            if family.broken_rule(record) < 0:
                return dict(zip(family.names, values, strict=True)), record
        except (KeyError, TypeError):
            pass  # A field is missing, or a Parquet cell holds a list.
        # Something is wrong with the row, and the family words the error.
        shape = family.shape(cells, self._hardware)
        return shape, family.as_record(shape)

    def _coded_fields(self, cells: Mapping[str, Any]) -> dict[str, Any]:
        stated = {}
        for name, cell in cells.items():
            coded = self._cached_cell(name, cell)
            if coded is not None:
                stated[name] = coded
        return self._cached_defaults(*map(stated.get, self._choice_names)) | stated

    def _coded_cell(self, name: str, cell: Any) -> _Coded | None:
        """Check one cell. An empty one gives None."""
        field = self._fields[name]
        if field.is_absent(cell):
            return None
        code = field.encode(cell)
        return _Coded(field.decode(code), float(code))

    def _coded_defaults(self, *choices: _Coded | None) -> dict[str, _Coded | None]:
        chosen = {
            name: choice.value
            for name, choice in zip(self._choice_names, choices, strict=True)
            if choice is not None
        }
        defaults = self._family.defaults(chosen, self._hardware)
        return {name: self._coded_cell(name, value) for name, value in defaults.items()}
