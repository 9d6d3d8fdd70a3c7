"""What a user asks of a sampling run."""

from dataclasses import dataclass

from opperf_ml.sampler import STRATEGIES

DEFAULT_BUDGET = 300
OPEN_ENDED_BUDGET = 5000  # Where time or a target error is what ends the run.
DEFAULT_TIMEOUT_S = 120.0
TIMERS = ("graph", "eager", "profiler")
CACHE_MODES = ("cold", "warm")


@dataclass(frozen=True)
class Options:
    budget: int | None = None
    minutes: float | None = None
    target_error: float | None = None
    strategy: str = STRATEGIES[0]
    seed: int = 0
    dtype: str | None = None
    timer: str | None = None
    cache: str = CACHE_MODES[0]
    max_latency_ms: float | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S
    model: str | None = None
    tp: tuple[int, ...] = (1,)
    shapes: str | None = None
    retry_failed: bool = False
    holdout: bool = False
