"""A fleet: a pool of replicas, or a prefill pool and a decode pool, on one event loop."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from opperf_ml.simulation.delays import NO_DELAY, Delay, DelayQueue
from opperf_ml.simulation.events import EventLoop
from opperf_ml.simulation.forecasts.replay import Forecaster
from opperf_ml.simulation.group import Group, StretchListener
from opperf_ml.simulation.metrics import RequestLog, StepLog
from opperf_ml.simulation.pricing import StretchPricer
from opperf_ml.simulation.replica import Replica, RequestListener
from opperf_ml.simulation.request import Request
from opperf_ml.simulation.routing import DEFAULT_ROUTER, HARM_ROUTER, ROUTERS
from opperf_ml.simulation.schedulers import scheduler_of
from opperf_ml.simulation.schedulers.base import BatchingRules, Role, Scheduler
from opperf_ml.simulation.schedulers.deadlines import DeadlineScheduler
from opperf_ml.simulation.traffic import Client, Traffic
from opperf_ml.step.deadlines import DeadlinePolicy
from opperf_ml.step.prefill_budget import DEFAULT_QUANTILE, prompt_budget
from opperf_ml.step.step_model import StepModel


@dataclass(frozen=True)
class Servers:
    """A pool's replicas, with every setting settled."""

    step: StepModel
    rules: BatchingRules
    replicas: int = 1  # Whole groups, or one replica that stands for a group of like ones.
    chooses_ahead: bool = False
    target_us: float | None = None  # Prompts are cut so that a step takes no longer...
    quantile: float = DEFAULT_QUANTILE  # ...at this quantile of its predicted time.
    max_wait_us: float | None = None  # With a longest wait, prompts are scheduled by deadlines.

    @property
    def goes_by_time(self) -> bool:
        """Whether slower steps would make its scheduler choose otherwise."""
        return bool(self.target_us or self.max_wait_us)

    @property
    def group_size(self) -> int:
        return min(self.step.replicas, self.replicas)

    @property
    def devices(self) -> int:
        return self.replicas * self.step.devices // self.step.dp

    def scheduler(self, slowdown: float) -> Scheduler:
        if self.max_wait_us:
            make_policy = partial(
                DeadlinePolicy,
                self.step,
                max_wait_us=self.max_wait_us,
                gap_us=self.target_us or math.inf,
                quantile=self.quantile,
                accept_length=self.rules.accept_length,
                slowdown=slowdown,
            )
            return DeadlineScheduler(self.rules, make_policy)
        cut_budget = None
        if self.target_us:
            # The step model knows nothing of the slowdown, so its target is that much tighter.
            cut_budget = partial(prompt_budget, self.step, self.target_us / slowdown, self.quantile)
        return scheduler_of(self.step.engine)(self.rules, cut_budget)


class Served(NamedTuple):
    """What was recorded of one run."""

    requests: RequestLog
    steps: StepLog  # Of the pool that decodes.
    prefill_steps: StepLog | None


@dataclass(frozen=True)
class Fleet:
    """Each run starts from empty replicas."""

    servers: Servers  # With a prefill pool, the decode side.
    prefill: Servers | None = None
    router: str = DEFAULT_ROUTER
    front_end: Delay = NO_DELAY
    hand_over: Delay = NO_DELAY
    # Whether the traffic is one replica's. Any that share its experts each get a load like it.
    is_one_replicas_load: bool = False

    @property
    def goes_by_time(self) -> bool:
        """Whether slower steps would make its schedulers or its router choose otherwise."""
        return self.servers.goes_by_time or self.router == HARM_ROUTER

    def serve(
        self,
        traffic: Traffic,
        slowdown: float = 1.0,
        listeners: Iterable[StretchListener] = (),
        on_finish: Callable[[Request], None] | None = None,
    ) -> Served:
        """Serve all the traffic, with every time multiplied by `slowdown`."""
        return _Run(self._for(traffic), traffic, slowdown, listeners, on_finish).serve()

    def _for(self, traffic: Traffic) -> "Fleet":
        """The replicas beside the one that is asked about are simulated only if they matter."""
        servers = self.servers
        takes_the_same_steps = traffic.is_in_step or servers.rules.role is Role.DECODE
        if not self.is_one_replicas_load or takes_the_same_steps:
            return self
        return replace(self, servers=replace(servers, replicas=servers.step.replicas))


