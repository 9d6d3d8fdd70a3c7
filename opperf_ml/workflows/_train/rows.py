"""Where a training gets its rows: from tables, from the store, or by measuring on a device."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.core.errors import DataError, DeviceError, OpperfError, UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.rows import Rows, timing, usable
from opperf_ml.data.store import Failure, Measurement, Store
from opperf_ml.data.tables.sheet import Table
from opperf_ml.hardware import Hardware, profile_or_placeholder
from opperf_ml.measure.run.opening import open_setup, runnable_families
from opperf_ml.measure.run.options import MeasuringOptions, given_keywords
from opperf_ml.measure.run.session import Collected, Session
from opperf_ml.ops import Family
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.workflows._arguments import (
    base_bundle,
    named_hardware,
    read_rows,
    read_tables,
    tables_text,
)
from opperf_ml.workflows._train import resume

log = logging.getLogger(__name__)

_ADAPTING_BUDGET = 40  # The default when a base model is adapted.
_KEYWORDS_THAT_END_A_RUN = {"budget", "minutes", "target_error", "shapes"}


@dataclass(frozen=True)
class RowChoice:
    """The keywords of `train` that say which rows to fit, and which to score on."""

    holdout: list[Table] | None = None
    dtype: str | None = None
    only: str | None = None
    mix: bool = False


@dataclass(frozen=True)
class TrainingSet:
    """One op's measurements on one chip.

    Attributes:
        family: The op.
        hardware: The chip.
        measurements: Training and held-out rows, which their roles tell apart.
        origin: Where they came from: "store", "device", or the names of tables.
        failures: The shapes that could not be run.
    """

    family: Family
    hardware: Hardware
    measurements: list[Measurement]
    origin: str
    failures: Sequence[Failure] = ()

    @classmethod
    def from_device(cls, family: Family, collected: Collected) -> "TrainingSet":
        measurements = collected.train + collected.holdout
        return cls(family, collected.hardware, measurements, "device", collected.failures)

    def failed_codes(self, rows: Rows, choice: RowChoice) -> np.ndarray:
        """The shapes that failed under the rows' preferred timing, and so with the same kernel."""
        preferred = {word for name in rows.timing[:1] for word in name.split()}
        return self.family.encode(
            failure.shape
            for failure in self.failures
            if choice.mix or preferred.issuperset(timing(failure).split())
        )

    def split(self, choice: RowChoice) -> tuple[Rows, Rows | None]:
        """Return the rows to fit, and the held-out ones if there are any. No shape is in both."""
        measurements = usable(_of_dtype(self.measurements, choice.dtype), choice.only)
        to_fit = [row for row in measurements if row.role == "train"]
        training = Rows.of(self.family, to_fit, choice.mix)
        if choice.holdout is None:
            to_score = [row for row in measurements if row.role != "train"]
        else:
            tabled = read_rows(choice.holdout, self.hardware, self.family)
            to_score = _of_dtype(tabled, choice.dtype)
        holdout = Rows.of(self.family, to_score, choice.mix)

        in_both = holdout.among(training)
        if in_both.any():
            if in_both.all() and choice.holdout is not None:
                raise DataError(
                    "every shape of `holdout=` is also a training shape, so nothing is held out"
                )
            log.warning(
                "warning: %d held-out shapes are also training shapes, and are not scored",
                in_both.sum(),
            )
        if in_both.all():  # Also when there is no held-out row.
            return training, None
        return training, holdout[~in_both]


