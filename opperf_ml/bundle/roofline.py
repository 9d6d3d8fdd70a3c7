"""The roofline, which turns a shape's work terms (its times at peak rates) into one time.

    device = launch + p-norm(floor, work that overlaps) + work that does not
    time   = soft maximum(device, host floor)

Some terms are *gated*. They count only past the *cliff*, which is a fitted threshold on the
family's first feature: the working set over the size of the cache, say.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import assumed
from opperf_ml.features import Description
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family

# What a roofline tells the corrections about a shape. These come after the family's features.
DERIVED_FEATURES = ("roofline", "compute_share", "memory_share", "past_cliff", "fixed_share")
LOG_ROOFLINE, COMPUTE_SHARE, MEMORY_SHARE, PAST_CLIFF, FIXED_SHARE = range(len(DERIVED_FEATURES))

# Every family lists these terms, and this feature, first.
COMPUTE_TERM = 0
MEMORY_TERM = 1
CLIFF_FEATURE = 0

# The compiled kernel takes this root as three square roots.
HOST_POWER = assumed(
    8,
    "The host launches while the device works, so a call takes nearly the greater of their two "
    "times, which a p-norm of this power gives.",
)
_FLOOR_OVER_LAUNCH = assumed(
    0.25,
    "Where no measurement shows the device's least working time, it is taken as this share of the "
    "launch cost.",
)
_HOST_OVER_LAUNCH = assumed(
    0.5,
    "With no measurements, the host's floor is this share of the launch cost, so that it barely "
    "shows.",
)
_ANALYTICAL_POWER = assumed(
    4.0,
    "With no measurements, work that overlaps combines in a p-norm of this power, which is a "
    "maximum with a rounded corner.",
)
_ANALYTICAL_STEEPNESS = assumed(
    4.0,
    "With no measurements, the cache's cliff has this slope in the logarithm of the working set, "
    "so it is mostly passed between half the cache's size and twice it.",
)
_LARGEST_EXPONENT = 50.0  # Keeps `exp` from overflowing, far before the cliff.


@jitable
def cliff_gate(position: Any, cliff: float, steepness: float) -> Any:
    """Rise from 0 to 1 as `position`, a number or an array, passes the cliff."""
    return 1 / (1 + np.exp(np.minimum(steepness * (cliff - position), _LARGEST_EXPONENT)))


def fixed_share_of(inputs: np.ndarray) -> np.ndarray:
    """Pick, from `Roofline.inputs`, the share of each shape's time that is fixed cost."""
    derived = inputs[:, -len(DERIVED_FEATURES) :]
    return derived[:, FIXED_SHARE].astype(np.float64)


@dataclass(frozen=True)
class Roofline:
    """The weights and the fixed costs of the formula above.

    Attributes:
        overlapped: Each term's weight inside the p-norm.
        serial: Each term's weight outside it.
        gated: 1 for each term that counts only past the cliff, and 0 for the others.
        floor_us: The least that the p-norm can be.
        launch_us: The device's fixed cost of a call.
        host_us: The host's floor, which is the time that it takes to launch a call.
        power: The p of the p-norm. The greater it is, the better the work overlaps.
        cliff: Where the cliff lies, in the logarithm of the first feature.
        steepness: How sharply the gated terms come in there.
    """

    overlapped: np.ndarray
    serial: np.ndarray
    gated: np.ndarray
    floor_us: float
    launch_us: float
    host_us: float
    power: float
    cliff: float
    steepness: float

    @classmethod
    def analytical(cls, family: Family, hardware: Hardware, regime: str = "") -> "Roofline":
        """Make a roofline with no measurements, from the profile's default efficiencies."""
        variant = family.regime_parts[regime].variant if regime else ""
        prior = family.prior(hardware, variant)
        efficiency = {
            "": 1.0,
            "compute": hardware.compute_efficiency,
            "memory": hardware.memory_efficiency,
            "vector": prior.vector_efficiency,
        }
        weights = {**family.weights, **prior.weights}.values()
        efficiencies = np.array([efficiency[weight.limit] for weight in weights])
        launch_us = hardware.vector_launch_us if family.on_vector_units else hardware.launch_us
        return cls(
            overlapped=np.array([weight.overlapped for weight in weights]) / efficiencies,
            serial=np.array([weight.serial for weight in weights]) / efficiencies,
            gated=np.array([float(weight.past_cliff) for weight in weights]),
            floor_us=launch_us * _FLOOR_OVER_LAUNCH,
            launch_us=prior.launch_us or launch_us,
            host_us=launch_us * _HOST_OVER_LAUNCH,
            power=_ANALYTICAL_POWER,
            cliff=0.0,
            steepness=_ANALYTICAL_STEEPNESS,
        )

    def without_host(self, most_fixed_us: float) -> "Roofline":
        """Drop the host's floor, and any fixed cost beyond what the device is taken to have."""
        launch_us = min(self.launch_us, most_fixed_us)
        most_floor_us = max(most_fixed_us - launch_us, launch_us * _FLOOR_OVER_LAUNCH)
        floor_us = min(self.floor_us, most_floor_us)
        return replace(self, launch_us=launch_us, floor_us=floor_us, host_us=0.0)

    def gate(self, shapes: Description) -> np.ndarray:
        """Say how far each shape is past the cliff, from 0 to 1."""
        position = shapes.features[:, CLIFF_FEATURE].astype(np.float64)
        return cliff_gate(position, self.cliff, self.steepness)

    def active_terms(self, shapes: Description) -> np.ndarray:
        """Return the shapes' work terms, with the gated ones scaled by the gate."""
        return shapes.terms * (1 - self.gated + self.gated * self.gate(shapes)[:, None])

    def time_us(self, shapes: Description) -> np.ndarray:
        """Return each shape's time, before any correction."""
        terms = self.active_terms(shapes)
        overlapping = np.column_stack([terms * self.overlapped, np.full(len(terms), self.floor_us)])
        device_us = self.launch_us + _p_norm(overlapping, self.power) + terms @ self.serial
        return device_us * (1 + (self.host_us / device_us) ** HOST_POWER) ** (1 / HOST_POWER)

    def inputs(self, shapes: Description) -> np.ndarray:
        """Return what the corrections see: the features, and then `DERIVED_FEATURES`."""
        time_us = self.time_us(shapes)
        fixed_us = max(self.launch_us + self.floor_us, self.host_us)
        columns = [
            shapes.features,
            np.log(time_us),
            shapes.terms[:, COMPUTE_TERM] / time_us,
            shapes.terms[:, MEMORY_TERM] / time_us,
            self.gate(shapes),
            fixed_us / time_us,
        ]
        return np.column_stack(columns).astype(np.float32)


def _p_norm(rows: np.ndarray, power: float) -> np.ndarray:
    """Take each row's p-norm in units of its largest entry, so that no power overflows."""
    largest = rows.max(axis=1)
    return largest * ((rows / largest[:, None]) ** power).sum(axis=1) ** (1 / power)
