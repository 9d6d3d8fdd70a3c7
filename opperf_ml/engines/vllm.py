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
from typing import Any, NamedTuple, TypeVar

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler as StockScheduler
from vllm.v1.request import Request

from opperf_ml.core.errors import OpperfError
from opperf_ml.engines.governor import Governor
from opperf_ml.engines.settings import AdapterSettings
from opperf_ml.engines.vllm_config import step_model

__all__ = ["Scheduler"]

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# vLLM's queues, in the order in which it serves them. Releases differ in the first two.
_QUEUES = ("kv_holding_waiting", "skipped_waiting", "waiting")
# For so many steps a cut budget may serve no prompt, as when an image cannot be split.
_MOST_FRUITLESS_STEPS = 50
_MOST_STEPS_IN_FLIGHT = 16

_is_prefilling = attrgetter("is_prefill_chunk")


class _CutBudget(NamedTuple):
    """A step's tokens under the target."""

    needed_tokens: int  # For the decodes, and whatever is ahead of one.
    prompt_tokens: int


class Scheduler(StockScheduler):
    """vLLM's scheduler, sync or async, with its token budget cut so that steps meet a target.

    It builds a `StepModel` from vLLM's config, and learns from every step. If anything of ours
    raises, the reason is logged and the stock scheduler carries on alone.

    vLLM constructs it, with the stock scheduler's arguments. Its settings are a JSON object: under
    "opperf_ml" in `--additional-config`, or in the environment variable OPPERF_ML_SCHEDULER. Where
    both give a setting, the first wins.

    Settings:
        target_ms: The step time to stay under. It needs chunked prefill. Without it, nothing is
            scheduled differently, and steps are only learned from and recorded.
        quantile: The share of the steps that are to meet the target. The default is 0.95.
        hardware: A chip's name or profile, in place of the device's.
        trace: A file to append each step to, as a line of JSON.
        correction: A file to resume learning from. It is saved every minute and at shutdown.

    Data-parallel ranks past the first add ".rankN" to the names of their files.
    """

    max_num_scheduled_tokens: int

    def __new__(cls, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> "Scheduler":
        is_async = cls is Scheduler and vllm_config.scheduler_config.async_scheduling
        return super().__new__(_AsyncScheduler if is_async else cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._step_timer = _StepTimer()
        self._fruitless_steps = 0  # In a row, in which a cut budget served no prompt.
        self._governor: Governor | None = self._guarded(self._start_governor)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        """Schedule a step as vLLM does, within the budget that the target leaves."""
        if not self._governor:
            return super().schedule(*args, **kwargs)
        began_at = time.perf_counter()
        cut = None
        if self._governor.settings.target_ms:
            cut = self._guarded(self._cut_budget, self._governor)
        stock_budget = self.max_num_scheduled_tokens
        if cut:
            self.max_num_scheduled_tokens = cut.needed_tokens + cut.prompt_tokens
        try:
            output = super().schedule(*args, **kwargs)
        finally:
            self.max_num_scheduled_tokens = stock_budget
        if output.total_num_scheduled_tokens:
            self._step_timer.begin(output, began_at)
        self._count_fruitless_steps(cut, output.total_num_scheduled_tokens)
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        """Learn from the time that the step took, and then update as vLLM does."""
        if self._governor:
            self._guarded(self._learn, self._governor, scheduler_output)
        return super().update_from_output(scheduler_output, *args, **kwargs)

    def shutdown(self) -> None:
        """Report, save the correction and close the trace, and then shut down as vLLM does."""
        if self._governor:
            self._guarded(self._governor.close)
        super().shutdown()

    def _guarded(self, work: Callable[..., Result], *args: object) -> Result | None:
        """Call `work`. If it raises, log why and leave all scheduling to vLLM from then on."""
        try:
            return work(*args)
        except Exception as error:  # An exception here would take the whole engine down.
            log.error(
                "opperf-ml is off, and the stock scheduler carries on: %s",
                error,
                exc_info=not isinstance(error, OpperfError),
            )
            self._governor = None
            return None

    def _start_governor(self) -> Governor:
        _log_where_vllm_does()
        settings = _settings_of(self.vllm_config)
        if settings.target_ms and not self.scheduler_config.enable_chunked_prefill:
            raise OpperfError("a latency target needs chunked prefill")
        step = step_model(self.vllm_config, settings.hardware or _device_name())
        governor = Governor(step, settings)
        aim = "no target, so it only learns"
        if settings.target_ms:
            aim = f"a target of {settings.target_ms:g} ms"
        log.info("opperf-ml schedules with %r and %s", step, aim)
        return governor

    def _count_fruitless_steps(self, cut: _CutBudget | None, scheduled_tokens: int) -> None:
        if cut is None or scheduled_tokens > cut.needed_tokens:
            self._fruitless_steps = 0
        elif scheduled_tokens:
            self._fruitless_steps += 1
        else:  # Nothing runs at all, so waiting would change nothing.
            self._fruitless_steps = _MOST_FRUITLESS_STEPS

    def _cut_budget(self, governor: Governor) -> _CutBudget | None:
        """Return the next step's budget under the target, or None to leave it as it is."""
        if self._fruitless_steps >= _MOST_FRUITLESS_STEPS or not self._has_prompts():
            return None
        most_tokens = self.max_num_scheduled_tokens
        longest_chunk = self.scheduler_config.long_prefill_token_threshold or most_tokens
        needed, running_prompts = self._split_running(1 + governor.step.speculative_tokens)
        needed = [(min(new, longest_chunk), cached) for new, cached in needed if new > 0]
        needed_tokens = sum([new for new, _ in needed])
        if needed_tokens >= most_tokens:
            return None
        prompts = chain(running_prompts, self._waiting_prompts())
        chunks = ((min(new, longest_chunk), cached) for new, cached in prompts)
        align = self.cache_config.block_size if self.need_mamba_block_aligned_split else 1
        prompt_tokens = governor.prompt_budget(needed, chunks, most_tokens - needed_tokens, align)
        return None if prompt_tokens is None else _CutBudget(needed_tokens, prompt_tokens)

    def _has_prompts(self) -> bool:
        can_admit = self._free_places() > 0 and any(self._waiting_queues())
        return can_admit or any(map(_is_prefilling, self.running))

    def _free_places(self) -> int:
        most_requests = getattr(self, "max_num_active_reqs", 0) or self.max_num_running_reqs
        return max(most_requests - len(self.running), 0)

    def _waiting_queues(self) -> list[Any]:
        return [getattr(self, name, ()) for name in _QUEUES]

    def _split_running(
        self, decode_tokens: int
    ) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """Part the running requests after the last decode, as (tokens to go, cached tokens).

        vLLM spends one budget in order, so whatever is ahead of that decode must be served too.
        """
        wanted = [
            (
                request.num_tokens_with_spec
                + request.num_output_placeholders
                - request.num_computed_tokens,
                request.num_computed_tokens,
            )
            for request in self.running
        ]
        end = len(wanted)
        for tokens_to_go, _ in reversed(wanted):
            if tokens_to_go <= decode_tokens:
                break
            end -= 1
        return wanted[:end], wanted[end:]

    def _waiting_prompts(self) -> Iterator[tuple[int, int]]:
        """Yield (tokens to go, cached tokens) for the waiting requests that have a place."""
        for request in islice(chain(*self._waiting_queues()), self._free_places()):
            cached = request.num_computed_tokens or self._prefix_hit_tokens(request)
            yield max(request.num_tokens - cached, 1), cached

    def _prefix_hit_tokens(self, request: Request) -> int:
        """Ask the prefix cache directly, so that vLLM's hit rate counts each request once."""
        cache = self.kv_cache_manager
        if hasattr(cache, "get_num_cached_tokens"):  # The newer releases.
            return cache.get_num_cached_tokens(request)
        if not cache.enable_caching or getattr(request, "skip_reading_prefix_cache", False):
            return 0
        _blocks, hit_tokens, *_ = cache.coordinator.find_longest_cache_hit(
            request.block_hashes, request.num_tokens - 1
        )
        return hit_tokens

    def _learn(self, governor: Governor, output: SchedulerOutput) -> None:
        measured_us = self._step_timer.end(output)
        if measured_us is not None and measured_us > 0:
            governor.finished(_batch_of(output), measured_us)


class _AsyncScheduler(Scheduler, AsyncScheduler):
    """What `Scheduler` becomes when vLLM's config asks for async scheduling."""


class _StepTimer:
    """Times steps from their scheduling to their output.

    With async scheduling a step is scheduled while the one before it runs. It then starts only
    when that one ends.
    """

    def __init__(self) -> None:
        self._in_flight = deque[tuple[SchedulerOutput, float]](maxlen=_MOST_STEPS_IN_FLIGHT)
        self._last_ended_at = 0.0

    def begin(self, step: SchedulerOutput, began_at: float) -> None:
        self._in_flight.append((step, began_at))

    def end(self, step: SchedulerOutput) -> float | None:
        """Return the step's microseconds, or None if it was not begun here."""
        if not any(begun is step for begun, _ in self._in_flight):
            return None
        oldest, began_at = self._in_flight.popleft()
        while oldest is not step:
            oldest, began_at = self._in_flight.popleft()
        started_at = max(began_at, self._last_ended_at)
        self._last_ended_at = time.perf_counter()
        return 1e6 * (self._last_ended_at - started_at)


def _batch_of(output: SchedulerOutput) -> list[tuple[int, int]]:
    """Return the new and the cached tokens of each request in a step."""
    new_tokens = output.num_scheduled_tokens
    continuing = output.scheduled_cached_reqs
    batch = [
        (new_tokens[request_id], cached)
        for request_id, cached in zip(
            continuing.req_ids, continuing.num_computed_tokens, strict=True
        )
    ]
    for request in output.scheduled_new_reqs:
        batch.append((new_tokens[request.req_id], request.num_computed_tokens))
    return batch


def _settings_of(config: VllmConfig) -> AdapterSettings:
    additional = config.additional_config
    configured = additional.get("opperf_ml") if isinstance(additional, dict) else None
    return AdapterSettings.of(configured, rank=config.parallel_config.data_parallel_index)


def _device_name() -> str:
    return "cpu" if current_platform.is_cpu() else current_platform.get_device_name()


def _log_where_vllm_does() -> None:
    """Give our logger vLLM's handlers and level, because vLLM sets up only its own."""
    our_logger = logging.getLogger("opperf_ml")
    vllm_logger = logging.getLogger("vllm")
    if not our_logger.hasHandlers():
        our_logger.handlers = list(vllm_logger.handlers)
        our_logger.setLevel(our_logger.level or vllm_logger.getEffectiveLevel())
