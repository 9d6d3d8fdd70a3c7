"""`simulate`: the latency and throughput of a deployment under a load."""

import logging

from opperf_ml.core.errors import UsageError
from opperf_ml.llm.memory import Memory
from opperf_ml.simulation import cautions
from opperf_ml.simulation.capacity import highest_rate
from opperf_ml.simulation.fleet import Fleet
from opperf_ml.simulation.intervals import fast_and_slow, unmeasured_share
from opperf_ml.simulation.loads import GivenTable
from opperf_ml.simulation.pools import Pool
from opperf_ml.simulation.result import Simulation
from opperf_ml.simulation.routing import DEFAULT_ROUTER
from opperf_ml.simulation.scenario import Scenario
from opperf_ml.simulation.traffic import Traffic
from opperf_ml.step.prefill_budget import DEFAULT_QUANTILE
from opperf_ml.step.step_model import StepModel

log = logging.getLogger(__name__)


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
    warmup_requests: int = 0,
    replicas: int | None = None,
    router: str = DEFAULT_ROUTER,
    prefill: Pool | None = None,
    max_batch_tokens: int | None = None,
    max_requests: int | None = None,
    chunked_prefill: bool | None = None,
    prefix_caching: bool | None = None,
    async_scheduling: bool | None = None,
    accept_length: float | None = None,
    decode_only: bool = False,
    ttft_ms: float | None = None,
    tpot_ms: float | None = None,
    deadlines: bool | None = None,
    max_wait_ms: float | None = None,
    target_ms: float | None = None,
    quantile: float = DEFAULT_QUANTILE,
    memory_share: float | None = None,
    memory: Memory | None = None,
    seed: int = 0,
) -> Simulation:
    """Serve a load as the deployment's engine would, on a virtual clock.

    The load and the figures are one replica's, unless `replicas` or `prefill` is given. A server
    setting that is None comes from the deployment's launch line, or else is the default.

    Args:
        step: The deployment, which gives each step's time. With `prefill`, the decode side.
        concurrency: A closed loop: this many requests are in flight, and each that ends is
            replaced at once.
        rate: Poisson arrivals, this many a second.
        arrivals: A request log, a DataFrame or a dict of columns. It has `input_tokens` and
            `output_tokens`, and may have a time, prefixes and each request's own targets. With
            `concurrency` or `rate`, its times are not used.
        input_tokens: The length of each prompt, if there is no `arrivals`.
        output_tokens: The length of each answer, if there is no `arrivals`.
        requests: How many to send. By default all of `arrivals`, or four for each one in flight,
            or 1,000.
        output_spread: Answers are longer or shorter by up to this share of their length. At 0, a
            closed loop's equal requests end together, and their successors come in bursts.
        warmup_requests: Leave this many of the first requests out of the latencies.
        replicas: How many replicas serve the load, counting every data-parallel rank.
        router: What chooses each request's replica: "fewest_requests", "round_robin", "prefix",
            which follows a prompt's start to the replica that has it cached, or "harm", which
            forecasts where it would make the fewest requests miss their targets.
        prefill: A pool that computes the prompts, and hands each request's cache to this one.
        max_batch_tokens: The most new tokens in one replica's step. By default, 8,192.
        max_requests: The most requests that one replica runs at once. By default 256, or its share
            of `concurrency` if that is more.
        chunked_prefill: Whether a prompt may be cut over several steps. By default it may, except
            under TensorRT-LLM while every prompt fits in a step.
        prefix_caching: Whether a prompt's start is looked up in the cache. By default it is.
        async_scheduling: Whether each batch is chosen while the one before it runs. By default it
            is, if the deployment has an engine.
        accept_length: The mean tokens that a request gains in a step, from 1 (the default) to one
            more than the deployment's `speculative_tokens`.
        decode_only: Prompts arrive already cached, with no prefill pool simulated.
        ttft_ms: The TTFT target of each request that has none of its own.
        tpot_ms: Likewise for TPOT.
        deadlines: Whether to schedule for those targets, as the vLLM adapter does. By default that
            is so if `ttft_ms` or `tpot_ms` is given. If not, the engine batches as it always does.
        max_wait_ms: Under deadlines, a prompt that cannot meet its target gives way to others, but
            only so far that its first token comes within this time. By default, a minute.
        target_ms: Cut prompts so that a step takes no longer, as the vLLM adapter does. That bounds
            the gap between a request's tokens.
        quantile: The share of the steps that are to meet `target_ms`.
        memory_share: The share of a device's memory that the engine takes.
        memory: The room for the KV cache, in place of what `step.memory` gives.
        seed: Of all that is drawn at random. The same seed gives the same run.

    Returns:
        The run's TTFT, TPOT and throughput, with their intervals. Its `warnings` are also logged.

    Raises:
        UsageError: An argument is invalid, or the model or a request does not fit in memory. So it
            is too if `rate` overloads one replica with requests of `input_tokens`; any other
            overload is simulated, and marked `overloaded`.
        DataError: `arrivals` cannot be read.

    Example:
        >>> from opperf_ml import StepModel, simulate
        >>> step = StepModel("examples/small-model", "ascend-910b2", tp=2, engine="vllm")
        >>> run = simulate(step, rate=4, input_tokens=1024, output_tokens=128, replicas=2)
        >>> run.requests, run.devices, run.overloaded
        (1000, 4, False)
        >>> run.fast.mean_tpot_us < run.mean_tpot_us < run.slow.mean_tpot_us
        True
        >>> run.good_share(ttft_ms=5000, tpot_ms=200)
        1.0
    """
    simulation = run_scenario(Scenario(**locals()))
    for warning in simulation.warnings:
        log.warning("warning: %s", warning)
    return simulation


