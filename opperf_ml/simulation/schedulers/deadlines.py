"""Batching for TTFT and TPOT targets, as vLLM does under our adapter."""

import math
from collections.abc import Callable, Iterator

from opperf_ml.simulation.batch import Batch
from opperf_ml.simulation.request import Request
from opperf_ml.simulation.schedulers.base import BatchingRules
from opperf_ml.simulation.schedulers.continuous import ContinuousBatching, next_chunk
from opperf_ml.step.deadlines import DeadlinePolicy, Pace, Progress

PolicyMaker = Callable[[Callable[[Request], Progress]], DeadlinePolicy]


class DeadlineScheduler(ContinuousBatching):
    """Every decode is served, and a `DeadlinePolicy` chooses the chunks of prompts beside them."""

    def __init__(self, rules: BatchingRules, make_policy: PolicyMaker) -> None:
        super().__init__(rules)
        self._policy = make_policy(self._progress_of)
        self._input_tokens: dict[Request, int] = {}  # A preemption lengthens `prompt_tokens`.
        self._now_us = 0.0
        self._idle_steps = math.inf

    def add(self, request: Request) -> None:
        super().add(request)
        self._input_tokens[request] = request.prompt_tokens
        self._policy.add(request, request.arrival_us, request.ttft_target_us)

    def next_batch(self, now_us: float) -> Batch | None:
        self._now_us = now_us
        self._idle_steps = math.inf
        batch = super().next_batch(now_us)
        if batch:
            batch.most_steps = int(min(batch.most_steps, self._idle_steps))
        return batch

    def fill(self, batch: Batch) -> None:
        self.add_decodes(batch)
        if not len(self._policy):
            return
        choice = self._policy.choose(
            self._now_us,
            batch.token_counts(),
            self._paces(),
            tokens=self._rules.max_batch_tokens - batch.new_tokens,
            seats=self._most_running - len(self._running),
            can_start=self._can_start,
        )
        self._idle_steps = choice.idle_steps
        batch.gave_target_up = choice.gave_target_up
        chunks = []
        for request, tokens in choice.chunks:
            if request in self._running or self._try_to_start(request):
                chunks.append(next_chunk(request, tokens))
                if not request.tokens_to_go:
                    self._policy.remove(request)
        batch.chunks = chunks

    def finish(self, batch: Batch, now_us: float, steps: int) -> list[Request]:
        finished = super().finish(batch, now_us, steps)
        for request in finished:
            self._policy.note_answer(request.final_tokens - self._input_tokens.pop(request) + 1)
        return finished

    def _progress_of(self, request: Request) -> Progress:
        if request in self._running:
            return request.tokens_to_go, int(request.cached_tokens), True
        hit_tokens = self._cache.hit_tokens(request)
        return request.prompt_tokens - hit_tokens, hit_tokens, False

    def _paces(self) -> Iterator[Pace]:
        for decodes in self._in_flight:
            for request, context in zip(decodes, decodes.contexts(), strict=True):
                tokens_made = context - self._input_tokens[request] + 1
                yield request.first_token_us or 0.0, tokens_made, request.tpot_target_us

    def _can_start(self, request: Request) -> bool:
        return not self._running or self.has_room_for(request)

    def _try_to_start(self, request: Request) -> bool:
        """The prompts that started before it in this step may have taken its room."""
        if not self._can_start(request):
            return False
        self._waiting.remove(request)
        self._waiting.appendleft(request)
        self._start_prompt(self._cache.hit_tokens(request))
        return True

    def _preempt(self, request: Request) -> None:
        super()._preempt(request)
        if request.first_token_us is None:
            self._policy.add(request, request.arrival_us, request.ttft_target_us)
        else:
            self._policy.resume(request)
