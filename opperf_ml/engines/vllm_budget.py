"""Holding vLLM's steps to `target_ms` by cutting its token budget. vLLM decides who gets it."""

from collections.abc import Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler

from opperf_ml.engines import vllm_state
from opperf_ml.engines.governor import Governor
from opperf_ml.engines.vllm_steering import MOST_FRUITLESS_STEPS, Steering, StepPlan

_is_prefilling = attrgetter("is_prefill_chunk")


class _CutBudget(NamedTuple):
    """A step's tokens under the target."""

    needed_tokens: int  # For the decodes, and whatever is ahead of one.
    prompt_tokens: int


class BudgetSteering(Steering):
    """Gives prompts as many tokens as the target leaves."""

    def __init__(self, scheduler: Scheduler, governor: Governor) -> None:
        self._scheduler = scheduler
        self._governor = governor
        self._cut: _CutBudget | None = None
        self._fruitless_steps = 0  # In a row, in which a cut budget served no prompt.

    def plan(self, now_us: float) -> StepPlan | None:
        self._cut = self._cut_budget()
        return StepPlan(tokens=sum(self._cut)) if self._cut else None

    def scheduled(self, output: SchedulerOutput) -> None:
        scheduled_tokens = output.total_num_scheduled_tokens
        if self._cut is None or scheduled_tokens > self._cut.needed_tokens:
            self._fruitless_steps = 0
        elif scheduled_tokens:
            self._fruitless_steps += 1
        else:  # Nothing runs at all, so waiting would change nothing.
            self._fruitless_steps = MOST_FRUITLESS_STEPS

    def _cut_budget(self) -> _CutBudget | None:
        """Return the next step's budget under the target, or None to leave it as it is."""
        if self._fruitless_steps >= MOST_FRUITLESS_STEPS or not self._has_prompts():
            return None
        scheduler = self._scheduler
        most_tokens = scheduler.max_num_scheduled_tokens
        longest_chunk = scheduler.scheduler_config.long_prefill_token_threshold or most_tokens
        needed, running_prompts = self._split_running()
        needed = [(min(new, longest_chunk), cached) for new, cached in needed if new > 0]
        needed_tokens = sum([new for new, _ in needed])
        room = most_tokens - needed_tokens
        if room <= 0:
            return None

        def budget_for(tokens: int, align: int) -> int | None:
            prompts = chain(running_prompts, self._waiting_prompts())
            chunks = ((min(new, longest_chunk), cached) for new, cached in prompts)
            return self._governor.prompt_budget(needed, chunks, tokens, align)

        align = vllm_state.chunk_alignment(scheduler)
        budget = budget_for(room, align)
        room_below_block = min(room, align - needed_tokens - 1)
        if budget is None and room_below_block > 0 and self._splits_blocks():
            budget = budget_for(room_below_block, align=1)
        tokens = self._governor.tokens_to_use(budget, len(needed), align, self._splits_blocks())
        return None if tokens is None else _CutBudget(needed_tokens, min(tokens, room))

    def _splits_blocks(self) -> bool:
        """Newer releases take part of a hybrid model's block, if the budget is below one."""
        return hasattr(self._scheduler, "mamba_partial_cache_hit")

    def _has_prompts(self) -> bool:
        scheduler = self._scheduler
        has_waiting = any(vllm_state.waiting_queues(scheduler))
        can_admit = has_waiting and vllm_state.free_seats(scheduler) > 0
        return can_admit or any(map(_is_prefilling, scheduler.running))

    def _split_running(self) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """Part the running requests after the last decode, as (tokens to go, cached tokens).

        vLLM spends one budget in order, so whatever is ahead of that decode must be served too.
        """
        decode_tokens = 1 + self._governor.step.speculative_tokens
        work = vllm_state.running_work(self._scheduler)
        end = len(work)
        for tokens_to_go, _ in reversed(work):
            if tokens_to_go <= decode_tokens:
                break
            end -= 1
        return work[:end], work[end:]

    def _waiting_prompts(self) -> Iterator[tuple[int, int]]:
        """Yield (tokens to go, cached tokens) for the waiting requests that have a seat."""
        scheduler = self._scheduler
        waiting = chain(*vllm_state.waiting_queues(scheduler))
        for request in islice(waiting, vllm_state.free_seats(scheduler)):
            yield vllm_state.prompt_work(scheduler, request)
