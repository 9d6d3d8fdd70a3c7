"""`ReplicaModel`: the call that a router makes."""

import math
import threading
import warnings
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from opperf_ml.core import arguments
from opperf_ml.core.constants import assumed
from opperf_ml.core.errors import UsageError
from opperf_ml.core.fields import LARGEST_SIZE
from opperf_ml.llm.memory import Memory
from opperf_ml.query.checks import checked_quantile
from opperf_ml.simulation.forecasts.given import (
    LONGEST_US,
    Waiting,
    checked_occupancy,
    checked_prompt,
)
from opperf_ml.simulation.forecasts.learning import TPOT_DOUBT, TTFT_DOUBT, Learned
from opperf_ml.simulation.forecasts.replay import USUAL_ANSWER_TOKENS, Forecaster, Outlook, Shortage
from opperf_ml.simulation.pools import Pool, server_of
from opperf_ml.simulation.scenario import checked_accept_length
from opperf_ml.step.batch import Batch
from opperf_ml.step.step_model import StepModel

_UNSEEN_SCALE = assumed(
    0.15, "The mean log error that a forecast adds to its steps', since a router sees no step."
)
_FULL_SCALE = assumed(0.6, "The same on a full replica, where nobody knows when a request ends.")
_IMPOSSIBLE_SPEED_UP = 100

# Learning is brief, so all models share one lock. They can then be copied and pickled.
_LEARNING = threading.Lock()


class _Basis(NamedTuple):
    """What a forecast was made from, before anything that was learned."""

    outlook: Outlook
    prompt_tokens: int


@dataclass(frozen=True)
class Forecast:
    """What a new request would get on one replica, and what it would cost the others there.

    Attributes:
        ttft_us: The time to its first token.
        tpot_us: The time for each of its tokens after that.
        delay_us: What its prompt adds, in all, to the time of each request that is decoding
            meanwhile. It is 0 if there is none.
        assumptions: What had to be assumed, in words. It is empty unless the replica is full, or
            the prompt is longer than its cache.
    """

    ttft_us: float
    tpot_us: float
    delay_us: float
    assumptions: tuple[str, ...]
    _basis: _Basis = field(repr=False, compare=False)


