"""A request, and how far it has come."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

# The start of a prompt that others may share, as segments in order. Each has a key and its tokens.
# Two prompts share a segment if the keys are equal, as far as the shorter one goes.
Prefix = tuple[tuple[Hashable, int], ...]


@dataclass(slots=True, eq=False)
class Request:
    number: int  # Its place in the traffic.
    arrival_us: float
    prompt_tokens: int  # After a preemption, this includes the tokens that it had generated.
    final_tokens: int  # The most that it ever has in the cache, which is all but its last.
    decode_steps: int  # Those that it still needs after its prompt.
    prefix: Prefix = ()
    known_hit_tokens: int = 0  # Its log says that so many were cached, whatever came before it.
    ttft_target_us: float = math.inf
    tpot_target_us: float = math.inf
    hit_tokens: int = 0  # The tokens of its prompt that did not have to be computed.
    cached_tokens: float = 0  # A fraction stands for draft tokens that are accepted on average.
    replica: int = 0  # The number of the replica that has it, in its pool.
    preemptions: int = 0
    first_token_us: float | None = None
    last_token_us: float | None = None

    @property
    def tokens_to_go(self) -> int:
        """The tokens of its prompt that no step has been given yet."""
        return self.prompt_tokens - int(self.cached_tokens)

    def note_first_token(self, now_us: float) -> None:
        if self.first_token_us is None:  # After a preemption, it has had one already.
            self.first_token_us = now_us
