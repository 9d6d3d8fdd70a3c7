"""The model of one regime: the shapes of a family that run the same kernel on one chip."""

import dataclasses
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opperf_ml.features import describe
from opperf_ml.hardware import Hardware
from opperf_ml.model.intervals import Calibration
from opperf_ml.model.roofline import Roofline
from opperf_ml.model.trees import Trees
from opperf_ml.model.trend import Trend
from opperf_ml.ops import Family


@dataclass(frozen=True)
class Layer:
    """A roofline and the corrections to its logarithm, for the profile that they were fitted with."""

    hardware: Hardware
    roofline: Roofline
    trend: Trend = field(default_factory=Trend.none)
    trees: Trees = field(default_factory=Trees.blank)

    def correction(self, family: Family, codes: np.ndarray) -> np.ndarray:
        inputs = self.roofline.inputs(describe(family, self.hardware, codes))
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
    measured_range: np.ndarray  # [2, fields + 1]: least and greatest codes, then the family's ranged feature.
    grid: np.ndarray  # [fields, MOST_GRID_VALUES]: a coarsely measured size's values, rising; else zeros.
    seen: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint32))  # Fingerprints of the training shapes.
    card: dict[str, Any] = field(default_factory=dict)  # Provenance and errors.

    def has_seen(self, codes: np.ndarray) -> np.ndarray:
        return np.isin(fingerprints(codes), self.seen)


def fingerprints(codes: np.ndarray) -> np.ndarray:
    return np.array([zlib.crc32(row.tobytes()) for row in codes.astype("<i8")], dtype=np.uint32)
