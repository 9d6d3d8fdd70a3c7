"""Which prompts get how many tokens in the next step, so that most requests meet their targets."""

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from opperf_ml.step.deadlines.prices import Prices, TokenCounts
from opperf_ml.step.deadlines.queue import Order, Progress, Prompt, PromptQueue
from opperf_ml.step.deadlines.slack import AnswerLengths, Pace, Slack, least_slack
from opperf_ml.step.prefill_budget import DEFAULT_QUANTILE, LEAST_CHUNK
from opperf_ml.step.step_model import StepModel

DEFAULT_MAX_WAIT_MS = 60_000.0

_NEARLY_AS_EFFICIENT = 0.9
_STEP_CHUNKS = 1.5
_HURRY = 1.0


class Choice(NamedTuple):
    """The prompts' part of a step.

    Attributes:
        chunks: Each chosen prompt's key and tokens, the most pressing first.
        gave_target_up: Whether the bound on the gap left no room for a chunk, and was set aside.
        idle_steps: With no chunks, for about how many steps there will be none, unless a request
            comes or goes.
    """

    chunks: Sequence[tuple[Any, int]] = ()
    gave_target_up: bool = False
    idle_steps: float = 1


class _Chunk(NamedTuple):
    prompt: Prompt
    tokens: int


class DeadlinePolicy:
    """Keeps an engine's prompts, and chooses among them. It knows no engine and has no clock."""

    def __init__(
        self,
        step: StepModel,
        progress_of: Callable[[Any], Progress],
        *,
        max_wait_us: float = 1000 * DEFAULT_MAX_WAIT_MS,
        gap_us: float = math.inf,
        quantile: float = DEFAULT_QUANTILE,
        align: int = 1,
        longest_chunk: int | None = None,
        accept_length: float | None = None,
        slowdown: float = 1.0,
    ) -> None:
        self._progress_of = progress_of
        self._max_wait_us = max_wait_us
        self._gap_us = gap_us
        self._quantile = quantile
        self._align = align
        self._longest_chunk = longest_chunk
        self._accept_length = accept_length or 1 + step.speculative_tokens / 2
        self._prices = Prices(step, slowdown)
        self._queue = PromptQueue()
        self._answers = AnswerLengths()
        self._begun: dict[Prompt, None] = {}
        self._just_chosen: list[Prompt] = []

    def __len__(self) -> int:
        return len(self._queue.prompts)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._queue.prompts

    def add(self, key: Hashable, arrival_us: float, ttft_us: float) -> None:
        """Queue a request that has arrived. Its TTFT target is infinite if it has none."""
        if ttft_us == math.inf:
            ttft_us = self._max_wait_us
        self._enqueue(key, arrival_us + ttft_us, arrival_us + max(ttft_us, self._max_wait_us))

    def resume(self, key: Hashable) -> None:
        """Queue a request that was preempted in the middle of its answer. It goes first."""
        self._enqueue(key, -math.inf, -math.inf)

    def remove(self, key: Hashable) -> None:
        """Forget a request whose last chunk is scheduled, or that was aborted."""
        if prompt := self._queue.prompts.get(key):
            self._queue.remove(prompt)
            self._begun.pop(prompt, None)

    def note_answer(self, output_tokens: int) -> None:
        """Learn how long answers are, from one that has ended."""
        self._answers.add(output_tokens)

    def choose(
        self,
        now_us: float,
        decodes: TokenCounts,
        paces: Iterable[Pace],
        *,
        tokens: int,
        seats: int,
        can_start: Callable[[Any], bool] | None = None,
    ) -> Choice:
        self._catch_up()
        if tokens <= 0 or not (self._begun or (seats > 0 and len(self))):
            return Choice(idle_steps=math.inf)
        prices = self._prices
        decode_us = prices.step_us(decodes)
        slack = least_slack(
            now_us,
            paces,
            self._answers,
            token_us=decode_us / self._accept_length,
            quickest_token_us=prices.lone_decode_us / self._accept_length,
            accept_length=self._accept_length,
        )
        work_by = partial(self._work_by, now_us, slack, decode_us)
        order = self._queue.order(now_us, prices, work_by)
        if not order.overdue:
            tokens = min(tokens, max(int(_STEP_CHUNKS * prices.efficient_tokens), self._align))
        wanted = self._wanted(order, tokens, seats, can_start)
        if not wanted:
            return Choice()

        gave_target_up = False
        if self._gap_us < math.inf:
            within_gap = self._within(self._gap_us, decodes, wanted)
            gave_target_up = not within_gap
            wanted = within_gap or wanted
        if order.overdue:
            return self._chosen(wanted, gave_target_up)

        wanted = self._sparing_deadlines(now_us, decodes, wanted, order)
        chunks = self._within(slack.time_us, decodes, wanted)
        if chunks == wanted:
            return self._chosen(chunks, gave_target_up)
        if not chunks:
            return Choice()
        efficiency = partial(self._efficiency, decodes, decode_us)
        if efficiency(chunks) >= _NEARLY_AS_EFFICIENT * efficiency(wanted):
            return self._chosen(chunks, gave_target_up)
        first = wanted[0].prompt
        if first in order.on_time and _HURRY:
            wanted_us = prices.step_us(decodes + _counts(wanted), self._quantile)
            gain_us = slack.step_allowance_us - decode_us
            wait_us = (wanted_us - slack.time_us) / gain_us * decode_us if gain_us > 0 else math.inf
            if now_us + _HURRY * (wait_us + wanted_us) > first.deadline_us:
                return self._chosen(chunks, gave_target_up)
        return Choice()

    def _enqueue(self, key: Hashable, deadline_us: float, limit_us: float) -> None:
        self.remove(key)
        self._look_up(self._queue.add(key, deadline_us, limit_us))

    def _look_up(self, prompt: Prompt) -> None:
        prompt.tokens_to_go, prompt.cached_tokens, prompt.has_seat = self._progress_of(prompt.key)
        if prompt.has_seat:
            self._begun[prompt] = None
        else:
            self._begun.pop(prompt, None)

    def _catch_up(self) -> None:
        self._prices.refresh()
        for prompt in self._just_chosen:
            if self._queue.prompts.get(prompt.key) is prompt:
                self._look_up(prompt)
        self._just_chosen = []

    def _work_by(self, now_us: float, slack: Slack, decode_us: float, time_us: float) -> float:
        span_us = time_us - now_us
        unhindered_us = span_us * (1 - self._prices.lone_decode_us / self._prices.efficient_step_us)
        if span_us <= slack.time_us:
            return unhindered_us
        steps = (span_us - slack.time_us) / slack.step_allowance_us + 1
        return min(unhindered_us, span_us - steps * decode_us)

    def _wanted(
        self, order: Order, tokens: int, seats: int, can_start: Callable[[Any], bool] | None
    ) -> list[_Chunk]:
        chunks: dict[Prompt, int] = {}
        for prompt in chain(order.prompts, list(self._begun)):
            if prompt in chunks or not (prompt.has_seat or seats > 0):
                continue
            self._look_up(prompt)
            if not prompt.has_seat:
                if seats <= 0 or (can_start and not can_start(prompt.key)):
                    seats = 0  # Smaller prompts must not keep taking the room that it waits for.
                    continue
                seats -= 1
            whole = min(prompt.tokens_to_go, self._longest_chunk or tokens)
            chunk = min(whole, tokens)
            if chunk < prompt.tokens_to_go:
                chunk = chunk // self._align * self._align or (0 if chunks else chunk)
            if chunk > 0:
                chunks[prompt] = chunk
            if whole >= tokens:
                break
            tokens -= chunk
        return [_Chunk(*chunk) for chunk in chunks.items()]

    def _sparing_deadlines(
        self, now_us: float, decodes: TokenCounts, wanted: list[_Chunk], order: Order
    ) -> list[_Chunk]:
        first = wanted[0]
        if len(wanted) == 1 or first.prompt not in order.on_time:
            return wanted
        in_time = self._within(first.prompt.deadline_us - now_us, decodes, wanted)
        return in_time if len(in_time) > 1 else wanted[:1]

    def _within(self, budget_us: float, decodes: TokenCounts, chunks: list[_Chunk]) -> list[_Chunk]:
        """The most of these chunks, from the front, that a step of this time can carry."""
        counts = _counts(chunks)

        def is_too_many(count: int) -> bool:
            return self._prices.step_us(decodes + counts[:count], self._quantile) > budget_us

        if budget_us == math.inf or not is_too_many(len(chunks)):
            return chunks
        whole = bisect_left(range(1, len(chunks)), True, key=is_too_many)
        tokens = self._prices.largest_chunk(
            budget_us, decodes + counts[:whole], counts[whole], self._align, self._quantile
        )
        if tokens < min(LEAST_CHUNK, chunks[whole].tokens):
            return chunks[:whole]
        return [*chunks[:whole], _Chunk(chunks[whole].prompt, tokens)]

    def _efficiency(self, decodes: TokenCounts, decode_us: float, chunks: list[_Chunk]) -> float:
        counts = _counts(chunks)
        added_us = self._prices.step_us(decodes + counts) - decode_us
        return sum(self._prices.work_us(*count) for count in counts) / max(added_us, 1.0)

    def _chosen(self, chunks: list[_Chunk], gave_target_up: bool) -> Choice:
        self._just_chosen = [chunk.prompt for chunk in chunks]
        return Choice([(chunk.prompt.key, chunk.tokens) for chunk in chunks], gave_target_up)


def _counts(chunks: list[_Chunk]) -> TokenCounts:
    return [(chunk.tokens, chunk.prompt.cached_tokens) for chunk in chunks]
