"""Choosing the limit on running requests, once all else about a choice is settled.

A generous limit lets bursts in at once. A lower one makes them queue, which trades TTFT for TPOT.
"""

from dataclasses import replace

from opperf_ml.core.rounding import ceil_div
from opperf_ml.simulation.sizing.choices import REQUEST_LIMITS, FleetChoice
from opperf_ml.simulation.sizing.judge import Cause, Judge, Trial


def with_best_limit(judge: Judge, choice: FleetChoice) -> Trial | None:
    """Try the choice at the highest limit that meets the targets. Its own limit is ignored."""
    servers = choice.servers
    limits = _limits_worth_trying(judge, choice)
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


def _limits_worth_trying(judge: Judge, choice: FleetChoice) -> list[int]:
    """Those that the budget can decode, up to the first that holds a replica's share of a burst."""
    most_decodes = choice.servers.max_batch_tokens // judge.workshop.decode_tokens
    burst = ceil_div(judge.most_in_flight, choice.servers.replicas)
    limits = []
    for limit in REQUEST_LIMITS:
        if limit <= most_decodes:
            limits.append(limit)
        if limit > burst:
            break
    return limits
