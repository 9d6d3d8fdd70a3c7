"""One family on one chip, packed and ready to answer. It is the face of the compiled code."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from opperf_ml.bundle.timing import MEASURED, Timing
from opperf_ml.core.fields import Choice, Size
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family
from opperf_ml.ops.family import GivenShape
from opperf_ml.query import entry_points
from opperf_ml.query.answers import Answers
from opperf_ml.query.columns import Columns, GivenColumns
from opperf_ml.query.donors import ResolvedModel
from opperf_ml.query.entry_points import ALL_VALID, ESTIMATE_COLUMNS, PREDICTION
from opperf_ml.query.pack import Packing
from opperf_ml.query.records import MODEL, MOST_FIELDS
from opperf_ml.query.widening import Widening

# The types of size that can go to compiled code as they are.
WHOLE_NUMBERS: frozenset[object] = frozenset((int, np.int64, np.int32, np.uint32, np.uint64))
_MOST_REMEMBERED_OPTIONS = 8192  # Enough for every variant of a defined op.

_Options = tuple[object, ...]  # A shape's fields after its sizes, as the caller gave them.


class LoadedFamily:
    """An op's models for one chip and one timing.

    Attributes:
        family: The op.
        hardware: The chip.
        resolved: The preferred model of each regime.
        models: Every model that may answer, as `Answers.model_numbers` counts them.
        address: Where compiled code finds the models. It is valid while this object lives.
    """

    def __init__(
        self,
        family: Family,
        hardware: Hardware,
        resolved: Sequence[ResolvedModel],
        timing: str | Timing = MEASURED,
        amounts: Widening | None = None,
    ) -> None:
        """Pack the models.

        Args:
            family: The op.
            hardware: The chip.
            resolved: One model for each of the family's regimes, from `donors.resolve`.
            timing: "measured" or "serving". A `Timing` asks for answers as that method would
                measure them.
            amounts: How much each cause widens an interval, in place of the default amounts.
        """
        self.family = family
        self.hardware = hardware
        self.resolved = resolved
        self._packing = Packing(family, hardware, resolved, timing, amounts)
        self.models = self._packing.models
        self.address = self._packing.address

        # The required sizes come first, after any kind. A defined op's variants follow them.
        first_field, *others = family.fields
        sizes = [field.name for field in others if field.required and isinstance(field, Size)]
        self._leading = (first_field.name, *sizes)
        self._tuple_of_sizes = tuple if self._leading == family.required else None
        self._padding = (0.0,) * (MOST_FIELDS - len(family.fields))
        self._optional_codes: dict[_Options, tuple[float, ...]] = {}
        # Some families' first field is no size but a kind, such as "all_reduce".
        self._kind_codes: dict[str, int] = {}
        if isinstance(first_field, Choice):
            self._kind_codes = {kind: code for code, kind in enumerate(first_field.options)}

    def codes(self, shape: Any) -> tuple[float, ...]:
        """Encode a caller's shape quickly, for `entry_points.predict_one`.

        This runs for every prediction. Whole sizes pass unchecked, because the kernel checks them
        faster, and the other fields are looked up. Anything unusual goes to `checked_codes`.
        """
        options: _Options
        try:
            if shape.__class__ is self._tuple_of_sizes:
                sizes = shape
                options = ()
            elif shape.__class__ is dict:
                sizes = tuple([shape[name] for name in self._leading])
                options = tuple([item for item in shape.items() if item[0] not in self._leading])
            elif shape.__class__ is tuple:
                sizes = shape[: len(self._leading)]
                options = shape[len(self._leading) :]
            else:
                return self.checked_codes(shape)
            if self._kind_codes:
                sizes = (self._kind_codes[sizes[0]], *sizes[1:])
            for size in sizes:
                if size.__class__ not in WHOLE_NUMBERS:
                    return self.checked_codes(shape)
            codes = sizes + (self._optional_codes.get(options) or self._remember(options, shape))
        except (KeyError, IndexError, TypeError):
            codes = ()
        return codes if len(codes) == MOST_FIELDS else self.checked_codes(shape)

    def checked_codes(self, shape: GivenShape) -> tuple[float, ...]:
        """Encode a caller's shape, padded to MOST_FIELDS. A bad one raises `ShapeError`."""
        record = self.family.as_record(self.family.shape(shape, self.hardware))
        return (*record, *self._padding)

    def _remember(self, options: _Options, shape: GivenShape) -> tuple[float, ...]:
        """Encode the fields after the sizes, and keep that for the next such shape."""
        if len(self._optional_codes) >= _MOST_REMEMBERED_OPTIONS:
            self._optional_codes.clear()
        codes = self.checked_codes(shape)[len(self._leading) :]
        self._optional_codes[options] = codes
        return codes

    def answer_shape(self, shape: GivenShape) -> Answers:
        """Answer for one shape as a caller gives it. A bad one raises `ShapeError`."""
        return self.answers(np.array([self.checked_codes(shape)]))

    def answers(self, codes: np.ndarray, quantile: float = PREDICTION) -> Answers:
        """Answer for rows of codes, [shapes, fields], that are known to be valid."""
        table = np.full((len(codes), ESTIMATE_COLUMNS), np.nan)
        contiguous = np.array(codes, np.float64, order="C")
        entry_points.estimate_rows()(self.address, quantile, contiguous, table)
        return Answers.from_table(table)

    def least_trusted_regime(self, answers: Answers) -> str:
        """Name the regime of the answer whose source is trusted least."""
        return self._packing.regimes[answers.model_numbers[answers.source_codes.argmax()]]

    def answer_columns(
        self, shapes: GivenColumns, quantile: float = PREDICTION, threads: int = 1
    ) -> Answers:
        """Answer for a DataFrame or a dict of columns. A bad row raises `ShapeError`."""
        columns = Columns(self.family, self.hardware, shapes)
        table = np.empty((columns.row_count, ESTIMATE_COLUMNS))
        estimate_rows = entry_points.estimate_rows()

        def fill(rows: slice) -> int:
            return estimate_rows(self.address, quantile, columns.codes(rows), table[rows])

        _fill_chunks(columns, fill, threads)
        return Answers.from_table(table)

    def predict_columns(self, shapes: GivenColumns, threads: int) -> tuple[np.ndarray, int]:
        """Return the times alone, which is quicker, and their regimes' least trusted source."""
        columns = Columns(self.family, self.hardware, shapes)
        times_us = np.empty(columns.row_count)
        source_codes = {MODEL}
        predict_rows = entry_points.predict_rows()

        def fill(rows: slice) -> int:
            first_invalid, source = predict_rows(self.address, columns.codes(rows), times_us[rows])
            source_codes.add(int(source))
            return first_invalid

        _fill_chunks(columns, fill, threads)
        return times_us, max(source_codes)


def _fill_chunks(columns: Columns, fill: Callable[[slice], int], threads: int) -> None:
    """Call `fill` on each chunk of rows, and raise for the first invalid row that it returns."""

    def fill_or_refuse(rows: slice) -> None:
        first_invalid = fill(rows)
        if first_invalid != ALL_VALID:
            raise columns.refusal(rows.start + first_invalid)

    if threads == 1:
        for rows in columns.chunks():
            fill_or_refuse(rows)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill_or_refuse, columns.chunks()))
