"""Saying when a run's answer is not what it seems."""

from collections.abc import Iterator

import numpy as np

from opperf_ml.core.errors import counted
from opperf_ml.simulation.fleet import Fleet, Served, Servers
from opperf_ml.simulation.schedulers.base import Role
from opperf_ml.simulation.traffic import Traffic

_BURST_FACTOR = 1.5  # A mean TTFT that the opening burst raises this much is worth a word.
_NOTABLE_SHARE = 0.05
# A request met an overload if it waited this long, behind this many others for each replica.
_LONG_WAIT_S = 5
_LONG_QUEUE = 10


def of_the_load(fleet: Fleet, traffic: Traffic) -> Iterator[str]:
    if traffic.failed_requests:
        yield f"the log has {counted(traffic.failed_requests, 'failed request')}, left out here"
    yield from _past_the_context(fleet.servers, traffic)
    yield from _past_the_budget(fleet.prefill or fleet.servers, traffic)


def of_the_run(fleet: Fleet, served: Served, warmup_requests: int) -> Iterator[str]:
    yield from _opening_burst(served, warmup_requests)
    if served.steps.given_up_share > _NOTABLE_SHARE:
        yield (
            f"`target_ms=` cannot be met: it was given up in {served.steps.given_up_share:.0%} of"
            " the steps with a prompt, so TTFT may look better than under a looser target"
        )


def overload(rate: float, highest_rate: float) -> str:
    return (
        f"overloaded: {rate:.3g} requests arrive a second, and the queue never drains above"
        f" {highest_rate:.3g}, so latency grows for as long as the load lasts"
    )


def passing_overload(fleet: Fleet, served: Served) -> Iterator[str]:
    """An open loop's busy stretch can overload a fleet that holds its mean rate."""
    log = served.requests
    if log.traffic.concurrency:
        return
    answered = np.searchsorted(np.sort(log.first_token_us), log.arrival_us, side="right")
    queue = np.arange(len(log.traffic)) - answered
    replicas = (fleet.prefill or fleet.servers).replicas
    waits_s = log.ttft_us / 1e6
    met_it = (waits_s > _LONG_WAIT_S) & (queue >= _LONG_QUEUE * replicas)
    if met_it.any():
        arrivals_s = (log.arrival_us[met_it] - log.arrival_us[0]) / 1e6
        yield (
            f"overloaded for a while: from {arrivals_s[0]:,.0f} s to {arrivals_s[-1]:,.0f} s into"
            f" the load, {counted(len(arrivals_s), 'request')} met a long queue, and waited up to"
            f" {waits_s[met_it].max():,.0f} s for a first token"
        )


def drafts_never_accepted(speculative_tokens: int) -> str:
    return (
        f"with no `accept_length=`, the {counted(speculative_tokens, 'draft token')} of each step"
        " are taken as never accepted, which is the slowest case"
    )


def _past_the_context(servers: Servers, traffic: Traffic) -> Iterator[str]:
    step = servers.step
    context = step.limits.max_request_tokens or step._deployment.model.longest_context
    lengths = traffic.input_tokens + traffic.output_tokens
    if context and lengths.max() > context:
        too_long = counted(int((lengths > context).sum()), "request")
        yield (
            f"the load has {too_long} past the model's context of {context:,} tokens (the longest"
            f" has {lengths.max():,}), which is served here, but which a real server would refuse"
        )


def _past_the_budget(servers: Servers, traffic: Traffic) -> Iterator[str]:
    rules = servers.rules
    too_long = int((traffic.input_tokens > rules.max_batch_tokens).sum())
    if too_long and not rules.chunked_prefill and rules.role is not Role.DECODE:
        is_in_a_pool = rules.role is Role.PREFILL
        budget = "the prefill pool's token budget" if is_in_a_pool else "`max_batch_tokens=`"
        yield (
            f"the load has {counted(too_long, 'prompt')} longer than {budget}, and prefill is not"
            " chunked; each gets an oversized step, which an engine may refuse"
        )


def _opening_burst(served: Served, warmup_requests: int) -> Iterator[str]:
    burst = served.requests.traffic.concurrency
    ttft_us = served.requests.ttft_us
    if warmup_requests or not 1 < burst < len(ttft_us):
        return
    later_us = ttft_us[burst:].mean()
    if ttft_us.mean() > _BURST_FACTOR * later_us > 0:
        yield (
            f"the mean and p99 of TTFT are mostly those of the opening burst; with"
            f" `warmup_requests={burst}` the mean is {later_us / 1000:,.1f} ms"
        )
