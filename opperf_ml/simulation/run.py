"""Latency and throughput of a deployment under a load."""

from dataclasses import dataclass

import numpy as np

from opperf_ml.bundle.calibration import HIGH_LEVEL, LOW_LEVEL
from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError
from opperf_ml.llm.memory import Memory, shortfall
from opperf_ml.query.checks import checked_quantile
from opperf_ml.query.records import SOURCES, TRANSFERRED
from opperf_ml.simulation.replica import Batching, Rules
from opperf_ml.simulation.traffic import GivenTable, Traffic
from opperf_ml.step.prefill_budget import DEFAULT_QUANTILE
from opperf_ml.step.step_model import StepModel

DEFAULT_MAX_REQUESTS = 256
_ROUNDS = 4  # Requests of a closed loop, for each one in flight.


@dataclass(frozen=True)
class Figures:
    """TTFT is the time to a request's first token, and TPOT its mean time for each later one."""

    mean_ttft_us: float
    median_ttft_us: float
    p99_ttft_us: float
    mean_tpot_us: float
    median_tpot_us: float
    p99_tpot_us: float
    output_tokens_per_s: float
    requests_per_s: float


@dataclass(frozen=True)
class Simulation(Figures):
    """For one replica."""

    fast: Figures  # With every step at the low end of its 90% interval...
    slow: Figures  # ...and at the high end.
    unmeasured_share: float  # Of the time: in operators that are transferred or analytical.
    late_share: float  # Of the steps: those over `target_ms`.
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
    max_batch_tokens: int = 8192,
    max_requests: int | None = None,
    accept_length: float = 1.0,
    decode_only: bool = False,
    target_ms: float | None = None,
    quantile: float = DEFAULT_QUANTILE,
    memory: Memory | None = None,
    seed: int = 0,
) -> Simulation:
    """Serve one replica's load as vLLM would: a closed loop of `concurrency` requests, Poisson arrivals at `rate` a
    second, or a table of `arrivals`.

    Answers are up to `output_spread` of their length longer or shorter. `accept_length` is the tokens that a request
    gains in a step. With `decode_only`, prompts arrive already cached.
    `target_ms` and `quantile` size prefill as the vLLM adapter does. `memory` is by default `step.memory()`.
    """
    if not isinstance(step, StepModel):
        raise UsageError(f"step is {step!r:.60}; it must be a StepModel")
    traffic = Traffic.of(concurrency, rate, arrivals, input_tokens, output_tokens, requests, seed)
    traffic = traffic.with_outputs_spread(output_spread, seed)
    if not 1 <= arguments.positive("accept_length", accept_length) <= 1 + step.speculative_tokens:
        raise UsageError(
            f"`accept_length=` is {accept_length}; with {step.speculative_tokens} `speculative_tokens=`"
            f" it must be from 1 to {1 + step.speculative_tokens}"
        )
    if decode_only and traffic.output_tokens.max() < 2:
        raise UsageError(
            "`decode_only=` needs answers of two tokens or more, since the first comes with the prompt"
        )
    most_requests = (
        max(DEFAULT_MAX_REQUESTS, traffic.concurrency) if max_requests is None else max_requests
    )
    rules = Rules(
        max_batch_tokens=arguments.whole("max_batch_tokens", max_batch_tokens),
        max_requests=arguments.whole("max_requests", most_requests),
        memory=memory or step.memory(),
        accept_length=float(accept_length),
        decode_only=bool(decode_only),
        target_us=None if target_ms is None else 1000 * arguments.positive("target_ms", target_ms),
        quantile=checked_quantile(quantile),
    )
    _check_memory(rules.memory, traffic, step.hardware)
    if rate:
        _check_rate(step, traffic, rules, rate)
    run = Batching(step, traffic, rules).run()
    own = _figures(run, traffic)
    ends = (_at_quantile(step, traffic, rules, run, level) for level in (LOW_LEVEL, HIGH_LEVEL))
    fast, slow = _best_and_worst(own, *ends)
    return Simulation(
        **vars(own),
        fast=fast,
        slow=slow,
        unmeasured_share=_unmeasured_share(step, run),
        late_share=run.late_steps / max(run.steps, 1),
        requests=len(traffic.arrival_us),
        steps=run.steps,
        preemptions=run.preemptions,
        duration_us=float(run.clock_us - traffic.arrival_us[0]),
    )


