"""vLLM's own scheduler, with each step's prefill sized to a latency target.

    vllm serve MODEL --scheduler-cls opperf_ml.engines.vllm.Scheduler \\
        --additional-config '{"opperf_ml": {"target_ms": 100}}'

Only the step's token budget is changed. vLLM still decides who gets the tokens.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler as StockScheduler

from opperf_ml.core.errors import OpperfError
from opperf_ml.engines.governor import Governor
from opperf_ml.engines.settings import Settings
from opperf_ml.engines.vllm_config import step_model

__all__ = ["Scheduler"]

log = logging.getLogger(__name__)

_QUEUES = (
    "kv_holding_waiting",
    "skipped_waiting",
    "waiting",
)  # In the order served. Releases differ in the first two.
_PATIENCE = (
    50  # Steps for which a cut budget may serve no prompt, as when an image cannot be split.
)
_MOST_IN_FLIGHT = 16
_is_prefilling = attrgetter("is_prefill_chunk")


class Scheduler(StockScheduler):
    """If anything of ours raises, the reason is logged and the stock scheduler carries on alone."""

    max_num_scheduled_tokens: int

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> "Scheduler":
        is_async = cls is Scheduler and vllm_config.scheduler_config.async_scheduling
        return super().__new__(_AsyncScheduler if is_async else cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._in_flight = deque[tuple[Any, float]](
            maxlen=_MOST_IN_FLIGHT
        )  # Each step, and when it was begun.
        self._last_output_at, self._fruitless_steps = 0.0, 0
        self._governor: Governor | None = self._guarded(self._start)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if not self._governor:
            return super().schedule(*args, **kwargs)
        began_at, stock_budget = time.perf_counter(), self.max_num_scheduled_tokens
        cut = (
            self._guarded(self._token_budgets, self._governor)
            if self._governor.settings.target_ms
            else None
        )
        self.max_num_scheduled_tokens = sum(cut) if cut else stock_budget
        try:
            output = super().schedule(*args, **kwargs)
        finally:
            self.max_num_scheduled_tokens = stock_budget
        scheduled = output.total_num_scheduled_tokens
        if scheduled:
            self._in_flight.append((output, began_at))
        is_fruitless = cut and scheduled <= cut[0]
        self._fruitless_steps = (
            (self._fruitless_steps + 1 if scheduled else _PATIENCE) if is_fruitless else 0
        )
        return output

    def update_from_output(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if self._governor:
            self._guarded(self._learn, self._governor, scheduler_output)
        return super().update_from_output(scheduler_output, *args, **kwargs)

    def shutdown(self) -> None:
        if self._governor:
            self._guarded(self._governor.close)
        super().shutdown()

    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception as error:  # An exception here would take the whole engine down.
            is_ours = isinstance(error, OpperfError)
            log.error(
                "opperf-ml is off, and the stock scheduler carries on: %s",
                error,
                exc_info=not is_ours,
            )
            self._governor = None
            return None

    def _start(self) -> Governor:
        _log_where_vllm_does()
        config = self.vllm_config
        given = (
            config.additional_config.get("opperf_ml")
            if isinstance(config.additional_config, dict)
            else None
        )
        settings = Settings.of(given, config.parallel_config.data_parallel_index)
        if settings.target_ms and not self.scheduler_config.enable_chunked_prefill:
            raise OpperfError("a latency target needs chunked prefill")
        device = settings.hardware or (
            "cpu" if current_platform.is_cpu() else current_platform.get_device_name()
        )
        governor = Governor(step_model(config, device), settings)
        aim = (
            f"a target of {settings.target_ms:g} ms"
            if settings.target_ms
            else "no target, so it only learns"
        )
        log.info("opperf-ml schedules with %r and %s", governor.step, aim)
        return governor

    def _token_budgets(self, governor: Governor) -> tuple[int, int] | None:
        """The tokens that must be served, and those for prompts. None to leave the budget as it is."""
        running, longest = self.running, 1 + governor.step.speculative_tokens
        places = (getattr(self, "max_num_active_reqs", 0) or self.max_num_running_reqs) - len(
            running
        )
        queues = [getattr(self, name, ()) for name in _QUEUES]
        if self._fruitless_steps >= _PATIENCE or not (
            (places > 0 and any(queues)) or any(map(_is_prefilling, running))
        ):
            return None
        chunk = self.scheduler_config.long_prefill_token_threshold or self.max_num_scheduled_tokens
        wanted = [
            (
                each.num_tokens_with_spec + each.num_output_placeholders - each.num_computed_tokens,
                each.num_computed_tokens,
            )
            for each in running
        ]
        # One budget is spent in order, so whatever comes before the last decode has to be served too.
        decodes = next(
            (place for place in range(len(wanted), 0, -1) if wanted[place - 1][0] <= longest), 0
        )
        fixed = [
            each if each[0] <= chunk else (chunk, each[1])
            for each in wanted[:decodes]
            if each[0] > 0
        ]
        needed = sum([new for new, _ in fixed])
        if needed >= self.max_num_scheduled_tokens:
            return None
        prompts = chain(
            wanted[decodes:], map(self._waiting_prompt, islice(chain(*queues), max(places, 0)))
        )
        align = self.cache_config.block_size if self.need_mamba_block_aligned_split else 1
        chunks: Iterator[tuple[int, int]] = ((min(new, chunk), cached) for new, cached in prompts)
        budget = governor.prompt_budget(
            fixed, chunks, self.max_num_scheduled_tokens - needed, align
        )
        return None if budget is None else (needed, budget)

    def _waiting_prompt(self, request: Any) -> tuple[int, int]:
        """The prefix cache is asked directly, so that vLLM's hit rate counts each request once."""
        cache, cached = self.kv_cache_manager, request.num_computed_tokens
        if not cached and hasattr(cache, "get_num_cached_tokens"):  # The newer releases.
            cached = cache.get_num_cached_tokens(request)
        elif (
            not cached
            and cache.enable_caching
            and not getattr(request, "skip_reading_prefix_cache", False)
        ):
            cached = cache.coordinator.find_longest_cache_hit(
                request.block_hashes, request.num_tokens - 1
            )[1]
        return max(request.num_tokens - cached, 1), cached

    def _learn(self, governor: Governor, output: Any) -> None:
        """With async scheduling a step is begun while the one before it runs, so it starts when that one ends."""
        began_at = next((at for each, at in self._in_flight if each is output), None)
        if began_at is None:
            return
        while self._in_flight.popleft()[0] is not output:
            pass
        now, scheduled, known = (
            time.perf_counter(),
            output.num_scheduled_tokens,
            output.scheduled_cached_reqs,
        )
        measured_us, self._last_output_at = 1e6 * (now - max(began_at, self._last_output_at)), now
        batch = list(
            zip(map(scheduled.__getitem__, known.req_ids), known.num_computed_tokens, strict=True)
        )
        batch += [
            (scheduled[each.req_id], each.num_computed_tokens) for each in output.scheduled_new_reqs
        ]
        if measured_us > 0:
            governor.finished(batch, measured_us)


class _AsyncScheduler(Scheduler, AsyncScheduler):
    pass


def _log_where_vllm_does() -> None:
    """vLLM sets up its own logger alone."""
    ours, theirs = logging.getLogger("opperf_ml"), logging.getLogger("vllm")
    if not ours.hasHandlers():
        ours.handlers = list(theirs.handlers)
        ours.setLevel(ours.level or theirs.getEffectiveLevel())
