"""One family on one chip, packed and ready to answer."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from opperf_ml.bundle.timing import MEASURED, Timing
from opperf_ml.core.fields import Choice
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family
from opperf_ml.query import entry_points as calls
from opperf_ml.query.answers import Answers
from opperf_ml.query.columns import Columns
from opperf_ml.query.donors import ResolvedModel
from opperf_ml.query.entry_points import ESTIMATE_COLUMNS
from opperf_ml.query.pack import Packing
from opperf_ml.query.records import MOST_FIELDS
from opperf_ml.query.widening import Widening

WHOLE_NUMBERS: Any = frozenset((int, np.int64, np.int32, np.uint32, np.uint64))
_MOST_REMEMBERED = 512


class LoadedFamily:
    def __init__(
        self,
        family: Family,
        hardware: Hardware,
        resolved: Sequence[ResolvedModel],
        timing: str | Timing = MEASURED,
        amounts: Widening | None = None,
    ) -> None:
        self.family, self.hardware, self.resolved = family, hardware, resolved
        self._packing = Packing(family, hardware, resolved, timing, amounts)
        self.address, self.models = self._packing.address, self._packing.models
        self._required = family.required
        self._padding = (0.0,) * (MOST_FIELDS - len(family.fields))
        lead = family.fields[0]
        self._kinds = (
            {name: code for code, name in enumerate(lead.options)}
            if isinstance(lead, Choice)
            else None
        )
        self._tails: dict[
            tuple[Any, ...], tuple[float, ...]
        ] = {}  # Optional fields as given -> their codes.

    def codes(self, shape: Any) -> tuple[Any, ...]:
        """The engine's argument. Sizes are passed unchecked, because the engine checks them faster."""
        options: tuple[Any, ...]
        try:
            if shape.__class__ is tuple:
                sizes, options = shape, ()
            elif shape.__class__ is dict:
                sizes = tuple([shape[name] for name in self._required])
                options = tuple([each for each in shape.items() if each[0] not in self._required])
            else:
                return self.checked_codes(shape)
            if self._kinds:
                sizes = (self._kinds[sizes[0]], *sizes[1:])
            for size in sizes:
                if size.__class__ not in WHOLE_NUMBERS:
                    return self.checked_codes(shape)
            codes = sizes + (self._tails.get(options) or self._remember(options, shape))
        except (KeyError, IndexError, TypeError):
            codes = ()
        return codes if len(codes) == MOST_FIELDS else self.checked_codes(shape)

    def checked_codes(self, shape: Any) -> tuple[float, ...]:
        return (*self.family.as_record(self.family.shape(shape, self.hardware)), *self._padding)

    def _remember(self, options: tuple[Any, ...], shape: Any) -> tuple[float, ...]:
        if len(self._tails) >= _MOST_REMEMBERED:
            self._tails.clear()
        tail = self._tails[options] = self.checked_codes(shape)[len(self._required) :]
        return tail

    def answers(self, codes: np.ndarray, quantile: float = 0.0) -> Answers:
        """Answer for rows of codes, [shapes, fields], that are known to be valid."""
        return Answers.from_table(self.estimate_codes(codes, quantile))

    def answer_columns(self, shapes: Any, quantile: float = 0.0, threads: int = 1) -> Answers:
        """Answer for a DataFrame or a dict of columns. A bad row raises `ShapeError`."""
        return Answers.from_table(self.estimate_columns(shapes, quantile, threads))

    # TEMPORARY ALIAS: `answers` replaces it.
    def estimate_codes(self, codes: np.ndarray, quantile: float = 0.0) -> np.ndarray:
        """[rows, ESTIMATE_COLUMNS] for rows that are known to be valid."""
        out = np.full((len(codes), ESTIMATE_COLUMNS), np.nan)
        calls.estimate_rows()(self.address, quantile, np.array(codes, np.float64, order="C"), out)
        return out

    # TEMPORARY ALIAS: `answer_columns` replaces it.
    def estimate_columns(self, given: Any, quantile: float, threads: int) -> np.ndarray:
        columns = Columns(self.family, self.hardware, given)
        out = np.empty((columns.rows, ESTIMATE_COLUMNS))

        def fill(rows: slice) -> int:
            return calls.estimate_rows()(self.address, quantile, columns.codes(rows), out[rows])

        _fill_chunks(columns, fill, threads)
        return out

    def predict_columns(self, given: Any, threads: int) -> tuple[np.ndarray, int]:
        """The times, and the least trusted source among their regimes."""
        columns = Columns(self.family, self.hardware, given)
        out, sources = np.empty(columns.rows), {0}

        def fill(rows: slice) -> int:
            invalid, source = calls.predict_rows()(self.address, columns.codes(rows), out[rows])
            sources.add(int(source))
            return invalid

        _fill_chunks(columns, fill, threads)
        return out, max(sources)


def _fill_chunks(columns: Columns, fill: Callable[[slice], int], threads: int) -> None:
    def fill_or_refuse(rows: slice) -> None:
        if (invalid := fill(rows)) >= 0:
            raise columns.refusal(rows.start + invalid)

    if threads == 1:
        for rows in columns.chunks():
            fill_or_refuse(rows)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill_or_refuse, columns.chunks()))
