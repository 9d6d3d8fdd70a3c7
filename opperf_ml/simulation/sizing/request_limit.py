"""Choosing the limit on running requests, once all else about a choice is settled.

A generous limit lets bursts in at once. A lower one makes them queue, which trades TTFT for TPOT.
"""

import math
from dataclasses import replace

from opperf_ml.core.constants import assumed
from opperf_ml.core.rounding import ceil_div
from opperf_ml.simulation.sizing.choices import REQUEST_LIMITS, FleetChoice
from opperf_ml.simulation.sizing.judge import Cause, Judge, Trial

_SLOW_BURST_GROWTH = assumed(
    4, "With no target for TPOT, slow steps may keep this many times more requests in flight."
)


def with_best_limit(judge: Judge, choice: FleetChoice) -> Trial | None:
    """Try the choice at the highest limit that meets the targets. Its own limit is ignored."""
    burst = ceil_div(judge.most_in_flight, choice.servers.replicas)
    trial = _with_limit_for(judge, choice, burst)
    if trial or math.isfinite(judge.targets.tpot_us):
        return trial
    # With no target, the burst came from a guess at TPOT, which a slow model exceeds.
    return _with_limit_for(judge, choice, _SLOW_BURST_GROWTH * burst)


def _with_limit_for(judge: Judge, choice: FleetChoice, burst: int) -> Trial | None:
    """`burst` is the most requests that one replica is expected to have at once."""
    servers = choice.servers
    limits = _limits_worth_trying(judge, choice, burst)
    while limits:
        limited = replace(choice, servers=replace(servers, max_requests=limits[-1]))
        verdict = judge.verdict(limited)
        if isinstance(verdict, Trial):
            return verdict
        if verdict.cause not in (Cause.TPOT, Cause.MEMORY):
            return None
        too_many = min(limits[-1], ceil_div(verdict.in_flight, servers.replicas))
        limits = [limit for limit in limits if limit < too_many]
    return None


def _limits_worth_trying(judge: Judge, choice: FleetChoice, burst: int) -> list[int]:
    """Those that the budget can decode, up to the first that holds the burst."""
    most_decodes = choice.servers.max_batch_tokens // judge.workshop.decode_tokens
    limits = []
    for limit in REQUEST_LIMITS:
        if limit <= most_decodes:
            limits.append(limit)
        if limit > burst:
            break
    return limits
