"""The search of a plan for a closed loop.

Each split is simulated at rising concurrency, until it misses a limit on latency.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from opperf_ml.core.errors import UsageError
from opperf_ml.llm.architecture import Architecture
from opperf_ml.llm.deployment import check_split
from opperf_ml.llm.memory import Memory
from opperf_ml.simulation.result import Simulation
from opperf_ml.simulation.sizing.choices import Split, even_sizes

MOST_CONCURRENCY_TRIED = 1024
# The search ends when a concurrency that misses is within this ratio of one that meets the limits.
_CLOSE_ENOUGH = 1.05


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


def splits(model: Architecture, devices: int, node_devices: int) -> Iterator[Split]:
    """Yield each split that vLLM can run, and that either fills the devices or suits a machine."""
    divisors = [size for size in range(1, devices + 1) if devices % size == 0]
    sizes = sorted({*divisors, *even_sizes(node_devices, devices)})
    for tp in sizes:
        for ep in sizes:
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
