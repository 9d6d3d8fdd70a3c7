"""Requests, and the batches that a scheduler makes of them.

A step gives each of its requests either a *chunk*, which is a part of the prompt, or a *decode*,
which extends the answer. A *stretch* is a run of steps of one batch, simulated in one go.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# What a `StepModel` takes: the new tokens and the cached tokens of each request.
TokenCounts = list[tuple[int, int]]

TOKEN_TOLERANCE = 1e-9  # For the rounding error in a sum of fractions of a token.


@dataclass(slots=True, eq=False)
class Request:
    """A request, and how far its scheduler has brought it."""

    number: int  # Its place in the traffic.
    arrival_us: float
    prompt_tokens: int  # After a preemption, this includes the tokens that it had generated.
    final_tokens: int  # It is finished once this many are cached, which is all but its last.
    cached_tokens: float = 0  # A fraction stands for draft tokens that are accepted on average.
    is_decoding: bool = False  # Whether its whole prompt is cached.
    preemptions: int = 0
    first_token_us: float | None = None
    last_token_us: float | None = None

    def start_decoding(self, now_us: float) -> None:
        """Note that the whole prompt is cached, which yields a token."""
        self.is_decoding = True
        if self.first_token_us is None:
            self.first_token_us = now_us


class Chunk(NamedTuple):
    """So many tokens of a request's prompt."""

    request: Request
    tokens: int


@dataclass(slots=True)
class Batch:
    """The work of one step. A batch of decodes alone may be good for several steps in a row."""

    decodes: Sequence[Request]
    decode_tokens: int  # The new tokens of each decode: its own, and the drafts that it verifies.
    accept_length: float  # The tokens that each decode gains in a step.
    chunks: Sequence[Chunk] = ()
    prompt_budget: int = 0  # The tokens that the chunks were allowed together.
    most_steps: int = 1  # The steps until its scheduler would choose otherwise, if nothing arrives.
    # Requests that were found to need no step, and so were finished as the batch was formed.
    already_finished: Sequence[Request] = ()

    @property
    def has_work(self) -> bool:
        return bool(self.decodes or self.chunks)

    def token_counts(self, after_steps: float = 0) -> TokenCounts:
        """Describe the first step, or a later one. It holds until the scheduler's `finish`."""
        gained = after_steps * self.accept_length
        new = self.decode_tokens
        counts = [(new, int(request.cached_tokens + gained)) for request in self.decodes]
        for request, tokens in self.chunks:
            counts.append((tokens, int(request.cached_tokens)))
        return counts


@dataclass(slots=True)
class Stretch:
    """Steps in a row of one batch, and the time that they take together."""

    batch: Batch
    first_step: TokenCounts
    steps: int
    time_us: float


def most_steps_while(holds: Callable[[int], bool], limit: int) -> int:
    """Return the greatest count of steps, up to `limit`, for which a condition holds, or else 1.

    Once the condition fails, it must fail for every greater count.
    """
    if holds(limit):
        return limit
    counts_that_hold = bisect_left(range(1, limit), True, key=lambda steps: not holds(steps))
    return max(counts_that_hold, 1)


def steps_to_gain(tokens: float, accept_length: float) -> int:
    """Return how many decodes take a request this many tokens further."""
    return math.ceil(tokens / accept_length - TOKEN_TOLERANCE)