class _RunningPool:
    """A pool's replicas in their groups, and the router in front of them."""

    def __init__(self, loop: EventLoop, servers: Servers, router: str, slowdown: float) -> None:
        self.replicas = [
            Replica(number, servers.scheduler(slowdown)) for number in range(servers.replicas)
        ]
        self.forecaster = Forecaster(servers.step, servers.rules, servers.chooses_ahead)
        self.slowdown = slowdown
        self.step_log = StepLog(servers.target_us)
        self._loop = loop
        self._group_size = servers.group_size
        pricer = StretchPricer(servers.step, slowdown)
        self._groups = []
        for first in range(0, servers.replicas, servers.group_size):
            members = self.replicas[first : first + servers.group_size]
            self._groups.append(
                Group(loop, members, pricer, servers.step.pp, servers.chooses_ahead)
            )
        self.listen_to_stretches(self.step_log.record)
        self.router = ROUTERS[router](self)

    @property
    def now_us(self) -> float:
        return self._loop.now_us

    def contexts(self, replica: Replica) -> dict[Request, int]:
        return replica.scheduler.contexts(self._group_of(replica).steps_ended())

    def listen_to_stretches(self, listener: StretchListener) -> None:
        for group in self._groups:
            group.stretch_listeners.append(listener)

    def listen_to_requests(self, listener: RequestListener) -> None:
        for group in self._groups:
            group.finish_listeners.append(listener)

    def send(self, request: Request, replica: Replica, reaches_us: float) -> None:
        request.replica = replica.number
        replica.outstanding += 1
        group = self._group_of(replica)
        if reaches_us > self._loop.now_us:
            self._loop.call_at(reaches_us, partial(group.receive, replica, request))
        else:
            group.receive(replica, request)

    def _group_of(self, replica: Replica) -> Group:
        return self._groups[replica.number // self._group_size]


class _Run:
    """Connects the clients, the pools and the logs."""

    def __init__(
        self,
        fleet: Fleet,
        traffic: Traffic,
        slowdown: float,
        listeners: Iterable[StretchListener],
        on_finish: Callable[[Request], None] | None,
    ) -> None:
        self._on_finish = on_finish
        self._loop = EventLoop()
        self._fleet = fleet
        self._traffic = traffic
        self._request_log = RequestLog(traffic)
        self._pool = _RunningPool(self._loop, fleet.servers, fleet.router, slowdown)
        self._pool.listen_to_requests(self._finish)
        for listener in listeners:
            self._pool.listen_to_stretches(listener)
        self._entrance = self._pool
        if fleet.prefill:
            self._entrance = _RunningPool(self._loop, fleet.prefill, fleet.router, slowdown)
            self._entrance.listen_to_requests(self._hand_over)
        self._front_ends = [DelayQueue(fleet.front_end, slowdown) for _ in self._entrance.replicas]
        self._links = [DelayQueue(fleet.hand_over, slowdown) for _ in self._entrance.replicas]
        self._clients = self._make_clients()

    def serve(self) -> Served:
        for client in self._clients:
            client.start()
        self._loop.run()
        prefill_steps = self._entrance.step_log if self._fleet.prefill else None
        return Served(self._request_log, self._pool.step_log, prefill_steps)

    def _make_clients(self) -> list[Client]:
        if not self._fleet.is_one_replicas_load:
            return [Client(self._loop, self._traffic, self._route)]
        clients = []
        for replica in self._pool.replicas:
            load = self._traffic.shuffled(replica.number) if replica.number else self._traffic
            clients.append(Client(self._loop, load, partial(self._enter, replica=replica)))
        return clients

    def _route(self, request: Request) -> None:
        self._enter(request, self._entrance.router.choose(request))

    def _enter(self, request: Request, replica: Replica) -> None:
        request.replica = replica.number
        if self._fleet.prefill:
            request.final_tokens = request.prompt_tokens  # It holds no answer in that pool.
        elif self._fleet.servers.rules.role is Role.DECODE and not request.decode_steps:
            self._finish_with_its_prompt(request)
            return
        front_end = self._front_ends[replica.number]
        reaches_us = front_end.done_us(self._loop.now_us, request.prompt_tokens)
        self._entrance.send(request, replica, reaches_us)

    def _hand_over(self, request: Request) -> None:
        if not request.decode_steps:
            self._finish_with_its_prompt(request)
            return
        request.final_tokens = self._traffic.final_tokens(request.number)
        copied_us = self._links[request.replica].done_us(self._loop.now_us, request.prompt_tokens)
        self._pool.send(request, self._pool.router.choose(request), copied_us)

    def _finish_with_its_prompt(self, request: Request) -> None:
        request.note_first_token(self._loop.now_us)
        request.last_token_us = self._loop.now_us
        self._finish(request)

    def _finish(self, request: Request) -> None:
        client_number = request.replica if self._fleet.is_one_replicas_load else 0
        if client_number == 0:
            self._request_log.record(request)
            if self._on_finish:
                self._on_finish(request)
        self._clients[client_number].on_finish()
