"""The traffic that a fleet is sized for, at any rate, and its busiest stretch."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opperf_ml.core.constants import assumed
from opperf_ml.simulation.loads import GivenLoad
from opperf_ml.simulation.sizing.targets import Targets
from opperf_ml.simulation.traffic import Traffic

_LEAST_REQUESTS = 1000  # As many as `simulate` sends.
_MOST_MADE_UP_REQUESTS = 100_000
_LEAST_SCREENED_REQUESTS = 1500
_SETTLING_LIVES = assumed(
    4, "A fleet's batches have grown to their lasting size after this many requests' lifetimes."
)
_SETTLING_WAITS = assumed(
    20, "An overload of a twentieth misses a target for TTFT within this many times that target."
)
_UNTARGETED_TPOT_US = assumed(
    100_000, "With no target for TPOT, a request's lifetime is reckoned at this time for a token."
)
_OUTPUT_TOKEN_WEIGHT = assumed(
    4, "In finding a log's busiest stretch, a generated token counts as this many of a prompt."
)


@dataclass(frozen=True)
class Demand:
    """A load and its targets. A rate of None stands for a log's own times."""

    load: GivenLoad  # Its rate is None, or else any at all.
    targets: Targets
    speculative_tokens: int = 0
    accept_length: float = 1.0

    def traffic(self, rate: float | None) -> Traffic:
        """The requests that `simulate` would send, given their number and the seed."""
        load = replace(self.load, rate=rate)
        if load.arrivals is not None:
            return load.paced(self.sample)
        if load.requests is None:
            requests = self._requests_to_settle(self.sample, rate)
            load = replace(load, requests=min(requests, _MOST_MADE_UP_REQUESTS))
        return load.traffic(self.speculative_tokens, self.accept_length)

    @cached_property
    def sample(self) -> Traffic:
        """Requests of the right lengths. A log is read once, and gives all of its own."""
        return replace(self._as_given, targets_us=None)

    @property
    def has_own_targets(self) -> bool:
        return self._as_given.targets_us is not None

    @cached_property
    def _as_given(self) -> Traffic:
        return self.load.traffic(self.speculative_tokens, self.accept_length)

    def busiest_stretch(self, traffic: Traffic, rate: float | None) -> Traffic:
        """The run of requests that brings the most tokens a second. It may be all of them."""
        count = max(self._requests_to_settle(traffic, rate), _LEAST_SCREENED_REQUESTS)
        if len(traffic) < 2 * count:
            return traffic
        summed_work = np.cumsum(traffic.input_tokens + _OUTPUT_TOKEN_WEIGHT * traffic.output_tokens)
        work = summed_work[count:] - summed_work[:-count]
        span_us = traffic.arrival_us[count:] - traffic.arrival_us[:-count]
        first = 1 + int(np.argmax(work / np.maximum(span_us, 1.0)))
        return traffic.stretch(first, count)

    def _requests_to_settle(self, traffic: Traffic, rate: float | None) -> int:
        arriving = (rate or traffic.rate or 0) * _settling_us(traffic, self.targets) / 1e6
        return max(_LEAST_REQUESTS, self.targets.requests_to_settle, math.ceil(min(arriving, 1e9)))


def longest_request_tokens(traffic: Traffic) -> int:
    return int((traffic.input_tokens + traffic.output_tokens).max())


def _settling_us(traffic: Traffic, targets: Targets) -> float:
    """How long traffic has to last to show whether a fleet keeps up with it."""
    lives_us = _SETTLING_LIVES * float(_lifetimes_us(traffic, targets).mean())
    return max(lives_us, _SETTLING_WAITS * _finite(targets.ttft_us, 0.0))


def most_in_flight(traffic: Traffic, targets: Targets) -> int:
    """The most requests that are in the fleet at once, if each only just meets the targets."""
    end_us = np.sort(traffic.arrival_us + _lifetimes_us(traffic, targets))
    ended = np.searchsorted(end_us, traffic.arrival_us)
    arrived = np.arange(1, len(traffic) + 1)
    return int((arrived - ended).max())


def _lifetimes_us(traffic: Traffic, targets: Targets) -> np.ndarray:
    tpot_us = _finite(targets.tpot_us, _UNTARGETED_TPOT_US)
    return _finite(targets.ttft_us, 0.0) + tpot_us * traffic.output_tokens


def _finite(target_us: float, otherwise_us: float) -> float:
    return target_us if math.isfinite(target_us) else otherwise_us
