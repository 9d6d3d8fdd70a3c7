"""`simulate`: the latency and throughput of a deployment under a load."""

from dataclasses import dataclass

import numpy as np

from opperf_ml.bundle.calibration import HIGH_LEVEL, LOW_LEVEL
from opperf_ml.core import arguments
from opperf_ml.core.constants import documented
from opperf_ml.core.errors import UsageError
from opperf_ml.llm.memory import Memory, shortfall
from opperf_ml.query.checks import checked_quantile
from opperf_ml.simulation.metrics import Figures, StepLog, best_and_worst
from opperf_ml.simulation.schedulers.base import BatchingRules
from opperf_ml.simulation.serving import Served, Server
from opperf_ml.simulation.traffic import CLOSED_LOOP_ROUNDS, GivenTable, Traffic
from opperf_ml.step.breakdown import OBSERVED, UNMEASURED_SOURCES
from opperf_ml.step.prefill_budget import DEFAULT_QUANTILE
from opperf_ml.step.step_model import StepModel

DEFAULT_MAX_REQUESTS = documented(
    256, "vLLM's server has this max_num_seqs by default on devices smaller than an H100."
)
DEFAULT_MAX_BATCH_TOKENS = documented(
    8192, "vLLM's server has this max_num_batched_tokens by default on an H100 or H200."
)


@dataclass(frozen=True)
class Simulation(Figures):
    """The `Figures` of one replica under a load, with their interval and the run's totals.

    TTFT is the time from a request's arrival to its first token. TPOT is its mean time for each
    later token.

    Attributes:
        mean_ttft_us: The mean TTFT.
        median_ttft_us: The median TTFT.
        p99_ttft_us: The TTFT that 99% of the requests are within.
        mean_tpot_us: The mean TPOT.
        median_tpot_us: The median TPOT.
        p99_tpot_us: The TPOT that 99% of the requests are within.
        output_tokens_per_s: Tokens generated a second, from the first arrival to the last token.
        requests_per_s: Requests finished a second, over the same time.
        fast: The figures with every step at the low end of its 90% interval. Under `target_ms`
            faster steps can make a figure worse, so each is the best of the three runs.
        slow: The same for the high end, with each figure at its worst.
        unmeasured_share: The share of the time that is in operators not measured on this chip.
        late_share: The share of the steps that took longer than `target_ms`; 0 without one.
        requests: How many requests were served.
        steps: How many steps that took.
        preemptions: How many times a request gave up its cache to make room for others.
        duration_us: The time from the first arrival to the last token.
    """

    fast: Figures
    slow: Figures
    unmeasured_share: float
    late_share: float
    requests: int
    steps: int
    preemptions: int
    duration_us: float


def simulate(
    step: StepModel,
    *,
    concurrency: int | None = None,
    rate: float | None = None,
    arrivals: GivenTable | None = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    requests: int | None = None,
    output_spread: float = 0.0,
    max_batch_tokens: int | None = None,
    max_requests: int | None = None,
    accept_length: float = 1.0,
    decode_only: bool = False,
    target_ms: float | None = None,
    quantile: float = DEFAULT_QUANTILE,
    memory_share: float | None = None,
    memory: Memory | None = None,
    seed: int = 0,
) -> Simulation:
    """Serve one replica's load as vLLM would, on a virtual clock.

    Give the load as exactly one of `concurrency`, `rate` and `arrivals`.

    Args:
        step: The deployment, which gives each step's time.
        concurrency: A closed loop: this many requests are in flight, and each that ends is
            replaced at once.
        rate: Poisson arrivals, this many a second.
        arrivals: A file or a DataFrame with a row for each request. Its columns are
            `input_tokens`, `output_tokens`, and one of `arrival_s`, `arrival_ms` and `arrival_us`.
        input_tokens: The length of each prompt, with `concurrency` or `rate`.
        output_tokens: The length of each answer, with `concurrency` or `rate`.
        requests: How many to send in all. By default, four for each one in flight, or 1,000.
        output_spread: Answers are longer or shorter by up to this share of their length. At 0, a
            closed loop's requests end together, and their successors come in bursts.
        max_batch_tokens: The most new tokens in a step: vLLM's `max_num_batched_tokens`. By
            default that of the step's launch line, or else 8,192.
        max_requests: The most requests that run at once: vLLM's `max_num_seqs`. By default that of
            the step's launch line. Without one it is 256, or `concurrency` if that is more.
        accept_length: The tokens that a request gains in a step, from 1 to one more than the
            deployment's `speculative_tokens`.
        decode_only: Prompts arrive already cached, as on the decode side of a split deployment.
        target_ms: Cut prompts so that a step takes no longer, as the vLLM adapter does.
        quantile: The share of the steps that are to meet `target_ms`.
        memory_share: The share of each device's memory that the engine takes. By default the
            launch line's, or 0.9.
        memory: The room for the KV cache, in place of `memory_share`. By default, what
            `step.memory` gives for this run's limits.
        seed: Of the arrivals and the answers' lengths. The same seed gives the same run.

    Returns:
        The run's TTFT, TPOT and throughput, with their intervals.

    Raises:
        UsageError: An argument is invalid, the model or a request does not fit in memory, or the
            queue would never drain at this `rate`.
        DataError: `arrivals` cannot be read.

    Example:
        >>> from opperf_ml import StepModel, simulate
        >>> step = StepModel("examples/small-model", "ascend-910b2", tp=2, engine="vllm")
        >>> run = simulate(step, concurrency=8, input_tokens=1024, output_tokens=128)
        >>> run.requests, run.preemptions
        (32, 0)
        >>> run.fast.mean_tpot_us < run.mean_tpot_us < run.slow.mean_tpot_us
        True
    """
    if not isinstance(step, StepModel):
        raise UsageError(f"step is {step!r:.60}; it must be a StepModel")
    traffic = Traffic.of(
        concurrency=concurrency,
        rate=rate,
        arrivals=arrivals,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        requests=requests,
        seed=seed,
    ).with_outputs_spread(output_spread, seed)
    _check_decoding(step, traffic, accept_length, decode_only)
    if max_batch_tokens is None:
        max_batch_tokens = step.limits.max_batch_tokens or DEFAULT_MAX_BATCH_TOKENS
    if max_requests is None:
        max_requests = step.limits.max_requests or max(DEFAULT_MAX_REQUESTS, traffic.concurrency)
    if memory is None:
        memory = step.memory(
            memory_share=memory_share, max_batch_tokens=max_batch_tokens, max_requests=max_requests
        )
    elif memory_share is not None:
        raise UsageError("`memory=` already has its share, so give that or `memory_share=`")
    rules = BatchingRules(
        max_batch_tokens=arguments.whole("max_batch_tokens", max_batch_tokens),
        max_requests=arguments.whole("max_requests", max_requests),
        memory=memory,
        accept_length=float(accept_length),
        decode_only=bool(decode_only),
    )
    target_us = None if target_ms is None else 1000 * arguments.positive("target_ms", target_ms)
    server = Server(step, rules, target_us, checked_quantile(quantile))
    _check_memory(rules.memory, traffic, step.hardware)
    if rate:
        _check_rate(server, traffic, rate)
    return _simulation(server, traffic)


