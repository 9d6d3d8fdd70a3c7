"""The accounts of one replica's KV cache."""

from collections.abc import Callable

from opperf_ml.llm.memory import Memory
from opperf_ml.simulation.prefix_cache import PrefixCache
from opperf_ml.simulation.request import Request


class KvCache:
    """Knows which requests hold cache. Their lengths change every step, so it is told those."""

    def __init__(self, memory: Memory, block_tokens: int, caches_prefixes: bool) -> None:
        self._memory = memory
        self._prefixes = PrefixCache(block_tokens) if caches_prefixes else None
        self._final_bytes = 0.0  # What the requests will hold at their longest.

    def hit_tokens(self, request: Request) -> int:
        """The tokens of a waiting request's prompt that are cached now."""
        if self._prefixes and request.prefix:
            return self._prefixes.hit_tokens(request.prefix, request.prompt_tokens)
        return 0 if request.preemptions else request.known_hit_tokens

    def lasts_to_the_end(self, newcomer: Request | None = None) -> bool:
        """Whether every request, with any newcomer, has room for its whole answer."""
        needed_bytes = self._final_bytes
        if newcomer:
            needed_bytes += self._memory.request_bytes(newcomer.final_tokens)
        return needed_bytes <= self._room_bytes(newcomer)

    def holds(self, lengths: Callable[[], list[int]], newcomer: Request | None = None) -> bool:
        """Whether it has room for requests of these lengths, and for any newcomer's prompt."""
        if self.lasts_to_the_end(newcomer):  # That spares listing the lengths.
            return True
        needed_bytes = self._memory.request_bytes(*lengths())
        if newcomer:
            needed_bytes += self._memory.request_bytes(newcomer.prompt_tokens)
        return needed_bytes <= self._room_bytes(newcomer)

    def used_share(self, requests: int, tokens: float) -> float:
        """The share that so many requests hold, taking them to be of equal length."""
        if not requests:
            return 0.0
        held_bytes = requests * self._memory.request_bytes(tokens / requests)
        saved_bytes = self._room_bytes(None) - self._memory.kv_bytes
        return min(max(held_bytes - saved_bytes, 0.0) / self._memory.kv_bytes, 1.0)

    def acquire(self, request: Request) -> None:
        self._final_bytes += self._memory.request_bytes(request.final_tokens)
        if self._prefixes:
            self._prefixes.acquire(request.prefix)

    def release(self, request: Request) -> None:
        self._final_bytes -= self._memory.request_bytes(request.final_tokens)
        if self._prefixes:
            self._prefixes.release(request.prefix, int(request.cached_tokens))

    def evict_for(self, requests: int, tokens: float) -> None:
        """Drop the idle prefixes whose room these running requests have taken."""
        if self._prefixes:
            free_bytes = (1 - self.used_share(requests, tokens)) * self._memory.kv_bytes
            self._prefixes.evict_down_to(free_bytes / max(self._memory.kv_bytes_per_token, 1))

    def _room_bytes(self, newcomer: Request | None) -> float:
        """The cache's size, and what the requests save by sharing their prefixes."""
        if not self._prefixes:
            return self._memory.kv_bytes
        shared_tokens = self._prefixes.shared_tokens
        if newcomer:
            shared_tokens += self._prefixes.tokens_in_use(newcomer.prefix)
        # A sliding window has moved past the prefix, so its layers save nothing.
        window_bytes = sum(token_bytes for _, token_bytes in self._memory.windows)
        token_bytes = self._memory.kv_bytes_per_token - window_bytes
        return self._memory.kv_bytes + shared_tokens * token_bytes
