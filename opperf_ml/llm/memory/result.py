"""The account of one device's memory that a user receives."""

import math
from dataclasses import dataclass
from typing import Literal

Source = Literal["computed", "fitted", "assumed"]


@dataclass(frozen=True)
class MemoryPart:
    """One use of a device's memory.

    Attributes:
        name: What it is, in words.
        kind: "weights", "activations", "graphs", "buffers", "reserve", "cache" or "unusable".
        size_bytes: Its size. The cache's is negative if the other parts leave it no room.
        source: "computed" from the model's sizes and the engine's rules, "fitted" to start-up logs
            of this engine on this vendor's chips, or "assumed".
    """

    name: str
    kind: str
    size_bytes: int
    source: Source


@dataclass(frozen=True)
class CachePages:
    """The pages of a hybrid model, in which some layers attend and the others keep a state.

    Attributes:
        block_tokens: A request's cache grows by this many tokens at a time.
        block_bytes: What such a block takes in all the layers that attend.
        state_bytes: What a request's states take in all the other layers, as whole pages.
    """

    block_tokens: int
    block_bytes: int
    state_bytes: int


@dataclass(frozen=True)
class Memory:
    """The fullest device's weights, its room for the KV cache, and where the rest goes.

    Attributes:
        weights_bytes: The model's weights on the device.
        kv_bytes_per_token: What a token takes in all the layers, while no window has passed it.
        kv_capacity_tokens: How many such tokens fit beside one request's states, or 0.
        kv_bytes: What is left for caches and states. It is negative if the rest does not fit.
        state_bytes_per_request: What layers keep for a request of any length, before any paging.
        windows: Each sliding window's length, and its layers' part of `kv_bytes_per_token`.
        pages: How a hybrid model's cache is paged. None where it is counted by the token.
        parts: Every use of the device's memory. They add up to its rated size.
        failure: Why the engine would not start, or None if it would.
        memory_share: The engine's share of the memory that it can see.
        max_batch_tokens: The token budget that the activations are for.
        max_requests: The limit on requests that they are for.
        stage: The pipeline stage, from 0, whose devices hold the fewest tokens.
        assumptions: What had to be assumed of the memory, in words.
        stages: How many stages the pipeline has.
    """

    weights_bytes: int
    kv_bytes_per_token: int
    kv_capacity_tokens: int
    kv_bytes: int
    state_bytes_per_request: int
    windows: tuple[tuple[int, int], ...]
    pages: CachePages | None = None
    parts: tuple[MemoryPart, ...] = ()
    failure: str | None = None
    memory_share: float | None = None
    max_batch_tokens: int | None = None
    max_requests: int | None = None
    stage: int = 0
    assumptions: tuple[str, ...] = ()
    stages: int = 1

    @property
    def fits(self) -> bool:
        """Whether the engine would start. If not, `failure` says why."""
        return self.kv_capacity_tokens > 0 and self.failure is None

    def request_bytes(self, *lengths: float) -> float:
        """Add up the cache that some requests hold.

        Args:
            *lengths: Each request's tokens.

        Returns:
            Their bytes on the device.
        """
        if pages := self.pages:
            block_tokens = pages.block_tokens
            blocks = sum([math.ceil(length / block_tokens) for length in lengths])
            return blocks * pages.block_bytes + len(lengths) * pages.state_bytes
        held: float = len(lengths) * self.state_bytes_per_request
        held += sum(lengths) * self.kv_bytes_per_token
        for window, token_bytes in self.windows:
            passed_tokens = sum([length - window for length in lengths if length > window])
            held -= token_bytes * passed_tokens
        return held


def shortfall(memory: Memory, hardware: str) -> str:
    """Why a model does not fit, in words."""
    return f"the model does not fit on {hardware}: {memory.failure or 'its cache holds no token'}"
