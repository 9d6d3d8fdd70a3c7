"""A prediction with most of its fields fixed, as `Predictor.bind` makes it.

With one size left free, a call takes the quickest of three ways that can answer it: a table of the
first sizes, compiled code, or the predictor. Only the predictor ever warns or raises.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opperf_ml.core.errors import ShapeError, UnknownKeywordError
from opperf_ml.core.fields import Size
from opperf_ml.ops import Family
from opperf_ml.query import entry_points, records
from opperf_ml.query.checks import notice_unmeasured
from opperf_ml.query.entry_points import ALL_VALID, PREDICTION
from opperf_ml.query.loaded_family import WHOLE_NUMBERS, LoadedFamily

_MOST_TABULATED = 32768
_TABULATING_S = 0.042  # This leaves the last chunk time to finish within the promised 50 ms.
_CHUNK_SIZES = 256
_ASK_THE_PREDICTOR = 0.0  # In place of a time. It is false, and no time is.


class UnknownFieldError(ShapeError, UnknownKeywordError):
    """A keyword that is no field of the op. It is a `TypeError` too, as any misspelt keyword is."""


@dataclass(frozen=True, slots=True)
class _Template:
    """The codes on either side of the free size, with the models that they are meant for."""

    loaded: LoadedFamily
    before: tuple[int, ...]
    after: tuple[float, ...]


class Binding:
    """The state behind a bound function.

    Attributes:
        op: The name of the op.
    """

    def __init__(
        self,
        loaded: LoadedFamily,
        fixed: Mapping[str, object],
        quantile: float | None,
        strict: bool,
        predict: Callable[..., float],
    ) -> None:
        """Bind the fields in `fixed`. `predict` is the predictor's method of that name."""
        _refuse_unknown_fields(loaded.family, fixed)
        self.op = loaded.family.name
        self._family = loaded.family
        self._fixed = self._family.canonical(fixed)
        self._free = tuple(name for name in self._family.required if name not in self._fixed)
        self._quantile = quantile
        self._strict = strict
        self._predict = predict
        self._predict_one = entry_points.predict_one()
        self._table: list[float] = []  # The times, indexed by the free size.
        self._template: _Template | None = None
        self.tabulate(loaded)

    def function(self) -> Callable[..., float]:
        """Make the bound function. A closure is several times quicker to call than an object."""

        def bound(size: Any = None, /, *sizes: object, **named: object) -> float:
            if size.__class__ in WHOLE_NUMBERS and not (sizes or named):
                table = self._table  # Read once, because a reload may replace it.
                time_us = table[size] if 0 < size < len(table) else self._compute(size)
                return time_us or self._ask_predictor((size,), named)
            return self._ask_predictor(sizes if size is None else (size, *sizes), named)

        return bound

    def tabulate(self, loaded: LoadedFamily) -> None:
        """Take up these models, and fill the table for as many sizes as time allows."""
        deadline = time.perf_counter() + _TABULATING_S
        column = self._free_size_column()
        if column is None or loaded.family is not self._family:  # It may have been defined anew.
            self._template = None
            self._table = []
            return
        defaults = self._family.defaults(self._fixed, loaded.hardware)
        record = self._family.as_record({**defaults, **self._fixed, self._free[0]: 1})
        self._template = _Template(loaded, tuple(map(int, record[:column])), record[column + 1 :])

        codes = np.tile(record, (_CHUNK_SIZES, 1))
        table = [_ASK_THE_PREDICTOR]  # For a size of 0.
        while len(table) <= _MOST_TABULATED and time.perf_counter() < deadline:
            sizes = range(len(table), len(table) + _CHUNK_SIZES)
            codes[:, column] = np.arange(sizes.start, sizes.stop)
            table += self._compute_batch(loaded, codes) or [self._compute(size) for size in sizes]
        self._table = table

    def _free_size_column(self) -> int | None:
        """Return the place of the free field, if there is just one and it is a size."""
        if len(self._free) != 1:
            return None
        column = self._family.names.index(self._free[0])
        return column if isinstance(self._family.fields[column], Size) else None

    def _compute_batch(self, loaded: LoadedFamily, codes: np.ndarray) -> list[float] | None:
        """Return the times of all these rows at once, or None if they must go one by one."""
        if self._quantile:
            return None
        times_us = np.empty(len(codes))
        first_invalid, source = entry_points.predict_rows()(loaded.address, codes, times_us)
        if first_invalid != ALL_VALID or (self._strict and source >= records.TRANSFERRED):
            return None

        def find_regime() -> str:
            return loaded.least_trusted_regime(loaded.answers(codes))

        notice_unmeasured(loaded, int(source), self._strict, find_regime)
        return times_us.tolist()

    def _compute(self, size: int) -> float:
        """Return one time from compiled code, unless the shape is invalid or was never measured."""
        template = self._template
        if template is None:
            return _ASK_THE_PREDICTOR
        level = self._quantile or PREDICTION
        sizes = (*template.before, int(size))
        signed_us = self._predict_one(template.loaded.address, level, sizes, template.after)
        return signed_us if signed_us > 0 else _ASK_THE_PREDICTOR

    def _ask_predictor(self, sizes: tuple[object, ...], named: Mapping[str, object]) -> float:
        shape = {**self._fixed, **named}
        shape.update(zip(self._free, sizes, strict=False))
        # A value is lost if there are too many sizes, or if a field is given twice.
        if len(shape) != len(self._fixed) + len(named) + len(sizes):
            raise ShapeError(
                f"this bound {self.op} takes ({', '.join(self._free)}), each once; "
                f"it got {sizes} {named}"
            )
        try:
            return self._predict(self.op, shape, quantile=self._quantile)
        except ShapeError:
            _refuse_unknown_fields(self._family, named)
            raise


def _refuse_unknown_fields(family: Family, keywords: Mapping[str, object]) -> None:
    try:
        family.named(keywords)
    except ShapeError as error:
        raise UnknownFieldError(str(error)) from None
