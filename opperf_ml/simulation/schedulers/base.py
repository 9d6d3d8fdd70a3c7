"""What a way of batching must do, and what it is given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from opperf_ml.llm.memory import Memory
from opperf_ml.simulation.batch import Batch, TokenCounts
from opperf_ml.simulation.request import Request

# Cuts a step's budget for prompts, as a latency target does. It is given the step's decodes, each
# prompt's tokens to go and cached tokens, and the budget. It returns None if no useful cut will do.
BudgetCut = Callable[[TokenCounts, Iterable[tuple[int, int]], int], int | None]


class Role(Enum):
    """Which part of a request a replica serves."""

    WHOLE = auto()
    PREFILL = auto()  # It computes the prompt, and hands the request on.
    DECODE = auto()  # Prompts arrive cached.


@dataclass(frozen=True)
class BatchingRules:
    """The limits that an engine is launched with, and how its requests advance."""

    max_batch_tokens: int
    max_requests: int
    memory: Memory
    role: Role = Role.WHOLE
    decode_tokens: int = 1  # The new tokens of a decode: its own, and the drafts that it verifies.
    accept_length: float = 1.0  # The tokens that a decode gains in a step.
    chunked_prefill: bool = True
    prefix_caching: bool = False
    block_tokens: int = 16  # A hit in the prefix cache is a multiple of this.

    @property
    def most_running(self) -> int:
        """No more requests run than could all decode within one step's budget."""
        return min(self.max_requests, max(self.max_batch_tokens // self.decode_tokens, 1))


class Scheduler(Protocol):
    """Keeps one replica's queues and accounts for its KV cache.

    It has no clock. It is told the time, and notes it on a request at its first and last tokens.
    In a pipeline, it is asked for the next batch before earlier ones have finished.
    """

    def add(self, request: Request) -> None:
        """Queue a request that has arrived."""

    def next_batch(self, now_us: float) -> Batch | None:
        """Choose the next step's work. None means that there is none for now."""

    def finish(self, batch: Batch, now_us: float, steps: int) -> list[Request]:
        """Account for `steps` steps of the batch, and return the requests that leave."""

    def kv_share(self) -> float:
        """The share of the KV cache that the running requests hold."""

    def hit_tokens(self, request: Request) -> int:
        """The tokens of a request's prompt that it would not have to compute, if it came now."""

    def contexts(self, after_steps: int) -> dict[Request, int]:
        """Each decoding request's cached tokens, after so many steps of the batch in flight."""
