"""vLLM's own scheduler, steered by predicted step times.

    OPPERF_ML_SCHEDULER='{"ttft_ms": 2000, "tpot_ms": 50}' \\
        vllm serve MODEL --scheduler-cls opperf_ml.engines.vllm.Scheduler

vLLM's `schedule` still makes every step. We only limit it, for the length of each call.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler as StockScheduler
from vllm.v1.request import Request, RequestStatus

from opperf_ml.core.errors import OpperfError
from opperf_ml.engines.governor import Governor
from opperf_ml.engines.scorecard import Scorecard
from opperf_ml.engines.settings import AdapterSettings
from opperf_ml.engines.vllm_budget import BudgetSteering
from opperf_ml.engines.vllm_config import step_model
from opperf_ml.engines.vllm_deadlines import DeadlineSteering
from opperf_ml.engines.vllm_state import batch_of, has_room_for_lora, whole_chunk
from opperf_ml.engines.vllm_steering import Steering, StepPlan, offering
from opperf_ml.step.deadlines import DeadlinePolicy

__all__ = ["Scheduler"]

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# Scheduling by deadline overrides or calls these, and would go wrong in silence without them.
_NEEDED_FOR_DEADLINES = (
    "_enqueue_waiting_request",
    "_preempt_request",
    "_free_request",
    "_mamba_block_aligned_split",
    "_request_remaining_blocks",
    "_inflight_prefill_reserved_blocks",
)


class Scheduler(StockScheduler):
    """vLLM's scheduler, sync or async, steered so that requests and steps meet their targets.

    It builds a `StepModel` from vLLM's config, and learns from every step. If anything of ours
    raises, the reason is logged and the stock scheduler carries on alone.

    vLLM constructs it, with the stock scheduler's arguments. Its settings are a JSON object: in the
    environment variable OPPERF_ML_SCHEDULER, or under "opperf_ml" in `--additional-config`. Where
    both give a setting, the second wins. Any target needs chunked prefill. With no target, nothing
    is scheduled differently, and steps are only learned from and recorded.

    Settings:
        ttft_ms: The time within which each request is to get its first token.
        tpot_ms: The mean time between each request's later tokens. With either of these two,
            prompts are served by deadline, and a request may give its own in its `extra_args`.
        max_wait_ms: A prompt that has waited about this long goes first. The default is 60,000.
        target_ms: The step time to stay under, which bounds the gap between tokens.
        quantile: The share of the steps that are to meet `target_ms`. The default is 0.95.
        hardware: A chip's name or profile, in place of the device's.
        trace: A file to append each step to, as a line of JSON.
        correction: A file to resume learning from. It is saved every minute and at shutdown.

    Data-parallel ranks past the first add ".rankN" to the names of their files.
    """

    max_num_scheduled_tokens: int
    need_mamba_block_aligned_split: bool

    # Experiments put other policies here. It is called with `DeadlinePolicy`'s arguments.
    _make_policy: Callable[..., DeadlinePolicy] = DeadlinePolicy

    def __new__(cls, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> "Scheduler":
        is_async = vllm_config.scheduler_config.async_scheduling
        return super().__new__(_async_kind(cls) if is_async else cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._governor: Governor | None = None
        self._steering = Steering()
        self._plan: StepPlan | None = None  # Only while vLLM schedules.
        self._aligns_chunks = False  # Whether vLLM would, were there no plan.
        self._guarded(self._start)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        """Schedule a step as vLLM does, within the limits that the targets set."""
        began_us = _now_us()
        with self._limited_to(self._guarded(self._steering.plan, began_us)):
            output = super().schedule(*args, **kwargs)
        self._guarded(self._note_step, output, began_us)
        return output

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> Any:
        """Note the time, since vLLM calls this as soon as the worker has taken a step."""
        if self._governor:
            self._guarded(self._governor.timer.launched, scheduler_output, _now_us())
        return super().get_grammar_bitmask(scheduler_output)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        """Learn from the time that the step took, and then update as vLLM does."""
        self._guarded(self._learn, scheduler_output)
        outputs = super().update_from_output(scheduler_output, *args, **kwargs)
        self._guarded(self._steering.updated, _now_us())
        return outputs

    def shutdown(self) -> None:
        """Report, save the correction and close the trace, and then shut down as vLLM does."""
        if self._governor:
            self._guarded(self._governor.close)
        super().shutdown()

    def _enqueue_waiting_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super()._enqueue_waiting_request(request, *args, **kwargs)
        self._guarded(self._steering.queued, request, _now_us())

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        self._guarded(self._steering.queued, request, _now_us())

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._guarded(self._steering.finished, request, _now_us())
        return super()._free_request(request, *args, **kwargs)

    def _mamba_block_aligned_split(
        self, request: Request, num_new_tokens: int, *hit_tokens: int
    ) -> int:
        """Cap a request's chunk. This is the one place where vLLM asks about each request.

        A running request that gets no tokens keeps its seat and its cache.
        """
        plan = self._plan
        if plan is not None and plan.chunks is not None:
            most_tokens = plan.chunks.get(request)
            if request.status != RequestStatus.RUNNING:
                if not has_room_for_lora(self, request):
                    return 0
                if most_tokens is None:
                    most_tokens = plan.newcomer_tokens
            if most_tokens is not None:
                start = request.num_computed_tokens + sum(hit_tokens)
                num_new_tokens = min(num_new_tokens, whole_chunk(self, request, start, most_tokens))
            if not (self._aligns_chunks and num_new_tokens):
                return num_new_tokens
        return super()._mamba_block_aligned_split(request, num_new_tokens, *hit_tokens)

    @contextmanager
    def _limited_to(self, plan: StepPlan | None) -> Iterator[None]:
        if plan is None:
            yield
            return
        stock_budget = self.max_num_scheduled_tokens
        self._aligns_chunks = self.need_mamba_block_aligned_split
        self._plan = plan
        self.max_num_scheduled_tokens = plan.tokens
        self.need_mamba_block_aligned_split |= plan.chunks is not None
        try:
            with offering(self, plan.offered):
                yield
        finally:
            self._plan = None
            self.max_num_scheduled_tokens = stock_budget
            self.need_mamba_block_aligned_split = self._aligns_chunks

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
            self._steering = Steering()
            return None

    def _start(self) -> None:
        _log_where_vllm_does()
        rank = self.parallel_config.data_parallel_index
        settings = _settings_of(self.vllm_config, rank)
        self._refuse_unmet_needs(settings)
        step = step_model(self.vllm_config, settings.hardware or _device_name())
        log.info("opperf-ml schedules with %r and %s", step, settings.aims)
        scorecard = Scorecard(settings, rank) if settings.has_deadlines else None
        self._governor = Governor(step, settings, scorecard)
        if scorecard:
            self._steering = DeadlineSteering(self, self._governor, scorecard, self._make_policy)
        elif settings.target_ms:
            self._steering = BudgetSteering(self, self._governor)

    def _refuse_unmet_needs(self, settings: AdapterSettings) -> None:
        has_target = settings.has_deadlines or settings.target_ms
        if has_target and not self.scheduler_config.enable_chunked_prefill:
            raise OpperfError("a latency target needs chunked prefill")
        missing = [name for name in _NEEDED_FOR_DEADLINES if not hasattr(StockScheduler, name)]
        if settings.has_deadlines and missing:
            raise OpperfError(
                f"ttft_ms and tpot_ms need vLLM 0.23 to 0.35; this scheduler has no {missing[0]}"
            )
        if settings.has_deadlines and self.connector and self._stalls_capped_kv_loads():
            raise OpperfError(
                "with a KV connector on vLLM-Ascend 0.23, ttft_ms and tpot_ms cannot be used on a"
                " prefill server or under balance scheduling"
            )

    def _stalls_capped_kv_loads(self) -> bool:
        """vLLM-Ascend 0.23 has a `schedule` of its own, which takes a load for an empty chunk."""
        state = vars(self)
        return "_disable_preemption" in state and (
            state["_disable_preemption"] or state["_balance_enabled"]
        )

    def _note_step(self, output: SchedulerOutput, began_us: float) -> None:
        self._steering.scheduled(output)
        if self._governor and output.total_num_scheduled_tokens:
            self._governor.timer.sent(output, batch_of(output), began_us)

    def _learn(self, output: SchedulerOutput) -> None:
        if self._governor and (timed := self._governor.timer.ended(output, _now_us())):
            self._governor.finished(*timed)


def _async_kind(cls: type[Scheduler]) -> type[Scheduler]:
    """Return what `Scheduler`, or a subclass, becomes when vLLM asks for async scheduling."""
    if issubclass(cls, AsyncScheduler):
        return cls
    return type(f"Async{cls.__name__}", (cls, AsyncScheduler), {"__module__": cls.__module__})


def _now_us() -> float:
    return 1e6 * time.perf_counter()


def _settings_of(config: VllmConfig, rank: int) -> AdapterSettings:
    additional = config.additional_config
    configured = additional.get("opperf_ml") if isinstance(additional, dict) else None
    return AdapterSettings.of(configured, rank)


def _device_name() -> str:
    return "cpu" if current_platform.is_cpu() else current_platform.get_device_name()


def _log_where_vllm_does() -> None:
    """Give our logger vLLM's handlers and level, because vLLM sets up only its own."""
    our_logger = logging.getLogger("opperf_ml")
    vllm_logger = logging.getLogger("vllm")
    if not our_logger.hasHandlers():
        our_logger.handlers = list(vllm_logger.handlers)
        our_logger.setLevel(our_logger.level or vllm_logger.getEffectiveLevel())
