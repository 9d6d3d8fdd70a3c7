"""What a timing method includes, and so how far its times are from those inside a running model."""

import re
from dataclasses import dataclass

from opperf_ml.hardware import Hardware

MEASURED, SERVING = TIMINGS = ("measured", "serving")

_DEVICE_ONLY = {"profiler", "profile", "graph", "msmodeling"}


@dataclass(frozen=True)
class Timing:
    name: str  # The method, then the software's versions.
    host: bool = False  # Whether the host's launch cost may be in its times.
    cold: bool = False  # Whether weights and caches came from memory.
    in_model: bool = False  # Whether it was taken inside a running model.

    @classmethod
    def named(cls, name: str, hardware: Hardware) -> "Timing":
        """Told from the method's words. One that says nothing may hold host time, and ran with a warm cache."""
        method = re.split(r" \S+=", name.lower())[0]
        words, in_model = set(re.split(r"[\W_]+", method)), method in ("profiler", "profile")
        device_only = (
            bool(words & _DEVICE_ONLY) or method == "aiconfigurator" or hardware.vendor == "cpu"
        )
        return cls(name, not device_only, in_model or "cold" in words, in_model)

    @property
    def distance_from_serving(self) -> tuple[bool, bool, bool]:
        return not self.in_model, self.host, not self.cold