class ReplicaModel:
    """Forecasts a new request's times on one replica, from what a router knows of it.

    A replica is one copy of the model, with a queue and a KV cache of its own. It is taken to batch
    as its engine's stock scheduler does. Any thread may call any method.

    Example:
        >>> from opperf_ml import ReplicaModel, StepModel
        >>> step = StepModel("examples/small-model", "ascend-910b2", tp=2, engine="vllm")
        >>> replica = ReplicaModel(step, max_batch_tokens=8192, max_requests=256)
        >>> running = [(1, 1535)] * 32
        >>> answer = replica.forecast(3000, cached=1024, running=running, waiting=[800, 12000])
        >>> answer.ttft_us > replica.forecast(3000, cached=1024, running=running).ttft_us
        True
        >>> replica.observe(answer, ttft_us=412_000, tpot_us=9_500)
    """

    def __init__(
        self,
        step: StepModel,
        *,
        max_batch_tokens: int | None = None,
        max_requests: int | None = None,
        chunked_prefill: bool | None = None,
        async_scheduling: bool | None = None,
        accept_length: float | None = None,
        memory_share: float | None = None,
        memory: Memory | None = None,
        output_tokens: float = USUAL_ANSWER_TOKENS,
    ) -> None:
        """Settle the replica's limits. One that is None is the launch line's, or the default.

        Args:
            step: The deployment. It is only read, so the models of like replicas can share one.
            max_batch_tokens: The most new tokens in a step. By default, 8,192.
            max_requests: The most requests that run at once. By default, 256.
            chunked_prefill: Whether a prompt may be cut over several steps. By default it may,
                except under TensorRT-LLM.
            async_scheduling: Whether each batch is chosen while the one before it runs. By default
                it is, if the deployment has an engine.
            accept_length: The mean tokens that a request gains in a step, from 1 (the default) to
                one more than the deployment's `speculative_tokens`.
            memory_share: The share of a device's memory that the engine takes.
            memory: The room for the KV cache, in place of what `step.memory` gives.
            output_tokens: The mean length of an answer. It tells how soon a full replica has room.

        Raises:
            UsageError: An argument is invalid, or the model does not fit in memory.
        """
        pool = Pool(
            step,
            max_batch_tokens=max_batch_tokens,
            max_requests=max_requests,
            memory_share=memory_share,
            chunked_prefill=chunked_prefill,
            async_scheduling=async_scheduling,
        )
        _check_memory(memory, memory_share)
        server = server_of(pool, memory)
        accept_length = checked_accept_length(accept_length, step.speculative_tokens)
        rules = replace(server.rules, accept_length=accept_length)
        self._forecaster = Forecaster(step, rules, server.chooses_ahead)
        self._answer_tokens = arguments.positive("output_tokens", output_tokens, most=LARGEST_SIZE)
        # The wait on a full replica is a guess, whose errors must not spoil the other forecasts.
        self._ttft = Learned(TTFT_DOUBT)
        self._ttft_when_full = Learned(TTFT_DOUBT)
        self._tpot = Learned(TPOT_DOUBT)

    def forecast(
        self,
        prompt_tokens: int,
        *,
        cached: int = 0,
        running: Batch = (),
        waiting: Waiting = (),
        elapsed_us: float = 0.0,
        kv_share: float | None = None,
        quantile: float | None = None,
    ) -> Forecast:
        """Forecast the times of a request that is sent to the replica now.

        Args:
            prompt_tokens: The whole length of its prompt.
            cached: How many of those tokens the replica's prefix cache has.
            running: A pair for each request that has begun: its new tokens and its cached tokens.
                A decode has 1 new token, and a prompt has all that it has still to compute.
            waiting: The prompts that are queued, the oldest first. Each is a length, or such a
                pair if part of it is cached.
            elapsed_us: How long the replica has been working on the prompts as they are given.
                It serves a router that knows their lengths, but not how far they have come.
            kv_share: The share of the KV cache in use, if the engine reports it. By default it is
                added up from `running`, as if no two requests shared a prefix.
            quantile: Give the times that this share of such requests stay under, such as 0.9.

        Returns:
            Its TTFT and TPOT, and the delay to the others. They are finite on a full replica too.

        Raises:
            ShapeError: A length is not a whole number of tokens, up to ten million.
            UsageError: Another argument is invalid.
        """
        ttft_with_room = self._ttft
        prompt = checked_prompt(prompt_tokens, cached)
        decode_tokens = self._forecaster.rules.decode_tokens
        occupancy = checked_occupancy(running, waiting, elapsed_us, kv_share, decode_tokens)
        if occupancy.elapsed_us:  # The replay's clock runs at the step model's pace.
            occupancy = occupancy._replace(elapsed_us=occupancy.elapsed_us / ttft_with_room.gain)
        outlook = self._forecaster.outlook(prompt, occupancy, self._answer_tokens)

        tokens = sum(prompt)
        ttft = self._ttft_when_full if outlook.shortage else ttft_with_room
        tpot = self._tpot
        ttft_scale = _FULL_SCALE if outlook.shortage else _UNSEEN_SCALE
        return Forecast(
            ttft_us=ttft.time_us(outlook.ttft_us, tokens)
            * self._margin(ttft, quantile, ttft_scale),
            tpot_us=tpot.time_us(outlook.tpot_us, tokens) * self._margin(tpot, quantile),
            delay_us=ttft_with_room.gain
            * outlook.delay_us
            * self._margin(ttft_with_room, quantile),
            assumptions=self._assumptions(outlook.shortage, tokens),
            _basis=_Basis(outlook, tokens),
        )

    def observe(
        self, answer: Forecast, *, ttft_us: float | None = None, tpot_us: float | None = None
    ) -> None:
        """Learn from a request that was sent to this replica. Give each of its times once.

        A TTFT corrects later TTFTs and delays, and a TPOT corrects later TPOTs. The step model is
        left as it is.

        Args:
            answer: The request's forecast, at any quantile.
            ttft_us: The time from the forecast to its first token.
            tpot_us: The mean time of its later tokens. An answer of one token has none.

        Raises:
            UsageError: No time is given, or one is not a positive number. Nothing is then learned.
        """
        if not isinstance(answer, Forecast):
            raise UsageError(f"answer is {answer!r:.60}; it must be what `forecast` returned")
        if ttft_us is None and tpot_us is None:
            raise UsageError("give what was measured: `ttft_us=`, `tpot_us=` or both")
        outlook, tokens = answer._basis
        ttft_us = _believable("ttft_us", ttft_us, outlook.ttft_us)
        tpot_us = _believable("tpot_us", tpot_us, outlook.tpot_us)
        with _LEARNING:
            if ttft_us and outlook.shortage:
                self._ttft_when_full = self._ttft_when_full.after(outlook.ttft_us, tokens, ttft_us)
            elif ttft_us:
                self._ttft = self._ttft.after(outlook.ttft_us, tokens, ttft_us)
            if tpot_us:
                self._tpot = self._tpot.after(outlook.tpot_us, tokens, tpot_us)

    def __repr__(self) -> str:
        rules = self._forecaster.rules
        return (
            f"<ReplicaModel with max_batch_tokens={rules.max_batch_tokens},"
            f" max_requests={rules.max_requests}, of {self._forecaster.step!r}>"
        )

    def _margin(
        self, learned: Learned, quantile: float | None, scale: float = _UNSEEN_SCALE
    ) -> float:
        """The factor that takes a time to its quantile."""
        if quantile is None:
            return 1.0
        prior_scale = math.hypot(self._forecaster.step._prior_scale, scale)
        return learned.residuals.margin(checked_quantile(quantile), prior_scale)

    def _assumptions(self, shortage: Shortage | None, prompt_tokens: int) -> tuple[str, ...]:
        memory = self._forecaster.rules.memory
        assumptions = []
        if shortage:
            seats = f"all {self._forecaster.most_running:,} seats are taken"
            assumptions.append(
                f"{seats if shortage is Shortage.SEATS else 'the KV cache is full'}, so it waits"
                " for requests to end; they are taken to end evenly, with answers of"
                f" {self._answer_tokens:,.0f} tokens (`output_tokens=`)"
            )
        if memory.request_bytes(prompt_tokens) > memory.kv_bytes:
            assumptions.append(
                "the prompt is longer than the whole KV cache, so a real server would refuse it;"
                " it is taken to run alone"
            )
        return tuple(assumptions)


def _check_memory(memory: Memory | None, memory_share: float | None) -> None:
    if memory is None:
        return
    if not isinstance(memory, Memory):
        raise UsageError(
            f"`memory=` is {memory!r:.60}; it must be a Memory, as `step.memory` gives"
        )
    if memory_share is not None:
        raise UsageError("`memory=` is the cache's whole size, so it takes no `memory_share=`")


def _believable(name: str, measured_us: float | None, replayed_us: float) -> float | None:
    """Check a measured time, and drop one that must be in another unit."""
    if measured_us is None:
        return None
    measured_us = arguments.positive(name, measured_us, most=LONGEST_US)
    if measured_us * _IMPOSSIBLE_SPEED_UP < replayed_us:
        warnings.warn(
            f"{name} is over {_IMPOSSIBLE_SPEED_UP} times shorter than its forecast, and is"
            " ignored. Is it in microseconds?",
            RuntimeWarning,
            stacklevel=3,
        )
        return None
    return measured_us
