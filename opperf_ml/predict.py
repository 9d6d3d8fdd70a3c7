"""Predicting the time of one op on one chip: `Predictor`, and `predict` and `estimate`."""

import logging
import math
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opperf_ml.bundle.timing import MEASURED, TIMINGS
from opperf_ml.core import arguments
from opperf_ml.core.errors import BundleError, UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.hardware import Hardware
from opperf_ml.ops import FAMILIES, op_name
from opperf_ml.ops.family import GivenShape
from opperf_ml.query import checks, entry_points
from opperf_ml.query.bound_call import Binding
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.checks import checked_quantile, notice_answers, notice_unmeasured
from opperf_ml.query.columns import GivenColumns
from opperf_ml.query.entry_points import PREDICTION
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.records import SOURCES
from opperf_ml.query.variants import rank_variants

log = logging.getLogger(__name__)

_binding_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child must inherit neither a held lock nor half-refreshed bindings.
    os.register_at_fork(
        before=_binding_lock.acquire,
        after_in_parent=_binding_lock.release,
        after_in_child=_binding_lock.release,
    )


@dataclass(frozen=True)
class Estimate:
    """The prediction for one shape, with how sure it is.

    Attributes:
        predicted_us: The predicted time, in microseconds.
        low_us: The lower end of its 90% interval.
        high_us: The upper end of its 90% interval.
        source: What stands behind it. "model" means that like shapes were measured on this chip.
            "extrapolated" means that the op was, but not at this size, dtype or layout.
            "transferred" means that the model is a related chip's, or a like kernel's.
            "analytical" means that nothing was measured, and it comes from the chip's profile.
    """

    predicted_us: float
    low_us: float
    high_us: float
    source: str


@dataclass(frozen=True)
class Estimates:
    """The fields of `Estimate` as arrays, with one entry for each shape.

    Attributes:
        predicted_us: The predicted times, in microseconds.
        low_us: The lower ends of their 90% intervals.
        high_us: The upper ends of their 90% intervals.
        source: For each, "model", "extrapolated", "transferred" or "analytical".
    """

    predicted_us: NDArray[np.float64]
    low_us: NDArray[np.float64]
    high_us: NDArray[np.float64]
    source: NDArray[np.object_]


@dataclass(frozen=True)
class RankedVariant:
    """One variant of an op that you defined, with the fields of its `Estimate` at one shape.

    Attributes:
        variant: Its value for each name under `[variants]`.
        predicted_us: The predicted time, in microseconds.
        low_us: The lower end of its 90% interval.
        high_us: The upper end of its 90% interval.
        source: "model", "extrapolated", "transferred" or "analytical".
    """

    variant: dict[str, Any]
    predicted_us: float
    low_us: float
    high_us: float
    source: str


