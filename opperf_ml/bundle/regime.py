"""The model of one regime: the shapes of a family that run the same kernel on one chip."""

import dataclasses
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opperf_ml.bundle.calibration import Calibration
from opperf_ml.bundle.roofline import Roofline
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
    """A roofline and the corrections to its logarithm, for the profile and formulas that they were fitted with."""

    hardware: Hardware
    formulas: Formulas
    roofline: Roofline
    trend: Trend = field(default_factory=Trend.none)
    trees: Trees = field(default_factory=Trees.blank)

    def describe(self, family: Family, codes: np.ndarray) -> Description:
        return describe(family, self.hardware, codes, self.formulas)

    def roofline_today(self, family: Family) -> Roofline:
        """The roofline over the terms that new models are fitted on. A term that it lacks has weight 0."""

        def by_name(weights: np.ndarray) -> np.ndarray:
            known = dict(zip(self.formulas.terms, weights, strict=True))
            return np.array([known.get(name, 0.0) for name in family.weights])

        roofline, gated = (
            self.roofline,
            np.array([float(each.past_cliff) for each in family.weights.values()]),
        )
        return dataclasses.replace(
            roofline,
            overlapped=by_name(roofline.overlapped),
            serial=by_name(roofline.serial),
            gated=gated,
        )

    def correction(self, family: Family, codes: np.ndarray) -> np.ndarray:
        inputs = self.roofline.inputs(self.describe(family, codes))
        return self.trend.predict(inputs) + self.trees.predict(inputs)

    def scaled(self, share: float) -> "Layer":
        """The same layer with `share` of its corrections."""
        trend = dataclasses.replace(self.trend, weights=self.trend.weights * np.float32(share))
        trees = dataclasses.replace(self.trees, leaves=self.trees.leaves * np.float32(share))
        return dataclasses.replace(self, trend=trend, trees=trees)


@dataclass(frozen=True)
class RegimeModel:
    """The answer is the last layer's roofline times every layer's correction. Earlier layers are inherited."""

    layers: tuple[Layer, ...]
    calibration: Calibration
    measured_range: np.ndarray  # [2, fields]: least and greatest codes.
    grid: (
        np.ndarray
    )  # [fields, MOST_GRID_VALUES]: a coarsely measured size's values, rising; else zeros.
    seen: np.ndarray = field(
        default_factory=lambda: np.zeros(0, np.uint32)
    )  # Fingerprints of its own shapes.
    # Those of the models that it was adapted from. None where an older release did not record them.
    inherited: np.ndarray | None = field(default_factory=lambda: np.zeros(0, np.uint32))
    card: dict[str, Any] = field(default_factory=dict)  # Provenance and errors.
    feature_range: dict[str, list[float]] = field(
        default_factory=dict
    )  # Least and greatest logarithm, by name.
    # None for a model of format 1. That keeps the answers it gave: no bandwidth floor, no bridging, and its host time.
    timing: Timing | None = None
    most_fixed_us: float = (
        0.0  # Under a timing with host time: how much of the fixed cost may be the device's.
    )
    bandwidth_share: float = 1.0  # Above 1 where its own rows beat the profile's bandwidth.
    has_chunks: bool = False  # Whether several new tokens over a cached prefix were measured.
    alternatives: tuple[
        "RegimeModel", ...
    ] = ()  # The same regime under its other timings, in order of preference.

    @property
    def by_timing(self) -> tuple["RegimeModel", ...]:
        return self, *self.alternatives

    def lineage(self) -> np.ndarray | None:
        """The fingerprints of every shape that has shaped it, if they are known."""
        return None if self.inherited is None else np.union1d(self.seen, self.inherited)

    def has_seen(self, family: Family, codes: np.ndarray, through_base: bool = False) -> np.ndarray:
        """Which of these shapes it was fitted to, in their own dtype or a twin of it; or else a base was."""
        seen = self.lineage() if through_base else self.seen
        if seen is None:
            return np.ones(len(codes), bool)
        if "dtype" not in family.names:
            return np.isin(fingerprints(family, codes), seen)
        column, found = family.names.index("dtype"), np.zeros(len(codes), bool)
        for code in np.unique(codes[:, column]):
            alike = codes[:, column] == code
            respelled = codes[alike]
            for twin in twins(DTYPE.decode(code)):
                respelled[:, column] = DTYPE.encode(twin)
                found[alike] |= np.isin(fingerprints(family, respelled), seen)
        return found


def fingerprints(family: Family, codes: np.ndarray) -> np.ndarray:
    """Added fields count only where they depart from their default, so a shape keeps its fingerprint for good."""
    whole, first = codes.astype("<i8"), len(family.fields) - len(family.added_defaults)
    found = np.array([zlib.crc32(row.tobytes()) for row in whole[:, :first]], dtype=np.uint32)
    for place, each in enumerate(family.fields[first:], first):
        for row in np.flatnonzero(whole[:, place] != each.encode(each.default)):
            found[row] = zlib.crc32(f"{each.name}={whole[row, place]}".encode(), int(found[row]))
    return found
