"""The steps of a search for the best way to serve a model on some devices.

A *split* is a choice of tensor and expert parallelism. Each is simulated as a closed loop, at
rising concurrency, until it misses a limit on latency.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from opperf_ml.core.errors import UsageError
from opperf_ml.llm.architecture import Architecture
from opperf_ml.llm.deployment import check_split
from opperf_ml.llm.memory import Memory
from opperf_ml.simulation.result import Simulation

MOST_CONCURRENCY_TRIED = 1024
# The search ends when a concurrency that misses is within this ratio of one that meets the limits.
_CLOSE_ENOUGH = 1.05


class Split(NamedTuple):
    tp: int
    ep: int


@dataclass(frozen=True)
class LatencyLimits:
    """Limits on the median TTFT and on the mean TPOT.

    TTFT takes the median because a closed loop starts with a burst that real traffic lacks.
    """

    ttft_us: float
    tpot_us: float

    def ratios(self, run: Simulation) -> dict[str, float]:
        """Divide each of the run's times by its limit, so that a miss is above 1."""
        return {"TTFT": run.median_ttft_us / self.ttft_us, "TPOT": run.mean_tpot_us / self.tpot_us}

    def worst_ratio(self, run: Simulation) -> float:
        return max(self.ratios(run).values())

    def are_met(self, run: Simulation) -> bool:
        return self.worst_ratio(run) <= 1


def splits(model: Architecture, devices: int) -> Iterator[Split]:
    """Yield each split that vLLM can run on all the devices.

    Experts are either split by width, with ep at 1, or shared out over a group of whole replicas.
    """
    divisors = [size for size in range(1, devices + 1) if devices % size == 0]
    for tp in divisors:
        for ep in divisors:
            if (ep == 1 or ep % tp == 0) and _can_run(model, tp, ep):
                yield Split(tp, ep)


def _can_run(model: Architecture, tp: int, ep: int) -> bool:
    try:
        check_split(model, tp, ep)
    except UsageError:
        return False
    return ep == 1 or (model.experts is not None and model.experts.count % ep == 0)


def requests_that_fit(memory: Memory, tokens: int) -> int:
    """Return how many requests of this length the cache holds at once."""
    return int(max(memory.kv_bytes, 0) // memory.request_bytes(tokens))


def search_concurrency(
    simulate_at: Callable[[int], Simulation], most: int, limits: LatencyLimits
) -> dict[int, Simulation]:
    """Double the concurrency until a limit is missed, then bisect. Return the runs in order."""
    most = min(most, MOST_CONCURRENCY_TRIED)
    runs = {}
    highest_met = 0
    lowest_missed = None
    concurrency = 1
    while concurrency > highest_met:
        runs[concurrency] = simulate_at(concurrency)
        if limits.are_met(runs[concurrency]):
            highest_met = concurrency
        else:
            lowest_missed = concurrency
        if lowest_missed is None:
            concurrency = min(2 * highest_met, most)
        elif lowest_missed <= _CLOSE_ENOUGH * highest_met:
            break
        else:
            concurrency = (highest_met + lowest_missed) // 2
    return dict(sorted(runs.items()))
