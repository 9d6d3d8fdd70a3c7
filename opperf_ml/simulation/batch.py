"""The batches that a scheduler makes.

A step gives each of its requests either a *chunk*, which is a part of the prompt, or a *decode*,
which extends the answer.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opperf_ml.simulation.decodes import Decodes
from opperf_ml.simulation.request import Request

# What a `StepModel` takes: the new tokens and the cached tokens of each request.
TokenCounts = list[tuple[int, int]]


class Chunk(NamedTuple):
    """So many tokens of a request's prompt, after those that are cached."""

    request: Request
    tokens: int
    cached_tokens: int
    is_last: bool


@dataclass(slots=True)
class Batch:
    """One replica's work in a step. Decodes alone may be good for several steps in a row."""

    decodes: Decodes
    decode_tokens: int  # The new tokens of each decode: its own, and the drafts that it verifies.
    chunks: Sequence[Chunk] = ()
    most_steps: int = 1  # The steps until its scheduler would choose otherwise, if nothing arrives.
    gave_target_up: bool = False  # Whether a latency target left no room, and was set aside.

    @property
    def new_tokens(self) -> int:
        return len(self.decodes) * self.decode_tokens + sum(chunk.tokens for chunk in self.chunks)

    def token_counts(self, after_steps: float = 0) -> TokenCounts:
        """Describe the first step, or a later one. It holds until the scheduler's `finish`."""
        new = self.decode_tokens
        counts = [(new, context) for context in self.decodes.contexts(after_steps)]
        for chunk in self.chunks:
            counts.append((chunk.tokens, chunk.cached_tokens))
        return counts


def most_steps_while(holds: Callable[[int], bool], limit: int) -> int:
    """Return the greatest count of steps, up to `limit`, for which a condition holds, or else 1.

    Once the condition fails, it must fail for every greater count.
    """
    if holds(limit):
        return limit
    counts_that_hold = bisect_left(range(1, limit), True, key=lambda steps: not holds(steps))
    return max(counts_that_hold, 1)
