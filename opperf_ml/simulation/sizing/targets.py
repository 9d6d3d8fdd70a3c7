"""Targets for latency, which a given percentile of the requests has to meet."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opperf_ml.core.constants import assumed
from opperf_ml.simulation.metrics import RequestLog

_REQUESTS_PAST_THE_PERCENTILE = assumed(10, "This many requests in the tail settle a percentile.")


class Latencies(NamedTuple):
    ttft_us: float
    tpot_us: float


@dataclass(frozen=True)
class Targets:
    """A target that was not given is infinite."""

    ttft_us: float
    tpot_us: float
    percentile: float

    @property
    def name(self) -> str:
        return f"p{self.percentile:g}"

    @property
    def settings_ms(self) -> dict[str, float]:
        """Those that were given, as the scheduler's settings."""
        targets_us = {"ttft_ms": self.ttft_us, "tpot_ms": self.tpot_us}
        return {name: us / 1000 for name, us in targets_us.items() if math.isfinite(us)}

    @property
    def requests_to_settle(self) -> int:
        return round(_REQUESTS_PAST_THE_PERCENTILE / (1 - self.percentile / 100))

    def latencies(self, log: RequestLog) -> Latencies:
        """Each latency at the percentile. TPOT is 0 if every answer is of one token."""
        tpot_us = log.tpot_us[~np.isnan(log.tpot_us)]
        return Latencies(
            ttft_us=float(np.percentile(log.ttft_us, self.percentile)),
            tpot_us=float(np.percentile(tpot_us, self.percentile)) if len(tpot_us) else 0.0,
        )

    def ratios(self, latencies: Latencies) -> dict[str, float]:
        """Divide each latency by its target, so that a miss is above 1."""
        return {"TTFT": latencies.ttft_us / self.ttft_us, "TPOT": latencies.tpot_us / self.tpot_us}

    def worst_ratio(self, latencies: Latencies) -> float:
        return max(self.ratios(latencies).values())

    def most_late(self, requests: int) -> int:
        """With more late requests than this among so many, the percentile is sure to be late."""
        return math.ceil(requests * (1 - self.percentile / 100)) + 1
