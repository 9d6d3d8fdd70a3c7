"""One side of a comparison: labelled measurements, or a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.file import read_bundle
from opperf_ml.core.errors import HardwareError, UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.rows import LABEL
from opperf_ml.data.store import Measurement, Store
from opperf_ml.hardware import Hardware, profile_or_placeholder
from opperf_ml.importers import merge_repeats
from opperf_ml.importers.tally import KERNEL
from opperf_ml.ops import Family, Shape
from opperf_ml.query import entry_points as calls
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.records import MODEL
from opperf_ml.query.scores import load_alone
from opperf_ml.tracking.lookup import is_run_id, run_bundles
from opperf_ml.workflows._arguments import stored_name


@dataclass(frozen=True)
class Side:
    description: str
    family: Family
    hardware: Hardware
    rows: Mapping[tuple[Any, ...], Measurement] = field(default_factory=dict)  # By shape.
    served: LoadedFamily | None = None  # Where there are no rows.

    def times(self, shapes: Sequence[Shape]) -> tuple[np.ndarray, np.ndarray]:
        """Microseconds, and how far in logarithms each may be off."""
        if self.rows:
            rows = [self.rows[self.family.key(shape)] for shape in shapes]
            return np.array([row.latency_us for row in rows]), np.log1p(
                [row.spread or 0.0 for row in rows]
            )
        answers = self._answers(shapes)
        return answers[:, calls.TIME], np.log(answers[:, calls.HIGH] / answers[:, calls.LOW]) / 2

    def sources(self, shapes: Sequence[Shape]) -> np.ndarray:
        return self._answers(shapes)[:, calls.SOURCE]

    def dtypes(self) -> set[str]:
        """Those that it has a model of its own for."""
        regimes = zip(
            self.family.regime_parts.values(),
            self.served.resolved if self.served else (),
            strict=False,
        )
        return {regime.dtype for regime, resolved in regimes if resolved.source == MODEL}

    def _answers(self, shapes: Sequence[Shape]) -> np.ndarray:
        """A field that a shape leaves out takes this chip's default."""
        assert self.served
        return self.served.estimate_codes(
            self.family.encode(self.family.shape(each, self.hardware) for each in shapes)
        )


def find_side(given: PathOrName, family: Family, hardware: PathOrName | None, home: Home) -> Side:
    text, store = str(given).strip(), Store(home.store)
    chips = [chip for chip, op in store.contents() if op == family.name]
    chips = [stored_name(hardware, home)] if hardware else chips
    stored = {
        chip: [row for row in store.measurements(chip, family.name) if not row.flag]
        for chip in chips
    }
    labelled = {
        chip: own
        for chip, rows in stored.items()
        if (own := [r for r in rows if r.software.get(LABEL) == text])
    }
    if len(labelled) > 1:
        raise UsageError(
            f"{' and '.join(labelled)} both have the label {text!r}; choose with `hardware=`"
        )
    for chip, rows in labelled.items():
        # Of two kernels or methods for one shape, every label takes the same.
        ordered = sorted(
            merge_repeats(rows), key=lambda row: (row.method, row.details.get(KERNEL, ""))
        )
        by_shape = {family.key(row.shape): row for row in ordered}
        return Side(
            f"{text}, measured on {chip}", family, profile_or_placeholder(chip, home), by_shape
        )
    if text.lower().endswith(".npz"):
        if not Path(text).exists():
            raise UsageError(f"there is no bundle at {text}")
        return _of_bundle(text, [read_bundle(Path(text))], family)
    if is_run_id(text.lower()):
        return _of_bundle(f"run {text}", run_bundles(home, text), family)
    try:
        profile = (catalogue := Catalogue(home)).hardware(text)
    except HardwareError as error:
        labels = sorted(
            {
                row.software[LABEL]
                for rows in stored.values()
                for row in rows
                if LABEL in row.software
            }
        )
        known = (
            f"the {family.name} labels are {', '.join(labels)}"
            if labels
            else f"no {family.name} row has a label"
        )
        raise UsageError(
            f"{text!r:.60} is no label, bundle or run ({known}), and {error}"
        ) from error
    return Side(
        f"{profile.name}, predicted", family, profile, served=catalogue.load(family, profile)
    )


def _of_bundle(name: str, bundles: list[Bundle], family: Family) -> Side:
    if not (bundle := next((each for each in bundles if each.family is family), None)):
        raise UsageError(
            f"{name} holds {', '.join(each.family.name for each in bundles)}, not {family.name}"
        )
    scored = {
        regime: model.card["error"]
        for regime, model in bundle.regimes.items()
        if "error" in model.card
    }
    errors = "".join(
        f"; {regime} {each['mape_pct']:.1f}% {each['basis']}" for regime, each in scored.items()
    )
    return Side(
        f"{name}, predicted for {bundle.hardware.name}{errors}",
        family,
        bundle.hardware,
        served=load_alone(bundle),
    )
