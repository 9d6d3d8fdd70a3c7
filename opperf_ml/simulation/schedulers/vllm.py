"""vLLM's continuous batching.

Decodes are served first, and the rest of a step's tokens go to prompts, which are cut to fit. A
prompt is admitted only if all of it fits in the cache. When the cache fills, the newest request is
preempted: it gives up its cache, and computes it again later.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from opperf_ml.simulation.batch import (
    TOKEN_TOLERANCE,
    Batch,
    Chunk,
    Request,
    most_steps_while,
    steps_to_gain,
)
from opperf_ml.simulation.schedulers.base import BatchingRules, BudgetCut


class VllmScheduler:
    """A `Scheduler` that batches as vLLM does."""

    def __init__(
        self, rules: BatchingRules, decode_tokens: int, cut_budget: BudgetCut | None = None
    ) -> None:
        self._rules = rules
        self._decode_tokens = decode_tokens
        self._cut_budget = cut_budget
        self._most_decodes = max(rules.max_batch_tokens // decode_tokens, 1)
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []  # The oldest first.

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def next_batch(self, now_us: float) -> Batch | None:
        if not (self._running or self._waiting):
            return None
        while len(self._running) > 1 and not self._cache_lasts(steps=1):
            self._preempt_newest()
        if self._rules.decode_only:
            self._admit_as_cached(now_us)
            already_finished = self._retire(now_us)  # Their only token came with the prompt.
            batch = self._decode_batch()
            batch.already_finished = already_finished
        else:
            batch = self._decode_batch()
            if self._waiting or len(batch.decodes) < len(self._running):
                self._add_chunks(batch)
        if batch.decodes and not batch.chunks:
            batch.most_steps = self._steps_unchanged(batch)
        return batch

    def finish(self, batch: Batch, now_us: float, steps: int) -> list[Request]:
        gained = steps * batch.accept_length
        for request in batch.decodes:
            request.cached_tokens += gained
        for request, tokens in batch.chunks:
            request.cached_tokens += tokens
            if request.cached_tokens == request.prompt_tokens:
                request.start_decoding(now_us)
        return self._retire(now_us)

    def _decode_batch(self) -> Batch:
        decodes = [request for request in self._running if request.is_decoding]
        return Batch(decodes[: self._most_decodes], self._decode_tokens, self._rules.accept_length)

    def _add_chunks(self, batch: Batch) -> None:
        """Spend on prompts the tokens that the batch's decodes leave."""
        budget = self._rules.max_batch_tokens - len(batch.decodes) * self._decode_tokens
        if budget <= 0:
            return
        prompts = self._prompts_to_fill(budget)
        if not prompts:
            return
        if self._cut_budget:
            lengths = ((_tokens_to_go(request), int(request.cached_tokens)) for request in prompts)
            budget = self._cut_budget(batch.token_counts(), lengths, budget) or budget
        batch.prompt_budget = budget
        batch.chunks = self._serve_prompts(prompts, budget)

    def _prompts_to_fill(self, budget: int) -> list[Request]:
        """List the prompts under way, and then as many waiting ones as the budget could reach."""
        prompts = [request for request in self._running if not request.is_decoding]
        wanted = sum(map(_tokens_to_go, prompts))
        if wanted >= budget:
            return prompts
        for request in self._admissible():
            prompts.append(request)
            wanted += request.prompt_tokens
            if wanted >= budget:
                break
        return prompts

    def _serve_prompts(self, prompts: list[Request], budget: int) -> list[Chunk]:
        """Give out the budget in order. A waiting prompt that gets any of it starts to run."""
        chunks = []
        for request in prompts:
            if not budget:
                break
            if not request.cached_tokens:
                self._running.append(self._waiting.popleft())
            tokens = min(_tokens_to_go(request), budget)
            chunks.append(Chunk(request, tokens))
            budget -= tokens
        return chunks

    def _admit_as_cached(self, now_us: float) -> None:
        for request in list(self._admissible()):
            self._running.append(self._waiting.popleft())
            request.cached_tokens = request.prompt_tokens
            request.start_decoding(now_us)

    def _admissible(self) -> Iterator[Request]:
        """Yield waiting requests, from the front, while there is a place and cache for each."""
        places = self._rules.max_requests - len(self._running)
        if not (self._waiting and places):
            return
        memory = self._rules.memory
        free_bytes = memory.kv_bytes - self._held_bytes(steps=1)
        for request in islice(self._waiting, places):
            free_bytes -= memory.request_bytes(request.prompt_tokens)
            if free_bytes < 0:
                return
            yield request

    def _steps_unchanged(self, batch: Batch) -> int:
        """Count the steps that these decodes can take before one ends or the cache fills."""
        tokens_left = min(
            [request.final_tokens - request.cached_tokens for request in batch.decodes]
        )
        until_one_ends = steps_to_gain(tokens_left, batch.accept_length)
        return most_steps_while(self._cache_lasts, until_one_ends)

    def _cache_lasts(self, steps: int) -> bool:
        return self._held_bytes(steps) <= self._rules.memory.kv_bytes

    def _held_bytes(self, steps: int) -> float:
        """Return the cache in use after so many more decodes. A prompt holds its whole length."""
        gained = steps * self._rules.accept_length
        lengths = [
            request.cached_tokens + gained if request.is_decoding else request.prompt_tokens
            for request in self._running
        ]
        return self._rules.memory.request_bytes(*lengths)

    def _preempt_newest(self) -> None:
        request = self._running.pop()
        request.prompt_tokens = max(request.prompt_tokens, int(request.cached_tokens) + 1)
        request.cached_tokens = 0
        request.is_decoding = False
        request.preemptions += 1
        self._waiting.appendleft(request)

    def _retire(self, now_us: float) -> list[Request]:
        """Remove and return the running requests that have their last token."""
        finished = [
            request
            for request in self._running
            if request.cached_tokens >= request.final_tokens - TOKEN_TOLERANCE
        ]
        for request in finished:
            self._running.remove(request)
            request.last_token_us = now_us
        return finished


def _tokens_to_go(request: Request) -> int:
    return request.prompt_tokens - int(request.cached_tokens)
