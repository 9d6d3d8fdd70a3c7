"""Fitting the deadline policy to vLLM's scheduler, for `ttft_ms` and `tpot_ms`.

The policy chooses each step's chunks. This keeps it told of vLLM's requests, and turns its choice
into a plan. A request that waits for something else, such as its KV from another server, is left
to vLLM until it has started.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from opperf_ml.engines import vllm_state
from opperf_ml.engines.governor import Governor
from opperf_ml.engines.scorecard import Scorecard, Targets
from opperf_ml.engines.vllm_steering import MOST_FRUITLESS_STEPS, Steering, StepPlan
from opperf_ml.step.deadlines import DeadlinePolicy, Pace
from opperf_ml.step.prefill_budget import LEAST_CHUNK

Chunks = dict[Request, int]  # The most pressing first.


@dataclass(slots=True)
class _Record:
    """What is kept of a request for as long as it lives."""

    arrival_us: float
    targets: Targets
    first_token_us: float | None = None


class DeadlineSteering(Steering):
    """Serves prompts by deadline, in the time that decodes have to spare."""

    def __init__(
        self,
        scheduler: Scheduler,
        governor: Governor,
        scorecard: Scorecard,
        make_policy: Callable[..., DeadlinePolicy],
    ) -> None:
        self._scheduler = scheduler
        self._governor = governor
        self._scorecard = scorecard
        self._align = vllm_state.chunk_alignment(scheduler)
        self._policy = make_policy(
            governor.step,
            self._progress_of,
            max_wait_us=1000 * governor.settings.max_wait_ms,
            gap_us=governor.target_us,
            quantile=governor.settings.quantile,
            align=self._align,
            longest_chunk=scheduler.scheduler_config.long_prefill_token_threshold or None,
        )
        self._records: dict[Request, _Record] = {}
        self._prompts: dict[str, Request] = {}  # Whose last chunk has not been scheduled.
        self._decoding: dict[Request, _Record] = {}  # The other running requests.
        # Dictionaries serve as sets that keep their order.
        self._begun: dict[Request, None] = {}  # The prompts that have seats.
        self._compiling: dict[Request, None] = {}  # These wait for their grammars.
        self._prefilled_elsewhere: dict[Request, None] = {}  # These have yet to ask for their KV.
        self._first_token_due: dict[Request, None] = {}
        self._refused: Request | None = None  # By vLLM, in the last step.
        self._stuck_steps = 0  # In a row, in which vLLM gave a chosen running prompt nothing.
        self._chosen: Chunks = {}
        self._offered: list[Request] = []

    def queued(self, request: Request, now_us: float) -> None:
        if request not in self._records:
            self._records[request] = self._new_record(request, now_us)
        self._withdraw(request)
        self._prompts[request.request_id] = request
        if request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
            self._hold_until_compiled(request)
        elif not self._is_set_aside(request):
            self._line_up(request)

    def plan(self, now_us: float) -> StepPlan | None:
        self._chosen = {}
        # A stuck prompt may need what a paused one holds, such as room in the cache of images.
        if not self._prompts or self._stuck_steps >= MOST_FRUITLESS_STEPS:
            self._offered = list(self._prompts.values())  # vLLM may set any of them aside.
            return None
        self._release_compiled()
        scheduler = self._scheduler
        seats = vllm_state.free_seats(scheduler)
        prefilled = list(islice(self._prefilled_elsewhere, seats))
        if len(self._policy):
            self._chosen = self._choose(now_us, seats - len(prefilled))

        starting = [request for request in self._chosen if not _is_running(request)]
        self._offered = starting + prefilled
        return StepPlan(
            tokens=scheduler.max_num_scheduled_tokens,
            chunks=dict.fromkeys(self._begun, 0) | self._chosen,
            newcomer_tokens=max(LEAST_CHUNK, self._align),
            offered=self._offered,
        )

    def scheduled(self, output: SchedulerOutput) -> None:
        served = output.num_scheduled_tokens
        for request in self._offered:
            if not _is_running(request) and self._is_set_aside(request):
                self._withdraw(request)
        # vLLM stops at the first that it cannot serve, so nothing is known of those behind it.
        unserved = (request for request in self._chosen if request.request_id not in served)
        self._refused = next(unserved, None)
        is_stuck = self._refused is not None and _is_running(self._refused)
        self._stuck_steps = self._stuck_steps + 1 if is_stuck else 0
        for request_id in self._prompts.keys() & served.keys():
            self._note_chunk(self._prompts[request_id])

    def updated(self, now_us: float) -> None:
        for request in [each for each in self._first_token_due if each.num_output_tokens]:
            del self._first_token_due[request]
            self._records[request].first_token_us = now_us

    def finished(self, request: Request, now_us: float) -> None:
        self._withdraw(request)
        self._prompts.pop(request.request_id, None)
        self._first_token_due.pop(request, None)
        if record := self._records.pop(request, None):
            self._score(request, record, now_us)

    def _new_record(self, request: Request, now_us: float) -> _Record:
        """The clock starts when the server got the request, before it was tokenised."""
        waited_us = 1e6 * max(time.time() - request.arrival_time, 0)
        own_arguments = getattr(request.sampling_params, "extra_args", None) or {}
        targets = self._scorecard.targets_of(own_arguments)
        if request.resumable:  # A streaming session pauses for its input.
            targets = targets._replace(tpot_us=math.inf)
        return _Record(now_us - waited_us, targets)

    def _line_up(self, request: Request) -> None:
        """Take charge of a request that is in vLLM's main queue, and is ready to start."""
        if (request.kv_transfer_params or {}).get("do_remote_prefill"):
            self._prefilled_elsewhere[request] = None
        else:
            self._hand_to_policy(request)

    def _hand_to_policy(self, request: Request) -> None:
        record = self._records[request]
        if request.num_output_tokens:
            self._policy.resume(request)
        else:
            self._policy.add(request, record.arrival_us, record.targets.ttft_us)

    def _withdraw(self, request: Request) -> None:
        self._policy.remove(request)
        self._decoding.pop(request, None)
        self._begun.pop(request, None)
        self._compiling.pop(request, None)
        self._prefilled_elsewhere.pop(request, None)

    def _is_set_aside(self, request: Request) -> bool:
        return any(request in queue for queue in vllm_state.side_queues(self._scheduler))

    def _hold_until_compiled(self, request: Request) -> None:
        """Older releases queue it apart, and would start it ahead of every deadline."""
        for queue in vllm_state.side_queues(self._scheduler):
            if request in queue:
                queue.remove_request(request)
                self._scheduler.waiting.add_request(request)
        self._compiling[request] = None

    def _release_compiled(self) -> None:
        for request in list(self._compiling):
            if request.structured_output_request.grammar is not None:
                del self._compiling[request]
                self._line_up(request)

    def _choose(self, now_us: float, seats: int) -> Chunks:
        scheduler = self._scheduler
        start_us = self._governor.timer.next_start_us(now_us)
        decodes, paces = self._decodes_and_paces(start_us)
        room = scheduler.max_num_scheduled_tokens - len(decodes) * (
            1 + self._governor.step.speculative_tokens
        )
        if room <= 0:
            return {}
        can_start = _Admission(scheduler, self._refused).allows
        choice = self._policy.choose(
            start_us, decodes, paces, tokens=room, seats=seats, can_start=can_start
        )
        if not choice.chunks:
            return {}
        chosen_tokens = sum(tokens for _, tokens in choice.chunks)
        budget = None if choice.gave_target_up else chosen_tokens
        tokens = self._governor.tokens_to_use(budget, len(decodes), self._align)
        return _first_tokens(choice.chunks, chosen_tokens if tokens is None else tokens)

    def _decodes_and_paces(self, start_us: float) -> tuple[list[tuple[int, int]], list[Pace]]:
        """Tokens that are in flight count as made, by the time that the next step starts.

        This loop is most of what a decision costs here, so it reads none of vLLM's properties.
        """
        scheduler = self._scheduler
        has_pipeline = scheduler.use_pp
        decode_tokens = 1 + self._governor.step.speculative_tokens
        decodes = []
        paces: list[Pace] = []
        for request, record in self._decoding.items():
            cached = request.num_computed_tokens
            made = cached - request.num_prompt_tokens + 1
            if decode_tokens > 1:  # A step in flight is sure of one token, and not of its drafts.
                in_flight = request.num_output_placeholders
                made += cdiv(in_flight, decode_tokens) - in_flight
            if made >= request.max_tokens:
                continue
            if not (has_pipeline and vllm_state.is_in_pipeline(scheduler, request)):
                decodes.append((decode_tokens, cached))
            paces.append((record.first_token_us or start_us, made, record.targets.tpot_us))
        return decodes, paces

    def _progress_of(self, request: Request) -> tuple[int, int, bool]:
        tokens_to_go, cached = vllm_state.prompt_work(self._scheduler, request)
        return tokens_to_go, cached, _is_running(request)

    def _note_chunk(self, request: Request) -> None:
        if not request.is_prefill_chunk:
            self._withdraw(request)
            del self._prompts[request.request_id]
            record = self._decoding[request] = self._records[request]
            if record.first_token_us is None:
                self._first_token_due[request] = None
            return
        if request not in self._chosen:  # The policy knows only of the chunks that it chose.
            self._withdraw(request)
            self._hand_to_policy(request)
        self._begun[request] = None

    def _score(self, request: Request, record: _Record, now_us: float) -> None:
        """An abort counts too: vLLM ends a request so at a stop string, as does a tired client."""
        made = request.num_output_tokens
        first_token_us = now_us if record.first_token_us is None else record.first_token_us
        ttft_us = first_token_us - record.arrival_us
        if made:
            self._policy.note_answer(made)
        elif ttft_us <= record.targets.ttft_us:
            return  # It was withdrawn before it could be late.
        self._scorecard.count(record.targets, ttft_us, (now_us - first_token_us) / max(made - 1, 1))


