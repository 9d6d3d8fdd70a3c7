"""The model of one regime, which is the shapes of a family that run the same kernel on one chip.

A model is a stack of *layers*. One that was trained from nothing has a single layer. One that was
adapted from a base keeps the base's layers, for their corrections, and adds its own on top.
"""

import dataclasses
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opperf_ml.bundle.calibration import Calibration
from opperf_ml.bundle.roofline import DERIVED_FEATURES, Roofline
from opperf_ml.bundle.timing import Timing
from opperf_ml.bundle.trees import Trees
from opperf_ml.bundle.trend import Trend
from opperf_ml.core.dtypes import twins
from opperf_ml.core.fields import DTYPE
from opperf_ml.features import Description, describe
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family
from opperf_ml.ops.family import Formulas


@dataclass(frozen=True)
class Layer:
    """A roofline, and the corrections to its logarithm.

    Attributes:
        hardware: The profile that the layer was fitted with.
        formulas: The names of the work terms and features that it reads.
        roofline: The time that the work terms give.
        trend: The smooth part of the correction.
        trees: The rest of the correction.
    """

    hardware: Hardware
    formulas: Formulas
    roofline: Roofline
    trend: Trend = field(default_factory=Trend.none)
    trees: Trees = field(default_factory=Trees.blank)

    @property
    def input_count(self) -> int:
        """How many columns `Roofline.inputs` gives to this layer's corrections."""
        return len(self.formulas.features) + len(DERIVED_FEATURES)

    def describe(self, family: Family, codes: np.ndarray) -> Description:
        """Compute the shapes' work terms and features as this layer reads them."""
        return describe(family, self.hardware, codes, self.formulas)

    def roofline_today(self, family: Family) -> Roofline:
        """Restate the roofline over the terms that new models are fitted on.

        A term that the layer lacks gets a weight of 0.
        """

        def for_todays_terms(weights: np.ndarray) -> np.ndarray:
            by_term = dict(zip(self.formulas.terms, weights, strict=True))
            return np.array([by_term.get(term, 0.0) for term in family.weights])

        return dataclasses.replace(
            self.roofline,
            overlapped=for_todays_terms(self.roofline.overlapped),
            serial=for_todays_terms(self.roofline.serial),
            gated=np.array([float(weight.past_cliff) for weight in family.weights.values()]),
        )

    def correction(self, family: Family, codes: np.ndarray) -> np.ndarray:
        """Return the logarithm of the factor by which the layer corrects each shape's time."""
        inputs = self.roofline.inputs(self.describe(family, codes))
        return self.trend.predict(inputs) + self.trees.predict(inputs)

    def scaled(self, share: float) -> "Layer":
        """Return the same layer with `share` of its corrections."""
        trend = dataclasses.replace(self.trend, weights=self.trend.weights * np.float32(share))
        trees = dataclasses.replace(self.trees, leaves=self.trees.leaves * np.float32(share))
        return dataclasses.replace(self, trend=trend, trees=trees)


def _no_fingerprints() -> np.ndarray:
    return np.zeros(0, np.uint32)


@dataclass(frozen=True)
class RegimeModel:
    """A regime's model. Its answer is the last layer's roofline times every layer's correction.

    Attributes:
        layers: The inherited layers, and then the model's own.
        calibration: How far off its answers may be.
        measured_range: The least and the greatest measured code of each field, as [2, fields].
        grid: For a size that was measured coarsely, its values in rising order, and zeros for any
            other field. It is [fields, MOST_GRID_VALUES].
        seen: The fingerprints of the shapes that it was fitted to.
        inherited: Those of the models that it was adapted from, or None where an older release did
            not record them.
        card: Its provenance and its errors.
        feature_range: The least and the greatest measured logarithm of some features, by name.
        timing: How its rows were timed. It is None for a model of format 1, which then keeps the
            answers that it gave: no bandwidth floor, no bridging, and its host time.
        most_fixed_us: Under a timing with host time, how much of the fixed cost may be the
            device's.
        bandwidth_share: The share of the profile's bandwidth that its answers may reach. It is
            above 1 where its own rows beat the profile.
        has_chunks: Whether several new tokens over a cached prefix were measured.
        alternatives: The same regime under its other timings, in order of preference.
    """

    layers: tuple[Layer, ...]
    calibration: Calibration
    measured_range: np.ndarray
    grid: np.ndarray
    seen: np.ndarray = field(default_factory=_no_fingerprints)
    inherited: np.ndarray | None = field(default_factory=_no_fingerprints)
    card: dict[str, Any] = field(default_factory=dict)
    feature_range: dict[str, list[float]] = field(default_factory=dict)
    timing: Timing | None = None
    most_fixed_us: float = 0.0
    bandwidth_share: float = 1.0
    has_chunks: bool = False
    alternatives: tuple["RegimeModel", ...] = ()

    @property
    def by_timing(self) -> tuple["RegimeModel", ...]:
        """The regime's model for each of its timings, with this preferred one first."""
        return self, *self.alternatives

    def lineage(self) -> np.ndarray | None:
        """Return the fingerprints of its own shapes and its bases', or None if they are unknown."""
        if self.inherited is None:
            return None
        return np.union1d(self.seen, self.inherited)

    def has_seen(self, family: Family, codes: np.ndarray, through_base: bool = False) -> np.ndarray:
        """Say for each shape whether the model was fitted to it, in its dtype or a twin of that.

        With `through_base`, the shapes of its bases count too. If those are unknown, any shape may
        have been among them.
        """
        seen = self.lineage() if through_base else self.seen
        if seen is None:
            return np.ones(len(codes), bool)
        if "dtype" not in family.names:
            return np.isin(fingerprints(family, codes), seen)
        dtype_column = family.names.index("dtype")
        is_seen = np.zeros(len(codes), bool)
        for dtype_code in np.unique(codes[:, dtype_column]):
            rows = codes[:, dtype_column] == dtype_code
            as_twin = codes[rows]
            for twin in twins(DTYPE.decode(dtype_code)):
                as_twin[:, dtype_column] = DTYPE.encode(twin)
                is_seen[rows] |= np.isin(fingerprints(family, as_twin), seen)
        return is_seen


def fingerprints(family: Family, codes: np.ndarray) -> np.ndarray:
    """Return a 32-bit checksum of each shape.

    A field that a later release added counts only where it departs from its default, so a shape
    keeps its fingerprint for good.
    """
    whole_codes = codes.astype("<i8")
    first_added = len(family.fields) - len(family.added_defaults)
    checksums = np.array(
        [zlib.crc32(row.tobytes()) for row in whole_codes[:, :first_added]], dtype=np.uint32
    )
    for column, added in enumerate(family.fields[first_added:], first_added):
        for row in np.flatnonzero(whole_codes[:, column] != added.encode(added.default)):
            departure = f"{added.name}={whole_codes[row, column]}"
            checksums[row] = zlib.crc32(departure.encode(), int(checksums[row]))
    return checksums