@dataclass(frozen=True)
class RowSource:
    """Finds the training sets for a call of `train`. A `family` of None stands for every op."""

    family: Family | None
    hardware_name: str | None
    home: Home
    base: PathOrName | None
    options: MeasuringOptions

    def training_sets(
        self, data: list[Table] | None, measuring: Mapping[str, Any]
    ) -> Iterator[TrainingSet]:
        """Give a set for each op, one at a time, so that each model is saved as soon as it can be.

        Args:
            data: The caller's tables, if any.
            measuring: The caller's measuring keywords. Any but `dtype` asks for measuring.
        """
        asked = [name for name in given_keywords(measuring) if name != "dtype"]
        if data is not None:
            if asked:
                raise UsageError(
                    f"`data=` trains on tables, so `{asked[0]}=` has no effect; drop one"
                )
            return self._from_tables(data)
        if self.hardware_name and not asked:
            stored_sets = self._from_store(self.hardware_name)
            if stored_sets:
                return map(self._resumed, stored_sets)
        if self.base and _KEYWORDS_THAT_END_A_RUN.isdisjoint(asked):
            return self._from_device(dataclasses.replace(self.options, budget=_ADAPTING_BUDGET))
        return self._from_device(self.options)

    def _from_tables(self, tables: list[Table]) -> Iterator[TrainingSet]:
        name = named_hardware(self.hardware_name)
        if not name:
            raise UsageError("`data=` needs `hardware=`: the chip that the rows were measured on")
        hardware = profile_or_placeholder(name, self.home)
        rows_by_op: dict[str, list[Measurement]] = {}
        families = Catalogue(self.home).families()
        reading = read_tables(tables, hardware, self.family.name if self.family else None, families)
        for row in reading.rows:
            rows_by_op.setdefault(row.op, []).append(row)
        for op, rows in rows_by_op.items():
            failures = [failure for failure in reading.failures if failure.op == op]
            yield TrainingSet(families[op], hardware, rows, tables_text(tables), failures)

    def _from_store(self, hardware_name: str) -> list[TrainingSet]:
        hardware = profile_or_placeholder(hardware_name, self.home)
        families = [self.family] if self.family else list(Catalogue(self.home).families().values())
        store = Store(self.home.store, families)
        stored_sets = []
        for family in families:
            rows = _of_dtype(store.measurements(hardware.name, family.name), self.options.dtype)
            if rows:
                failures = store.failures(hardware.name, family.name) if family.tunable else []
                stored_sets.append(TrainingSet(family, hardware, rows, "store", failures))
        return stored_sets

    def _resumed(self, stored: TrainingSet) -> TrainingSet:
        """Measure the rest of what interrupted trainings of the op were asked for, and no more."""
        interrupted = resume.unfinished_trainings(
            self.home, stored.hardware.name, stored.family.name, self.options.dtype
        )
        resumed = None
        for keywords in interrupted:
            try:
                options = MeasuringOptions.from_keywords(
                    keywords, self.options.seed, self.options.holdout
                )
                resumed = self._measure(stored.family, options)
            except OpperfError as error:  # The home may be shared with another host.
                log.warning(
                    "warning: an interrupted training's measuring cannot go on here (%s)", error
                )
        if resumed:
            return resumed
        log.info("using the stored measurements; pass `budget=` to measure more")
        return stored

    def _from_device(self, options: MeasuringOptions) -> Iterator[TrainingSet]:
        if self.family:
            yield self._measure(self.family, options)
            return
        families, options = runnable_families(self.hardware_name, self.home, options)
        for family in families:
            try:
                yield self._measure(family, options)
            except DeviceError as error:  # The run may be unattended, so it goes on.
                log.warning("warning: no %s model: %s", family.name, error)

    def _measure(self, family: Family, options: MeasuringOptions) -> TrainingSet:
        base = base_bundle(self.base, self.home, family, needed=False)
        with open_setup(family, self.hardware_name, self.home, options) as setup:
            session = Session(setup, family, base)
            # A model that must not be replaced is refused before any device time is spent.
            BundleDirectory(self.home.models).load_replaceable(setup.hardware.name, family.name)
            with resume.noted_until_done(self.home, setup.hardware, family.name, options):
                collected = session.run()
        return TrainingSet.from_device(family, collected)


def _of_dtype(rows: list[Measurement], dtype: str | None) -> list[Measurement]:
    """The rows of that dtype. All are kept if it is None, or if their op has no dtype."""
    if dtype is None:
        return rows
    return [row for row in rows if row.shape.get("dtype", dtype) == dtype]
