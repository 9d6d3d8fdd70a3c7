"""The roofline.

    device = launch + p-norm(floor, work that overlaps) + work that does not
    time   = soft maximum(device, host floor)

Terms marked `past_cliff` count only once the family's first feature (a working set over the cache size, say)
passes a fitted threshold.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opperf_ml.compiled.jit import jitable
from opperf_ml.features import Description
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family

DERIVED_FEATURES = ("roofline", "compute_share", "memory_share", "past_cliff", "fixed_share")
LOG_ROOFLINE, COMPUTE_SHARE, MEMORY_SHARE, PAST_CLIFF, FIXED_SHARE = range(len(DERIVED_FEATURES))
COMPUTE_TERM, MEMORY_TERM = range(2)
CLIFF_FEATURE = 0
HOST_POWER = 8  # The engine takes this root as three square roots.


@jitable
def cliff_gate(position: Any, cliff: float, steepness: float) -> Any:
    return 1 / (1 + np.exp(np.minimum(steepness * (cliff - position), 50.0)))


def fixed_share_of(inputs: np.ndarray) -> np.ndarray:
    """That column of `Roofline.inputs`."""
    return inputs[:, FIXED_SHARE - len(DERIVED_FEATURES)].astype(np.float64)


@dataclass(frozen=True)
class Roofline:
    overlapped: np.ndarray  # [terms]
    serial: np.ndarray  # [terms]
    gated: np.ndarray  # [terms], 1 for those that count only past the cliff
    floor_us: float
    launch_us: float
    host_us: float
    power: float
    cliff: float  # In the first feature's logarithm.
    steepness: float

    @classmethod
    def analytical(cls, family: Family, hardware: Hardware, regime: str = "") -> "Roofline":
        """From the profile's default efficiencies alone."""
        prior = family.prior(hardware, family.regime_parts[regime].variant if regime else "")
        efficiency = {
            "": 1.0,
            "compute": hardware.compute_efficiency,
            "memory": hardware.memory_efficiency,
            "vector": prior.vector_efficiency,
        }
        weights = {**family.weights, **prior.weights}.values()
        launch_us = hardware.vector_launch_us if family.on_vector_units else hardware.launch_us
        return cls(
            overlapped=np.array([each.overlapped / efficiency[each.limit] for each in weights]),
            serial=np.array([each.serial / efficiency[each.limit] for each in weights]),
            gated=np.array([float(each.past_cliff) for each in weights]),
            floor_us=launch_us / 4,
            launch_us=prior.launch_us or launch_us,
            host_us=launch_us / 2,
            power=4.0,
            cliff=0.0,
            steepness=4.0,
        )

    def without_host(self, most_fixed_us: float) -> "Roofline":
        """No host floor, and no more fixed cost than the kernels alone are taken to have."""
        launch_us = min(self.launch_us, most_fixed_us)
        floor_us = min(self.floor_us, max(most_fixed_us - launch_us, launch_us / 4))
        return replace(self, launch_us=launch_us, floor_us=floor_us, host_us=0.0)

    def gate(self, shapes: Description) -> np.ndarray:
        return cliff_gate(
            shapes.features[:, CLIFF_FEATURE].astype(np.float64), self.cliff, self.steepness
        )

    def active_terms(self, shapes: Description) -> np.ndarray:
        return shapes.terms * (1 - self.gated + self.gated * self.gate(shapes)[:, None])

    def time_us(self, shapes: Description) -> np.ndarray:
        terms = self.active_terms(shapes)
        scaled = np.column_stack([terms * self.overlapped, np.full(len(terms), self.floor_us)])
        largest = scaled.max(axis=1)
        norm = largest * ((scaled / largest[:, None]) ** self.power).sum(axis=1) ** (1 / self.power)
        device_us = self.launch_us + norm + terms @ self.serial
        return device_us * (1 + (self.host_us / device_us) ** HOST_POWER) ** (1 / HOST_POWER)

    def inputs(self, shapes: Description) -> np.ndarray:
        """What the corrections see: the features, then DERIVED_FEATURES."""
        time_us = self.time_us(shapes)
        shares = shapes.terms[:, [COMPUTE_TERM, MEMORY_TERM]] / time_us[:, None]
        fixed = max(self.launch_us + self.floor_us, self.host_us) / time_us
        derived = [np.log(time_us), shares, self.gate(shapes), fixed]
        return np.column_stack([shapes.features, *derived]).astype(np.float32)
