"""Which prompts get how many tokens in the next step, so that most requests meet their targets.

Every decode is always served. Prompts go in the queue's order, in steps of an efficient size, and
each such step waits until the decodes have banked the slack for it.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from opperf_ml.core.constants import assumed
from opperf_ml.step.deadlines.prices import Prices, TokenCounts
from opperf_ml.step.deadlines.queue import Order, Progress, Prompt, PromptQueue, Supply
from opperf_ml.step.deadlines.recent import Recent
from opperf_ml.step.deadlines.sizing import Chunks, Sizer, most_tokens
from opperf_ml.step.deadlines.slack import AnswerLengths, Pace, Slack, least_slack
from opperf_ml.step.prefill_budget import DEFAULT_QUANTILE
from opperf_ml.step.step_model import StepModel

DEFAULT_MAX_WAIT_MS = 60_000.0

_STEPS_IN_A_TTFT = assumed(
    3, "A new request may wait for the step that runs and one that is queued, and then has its own."
)
_TIGHT_TARGET_SHARE = 0.1  # Steps are kept short enough for all but this share of the requests.
_MOST_IDLE_STEPS = 32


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


_NOTHING_CAN_RUN = Choice(idle_steps=math.inf)


class DeadlinePolicy:
    """Keeps an engine's prompts, and chooses among them. It knows no engine and has no clock.

    Times are microseconds on any one clock, and a target that is not set is infinite.
    """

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
        """Start with no prompts.

        Args:
            step: It prices the steps. What it learns meanwhile is taken up.
            progress_of: Given a prompt's key, it says how far the prompt has come. It is called
                when a prompt is added, and then only around the steps that may carry it.
            max_wait_us: A prompt that misses its target gives way to others only for so long.
            gap_us: The longest that a step may take.
            quantile: The share of the steps that are to keep within `gap_us`.
            align: A chunk that does not end its prompt is a multiple of this.
            longest_chunk: The most tokens that the engine gives one prompt in a step.
            accept_length: The tokens that a decode gains in a step. By default, half of its drafts
                are taken to be accepted.
            slowdown: Steps take this many times what the model says.
        """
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
        self._ttft_targets_us = Recent()
        self._longest_step_us = math.inf
        self._seated: dict[Prompt, None] = {}
        self._just_chosen: Chunks = []

    def __len__(self) -> int:
        return len(self._queue.prompts)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._queue.prompts

    def add(self, key: Hashable, arrival_us: float, ttft_us: float) -> None:
        """Queue a request that has arrived. With no TTFT target, its target is the longest wait."""
        if ttft_us == math.inf:
            ttft_us = self._max_wait_us
        self._ttft_targets_us.add(ttft_us)
        tight_ttft_us = self._ttft_targets_us.quantile(_TIGHT_TARGET_SHARE)
        self._longest_step_us = tight_ttft_us / _STEPS_IN_A_TTFT
        self._enqueue(key, arrival_us + ttft_us, arrival_us + max(ttft_us, self._max_wait_us))

    def resume(self, key: Hashable) -> None:
        """Queue a request that was preempted in the middle of its answer. It goes first."""
        self._enqueue(key, -math.inf, -math.inf)

    def remove(self, key: Hashable) -> None:
        """Forget a request whose last chunk is scheduled, or that was aborted."""
        if prompt := self._queue.prompts.get(key):
            self._queue.remove(prompt)
            self._seated.pop(prompt, None)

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
        """Choose the chunks of the next step.

        Args:
            now_us: When the step will start.
            decodes: Its decodes.
            paces: Those of all the decoding requests, in this step or in flight.
            tokens: The engine's budget that the decodes leave.
            seats: How many more requests may run.
            can_start: Given a waiting prompt's key, it says whether the cache has room for it.

        Returns:
            The chunks. With no `paces`, there are some whenever a prompt can run.
        """
        self._catch_up()
        if tokens <= 0 or not (self._seated or (seats > 0 and self._queue.prompts)):
            return _NOTHING_CAN_RUN
        sizer = Sizer(self._prices, decodes, self._align)
        slack = least_slack(
            now_us,
            paces,
            self._answers,
            decode_us=sizer.decode_us,
            lone_decode_us=self._prices.lone_decode_us,
            accept_length=self._accept_length,
        )
        supply = self._supply(now_us, slack, sizer.decode_us)
        order = self._queue.order(supply)
        wanted = self._wanted(
            order, min(tokens, self._tokens_worth_taking(order)), seats, can_start
        )
        if not wanted:
            return Choice(idle_steps=_MOST_IDLE_STEPS)

        gave_target_up = False
        if self._gap_us < math.inf:
            within_gap = sizer.within(self._gap_us, wanted, self._quantile)
            gave_target_up = not within_gap
            wanted = within_gap or wanted
        if order.overdue:
            return self._chosen(wanted, gave_target_up)

        first, _ = wanted[0]
        deadline_us = first.deadline_us if first in order.on_time else -math.inf
        best = sizer.best(wanted, self._longest_step_us, deadline_us, slack, supply)
        if not best.idle_steps:
            return self._chosen(best.chunks, gave_target_up)
        spare_steps = order.spare_us / max(sizer.decode_us, 1.0)
        return Choice(idle_steps=max(min(best.idle_steps, spare_steps, _MOST_IDLE_STEPS), 1))

    def _enqueue(self, key: Hashable, deadline_us: float, limit_us: float) -> None:
        self.remove(key)
        self._look_up(self._queue.add(key, deadline_us, limit_us))

    def _look_up(self, prompt: Prompt) -> None:
        prompt.tokens_to_go, prompt.cached_tokens, prompt.has_seat = self._progress_of(prompt.key)
        prompt.work_us = self._prices.work_us(prompt.tokens_to_go, prompt.cached_tokens)
        if prompt.has_seat:
            self._seated[prompt] = None
        else:
            self._seated.pop(prompt, None)

    def _catch_up(self) -> None:
        """Take up what the model has learned, and what the engine made of the last choice."""
        if self._prices.are_stale:
            self._prices.read_rates()
            for prompt in self._queue.front():
                prompt.work_us = self._prices.work_us(prompt.tokens_to_go, prompt.cached_tokens)
        for prompt, _ in self._just_chosen:
            if self._queue.prompts.get(prompt.key) is prompt:
                self._look_up(prompt)
        self._just_chosen = []

    def _supply(self, now_us: float, slack: Slack, decode_us: float) -> Supply:
        step_us = self._prices.efficient_step_us
        free_share = max(1 - self._prices.lone_decode_us / step_us, 0.5)
        if slack.time_us == math.inf:
            return Supply(now_us, free_share, free_share, 0.0, step_us)
        decode_share = decode_us / slack.step_allowance_us
        banked_us = slack.time_us * decode_share - decode_us
        return Supply(now_us, free_share, 1 - decode_share, banked_us, step_us)

    def _tokens_worth_taking(self, order: Order) -> int:
        tokens = most_tokens(self._prices, self._align)
        if not order.overdue:
            return tokens
        return max(tokens, sum(prompt.tokens_to_go for prompt in order.prompts[: order.overdue]))

    def _wanted(
        self, order: Order, tokens: int, seats: int, can_start: Callable[[Any], bool] | None
    ) -> Chunks:
        """Spend the tokens on the first prompts that can run."""
        chunks: dict[Prompt, int] = {}
        for prompt in chain(order.prompts, list(self._seated)):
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
        return list(chunks.items())

    def _chosen(self, chunks: Chunks, gave_target_up: bool) -> Choice:
        self._just_chosen = chunks
        return Choice([(prompt.key, tokens) for prompt, tokens in chunks], gave_target_up)
