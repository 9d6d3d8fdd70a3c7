"""Continuous batching: what every engine's scheduler shares.

Requests wait in the order of their arrival, and start to run when there is a place and cache for
them. When the cache fills, the newest request is preempted: it gives up its cache, and computes it
again later.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import ClassVar

from opperf_ml.simulation.batch import Batch, Chunk, most_steps_while
from opperf_ml.simulation.decodes import Decodes
from opperf_ml.simulation.kv_cache import KvCache
from opperf_ml.simulation.request import Request
from opperf_ml.simulation.schedulers.base import BatchingRules, BudgetCut, Role


class ContinuousBatching(ABC):
    """A `Scheduler`, but for the choice of what shares a step. A subclass makes that choice."""

    engine: ClassVar[str]  # The engine that batches so.
    chunks_by_default: ClassVar[bool] = True
    decodes_beside_prompts: ClassVar[bool] = True  # A forecast reads this in place of `fill`.

    def __init__(self, rules: BatchingRules, cut_budget: BudgetCut | None = None) -> None:
        self._rules = rules
        self._cut_budget = cut_budget
        self._most_running = rules.most_running
        self._cache = KvCache(rules.memory, rules.block_tokens, rules.prefix_caching)
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, None] = {}  # The oldest first.
        # Each running request is in one of these three.
        self._prompts: list[Request] = []  # Until the step of its last chunk has finished.
        self._ready = Decodes(rules.accept_length)
        self._in_flight: list[Decodes] = []

    @abstractmethod
    def fill(self, batch: Batch) -> None:
        """Give an empty batch its work, by calling `add_decodes` and `add_chunks`."""

    def has_room_for(self, request: Request) -> bool:
        """Whether the cache lets a waiting request start. By default, its prompt must fit."""
        return self._cache.holds(lambda: self._lengths(after_steps=1), request)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def next_batch(self, now_us: float) -> Batch | None:
        if not (self._running or self._waiting):
            return None
        if not self._cache.lasts_to_the_end():
            self._preempt_until_a_step_fits()
        batch = Batch(Decodes(self._rules.accept_length), self._rules.decode_tokens)
        if self._rules.role is Role.DECODE:
            self._admit_as_cached(now_us)
            self.add_decodes(batch)
        else:
            self.fill(batch)
        if not (batch.decodes or batch.chunks):
            return None
        if not batch.chunks:
            batch.most_steps = self._steps_unchanged(batch.decodes)
        return batch

    def finish(self, batch: Batch, now_us: float, steps: int) -> list[Request]:
        finished = []
        if batch.decodes:
            self._in_flight.remove(batch.decodes)
            finished = batch.decodes.advance(steps)
            self._make_ready(batch.decodes)
        for chunk in batch.chunks:
            if chunk.is_last:
                finished += self._end_prompt(chunk.request, now_us)
        for request in finished:
            request.last_token_us = now_us
            self._stop_running(request)
        return finished

    def kv_share(self) -> float:
        return self._cache.used_share(len(self._running), self._held_tokens())

    def hit_tokens(self, request: Request) -> int:
        if self._rules.role is Role.DECODE:
            return request.prompt_tokens - 1
        return self._cache.hit_tokens(request)

    def contexts(self, after_steps: int) -> dict[Request, int]:
        contexts = dict(zip(self._ready, self._ready.contexts(), strict=True))
        for decodes in self._in_flight:
            contexts.update(zip(decodes, decodes.contexts(after_steps), strict=True))
        return contexts

    def add_decodes(self, batch: Batch) -> None:
        """Give the batch a decode of every request that is ready for one."""
        if self._ready:
            batch.decodes, self._ready = self._ready, batch.decodes
            self._in_flight.append(batch.decodes)

    def add_chunks(self, batch: Batch) -> None:
        """Spend the tokens that the batch has left on prompts: those under way, then new ones."""
        if not (self._prompts or self._waiting):
            return
        budget = self._prompt_budget(batch)
        chunks: list[Chunk] = []
        for request in self._prompts:
            if budget > 0 and request.tokens_to_go:
                chunks.append(next_chunk(request, budget))
                budget -= chunks[-1].tokens
        while budget > 0 and self._can_admit():
            request = self._waiting[0]
            hit_tokens = self._cache.hit_tokens(request)
            new_tokens = request.prompt_tokens - hit_tokens
            if not self._rules.chunked_prefill and new_tokens > budget:
                # It waits for a step with more room, unless no step could hold it.
                if chunks or new_tokens <= self._rules.max_batch_tokens:
                    break
                budget = new_tokens
            self._start_prompt(hit_tokens)
            chunks.append(next_chunk(request, budget))
            budget -= chunks[-1].tokens
        batch.chunks = chunks

    def _prompt_budget(self, batch: Batch) -> int:
        budget = self._rules.max_batch_tokens - batch.new_tokens
        if not self._cut_budget or budget <= 0:
            return budget
        cut = self._cut_budget(batch.token_counts(), self._prompt_lengths(), budget)
        batch.gave_target_up = cut is None
        return cut or budget

    def _prompt_lengths(self) -> Iterator[tuple[int, int]]:
        """The tokens to go and the cached tokens of each prompt that a step could reach."""
        for request in self._prompts:
            if request.tokens_to_go:
                yield request.tokens_to_go, int(request.cached_tokens)
        for request in islice(self._waiting, self._most_running - len(self._running)):
            hit_tokens = self._cache.hit_tokens(request)
            yield request.prompt_tokens - hit_tokens, hit_tokens

    def _can_admit(self) -> bool:
        if not self._waiting or len(self._running) >= self._most_running:
            return False
        return not self._running or self.has_room_for(self._waiting[0])

    def _start_running(self) -> Request:
        request = self._waiting.popleft()
        self._running[request] = None
        self._cache.acquire(request)
        return request

    def _stop_running(self, request: Request) -> None:
        del self._running[request]
        self._cache.release(request)
        self._evict()

    def _start_prompt(self, hit_tokens: int) -> None:
        request = self._start_running()
        request.cached_tokens = hit_tokens
        if not request.preemptions:
            request.hit_tokens = hit_tokens
        self._prompts.append(request)
        self._evict()

    def _end_prompt(self, request: Request, now_us: float) -> list[Request]:
        """Start its decodes, or return it if it has none here."""
        self._prompts.remove(request)
        if self._rules.role is Role.PREFILL:
            return [request]
        if request.first_token_us is not None:  # Computing it again also gave its next token.
            request.decode_steps -= 1
        request.note_first_token(now_us)
        if request.decode_steps <= 0:
            return [request]
        self._ready.add(request)
        return []

    def _admit_as_cached(self, now_us: float) -> None:
        while self._can_admit():
            request = self._start_running()
            request.cached_tokens = request.prompt_tokens
            request.note_first_token(now_us)
            self._ready.add(request)

    def _make_ready(self, decodes: Decodes) -> None:
        """Join them to those that are ready already, moving whichever are fewer."""
        if len(decodes) > len(self._ready):
            decodes, self._ready = self._ready, decodes
        if decodes:
            for request in decodes.take_all():
                self._ready.add(request)

    def _preempt_until_a_step_fits(self) -> None:
        for request in reversed(list(self._running)):
            if len(self._running) == 1 or self._cache_lasts(steps=1):
                return
            if request in self._ready:
                self._ready.remove(request)
                self._preempt(request)
            elif request in self._prompts and request.tokens_to_go:
                self._prompts.remove(request)
                self._preempt(request)

    def _preempt(self, request: Request) -> None:
        self._stop_running(request)
        generated_prompt = min(int(request.cached_tokens) + 1, request.final_tokens)
        request.prompt_tokens = max(request.prompt_tokens, generated_prompt)
        request.cached_tokens = 0
        request.preemptions += 1
        self._waiting.appendleft(request)

    def _steps_unchanged(self, decodes: Decodes) -> int:
        """Count the steps that these decodes can take before one ends or the cache fills."""
        if self._cache.lasts_to_the_end():
            return decodes.steps_until_one_ends
        return most_steps_while(self._cache_lasts, decodes.steps_until_one_ends)

    def _cache_lasts(self, steps: int) -> bool:
        return self._cache.holds(lambda: self._lengths(steps))

    def _lengths(self, after_steps: int) -> list[int]:
        """The cache that each running request needs. A prompt needs its whole length."""
        lengths = [request.prompt_tokens for request in self._prompts]
        for decodes in (self._ready, *self._in_flight):
            lengths += decodes.contexts(after_steps)
        return lengths

    def _held_tokens(self) -> float:
        tokens = self._ready.cached_tokens
        for decodes in self._in_flight:
            tokens += decodes.cached_tokens
        for request in self._prompts:
            tokens += request.prompt_tokens
        return tokens

    def _evict(self) -> None:
        if self._rules.prefix_caching:
            self._cache.evict_for(len(self._running), self._held_tokens())


def next_chunk(request: Request, budget: int) -> Chunk:
    """Its tokens count as cached at once, so that a pipeline can take the next chunk behind it."""
    tokens = min(request.tokens_to_go, budget)
    cached_tokens = int(request.cached_tokens)
    request.cached_tokens += tokens
    return Chunk(request, tokens, cached_tokens, is_last=not request.tokens_to_go)