def run_scenario(scenario: Scenario) -> Simulation:
    """What `simulate` does, with nothing logged."""
    fleet, traffic = scenario.build()
    most_rate, overload = _check_rate(scenario, fleet, traffic)
    served = fleet.serve(traffic)
    warmup_requests = scenario.warmup_requests
    unmeasured = unmeasured_share(fleet, served)
    fast, slow = fast_and_slow(fleet, served, warmup_requests, unmeasured)
    warnings = [overload] if overload else list(cautions.passing_overload(fleet, served))
    warnings += cautions.of_the_load(fleet, traffic)
    warnings += cautions.of_the_run(fleet, served, warmup_requests)
    if scenario.step.speculative_tokens and scenario.accept_length is None:
        warnings.append(cautions.drafts_never_accepted(scenario.step.speculative_tokens))
    pools = [servers for servers in (fleet.servers, fleet.prefill) if servers]
    return Simulation(
        **vars(served.requests.figures(warmup_requests)),
        fast=fast,
        slow=slow,
        unmeasured_share=unmeasured,
        late_share=served.steps.late_share,
        requests=len(traffic),
        steps=sum(steps.steps for steps in (served.steps, served.prefill_steps) if steps),
        preemptions=int(served.requests.preemptions.sum()),
        duration_us=served.requests.duration_us,
        replicas=sum(servers.replicas for servers in pools),
        devices=sum(servers.devices for servers in pools),
        hit_share=float(served.requests.hit_tokens.sum() / traffic.input_tokens.sum()),
        mean_kv_share=served.steps.mean_kv_share,
        peak_kv_share=served.steps.peak_kv_share,
        failed_requests=traffic.failed_requests,
        warmup_requests=warmup_requests,
        decode_only=bool(scenario.decode_only),
        highest_rate=most_rate,
        overloaded=bool(overload),
        warnings=tuple(warnings),
        per_request=served.requests.columns(),
    )


def _check_rate(scenario: Scenario, fleet: Fleet, traffic: Traffic) -> tuple[float | None, str]:
    """The highest rate that the fleet holds, and the warning if the traffic's is above it."""
    if traffic.concurrency:
        return None, ""
    most_rate = highest_rate(fleet, traffic)
    rate = scenario.rate or traffic.rate
    if not rate or rate <= most_rate:
        return most_rate, ""
    overload = cautions.overload(rate, most_rate)
    # Released programs find one replica's limit by this refusal.
    if scenario.is_one_replica and scenario.arrivals is None:
        raise UsageError(
            f"`rate=` is too high, and the replica is {overload}; give `replicas=1` to simulate"
            " that anyway"
        )
    return most_rate, overload