class Predictor:
    """The time of any op on one chip.

    Making one loads every op's model and does all the compiling, so that no call stalls later. Any
    thread may then call it. An op whose model cannot be read is logged, and raises `BundleError`
    when it is asked about.

    Args:
        hardware: A chip's name, or the path of its profile. By default it is OPPERF_ML_HARDWARE,
            or else the one accelerator that is trained in the home, or else "ascend-910b2".
        home: The folder with your own models, which win over the shipped ones. By default it is
            OPPERF_ML_HOME, or else the user's data folder.
        strict: Whether an answer that is transferred or analytical raises `UnmeasuredError`.
            Otherwise the calls that return a bare time warn of that, once for each op and chip.
        timing: "measured" for the time that the benchmark behind the model would show, or
            "serving" for the time inside a running model, where weights come from memory and the
            host's launch cost is hidden.

    Raises:
        HardwareError: The chip is unknown, or none is named and the home has several.
        UsageError: `timing` is neither of the two.

    Example:
        >>> from opperf_ml import Predictor
        >>> predictor = Predictor("ascend-910b2")
        >>> one_token_us = predictor.predict("gemm", (1, 4096, 7168))
        >>> 0 < one_token_us < predictor.predict("gemm", (4096, 4096, 7168))
        True
    """

    def __init__(
        self,
        hardware: PathOrName | None = None,
        *,
        home: PathOrName | None = None,
        strict: bool = False,
        timing: str = MEASURED,
    ) -> None:
        self._home = Home.find(home)
        self._strict = strict
        self._timing = arguments.one_of("timing", timing, TIMINGS)
        catalogue = Catalogue(self._home)
        self._profile = catalogue.hardware(hardware)
        # A reload reads the profile again, but must not choose another default chip.
        self._name_or_path = hardware or self._profile.name
        self._bindings: weakref.WeakSet[Binding] = weakref.WeakSet()
        self._loaded: dict[str, LoadedFamily] = {}
        self._unreadable: dict[str, BundleError] = {}
        self._start(catalogue)

    def _start(self, catalogue: Catalogue) -> None:
        entry_points.prepare(list(FAMILIES))
        self._predict_one = entry_points.predict_one()
        self._loaded, self._unreadable = _load_all(catalogue, self._profile, self._timing)
        for error in self._unreadable.values():
            log.warning("warning: %s", error)

    @property
    def hardware(self) -> str:
        """The chip's canonical name, such as "ascend-910b2"."""
        return self._profile.name

    @property
    def strict(self) -> bool:
        """Whether an answer that is transferred or analytical raises `UnmeasuredError`."""
        return self._strict

    @property
    def timing(self) -> str:
        """Which time is predicted: "measured" or "serving"."""
        return self._timing

    def predict(self, op: str, shape: GivenShape, *, quantile: float | None = None) -> float:
        """Predict the time of one shape.

        Args:
            op: The op's name, such as "gemm" or "attention".
            shape: A tuple of the op's required fields in order, a dict of fields, or the name of a
                preset shape.
            quantile: A probability above 0 and below 1, to get the time that a measurement stays
                under that often. 0.05 and 0.95 give the ends of `estimate`'s interval.

        Returns:
            The time in microseconds, which is positive and finite.

        Raises:
            ShapeError: The op, a field or a value is not allowed.
            UsageError: The quantile is out of range.
            UnmeasuredError: The predictor is strict, and the answer is transferred or analytical.
            BundleError: The op's model cannot be read.

        Example:
            >>> predictor = Predictor("ascend-910b2")
            >>> time_us = predictor.predict("gemm", (128, 4096, 7168))
            >>> time_us == predictor.predict("gemm", {"m": 128, "n": 4096, "k": 7168})
            True
            >>> time_us < predictor.predict("gemm", (128, 4096, 7168), quantile=0.9)
            True
        """
        # Schedulers call this in their inner loop, so the usual case goes straight to the kernel.
        try:
            loaded = self._loaded[op]
        except (KeyError, TypeError):
            loaded = self._family(op)
        level = PREDICTION if quantile is None else checked_quantile(quantile)
        signed_us = self._predict_one(loaded.address, level, shape, loaded.default_codes)
        if signed_us > 0:
            return signed_us
        if math.isnan(signed_us):  # The shape is more than a tuple of sizes, or is invalid.
            sizes, others = loaded.codes(shape)
            signed_us = self._predict_one(loaded.address, level, sizes, others)
            if signed_us > 0:
                return signed_us

        # The kernel gives NaN for an invalid shape, and negates a time that was never measured.
        has_warned = (loaded.family.name, self._profile.name) in checks.warned
        if math.isnan(signed_us) or self._strict or not has_warned:
            self._refuse_or_warn(loaded, shape)
        return -signed_us

    def _refuse_or_warn(self, loaded: LoadedFamily, shape: GivenShape) -> None:
        """Take the slow path, which names an invalid field or an unmeasured answer's source."""
        notice_answers(loaded, loaded.answer_shape(shape), self._strict)

    def estimate(self, op: str, shape: GivenShape) -> Estimate:
        """Predict the time of one shape, and say how sure that is.

        Args:
            op: The op's name, such as "gemm" or "attention".
            shape: A tuple of the op's required fields in order, a dict of fields, or the name of a
                preset shape.

        Returns:
            The prediction, its 90% interval and its source.

        Raises:
            ShapeError: The op, a field or a value is not allowed.
            UnmeasuredError: The predictor is strict, and the answer is transferred or analytical.
            BundleError: The op's model cannot be read.

        Example:
            >>> answer = Predictor("ascend-910b2").estimate("gemm", (128, 4096, 7168))
            >>> answer.low_us < answer.predicted_us < answer.high_us
            True
            >>> answer.source
            'model'
        """
        loaded = self._family(op)
        answers = loaded.answer_shape(shape)
        source_code = answers.source_codes.item()
        if self._strict:
            notice_answers(loaded, answers, strict=True)
        return Estimate(
            predicted_us=answers.predicted_us.item(),
            low_us=answers.low_us.item(),
            high_us=answers.high_us.item(),
            source=SOURCES[source_code],
        )

    def predict_many(
        self, op: str, shapes: GivenColumns, *, quantile: float | None = None, threads: int = 1
    ) -> NDArray[np.float64]:
        """Predict the times of many shapes, which is quicker for each than `predict`.

        Args:
            op: The op's name, such as "gemm" or "attention".
            shapes: A DataFrame, or a dict that gives each field an array or one value for all.
                A DataFrame's other columns are ignored, and a blank takes the field's default.
            quantile: A probability above 0 and below 1, to get the times that a measurement stays
                under that often.
            threads: How many threads share the rows.

        Returns:
            The time of each shape in microseconds, in order.

        Raises:
            ShapeError: The op, a column or a row is not allowed. The message names the row.
            UsageError: The quantile or the number of threads is out of range.
            UnmeasuredError: The predictor is strict, and an answer is transferred or analytical.
            BundleError: The op's model cannot be read.

        Example:
            >>> predictor = Predictor("ascend-910b2")
            >>> predictor.predict_many("gemm", {"m": [1, 16, 256], "n": 4096, "k": 7168}).shape
            (3,)
        """
        loaded = self._family(op)
        if quantile is None:
            times_us, source_code = loaded.predict_columns(shapes, _checked_threads(threads))
        else:
            level = checked_quantile(quantile)
            answers = loaded.answer_columns(shapes, level, _checked_threads(threads))
            times_us = answers.predicted_us.copy()  # A view would keep the intervals in memory.
            source_code = answers.least_trusted_code

        def find_regime() -> str:
            return loaded.least_trusted_regime(loaded.answer_columns(shapes, threads=threads))

        notice_unmeasured(loaded, source_code, self._strict, find_regime)
        return times_us

    def estimate_many(self, op: str, shapes: GivenColumns, *, threads: int = 1) -> Estimates:
        """Predict the times of many shapes, and say how sure each is.

        Args:
            op: The op's name, such as "gemm" or "attention".
            shapes: A DataFrame or a dict of columns, as for `predict_many`.
            threads: How many threads share the rows.

        Returns:
            The predictions, their 90% intervals and their sources, in the order of the shapes.

        Raises:
            ShapeError: The op, a column or a row is not allowed. The message names the row.
            UsageError: The number of threads is out of range.
            UnmeasuredError: The predictor is strict, and an answer is transferred or analytical.
            BundleError: The op's model cannot be read.

        Example:
            >>> shapes = {"m": 128, "n": [4096, 262_144], "k": 7168}
            >>> Predictor("ascend-910b2").estimate_many("gemm", shapes).source.tolist()
            ['model', 'extrapolated']
        """
        loaded = self._family(op)
        answers = loaded.answer_columns(shapes, threads=_checked_threads(threads))
        if self._strict:
            notice_answers(loaded, answers, strict=True)
        return Estimates(
            predicted_us=answers.predicted_us,
            low_us=answers.low_us,
            high_us=answers.high_us,
            source=answers.sources,
        )

    def best_variants(
        self, op: str, shape: GivenShape, *, top: int | None = None
    ) -> list[RankedVariant]:
        """Rank the variants of an op that you defined, for one shape.

        Args:
            op: The op's name.
            shape: A tuple or a dict of its fields, without the variant's. A dict may give some of
                those too, and only the variants that agree with it are then ranked.
            top: How many to return at most. By default, all.

        Returns:
            The variants, the quickest first. Those that break a constraint at this shape are left
            out, and so are those that failed at such shapes. The list is empty if that is all.

        Raises:
            ShapeError: The op has no variants, or a field or a value is not allowed.
            UsageError: `top` is below 1.
            UnmeasuredError: The predictor is strict, and an answer is transferred or analytical.
            BundleError: The op's model cannot be read.
        """
        loaded = self._family(op)
        most = None if top is None else arguments.whole("top", top)
        variants, answers = rank_variants(loaded, shape, most)
        notice_answers(loaded, answers, self._strict)
        return [
            RankedVariant(
                variant=variant,
                predicted_us=answers.predicted_us.item(row),
                low_us=answers.low_us.item(row),
                high_us=answers.high_us.item(row),
                source=SOURCES[answers.source_codes[row]],
            )
            for row, variant in enumerate(variants)
        ]

    def bind(
        self, op: str, *, quantile: float | None = None, **fixed: object
    ) -> Callable[..., float]:
        """Fix some of an op's fields, and get a function of the others.

        With one size left, this spends up to 50 ms on a table, and most calls are then a lookup.

        Args:
            op: The op's name, such as "gemm" or "attention".
            quantile: A probability above 0 and below 1, to get the times that a measurement stays
                under that often.
            **fixed: The fields that stay the same, by name.

        Returns:
            A function that takes the required fields that are left, in their order or by name, and
            returns the time in microseconds as `predict` does.

        Raises:
            ShapeError: The op, a field or a value is not allowed. For a keyword that is no field,
                it is a `TypeError` too.
            UsageError: The quantile is out of range.
            BundleError: The op's model cannot be read.

        Example:
            >>> predictor = Predictor("ascend-910b2")
            >>> down_projection = predictor.bind("gemm", n=4096, k=7168)
            >>> down_projection(128) == predictor.predict("gemm", (128, 4096, 7168))
            True
        """
        if quantile is not None:
            checked_quantile(quantile)
        with _binding_lock:
            binding = Binding(self._family(op), fixed, quantile, self._strict, self.predict)
            self._bindings.add(binding)
        return binding.function()

    def reload(self) -> None:
        """Take up retrained models, in bound functions too. Other threads may go on predicting.

        Raises:
            BundleError: An op's model can no longer be read. That op keeps the model that was
                loaded, and the error comes once the other ops' models are in.
        """
        catalogue = Catalogue(self._home)
        profile = catalogue.hardware(self._name_or_path)
        loaded, unreadable = _load_all(catalogue, profile, self._timing)
        with _binding_lock:
            # This is one assignment, so a call in another thread sees the old models or the new.
            self._loaded = self._loaded | loaded
            self._profile = profile
            self._unreadable = unreadable
            for binding in list(self._bindings):
                binding.tabulate(self._loaded[binding.op])
        for op, error in unreadable.items():
            if op in self._loaded:
                raise error

    def __reduce__(self) -> tuple[Callable[[PathOrName], "Predictor"], tuple[PathOrName]]:
        """Make a copy load the models afresh, since addresses mean nothing in another process."""
        load = partial(Predictor, home=self._home.root, strict=self._strict, timing=self._timing)
        return load, (self._name_or_path,)

    def __repr__(self) -> str:
        return f"Predictor({self.hardware!r})"

    def _family(self, op: str) -> LoadedFamily:
        """Find an op's models under any spelling of its name."""
        name = op_name(op)
        if name in self._loaded:
            return self._loaded[name]
        if name in self._unreadable:
            raise BundleError(str(self._unreadable[name]))
        loaded = self._load_late(op)
        with _binding_lock:
            return self._loaded.setdefault(name, loaded)

    def _load_late(self, op: str) -> LoadedFamily:
        """Load an op that has been defined since the predictor was made, or refuse its name."""
        catalogue = Catalogue(self._home)
        return catalogue.load(catalogue.family(op), self._profile, self._timing)


