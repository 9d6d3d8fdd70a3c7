"""Whether a choice meets the targets. A simulation stops as soon as it is sure to miss them."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opperf_ml.simulation.capacity import highest_rate
from opperf_ml.simulation.fleet import Fleet, Served
from opperf_ml.simulation.request import Request
from opperf_ml.simulation.schedulers.base import Role
from opperf_ml.simulation.sizing.choices import FleetChoice
from opperf_ml.simulation.sizing.demand import Demand, longest_request_tokens, most_in_flight
from opperf_ml.simulation.sizing.targets import Latencies, Targets
from opperf_ml.simulation.sizing.workshop import Workshop
from opperf_ml.simulation.traffic import Traffic


class Cause(Enum):
    """Why a choice was turned down."""

    MEMORY = auto()
    TTFT = auto()
    TPOT = auto()
    OVERLOAD = auto()  # It met the targets only because the traffic ended soon.


class Miss(NamedTuple):
    cause: Cause
    in_flight: int  # The requests in the fleet that made TPOT late, or that did not fit.


@dataclass(frozen=True)
class Trial:
    """A choice that met the targets, and its run."""

    choice: FleetChoice
    role: Role  # Of the choice's `servers`.
    rate: float  # Of arrivals. It is 0 for requests that all come at once.
    fleet: Fleet
    served: Served
    latencies: Latencies


@dataclass(frozen=True)
class Judge:
    """Tries choices on one traffic, and remembers each verdict."""

    workshop: Workshop
    role: Role  # Of a choice's `servers`.
    traffic: Traffic
    rate: float  # The mean of all the traffic, of which `traffic` may be a stretch.
    longest_request_tokens: int  # Likewise of all.
    targets: Targets
    slowdown: float = 1.0
    _verdicts: dict[FleetChoice, Trial | Miss] = field(default_factory=dict, repr=False)

    @cached_property
    def most_in_flight(self) -> int:
        return most_in_flight(self.traffic, self.targets)

    def verdict(self, choice: FleetChoice) -> Trial | Miss:
        if choice not in self._verdicts:
            self._verdicts[choice] = self._try(choice)
        return self._verdicts[choice]

    def latencies(self, choice: FleetChoice) -> Latencies:
        """Serve all of the traffic, however late."""
        fleet, traffic = self.workshop.fleet(choice, self.role, self.traffic)
        return self.targets.latencies(fleet.serve(traffic, self.slowdown).requests)

    def fits(self, choice: FleetChoice) -> bool:
        return self.workshop.starts(choice, self.role, self.longest_request_tokens)

    def _try(self, choice: FleetChoice) -> Trial | Miss:
        if not self.fits(choice):
            return Miss(Cause.MEMORY, choice.servers.max_requests * choice.servers.replicas)
        fleet, traffic = self.workshop.fleet(choice, self.role, self.traffic)
        watch = _Watch(traffic, self.targets)
        try:
            served = fleet.serve(traffic, self.slowdown, on_finish=watch.count)
        except _SureToMiss as stop:
            return stop.miss
        latencies = self.targets.latencies(served.requests)
        if latencies.ttft_us > self.targets.ttft_us:
            return Miss(Cause.TTFT, watch.in_flight)
        if latencies.tpot_us > self.targets.tpot_us:
            return Miss(Cause.TPOT, watch.in_flight)
        if self.rate * self.slowdown > highest_rate(fleet, traffic):
            return Miss(Cause.OVERLOAD, watch.in_flight)
        return Trial(choice, self.role, self.rate, fleet, served, latencies)


class Conditions(NamedTuple):
    """How a choice is tried."""

    role: Role
    is_screening: bool = True  # On the busiest stretch alone.
    slowdown: float = 1.0


class Judges:
    """The judge for each rate and conditions, so that nothing is simulated twice."""

    def __init__(self, workshop: Workshop, demand: Demand) -> None:
        self.workshop = workshop
        self.demand = demand
        self._judges: dict[tuple[float | None, Conditions], Judge] = {}

    def at(self, rate: float | None, conditions: Conditions) -> Judge:
        if (rate, conditions) not in self._judges:
            self._judges[rate, conditions] = self._appoint(rate, conditions)
        return self._judges[rate, conditions]

    def _appoint(self, rate: float | None, conditions: Conditions) -> Judge:
        whole = self.demand.traffic(rate)
        stretch = self.demand.busiest_stretch(whole, rate)
        if stretch is whole and not conditions.is_screening:
            return self.at(rate, conditions._replace(is_screening=True))
        traffic = stretch if conditions.is_screening else whole
        return Judge(
            workshop=self.workshop,
            role=conditions.role,
            traffic=traffic.prompts_alone() if conditions.role is Role.PREFILL else traffic,
            rate=float(rate or whole.rate or 0),
            longest_request_tokens=longest_request_tokens(whole),
            targets=self.demand.targets,
            slowdown=conditions.slowdown,
        )


class _SureToMiss(Exception):
    def __init__(self, miss: Miss) -> None:
        self.miss = miss


class _Watch:
    """Counts the late requests as they finish, and stops a run that has had too many."""

    def __init__(self, traffic: Traffic, targets: Targets) -> None:
        self.in_flight = 0  # The most at any time that a request ended late for its TPOT.
        self._traffic = traffic
        self._targets = targets
        self._finished = 0
        self._may_be_late = {
            Cause.TTFT: targets.most_late(len(traffic)),
            Cause.TPOT: targets.most_late(int((traffic.output_tokens > 1).sum())),
        }

    def count(self, request: Request) -> None:
        assert request.first_token_us is not None
        assert request.last_token_us is not None
        self._finished += 1
        if request.first_token_us - request.arrival_us > self._targets.ttft_us:
            self._note_late(Cause.TTFT)
        later_tokens = int(self._traffic.output_tokens[request.number]) - 1
        decoding_us = request.last_token_us - request.first_token_us
        if later_tokens and decoding_us > later_tokens * self._targets.tpot_us:
            arrived = int(np.searchsorted(self._traffic.arrival_us, request.last_token_us))
            self.in_flight = max(self.in_flight, arrived - self._finished)
            self._note_late(Cause.TPOT)

    def _note_late(self, cause: Cause) -> None:
        self._may_be_late[cause] -= 1
        if self._may_be_late[cause] < 0:
            raise _SureToMiss(Miss(cause, self.in_flight))
