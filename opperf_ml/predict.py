"""Model bundles to answers."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opperf_ml.bundle.timing import MEASURED, TIMINGS
from opperf_ml.core import arguments
from opperf_ml.core.errors import BundleError, UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.hardware import Hardware
from opperf_ml.ops import FAMILIES, get_family
from opperf_ml.query import checks
from opperf_ml.query import entry_points as calls
from opperf_ml.query.bound_call import Binding
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.checks import checked_quantile, notice_unmeasured
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.records import SOURCES

GivenShape = Mapping[str, Any] | Sequence[Any] | str

log = logging.getLogger(__name__)

_binding_lock = threading.RLock()
if hasattr(
    os, "register_at_fork"
):  # A child must inherit neither a held lock nor half-refreshed bindings.
    os.register_at_fork(
        before=_binding_lock.acquire,
        after_in_parent=_binding_lock.release,
        after_in_child=_binding_lock.release,
    )


@dataclass(frozen=True)
class Estimate:
    """`low_us` to `high_us` is a 90% interval. `source` is model, extrapolated, transferred or analytical."""

    predicted_us: float
    low_us: float
    high_us: float
    source: str


@dataclass(frozen=True)
class Estimates:
    """The fields of `Estimate`, as arrays."""

    predicted_us: np.ndarray
    low_us: np.ndarray
    high_us: np.ndarray
    source: np.ndarray


class Predictor:
    """Latency on one chip. Loading does all the compiling, and any thread may then call it."""

    def __init__(
        self,
        hardware: PathOrName | None = None,
        *,
        home: PathOrName | None = None,
        strict: bool = False,
        timing: str = MEASURED,
    ) -> None:
        """`hardware` is a name or a profile's path. With `strict`, transferred and analytical answers raise.

        `timing` is "measured", as the measurements behind the model would be, or "serving", as inside a running model.
        An op whose model cannot be read is logged here, and raises `BundleError` when it is asked about.
        """
        self._home, self._strict = Home.find(home), strict
        self._timing, catalogue = arguments.one_of("timing", timing, TIMINGS), Catalogue(self._home)
        self._profile = catalogue.hardware(hardware)
        self._given = hardware or self._profile.name
        self._bindings: weakref.WeakSet[Binding] = weakref.WeakSet()
        self._start(catalogue)

    def _start(self, catalogue: Catalogue) -> None:
        calls.prepare(list(FAMILIES))
        self._predict_one = calls.predict_one()
        self._served, self._unreadable = _load(catalogue, self._profile, self._timing)
        for error in self._unreadable.values():
            log.warning("warning: %s", error)

    @property
    def hardware(self) -> str:
        return self._profile.name

    @property
    def strict(self) -> bool:
        return self._strict

    @property
    def timing(self) -> str:
        return self._timing

    def predict(self, op: str, shape: GivenShape, *, quantile: float | None = None) -> float:
        """Microseconds. `shape` is a tuple of the required fields, or a dict of fields."""
        try:
            served = self._served[op]
        except (KeyError, TypeError):
            served = self._family(op)
        level = 0.0 if quantile is None else checked_quantile(quantile)
        try:
            time_us = self._predict_one(served.address, level, served.codes(shape))
        except (OverflowError, TypeError):  # An integer too large for a double.
            time_us = np.nan
        if time_us > 0:
            return time_us
        if not time_us < 0:
            served.checked_codes(shape)  # Raises, naming the field.
        if self._strict or (served.family.name, self._profile.name) not in checks.warned:
            self._notice(
                served, int(served.estimate_codes(np.array([served.codes(shape)]))[0, calls.SOURCE])
            )
        return -time_us

    def estimate(self, op: str, shape: GivenShape) -> Estimate:
        served = self._family(op)
        row = served.estimate_codes(np.array([served.checked_codes(shape)]))[0].tolist()
        source = int(row[calls.SOURCE])
        if self._strict:
            self._notice(served, source)
        return Estimate(row[calls.TIME], row[calls.LOW], row[calls.HIGH], SOURCES[source])

    def predict_many(
        self, op: str, shapes: Any, *, quantile: float | None = None, threads: int = 1
    ) -> np.ndarray:
        """`shapes` is a DataFrame, or a dict whose values are arrays or single values."""
        served = self._family(op)
        if quantile is None:
            times, source = served.predict_columns(shapes, _checked_threads(threads))
        else:
            rows = served.estimate_columns(
                shapes, checked_quantile(quantile), _checked_threads(threads)
            )
            times, source = rows[:, calls.TIME].copy(), int(rows[:, calls.SOURCE].max(initial=0))
        self._notice(served, source)
        return times

    def estimate_many(self, op: str, shapes: Any, *, threads: int = 1) -> Estimates:
        served = self._family(op)
        rows = served.estimate_columns(shapes, 0.0, _checked_threads(threads))
        sources = rows[:, calls.SOURCE].astype(np.intp)
        if self._strict:
            self._notice(served, int(sources.max(initial=0)))
        names = np.array(SOURCES, dtype=object)[sources]
        return Estimates(rows[:, calls.TIME], rows[:, calls.LOW], rows[:, calls.HIGH], names)

    def bind(self, op: str, *, quantile: float | None = None, **fixed: Any) -> Callable[..., float]:
        """A function of the required fields that are left, in their order. Binding takes up to 50 ms."""
        if quantile is not None:
            checked_quantile(quantile)
        with _binding_lock:
            binding = Binding(self._family(op), fixed, quantile, self._strict, self.predict)
            self._bindings.add(binding)
        return binding.function()

    def reload(self) -> None:
        """Take up retrained models, in bound functions too.

        An op whose model can no longer be read keeps the loaded one, and `BundleError` is raised once the rest are in.
        """
        catalogue = Catalogue(self._home)
        profile = catalogue.hardware(self._given)
        served, unreadable = _load(catalogue, profile, self._timing)
        with _binding_lock:
            # One assignment: a call in another thread sees the old models or the new.
            self._served = {**self._served, **served}
            self._profile, self._unreadable = profile, unreadable
            for binding in list(self._bindings):
                binding.tabulate(self._served[binding.op])
        if stale := [error for op, error in unreadable.items() if op in self._served]:
            raise stale[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy loads the models afresh: addresses mean nothing in another process."""
        return partial(Predictor, home=self._home.root, strict=self._strict, timing=self._timing), (
            self._given,
        )

    def __repr__(self) -> str:
        return f"Predictor({self.hardware!r})"

    def _family(self, op: str) -> LoadedFamily:
        name = get_family(op).name
        if name not in self._served:
            raise BundleError(str(self._unreadable[name]))
        return self._served[name]

    def _notice(self, served: LoadedFamily, source: int) -> None:
        notice_unmeasured(served.family.name, self.hardware, source, self._strict)


