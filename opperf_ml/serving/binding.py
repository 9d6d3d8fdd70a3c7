"""A prediction with most of its fields fixed."""

import math
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from opperf_ml.errors import ShapeError
from opperf_ml.fields import Size
from opperf_ml.serving import calls, layout
from opperf_ml.serving.served import ServedFamily

if TYPE_CHECKING:
    from opperf_ml.predict import Predictor

_MOST_TABULATED = 32768
_TABULATING_S = 0.04
_CHUNK = 512


class Binding:
    """Holds the answers for the first values of its one free size, and asks the predictor for anything else."""

    def __init__(
        self, predictor: "Predictor", served: ServedFamily, fixed: Mapping[str, Any], quantile: float | None
    ) -> None:
        family = served.family
        self._predictor, self.op, self._quantile = predictor, family.name, quantile
        self._chosen = family.canonical(fixed)
        self._free = tuple(name for name in family.required if name not in self._chosen)
        self.table: list[float] = []  # Indexed by the free size. 0 marks a value to ask the predictor about.
        self.tabulate(served)

    def function(self) -> Callable[..., float]:
        """A closure, because calling one is several times quicker than calling an object."""

        def bound(size: Any = None, /, *sizes: Any, **named: Any) -> float:
            table = self.table
            if size.__class__ is int and 0 < size < len(table) and not (sizes or named):
                return table[size] or self._ask((size,), named)
            return self._ask((size, *sizes) if size is not None else sizes, named)

        return bound

    def tabulate(self, served: ServedFamily) -> None:
        deadline, family = time.perf_counter() + _TABULATING_S, served.family
        table = [0.0]
        if len(self._free) == 1 and isinstance(family.fields[column := family.names.index(self._free[0])], Size):
            chosen = self._chosen
            template = family.as_record({**family.defaults(chosen, served.hardware), **chosen, self._free[0]: 1})
            codes = np.tile(template, (_CHUNK, 1))
            while len(table) <= _MOST_TABULATED and time.perf_counter() < deadline:
                codes[:, column] = np.arange(len(table), len(table) + _CHUNK)
                table += self._answers(served, codes)
        self.table = table

    def _answers(self, served: ServedFamily, codes: np.ndarray) -> list[float]:
        if not self._quantile:
            out = np.empty(len(codes))
            invalid, source = calls.compiled().predict_rows(served.address, codes, out)
            if invalid < 0 and (source < layout.TRANSFERRED or not self._predictor.strict):
                self._predictor._notice(served, int(source))
                return out.tolist()
        padding = (0.0,) * (layout.MOST_FIELDS - codes.shape[1])
        one, quantile = calls.compiled().predict_one, self._quantile or 0.0
        answers = (one(served.address, quantile, (*row, *padding)) for row in codes.tolist())
        return [0.0 if math.isnan(each) or each < 0 else each for each in answers]

    def _ask(self, sizes: tuple[Any, ...], named: Mapping[str, Any]) -> float:
        shape = {**self._chosen, **named}
        shape.update(zip(self._free, sizes, strict=False))
        if len(sizes) > len(self._free) or len(shape) != len(self._chosen) + len(named) + len(sizes):
            raise ShapeError(f"this bound {self.op} takes ({', '.join(self._free)}), each once; it got {sizes} {named}")
        return self._predictor.predict(self.op, shape, quantile=self._quantile)
