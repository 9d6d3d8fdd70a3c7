"""The best way to split a model over some devices: a loop over `simulate`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from opperf_ml.core.errors import UsageError
from opperf_ml.llm.architecture import Architecture
from opperf_ml.llm.deployment import check_split
from opperf_ml.llm.memory import Memory
from opperf_ml.simulation.run import Simulation

MOST_REQUESTS = 1024
_CLOSE_ENOUGH = 1.05  # Between a concurrency that meets the limits and one that does not.


@dataclass(frozen=True)
class Limits:
    """On the mean TPOT, and the median TTFT: a closed loop starts with a burst that real traffic lacks."""

    ttft_us: float
    tpot_us: float

    def loads(self, run: Simulation) -> dict[str, float]:
        """Above 1 where a limit is missed."""
        return {"TTFT": run.median_ttft_us / self.ttft_us, "TPOT": run.mean_tpot_us / self.tpot_us}

    def are_met(self, run: Simulation) -> bool:
        return max(self.loads(run).values()) <= 1


def splits(model: Architecture, devices: int) -> Iterator[tuple[int, int]]:
    """Each (tp, ep) that vLLM can run on all the devices: experts split by width, or over a group of replicas."""
    divisors = [size for size in range(1, devices + 1) if devices % size == 0]
    for tp in divisors:
        for ep in sorted({1, *(size for size in divisors if size % tp == 0)}):
            try:
                check_split(model, tp, ep)
            except UsageError:
                continue
            if ep == 1 or (model.experts and model.experts.count % ep == 0):
                yield tp, ep


def most_requests(memory: Memory, tokens: int) -> int:
    """How many requests of this length the cache holds at once."""
    return min(int(max(memory.kv_bytes, 0) // memory.request_bytes(tokens)), MOST_REQUESTS)


def over_concurrency(
    serve: Callable[..., Simulation], most: int, limits: Limits
) -> dict[int, Simulation]:
    """Doubling until a limit is missed, then closing in on the last concurrency that meets them."""
    runs, met, missed, concurrency = {}, 0, 0, 1
    while concurrency > met and not 0 < missed <= _CLOSE_ENOUGH * met:
        runs[concurrency] = serve(concurrency=concurrency)
        if limits.are_met(runs[concurrency]):
            met = concurrency
        else:
            missed = concurrency
        concurrency = (met + missed) // 2 if missed else min(2 * met, most)
    return dict(sorted(runs.items()))
