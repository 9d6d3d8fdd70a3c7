"""The two sides of a comparison. Each is a label's measurements, or a model."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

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
from opperf_ml.importers.reading import KERNEL
from opperf_ml.ops import Family, Shape
from opperf_ml.query.answers import Answers
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.records import MODEL
from opperf_ml.query.scores import load_alone
from opperf_ml.tracking.lookup import is_run_id, run_bundles
from opperf_ml.workflows._arguments import stored_name

_RowsByChip = Mapping[str, list[Measurement]]


class Times(NamedTuple):
    """A side's time for each shape, and how far in logarithms it may be off."""

    time_us: np.ndarray
    doubt: np.ndarray


@dataclass(frozen=True)
class MeasuredSide:
    """The stored measurements that carry one label."""

    description: str
    family: Family
    hardware: Hardware
    rows: Mapping[Hashable, Measurement]  # By the shape's key.

    def times(self, shapes: Sequence[Shape]) -> Times:
        rows = [self.rows[self.family.key(shape)] for shape in shapes]
        return Times(
            time_us=np.array([row.latency_us for row in rows]),
            doubt=np.log1p([row.spread or 0.0 for row in rows]),
        )


@dataclass(frozen=True)
class PredictedSide:
    """The model of a chip, a bundle or a run."""

    description: str
    loaded: LoadedFamily

    @property
    def hardware(self) -> Hardware:
        return self.loaded.hardware

    def times(self, shapes: Sequence[Shape]) -> Times:
        answers = self.answers(shapes)
        half_width = np.log(answers.high_us / answers.low_us) / 2
        return Times(time_us=answers.predicted_us, doubt=half_width)

    def answers(self, shapes: Sequence[Shape]) -> Answers:
        """Predict the shapes. A field that one leaves out takes this chip's default."""
        family = self.loaded.family
        complete = (family.shape(shape, self.hardware) for shape in shapes)
        return self.loaded.answers(family.encode(complete))

    def trained_dtypes(self) -> set[str]:
        """Return the dtypes that it has a model of its own for."""
        regimes = zip(self.loaded.family.regime_parts.values(), self.loaded.resolved, strict=True)
        return {regime.dtype for regime, resolved in regimes if resolved.source == MODEL}


Side = MeasuredSide | PredictedSide


def find_side(name: PathOrName, family: Family, hardware: PathOrName | None, home: Home) -> Side:
    """Take `name` as the first that fits: a label, a bundle's path, a run's id, or a chip."""
    text = str(name).strip()
    stored = _usable_rows(family, hardware, home)
    if side := _label_side(text, stored, family, home):
        return side
    if text.lower().endswith(".npz"):
        if not Path(text).exists():
            raise UsageError(f"there is no bundle at {text}")
        return _bundle_side(text, [read_bundle(Path(text))], family)
    if is_run_id(text.lower()):
        return _bundle_side(f"run {text}", run_bundles(home, text), family)
    catalogue = Catalogue(home)
    try:
        profile = catalogue.hardware(text)
    except HardwareError as error:
        labels = _labels_text(stored, family)
        raise UsageError(
            f"{text!r:.60} is no label, bundle or run ({labels}), and {error}"
        ) from error
    return PredictedSide(f"{profile.name}, predicted", catalogue.load(family, profile))


def _usable_rows(family: Family, hardware: PathOrName | None, home: Home) -> _RowsByChip:
    store = Store(home.store, [family])
    if hardware:
        chips = [stored_name(hardware, home)]
    else:
        chips = [chip for chip, op in store.contents() if op == family.name]
    return {
        chip: [row for row in store.measurements(chip, family.name) if not row.flag]
        for chip in chips
    }


def _label_side(label: str, stored: _RowsByChip, family: Family, home: Home) -> MeasuredSide | None:
    def has_label(row: Measurement) -> bool:
        return row.software.get(LABEL) == label

    chips = [chip for chip, rows in stored.items() if any(map(has_label, rows))]
    if not chips:
        return None
    if len(chips) > 1:
        raise UsageError(
            f"{' and '.join(chips)} both have the label {label!r}; choose with `hardware=`"
        )
    (chip,) = chips
    rows = merge_repeats(filter(has_label, stored[chip]))
    # Where two kernels or methods timed one shape, this order makes every label keep the same.
    ordered = sorted(rows, key=lambda row: (row.method, row.details.get(KERNEL, "")))
    return MeasuredSide(
        description=f"{label}, measured on {chip}",
        family=family,
        hardware=profile_or_placeholder(chip, home),
        rows={family.key(row.shape): row for row in ordered},
    )


def _labels_text(stored: _RowsByChip, family: Family) -> str:
    rows = chain.from_iterable(stored.values())
    labels = sorted({row.software[LABEL] for row in rows if LABEL in row.software})
    if not labels:
        return f"no {family.name} row has a label"
    return f"the {family.name} labels are {', '.join(labels)}"


def _bundle_side(name: str, bundles: list[Bundle], family: Family) -> PredictedSide:
    bundle = next((bundle for bundle in bundles if bundle.family is family), None)
    if bundle is None:
        ops = ", ".join(other.family.name for other in bundles)
        wanted = "as the home defines it" if ops == family.name else family.name
        raise UsageError(f"{name} holds {ops}, not {wanted}")
    description = f"{name}, predicted for {bundle.hardware.name}"
    for regime, model in bundle.regimes.items():
        if error := model.card.get("error"):
            description += f"; {regime} {error['mape_pct']:.1f}% {error['basis']}"
    return PredictedSide(description, load_alone(bundle))