class OnDemand(Predictor):
    """A predictor that compiles and loads an op on first use, for the quickest first answer."""

    def _start(self, catalogue: Catalogue) -> None:
        """Load nothing yet."""

    def _load_late(self, op: str) -> LoadedFamily:
        catalogue = Catalogue(self._home)
        family = catalogue.family(op)
        entry_points.prepare([] if family.definition else [family.name], batches=False)
        self._predict_one = entry_points.predict_one()
        return catalogue.load(family, self._profile, self._timing)


def _load_all(
    catalogue: Catalogue, hardware: Hardware, timing: str
) -> tuple[dict[str, LoadedFamily], dict[str, BundleError]]:
    """Load every op. Return those that could be read, and the errors of the others."""
    loaded = {}
    unreadable = {}
    for op, family in catalogue.families().items():
        try:
            loaded[op] = catalogue.load(family, hardware, timing)
        except BundleError as error:
            unreadable[op] = error
    return loaded, unreadable


def _checked_threads(threads: object) -> int:
    if not (isinstance(threads, int) and threads >= 1):
        raise UsageError(f"threads is {threads!r}; it must be a whole number of at least 1")
    return threads


# The predictors behind `predict` and `estimate`, by hardware and timing.
_predictors: dict[tuple[PathOrName | None, str], Predictor] = {}


