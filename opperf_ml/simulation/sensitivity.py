"""How a run's mean TTFT and TPOT depend on the unknowns of a fit to runs.

While the same steps are taken, a request's wait is a sum of steps, and each step's time is a sum of
the correction's figures. So one simulation gives the derivatives by all of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opperf_ml.simulation.delays import DelayQueue
from opperf_ml.simulation.fleet import Fleet
from opperf_ml.simulation.metrics import RequestLog
from opperf_ml.simulation.pricing import Stretch
from opperf_ml.simulation.replica import Replica
from opperf_ml.simulation.traffic import Traffic
from opperf_ml.step.correction.run_fit import FRONT_END_GAIN, FRONT_END_US, UNKNOWNS
from opperf_ml.step.posteriors import step_sensitivity

_TRIAL_SLOWDOWN = 1.05
_MOST_AMPLIFICATION = 20


class Response(NamedTuple):
    """A mean latency, and the derivatives of its logarithm by the unknowns."""

    time_us: float
    sensitivity: np.ndarray


class Responses(NamedTuple):
    ttft: Response
    tpot: Response


def responses(fleet: Fleet, traffic: Traffic, warmup_requests: int = 0) -> Responses:
    """Serve the traffic. With a prefill pool, only TPOT's sensitivity means anything."""
    timeline = _Timeline(fleet)
    log = fleet.serve(traffic, listeners=[timeline.record]).requests
    figures = log.figures(warmup_requests)
    is_counted = np.arange(len(traffic)) >= warmup_requests
    tpot_weights = is_counted / np.maximum(traffic.output_tokens - 1, 1)
    tpot = timeline.mean_during(log, log.first_token_us, log.last_token_us, tpot_weights)
    waiting = timeline.mean_during(log, log.arrival_us, log.first_token_us, is_counted)
    ttft = with_front_end(waiting, fleet, traffic, figures.mean_ttft_us)
    if not traffic.concurrency:
        # In an open loop, slower steps also make for larger batches and longer queues.
        slower = fleet.serve(traffic, _TRIAL_SLOWDOWN).requests.figures(warmup_requests)
        ttft *= _amplification(figures.mean_ttft_us, slower.mean_ttft_us)
        tpot *= _amplification(figures.mean_tpot_us, slower.mean_tpot_us)
    return Responses(Response(figures.mean_ttft_us, ttft), Response(figures.mean_tpot_us, tpot))


def with_front_end(
    steps_sensitivity: np.ndarray, fleet: Fleet, traffic: Traffic, ttft_us: float
) -> np.ndarray:
    """TTFT's sensitivity, from that of the steps which a request waits for."""
    front_end_us = DelayQueue(fleet.front_end).done_us(0.0, int(traffic.input_tokens.mean()))
    ttft_us = max(ttft_us, front_end_us, 1.0)
    fit = fleet.servers.step._correction.run_fit
    usual_us = (front_end_us - fit.front_end_us) / fit.front_end_gain if fit else front_end_us
    sensitivity = (1 - front_end_us / ttft_us) * steps_sensitivity
    sensitivity[FRONT_END_US] = 1 / ttft_us
    sensitivity[FRONT_END_GAIN] = max(usual_us, 0.0) / ttft_us
    return sensitivity


def _amplification(time_us: float, slower_us: float) -> float:
    """The power of the steps' time by which a latency grows."""
    if not time_us:
        return 1.0
    power = np.log(slower_us / time_us) / np.log(_TRIAL_SLOWDOWN)
    return float(np.clip(power, 1, _MOST_AMPLIFICATION))


class _Timeline:
    """Every group's stretches. `record` listens for them."""

    def __init__(self, fleet: Fleet) -> None:
        self._servers = fleet.servers
        self._group_size = fleet.servers.step.replicas
        self._groups: list[int] = []
        self._spans_us: list[tuple[float, float]] = []
        self._sensitivities: list[np.ndarray] = []

    def record(self, stretch: Stretch, replicas: Sequence[Replica]) -> None:
        self._groups.append(replicas[0].number // self._group_size)
        self._spans_us.append((stretch.start_us, stretch.start_us + stretch.time_us))
        self._sensitivities.append(step_sensitivity(self._servers.step, stretch.first_step))

    def mean_during(
        self, log: RequestLog, from_us: np.ndarray, to_us: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """The mean sensitivity of the steps that ran while the requests waited."""
        if not self._groups:
            return np.zeros(UNKNOWNS)
        groups = np.array(self._groups)
        spans_us = np.array(self._spans_us)
        waited_us = np.zeros(len(groups))
        for group in np.unique(groups):
            served = log.replica // self._group_size == group
            spans = spans_us[groups == group]
            begun_us = _time_since(from_us[served], weights[served], spans)
            ended_us = _time_since(to_us[served], weights[served], spans)
            waited_us[groups == group] = np.diff(begun_us - ended_us)[:, 0]
        return waited_us @ np.array(self._sensitivities) / (waited_us.sum() or 1)


def _time_since(events_us: np.ndarray, weights: np.ndarray, times_us: np.ndarray) -> np.ndarray:
    """At each of some times, the weighted sum of the time since each event that came before it."""
    order = np.argsort(events_us)
    earlier = np.searchsorted(events_us[order], times_us)
    total_weights = np.append(0.0, np.cumsum(weights[order]))
    total_events_us = np.append(0.0, np.cumsum((weights * events_us)[order]))
    return total_weights[earlier] * times_us - total_events_us[earlier]