class _Admission:
    """Whether the KV cache has room for one more prompt, once those under way are whole.

    vLLM counts only the blocks that are taken. That is enough where one prompt is under way at a
    time, but the policy may have begun several.
    """

    def __init__(self, scheduler: Scheduler, refused: Request | None) -> None:
        self._scheduler = scheduler
        self._refused = refused

    def allows(self, request: Request) -> bool:
        scheduler = self._scheduler
        if not scheduler.running:
            return True
        if request is self._refused:  # Those under way get a turn, before it is tried again.
            return False
        blocks = scheduler._request_remaining_blocks(request)
        if blocks <= self._spare_blocks:
            return True
        _, cached = vllm_state.prompt_work(scheduler, request)
        return blocks * (1 - cached / request.num_tokens) <= self._spare_blocks

    @cached_property
    def _spare_blocks(self) -> int:
        scheduler = self._scheduler
        free_blocks = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        return free_blocks - scheduler._inflight_prefill_reserved_blocks()


def _is_running(request: Request) -> bool:
    return request.status == RequestStatus.RUNNING


def _first_tokens(chunks: Sequence[tuple[Request, int]], tokens: int) -> Chunks:
    """Keep only the first `tokens` of the chunks."""
    kept = {}
    for request, chunk in chunks:
        if tokens > 0:
            kept[request] = min(chunk, tokens)
        tokens -= chunk
    return kept