def _new_shared_predictor(hardware: PathOrName | None, timing: str) -> Predictor:
    """Make one and keep it. If threads race here, all get the one that was kept first."""
    return _predictors.setdefault((hardware, timing), OnDemand(hardware, timing=timing))


def predict(
    op: str,
    shape: GivenShape,
    *,
    hardware: PathOrName | None = None,
    quantile: float | None = None,
    timing: str = MEASURED,
) -> float:
    """Predict the time of one shape, without making a `Predictor`.

    The first call for each op, `hardware` and `timing` loads its model, and may compile.

    Args:
        op: The op's name, such as "gemm" or "attention".
        shape: A tuple of the op's required fields in order, a dict of fields, or the name of a
            preset shape.
        hardware: A chip's name, or the path of its profile. The default is that of `Predictor`.
        quantile: A probability above 0 and below 1, to get the time that a measurement stays under
            that often.
        timing: "measured" for the time that the benchmark behind the model would show, or
            "serving" for the time inside a running model.

    Returns:
        The time in microseconds, which is positive and finite.

    Raises:
        ShapeError: The op, a field or a value is not allowed.
        HardwareError: The chip is unknown, or none is named and the home has several.
        UsageError: The quantile or the timing is not allowed.
        BundleError: The op's model cannot be read.

    Example:
        >>> from opperf_ml import predict
        >>> decode_us = predict("gemm", (8, 4096, 7168), hardware="ascend-910b2")
        >>> decode_us < predict("gemm", (2048, 4096, 7168), hardware="ascend-910b2")
        True
    """
    predictor = _predictors.get((hardware, timing)) or _new_shared_predictor(hardware, timing)
    return predictor.predict(op, shape, quantile=quantile)


