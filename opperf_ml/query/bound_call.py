"""A prediction with most of its fields fixed."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opperf_ml.core.errors import ShapeError
from opperf_ml.core.fields import Size
from opperf_ml.query import entry_points as calls
from opperf_ml.query import records as layout
from opperf_ml.query.checks import notice_unmeasured
from opperf_ml.query.loaded_family import WHOLE_NUMBERS, LoadedFamily

_MOST_TABULATED = 32768
_TABULATING_S = 0.042
_CHUNK = 256


class Binding:
    """Holds the answers for the first values of its one free size, and asks `predict` for anything else."""

    def __init__(
        self,
        served: LoadedFamily,
        fixed: Mapping[str, Any],
        quantile: float | None,
        strict: bool,
        predict: Callable[..., float],
    ) -> None:
        family = served.family
        self.op, self._quantile, self._strict, self._predict = (
            family.name,
            quantile,
            strict,
            predict,
        )
        self._chosen = family.canonical(fixed)
        self._free = tuple(name for name in family.required if name not in self._chosen)
        self._predict_one = calls.predict_one()
        self.table: list[
            float
        ] = []  # Indexed by the free size. 0 marks a value to ask the predictor about.
        self._direct: tuple[LoadedFamily, tuple[float, ...], tuple[float, ...]] | None = None
        self.tabulate(served)

    def function(self) -> Callable[..., float]:
        """A closure, because calling one is several times quicker than calling an object."""

        def bound(size: Any = None, /, *sizes: Any, **named: Any) -> float:
            table = self.table
            if size.__class__ in WHOLE_NUMBERS and not (sizes or named):
                return (table[size] if 0 < size < len(table) else self._compute(size)) or self._ask(
                    (size,), named
                )
            return self._ask((size, *sizes) if size is not None else sizes, named)

        return bound

    def tabulate(self, served: LoadedFamily) -> None:
        deadline, family = time.perf_counter() + _TABULATING_S, served.family
        table = [0.0]
        if len(self._free) == 1 and isinstance(
            family.fields[column := family.names.index(self._free[0])], Size
        ):
            chosen = self._chosen
            template = family.as_record(
                {**family.defaults(chosen, served.hardware), **chosen, self._free[0]: 1}
            )
            padding = (0.0,) * (layout.MOST_FIELDS - len(template))
            self._direct = served, template[:column], template[column + 1 :] + padding
            codes = np.tile(template, (_CHUNK, 1))
            while len(table) <= _MOST_TABULATED and time.perf_counter() < deadline:
                codes[:, column] = np.arange(len(table), len(table) + _CHUNK)
                table += self._answers(served, codes, range(len(table), len(table) + _CHUNK))
        self.table = table

    def _answers(self, served: LoadedFamily, codes: np.ndarray, sizes: range) -> list[float]:
        if not self._quantile:
            out = np.empty(len(codes))
            invalid, source = calls.predict_rows()(served.address, codes, out)
            if invalid < 0 and (source < layout.TRANSFERRED or not self._strict):
                notice_unmeasured(self.op, served.hardware.name, int(source), self._strict)
                return out.tolist()
        return [self._compute(size) for size in sizes]

    def _compute(self, size: int) -> float:
        """0 where the predictor has something to say: an invalid shape, or an answer that was never measured."""
        if not self._direct or not 0 < size < 2**53:
            return 0.0
        served, before, after = self._direct
        time_us = self._predict_one(served.address, self._quantile or 0.0, (*before, size, *after))
        return time_us if time_us > 0 else 0.0

    def _ask(self, sizes: tuple[Any, ...], named: Mapping[str, Any]) -> float:
        shape = {**self._chosen, **named}
        shape.update(zip(self._free, sizes, strict=False))
        if len(sizes) > len(self._free) or len(shape) != len(self._chosen) + len(named) + len(
            sizes
        ):
            raise ShapeError(
                f"this bound {self.op} takes ({', '.join(self._free)}), each once; it got {sizes} {named}"
            )
        return self._predict(self.op, shape, quantile=self._quantile)
