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
from opperf_ml.query.records import MODEL
from opperf_ml.query.widening import Widening

# The types of size that need no check but the kernel's.
WHOLE_NUMBERS: frozenset[object] = frozenset((int, np.int64, np.int32, np.uint32, np.uint64))
_MOST_REMEMBERED_OPTIONS = 8192  # Enough for every variant of a defined op.

_Options = tuple[object, ...]  # A shape's fields after its sizes, as the caller gave them.
_Codes = tuple[float, ...]


class LoadedFamily:
    """An op's models for one chip and one timing.

    Attributes:
        family: The op.
        hardware: The chip.
        resolved: The preferred model of each regime.
        models: Every model that may answer, as `Answers.model_numbers` counts them.
        address: Where compiled code finds the models. It is valid while this object lives.
        default_codes: The codes that follow the sizes of a shape that is just a tuple of sizes. It
            is None until `codes` has met such a shape.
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
        self._optional_codes: dict[_Options, _Codes] = {}
        self.default_codes: _Codes | None = None
        # Some families' first field is no size but a kind, such as "all_reduce".
        self._kind_codes: dict[str, int] = {}
        if isinstance(first_field, Choice):
            self._kind_codes = {kind: code for code, kind in enumerate(first_field.options)}

    def codes(self, shape: Any) -> tuple[tuple[int, ...], _Codes]:
        """Encode a caller's shape quickly, in the two parts that `entry_points.predict_one` takes.

        Whole sizes pass unchecked, because the kernel checks them faster, and the other fields are
        looked up. Anything unusual goes to `checked_codes`.
        """
        try:
            if shape.__class__ is dict:
                others = shape.copy()
                sizes = tuple(map(others.pop, self._leading))
                options = tuple(others.items())
            elif shape.__class__ is tuple:
                sizes = shape[: len(self._leading)]
                options = shape[len(self._leading) :]
            else:
                return (), self.checked_codes(shape)
            if self._kind_codes:
                sizes = (self._kind_codes[sizes[0]], *sizes[1:])
            for size in sizes:
                if size.__class__ is not int:
                    sizes = _as_plain_ints(sizes)
                    break
            return sizes, self._optional_codes.get(options) or self._remember(options, shape)
        except (KeyError, IndexError, TypeError):
            pass  # Out here, an error about the shape does not come with this one's traceback.
        return (), self.checked_codes(shape)

    def checked_codes(self, shape: GivenShape) -> _Codes:
        """Encode a caller's shape. A bad one raises `ShapeError`."""
        return tuple(self.family.as_record(self.family.shape(shape, self.hardware)))

    def _remember(self, options: _Options, shape: GivenShape) -> _Codes:
        """Encode the fields after the sizes, and keep that for the next such shape."""
        if len(self._optional_codes) >= _MOST_REMEMBERED_OPTIONS:
            self._optional_codes.clear()
        codes = self.checked_codes(shape)[len(self._leading) :]
        self._optional_codes[options] = codes
        if not (options or self._kind_codes):
            self.default_codes = codes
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


def _as_plain_ints(sizes: tuple[Any, ...]) -> tuple[int, ...]:
    if not WHOLE_NUMBERS.issuperset(map(type, sizes)):
        raise TypeError("a size is of a type that has to be checked")
    return tuple(map(int, sizes))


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