def estimate(
    op: str, shape: GivenShape, *, hardware: PathOrName | None = None, timing: str = MEASURED
) -> Estimate:
    """Predict the time of one shape and say how sure that is, without making a `Predictor`.

    The first call for each op, `hardware` and `timing` loads its model, and may compile.

    Args:
        op: The op's name, such as "gemm" or "attention".
        shape: A tuple of the op's required fields in order, a dict of fields, or the name of a
            preset shape.
        hardware: A chip's name, or the path of its profile. The default is that of `Predictor`.
        timing: "measured" for the time that the benchmark behind the model would show, or
            "serving" for the time inside a running model.

    Returns:
        The prediction, its 90% interval and its source.

    Raises:
        ShapeError: The op, a field or a value is not allowed.
        HardwareError: The chip is unknown, or none is named and the home has several.
        UsageError: The timing is not allowed.
        BundleError: The op's model cannot be read.

    Example:
        >>> from opperf_ml import estimate
        >>> estimate("gemm", (128, 4096, 7168), hardware="ascend-910b2").source
        'model'
        >>> estimate("gemm", (128, 4096, 7168), hardware="ascend-910b4").source
        'transferred'
    """
    predictor = _predictors.get((hardware, timing)) or _new_shared_predictor(hardware, timing)
    return predictor.estimate(op, shape)
