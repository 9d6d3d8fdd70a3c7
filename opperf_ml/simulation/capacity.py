"""The highest rate of some traffic that a fleet can hold for as long as it lasts."""

from dataclasses import replace

import numpy as np

from opperf_ml.simulation.fleet import Fleet, Servers
from opperf_ml.simulation.traffic import Traffic

_ROUNDS = 4  # Of as many requests as the fleet runs at once.
_CLOSE_ENOUGH = 0.05  # A stretch whose mean lengths are this near to the whole load's is typical.


def highest_rate(fleet: Fleet, traffic: Traffic) -> float:
    """Requests a second, from serving a queue that is never empty.

    The first round starts on empty replicas and the last leaves them partly idle, so the rate is
    that of the rounds between.
    """
    # Once every prompt is past its longest wait, deadlines no longer change the batches.
    fleet = replace(fleet, servers=replace(fleet.servers, max_wait_us=None))
    copies = 1
    if not fleet.prefill and not fleet.is_one_replicas_load:  # Its groups are all alike.
        copies = fleet.servers.replicas // fleet.servers.group_size
        fleet = replace(fleet, servers=replace(fleet.servers, replicas=fleet.servers.group_size))
    at_once = _requests_at_once(fleet.servers, traffic)
    first = _start_of_typical_rounds(traffic, at_once)
    log = fleet.serve(traffic.as_backlog(first, _ROUNDS * at_once)).requests
    started_us = np.sort(log.first_token_us)
    middle_rounds_us = started_us[(_ROUNDS - 1) * at_once] - started_us[at_once]
    return copies * 1e6 * (_ROUNDS - 2) * at_once / max(float(middle_rounds_us), 1e-3)


def _start_of_typical_rounds(traffic: Traffic, at_once: int) -> int:
    """The first request to start from so that the middle rounds have the load's mean lengths.

    A log's lengths change over its day, so its head may be unlike the rest. The requests stay in
    their order, since neighbours are what share prefixes.
    """
    timed_requests = (_ROUNDS - 2) * at_once
    numbers = np.arange(at_once, at_once + len(traffic) + timed_requests) % len(traffic)
    distances = np.full(len(traffic), _CLOSE_ENOUGH)
    for lengths in (traffic.input_tokens, traffic.output_tokens):
        totals = np.concatenate([[0], lengths[numbers].cumsum()])
        means = (totals[timed_requests:-1] - totals[: len(traffic)]) / timed_requests
        distances = np.maximum(distances, np.abs(np.log(means / lengths.mean())))
    return int(distances.argmin())


def _requests_at_once(servers: Servers, traffic: Traffic) -> int:
    """At least enough to average over requests of unlike lengths."""
    rules = servers.rules
    request_bytes = rules.memory.request_bytes(float(traffic.input_tokens.mean()))
    cache_holds = int(rules.memory.kv_bytes // request_bytes)
    on_each_replica = max(min(rules.most_running, cache_holds), 1)
    at_once = on_each_replica * servers.replicas
    return at_once * max(min(len(traffic), 256) // at_once, 1)