def _check_decoding(
    step: StepModel, traffic: Traffic, accept_length: float, decode_only: bool
) -> None:
    decode_tokens = 1 + step.speculative_tokens
    if not 1 <= arguments.positive("accept_length", accept_length) <= decode_tokens:
        raise UsageError(
            f"`accept_length=` is {accept_length}; with {step.speculative_tokens}"
            f" `speculative_tokens=` it must be from 1 to {decode_tokens}"
        )
    if decode_only and traffic.output_tokens.max() < 2:
        raise UsageError(
            "`decode_only=` needs answers of two tokens or more, since the first comes with the"
            " prompt"
        )


def _check_memory(memory: Memory, traffic: Traffic, hardware: str) -> None:
    if not memory.fits:
        raise UsageError(
            f"{shortfall(memory, hardware)}; raise `tp=` or `ep=`, or take a narrower `dtype=`"
        )
    longest = int((traffic.input_tokens + traffic.output_tokens).max())
    if memory.request_bytes(longest) > memory.kv_bytes:
        raise UsageError(
            f"a request of {longest:,} tokens is over the KV capacity of"
            f" {memory.kv_capacity_tokens:,}"
        )


def _check_rate(server: Server, traffic: Traffic, rate: float) -> None:
    """Refuse a rate above the most that can be served, which a queue that is never empty shows.

    A queue's last requests leave the device partly idle. So two queues are served, one twice as
    long as the other, and the rate is taken from the difference.
    """
    memory = server.rules.memory
    cache_holds = memory.kv_bytes // memory.request_bytes(traffic.input_tokens.mean())
    queued = CLOSED_LOOP_ROUNDS * int(min(server.rules.max_requests, cache_holds))
    shorter = server.serve(traffic.as_backlog(queued))
    longer = server.serve(traffic.as_backlog(2 * queued))
    extra_us = longer.request_log.duration_us - shorter.request_log.duration_us
    if rate * extra_us > 1e6 * queued:
        most_rate = 1e6 * queued / extra_us
        raise UsageError(
            f"`rate=` is {rate:g} a second, and the queue never drains above {most_rate:.3g}"
        )


def _simulation(server: Server, traffic: Traffic) -> Simulation:
    served = server.serve(traffic)
    request_log, step_log = served
    figures = request_log.figures()
    fast, slow = best_and_worst(
        figures,
        _figures_at_quantile(server, traffic, served, LOW_LEVEL),
        _figures_at_quantile(server, traffic, served, HIGH_LEVEL),
    )
    return Simulation(
        **vars(figures),
        fast=fast,
        slow=slow,
        unmeasured_share=_unmeasured_share(server.step, step_log),
        late_share=step_log.late_share,
        requests=len(traffic),
        steps=step_log.steps,
        preemptions=request_log.preemptions,
        duration_us=request_log.duration_us,
    )


def _figures_at_quantile(server: Server, traffic: Traffic, served: Served, level: float) -> Figures:
    """Return the figures with all steps at this quantile: the model's error moves them together."""
    slowdown = _slowdown_at_quantile(server.step, served.step_log, level)
    takes_the_same_steps = traffic.concurrency and not server.target_us
    if takes_the_same_steps:
        return served.request_log.figures(slowdown)
    return server.serve(traffic, slowdown).request_log.figures()


def _slowdown_at_quantile(step: StepModel, step_log: StepLog, level: float) -> float:
    """Return how many times longer the run's typical steps are at this quantile."""
    kinds = step_log.kinds
    if not kinds:
        return 1.0
    factors = [
        step.predict(kind.typical_step, quantile=level) / step.predict(kind.typical_step)
        for kind in kinds
    ]
    return float(np.average(factors, weights=[kind.time_us for kind in kinds]))


def _unmeasured_share(step: StepModel, step_log: StepLog) -> float:
    """Return the share of the time in unmeasured operators, going by the run's typical steps."""
    total_us = 0.0
    unmeasured_us = 0.0
    for kind in step_log.kinds:
        for part in step.breakdown(kind.typical_step):
            if part.source == OBSERVED:  # A correction of the whole step, and no operator.
                continue
            total_us += kind.time_us * part.share
            if part.source in UNMEASURED_SOURCES:
                unmeasured_us += kind.time_us * part.share
    return unmeasured_us / (total_us or 1)