def _check_memory(memory: Memory, traffic: Traffic, hardware: str) -> None:
    if not memory.fits:
        raise UsageError(
            f"{shortfall(memory, hardware)}; raise `tp=` or `ep=`, or take a narrower `dtype=`"
        )
    longest = int((traffic.input_tokens + traffic.output_tokens).max())
    if memory.request_bytes(longest) > memory.kv_bytes:
        raise UsageError(
            f"a request of {longest:,} tokens is over the KV capacity of {memory.kv_capacity_tokens:,}"
        )


def _check_rate(step: StepModel, traffic: Traffic, rules: Rules, rate: float) -> None:
    """A queue that is never empty shows the most that can be served. Its last requests leave the device part idle,
    so the rate is taken between two lengths of it."""
    held = rules.memory.kv_bytes // rules.memory.request_bytes(traffic.input_tokens.mean())
    times_us, queued = [], _ROUNDS * int(min(rules.max_requests, held))
    for count in (queued, 2 * queued):
        lengths = np.resize(traffic.input_tokens, count), np.resize(traffic.output_tokens, count)
        times_us.append(Batching(step, Traffic(np.zeros(count), *lengths), rules).run().clock_us)
    if rate * (times_us[1] - times_us[0]) > 1e6 * queued:
        most = 1e6 * queued / (times_us[1] - times_us[0])
        raise UsageError(
            f"`rate=` is {rate:g} a second, and the queue never drains above {most:.3g}"
        )


def _at_quantile(
    step: StepModel, traffic: Traffic, rules: Rules, run: Batching, level: float
) -> Figures:
    """An error in the step model moves all steps together."""
    busy = [each for each in (run.decoding, run.prefilling) if each.batch]
    factors = [step.predict(each.batch, quantile=level) / step.predict(each.batch) for each in busy]
    slowdown = float(np.average(factors, weights=[each.time_us for each in busy])) if busy else 1.0
    if traffic.concurrency and not rules.target_us:  # The same steps in the same order.
        return _figures(run, traffic, slowdown)
    return _figures(Batching(step, traffic, rules, slowdown).run(), traffic)


def _best_and_worst(*runs: Figures) -> tuple[Figures, Figures]:
    """Under a target, faster steps can make a figure worse."""
    best, worst = {}, {}
    for name in vars(runs[0]):
        best[name], *_, worst[name] = sorted(
            (vars(each)[name] for each in runs), reverse=name.endswith("_per_s")
        )
    return Figures(**best), Figures(**worst)


def _figures(run: Batching, traffic: Traffic, slowdown: float = 1.0) -> Figures:
    decoding = traffic.output_tokens > 1
    ttft_us = slowdown * (run.first_us - run.arrival_us)
    tpot_us = (
        slowdown * (run.last_us - run.first_us)[decoding] / (traffic.output_tokens[decoding] - 1)
    )
    spread = [
        f(times) if len(times) else 0.0
        for times in (ttft_us, tpot_us)
        for f in (np.mean, np.median, _p99)
    ]
    seconds = max(slowdown * (run.clock_us - traffic.arrival_us[0]), 1.0) / 1e6
    return Figures(
        *map(float, (*spread, traffic.output_tokens.sum() / seconds, len(ttft_us) / seconds))
    )


def _p99(times: np.ndarray) -> float:
    return float(np.quantile(times, 0.99))


def _unmeasured_share(step: StepModel, run: Batching) -> float:
    """From one typical batch of each kind of step."""
    usages, unmeasured = (run.decoding, run.prefilling), SOURCES[TRANSFERRED:]
    parts = [
        (each.time_us, part)
        for each in usages
        for part in step.breakdown(each.batch)
        if part.source != "observed"
    ]
    total = sum(time_us * part.share for time_us, part in parts)
    return float(
        sum(time_us * part.share for time_us, part in parts if part.source in unmeasured)
        / (total or 1)
    )
