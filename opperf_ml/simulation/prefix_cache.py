"""One replica's prefix cache: the starts of prompts that it need not compute again.

Running requests share one copy of a segment. When the last of them ends, the segment stays until
its room is needed, and the least recently used go first.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from opperf_ml.simulation.request import Prefix


@dataclass(slots=True)
class _SegmentInUse:
    tokens: int = 0
    users: int = 0


class PrefixCache:
    def __init__(self, block_tokens: int) -> None:
        self.shared_tokens = 0  # What sharing saves: the users' tokens, less the segments' own.
        self._block_tokens = block_tokens
        self._in_use: dict[Hashable, _SegmentInUse] = {}
        self._idle: OrderedDict[Hashable, int] = OrderedDict()  # The least recently used first.
        self._idle_tokens = 0

    def hit_tokens(self, prefix: Prefix, prompt_tokens: int) -> int:
        """A hit covers whole blocks from the start, and never the prompt's last token."""
        hit = 0
        for key, tokens in prefix:
            segment = self._in_use.get(key)
            cached = segment.tokens if segment else self._idle.get(key, 0)
            hit += min(cached, tokens)
            if cached < tokens:
                break
        hit = min(hit, prompt_tokens - 1)
        return hit - hit % self._block_tokens

    def tokens_in_use(self, prefix: Prefix) -> int:
        """How much of a prefix running requests hold already, so that it needs no new room."""
        held = 0
        for key, tokens in prefix:
            if key not in self._in_use:
                break
            held += min(self._in_use[key].tokens, tokens)
        return held

    def acquire(self, prefix: Prefix) -> None:
        for key, tokens in prefix:
            segment = self._in_use.get(key)
            if not segment:
                idle_tokens = self._idle.pop(key, 0)
                self._idle_tokens -= idle_tokens
                self.shared_tokens -= idle_tokens
                segment = _SegmentInUse(idle_tokens)
                self._in_use[key] = segment
            self.shared_tokens += min(segment.tokens, tokens)
            segment.tokens = max(segment.tokens, tokens)
            segment.users += 1

    def release(self, prefix: Prefix, cached_tokens: int) -> None:
        """A request that had so many tokens cached is gone. Its end is the first to be evicted."""
        # Nobody will ask for the tokens past its prefix, but they push older segments out.
        unshared_tokens = cached_tokens - sum(tokens for _, tokens in prefix)
        if unshared_tokens > 0:
            self._leave_idle(object(), unshared_tokens)
        for key, tokens in reversed(prefix):
            segment = self._in_use[key]
            segment.users -= 1
            self.shared_tokens -= tokens
            if not segment.users:
                del self._in_use[key]
                self.shared_tokens += segment.tokens
                self._leave_idle(key, segment.tokens)

    def evict_down_to(self, room_tokens: float) -> None:
        """Keep no more idle tokens than the running requests leave room for."""
        excess = self._idle_tokens - max(int(room_tokens), 0)
        while excess > 0:
            key, tokens = next(iter(self._idle.items()))
            evicted = min(tokens, excess)
            if evicted == tokens:
                del self._idle[key]
            else:
                self._idle[key] -= evicted
            self._idle_tokens -= evicted
            excess -= evicted

    def _leave_idle(self, key: Hashable, tokens: int) -> None:
        self._idle[key] = tokens
        self._idle_tokens += tokens
