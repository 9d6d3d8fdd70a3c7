"""Where a training gets its rows: tables, the store or a device."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.core.errors import DataError, DeviceError, OpperfError, UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.rows import Rows, usable
from opperf_ml.data.store import Measurement, Store
from opperf_ml.data.tables.sheet import Table
from opperf_ml.hardware import Hardware, profile_or_placeholder
from opperf_ml.measure.run.open import open_session, runnable_families
from opperf_ml.measure.run.options import Options, those_given
from opperf_ml.ops import FAMILIES, Family
from opperf_ml.workflows._arguments import base_bundle, named_hardware, read_rows, tables_text
from opperf_ml.workflows._train import resume as resuming

log = logging.getLogger(__name__)

_ADAPTING_BUDGET = 40
_LIMITS = {"budget", "minutes", "target_error", "shapes"}


@dataclass(frozen=True)
class TrainingSet:
    family: Family
    hardware: Hardware
    measurements: list[Measurement]  # Training and held-out rows, by their role.
    origin: str

    def split(
        self, holdout: Table | None, dtype: str | None, only: str | None, mix: bool
    ) -> tuple[Rows, Rows | None]:
        """The rows to fit, and the held-out ones. No shape is in both."""
        family = self.family
        measurements = usable(_of_dtype(self.measurements, dtype), only)
        rows = Rows.of(family, [row for row in measurements if row.role == "train"], mix)
        held_rows = [row for row in measurements if row.role != "train"]
        if holdout is not None:
            held_rows = _of_dtype(read_rows(holdout, self.hardware, family.name), dtype)
        held = Rows.of(family, held_rows, mix)
        if (seen := held.among(rows)).any():
            if seen.all() and holdout is not None:
                raise DataError(
                    "every shape of `holdout=` is also a training shape, so nothing is held out"
                )
            log.warning(
                "warning: %d held-out shapes are also training shapes, and are not scored",
                seen.sum(),
            )
        return rows, None if seen.all() else held[~seen]


@dataclass(frozen=True)
class RowSource:
    family: Family | None  # None for every op.
    hardware: str | None
    home: Home
    base: PathOrName | None
    options: Options

    def training_sets(
        self, data: Table | None, measuring: Mapping[str, Any]
    ) -> Iterator[TrainingSet]:
        """One for each op. Lazy, so that each model is saved as soon as it can be."""
        asked = [name for name in those_given(measuring) if name != "dtype"]
        if data is not None:
            if asked:
                raise UsageError(
                    f"`data=` trains on tables, so `{asked[0]}=` has no effect; drop one"
                )
            return self._from_tables(data)
        if self.hardware and not asked and (stored := self._from_store(self.hardware)):
            return map(self._finished, stored)
        if self.base and not _LIMITS & {*asked}:
            return self._from_device(dataclasses.replace(self.options, budget=_ADAPTING_BUDGET))
        return self._from_device(self.options)

    def _from_tables(self, data: Table) -> Iterator[TrainingSet]:
        if not (name := named_hardware(self.hardware)):
            raise UsageError("`data=` needs `hardware=`: the chip that the rows were measured on")
        hardware = profile_or_placeholder(name, self.home)
        rows = read_rows(data, hardware, self.family.name if self.family else None)
        for op in dict.fromkeys(row.op for row in rows):
            yield TrainingSet(
                FAMILIES[op], hardware, [row for row in rows if row.op == op], tables_text(data)
            )

    def _from_store(self, name: str) -> list[TrainingSet]:
        hardware, store = profile_or_placeholder(name, self.home), Store(self.home.store)
        return [
            TrainingSet(each, hardware, rows, "store")
            for each in ([self.family] if self.family else FAMILIES.values())
            if (rows := _of_dtype(store.measurements(hardware.name, each.name), self.options.dtype))
        ]

    def _finished(self, stored: TrainingSet) -> TrainingSet:
        """Measure the rest of what an interrupted training was asked for, and no more."""
        found = stored
        for keywords in resuming.unfinished(
            self.home, stored.hardware.name, stored.family.name, self.options.dtype
        ):
            try:
                found = self._measure(
                    stored.family, Options.of(keywords, self.options.seed, self.options.holdout)
                )
            except OpperfError as error:  # The home may be shared with another host.
                log.warning(
                    "warning: an interrupted training's measuring cannot go on here (%s)", error
                )
        if found is stored:
            log.info("using the stored measurements; pass `budget=` to measure more")
        return found

    def _from_device(self, options: Options) -> Iterator[TrainingSet]:
        if self.family:
            yield self._measure(self.family, options)
            return
        families, options = runnable_families(self.hardware, self.home, options)
        for each in families:
            try:
                yield self._measure(each, options)
            except DeviceError as error:  # A run left alone goes on to the other ops.
                log.warning("warning: no %s model: %s", each.name, error)

    def _measure(self, family: Family, options: Options) -> TrainingSet:
        base = base_bundle(self.base, self.home, family, needed=False)
        with open_session(family, self.hardware, self.home, options, base) as session:
            name = session.ledger.hardware.name
            BundleDirectory(self.home.models).load_replaceable(
                name, family.name
            )  # Before any device time is spent.
            with resuming.noted_until_done(
                self.home, session.ledger.hardware, family.name, options
            ):
                found = session.run()
        return TrainingSet(family, found.hardware, found.train + found.holdout, "device")


def _of_dtype(rows: list[Measurement], dtype: str | None) -> list[Measurement]:
    return (
        rows if dtype is None else [row for row in rows if row.shape.get("dtype", dtype) == dtype]
    )
