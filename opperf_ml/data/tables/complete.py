"""`Family.shape` for long tables, where the same few values come back in every column."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from opperf_ml.core.fields import Shape, Size
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family

_Coded = tuple[Any, float]  # A canonical value, and its code.


class Completer:
    """Checks each distinct cell once, and works out the defaults once for each set of choices."""

    def __init__(self, family: Family, hardware: Hardware) -> None:
        self._family, self._hardware = family, hardware
        self._fields = {each.name: each for each in family.fields}
        self._choices = [each.name for each in family.fields if not isinstance(each, Size)]
        self._coded = lru_cache(maxsize=100_000, typed=True)(self._code)
        self._defaults = lru_cache(maxsize=None)(self._code_defaults)

    def __call__(self, cells: Mapping[str, Any]) -> tuple[Shape, Any]:
        """The complete shape and its record."""
        family = self._family
        try:
            given = {
                name: coded for name, cell in cells.items() if (coded := self._coded(name, cell))
            }
            coded_fields = self._defaults(*map(given.get, self._choices)) | given
            values, codes = zip(*[coded_fields[name] for name in family.names], strict=True)
            record = family.record(*codes)
            if family.broken_rule(record) < 0:
                return dict(zip(family.names, values, strict=True)), record
        except (KeyError, TypeError):
            pass  # A missing field, or a list in a Parquet cell: the family words the error.
        shape = family.shape(cells, self._hardware)
        return shape, family.as_record(shape)

    def _code(self, name: str, cell: Any) -> _Coded | None:
        field = self._fields[name]
        if field.is_absent(cell):
            return None
        code = field.encode(cell)
        return field.decode(code), float(code)

    def _code_defaults(self, *choices: _Coded | None) -> dict[str, Any]:
        chosen = {
            name: coded[0] for name, coded in zip(self._choices, choices, strict=True) if coded
        }
        return {
            name: self._code(name, value)
            for name, value in self._family.defaults(chosen, self._hardware).items()
        }