class OnDemand(Predictor):
    """Compiles and loads an op when it is first asked about, for the quickest way to one answer."""

    def _start(self, catalogue: Catalogue) -> None:
        self._catalogue, self._served = catalogue, {}

    def _family(self, op: str) -> LoadedFamily:
        family = get_family(op)
        if family.name not in self._served:
            calls.prepare([family.name], batches=False)
            self._predict_one = calls.predict_one()
            self._served[family.name] = self._catalogue.load(family, self._profile, self._timing)
        return self._served[family.name]


def _load(
    catalogue: Catalogue, hardware: Hardware, timing: str
) -> tuple[dict[str, LoadedFamily], dict[str, BundleError]]:
    served, unreadable = {}, {}
    for op, family in FAMILIES.items():
        try:
            served[op] = catalogue.load(family, hardware, timing)
        except BundleError as error:
            unreadable[op] = error
    return served, unreadable


def _checked_threads(threads: Any) -> int:
    if not (isinstance(threads, int) and threads >= 1):
        raise UsageError(f"threads is {threads!r}; it must be a whole number of at least 1")
    return threads


_predictors: dict[tuple[Any, str], Predictor] = {}


def _shared(hardware: PathOrName | None, timing: str) -> Predictor:
    key = hardware, timing
    return _predictors.get(key) or _predictors.setdefault(key, OnDemand(hardware, timing=timing))


def predict(
    op: str,
    shape: GivenShape,
    *,
    hardware: PathOrName | None = None,
    quantile: float | None = None,
    timing: str = MEASURED,
) -> float:
    """Microseconds. The first call for each op, `hardware` and `timing` loads its model, and may compile."""
    return (_predictors.get((hardware, timing)) or _shared(hardware, timing)).predict(
        op, shape, quantile=quantile
    )


def estimate(
    op: str, shape: GivenShape, *, hardware: PathOrName | None = None, timing: str = MEASURED
) -> Estimate:
    """The prediction with its 90% interval and its source."""
    return _shared(hardware, timing).estimate(op, shape)
