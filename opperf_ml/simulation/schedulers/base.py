"""What a way of batching must do, and what it is given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from opperf_ml.llm.memory import Memory
from opperf_ml.simulation.batch import Batch, Request, TokenCounts

# Cuts a step's budget for prompts, as a latency target does. It is given the step's decodes, each
# prompt's tokens to go and cached tokens, and the budget. It returns None to leave the budget be.
BudgetCut = Callable[[TokenCounts, Iterable[tuple[int, int]], int], int | None]


@dataclass(frozen=True)
class BatchingRules:
    """The limits that an engine is launched with, and how its requests advance."""

    max_batch_tokens: int
    max_requests: int
    memory: Memory
    accept_length: float = 1.0  # The tokens that a decode gains in a step.
    decode_only: bool = False  # Whether prompts arrive already cached.


class Scheduler(Protocol):
    """Keeps one replica's queues and accounts for its KV cache.

    It has no clock. It is told the time, and notes it on a request at its first and last tokens.
    """

    def add(self, request: Request) -> None:
        """Queue a request that has arrived."""

    def next_batch(self, now_us: float) -> Batch | None:
        """Choose the next step's work. None means that there is none until a request arrives."""

    def finish(self, batch: Batch, now_us: float, steps: int) -> list[Request]:
        """Account for `steps` steps of the batch, and return the requests that they finished."""
