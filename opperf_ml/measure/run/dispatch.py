"""Keeping every station busy, and getting each result into the store at once."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from queue import SimpleQueue

from opperf_ml.core.errors import DeviceError
from opperf_ml.data.store import Failure, Measurement
from opperf_ml.measure.device import protocol
from opperf_ml.measure.device.protocol import Message
from opperf_ml.measure.run.drift import Control, Watch
from opperf_ml.measure.run.jobs import Job, Method
from opperf_ml.measure.run.ledger import Ledger
from opperf_ml.measure.run.worker import Station, WorkerLost

log = logging.getLogger(__name__)

Outcome = Measurement | Failure

SHAPES_PER_PROFILE = 24
_AHEAD = 5
_REMEASURINGS = 3
_RECOVERY_CHECKS, _RECOVERY_PAUSE_S = 40, 0.25
# A station is given up when its failures in a row add up to _PATIENCE. The slow kinds count for more.
_PATIENCE = 12
_SEVERITY = {
    protocol.HANG: 4,
    protocol.FAULT: 2,
    protocol.POISONED: 2,
    protocol.CRASH: 2,
    protocol.PROFILE: 6,
}


@dataclass(eq=False)
class _StationState:
    station: Station
    watch: Watch
    strikes: int = 0
    drift: float | None = None  # The control's last time over its first.


@dataclass
class _RunState:
    """What the threads of one `run` share."""

    deadline: float
    may_give_up: bool
    called_off: bool = False
    waiting: deque[list[Job]] = field(default_factory=deque)
    events: SimpleQueue[Outcome | Future[None]] = field(default_factory=SimpleQueue)

    def goes_on(self) -> bool:
        return not self.called_off and time.monotonic() < self.deadline


class Dispatcher:
    def __init__(
        self,
        stations: Sequence[Station],
        ledger: Ledger,
        method: Method,
        timeout_s: float,
        control: Control | None,
    ) -> None:
        self._seconds: list[float] = []
        self._states = [_StationState(station, Watch(station.info.kind)) for station in stations]
        self._ledger, self._method, self._timeout_s, self._control = (
            ledger,
            method,
            timeout_s,
            control,
        )

    def run(
        self,
        supply: Callable[[int], list[Job]],
        deadline: float = math.inf,
        may_give_up: bool = True,
    ) -> Iterator[Outcome]:
        """Measure what `supply(most)` gives until it has no more, yielding each outcome once it is stored.

        Jobs are drawn a little ahead, so that no device waits while the sampler thinks.
        """
        size, ahead = (
            (SHAPES_PER_PROFILE, SHAPES_PER_PROFILE)
            if self._method.timer == "profiler"
            else (1, _AHEAD)
        )
        run, out = _RunState(deadline, may_give_up), 0
        running: dict[Future[None], _StationState] = {}
        threads = ThreadPoolExecutor(len(self._states))
        try:
            while True:
                while run.goes_on() and out < ahead * len(self._states) and (jobs := supply(size)):
                    run.waiting.append(jobs)
                    out += len(jobs)
                for state in self._states:
                    if run.waiting and run.goes_on() and state not in running.values():
                        running[work := threads.submit(self._work, state, run)] = state
                        work.add_done_callback(run.events.put)
                if not running:
                    return
                event = run.events.get()
                if not isinstance(event, Future):
                    out -= 1
                    yield event
                elif isinstance(error := event.exception(), WorkerLost):
                    self._retire(running.pop(event), str(error))
                else:
                    del running[event]
                    event.result()
        finally:
            run.called_off = True
            for state in running.values():
                state.station.close()
            threads.shutdown()

    def remeasure(self, deadline: float) -> Iterator[Outcome]:
        """Time again the shapes that ran while the control was off, once it has come back."""
        for attempt in range(_REMEASURINGS + 1):
            for state in self._states if self._control else ():
                with suppress(WorkerLost):
                    self._await_recovery(state, deadline if attempt < _REMEASURINGS else 0.0)
            if not (jobs := [job for state in self._states for job in state.watch.take_spoiled()]):
                return
            if attempt == _REMEASURINGS or time.monotonic() >= deadline:
                log.warning(
                    "warning: %d shapes ran while the device's speed was off, and stay as they are",
                    len(jobs),
                )
                return
            log.info("the device's speed changed, so %d shapes are measured again", len(jobs))
            yield from self.run(in_turn(jobs), deadline)

    def warn_of_change(self) -> None:
        """Between this run and the op's first, whose rows cannot all be measured again."""
        for state in (each for each in self._states if each.drift):
            assert self._control
            if state.watch.differ(state.watch.usual_us, self._control.latency_us):
                log.warning(
                    "warning: a control shape on %s now takes %.2f times what it first took. Either now or then, the"
                    " device was busy or ran at another clock",
                    state.station.label, state.watch.usual_us / self._control.latency_us,
                )  # fmt: skip

    @property
    def spoiled_s(self) -> float:
        """About how long `remeasure` would take."""
        return sum(state.watch.spoiled_s() for state in self._states) / len(self._states)

    @property
    def busy_s(self) -> float:
        """Time spent measuring, over all stations, without the controls."""
        return sum(self._seconds)

    def _work(self, state: _StationState, run: _RunState) -> None:
        """On a thread of the station's own, until nothing is waiting."""
        while run.goes_on():
            try:
                jobs = run.waiting.popleft()
            except IndexError:
                return
            try:
                reply, seconds = self._measure(state, jobs)
            except WorkerLost:
                run.waiting.appendleft(jobs)
                raise
            if "failure" in reply and run.called_off:  # We ended the worker ourselves.
                return
            if (
                "failure" in reply and len(jobs) > 1
            ):  # Halving finds the shape that spoils a profile.
                run.waiting.extendleft([jobs[len(jobs) // 2 :], jobs[: len(jobs) // 2]])
                continue
            outcomes = self._record(state, jobs, reply)
            rows = (
                (job, each)
                for job, each in zip(jobs, outcomes, strict=True)
                if isinstance(each, Measurement)
            )
            state.watch.timed([replace(job, earlier=row) for job, row in rows], seconds)
            for outcome in outcomes:
                run.events.put(outcome)
            if run.may_give_up:
                _judge(state, outcomes)

    def _measure(self, state: _StationState, jobs: list[Job]) -> tuple[Message, float]:
        if state.watch.is_due:
            self._time_control(state)
        began, limit_s = time.monotonic(), self._method.time_limit_s(self._timeout_s, len(jobs))
        reply = state.station.request(self._method.order(self._ledger.family.name, jobs), limit_s)
        self._seconds.append(seconds := time.monotonic() - began)
        return reply, seconds

    def _await_recovery(self, state: _StationState, deadline: float) -> None:
        if state.watch.is_open:
            self._time_control(state)
        for _ in range(_RECOVERY_CHECKS):
            if not (
                self._control
                and state.watch.is_off
                and time.monotonic() + self.spoiled_s < deadline
            ):
                return
            time.sleep(_RECOVERY_PAUSE_S)
            self._time_control(state)

    def _time_control(self, state: _StationState) -> None:
        if not (control := self._control):
            return
        order = probing(self._method).order(self._ledger.family.name, [control.job])
        reply = state.station.request(order, self._timeout_s)
        if "failure" in reply:
            log.warning(
                "warning: the control shape failed on %s: %s",
                state.station.label,
                reply["failure"]["reason"],
            )
            state.watch.timed_control(state.watch.usual_us if state.drift else control.latency_us)
            return
        state.watch.timed_control(latency_us := reply["timings"][0]["latency_us"])
        state.drift = latency_us / control.latency_us

    def _record(self, state: _StationState, jobs: list[Job], reply: Message) -> list[Outcome]:
        outcomes = []
        for job, result in zip(jobs, reply.get("timings", [reply]), strict=True):
            if state.drift and "details" in result:
                result["details"]["control_drift"] = round(state.drift, 3)
            outcomes.append(
                self._ledger.record(
                    job, result, f"{state.station.label} ({state.station.info.chip})"
                )
            )
        return outcomes

    def _retire(self, state: _StationState, why: str) -> None:
        state.station.close()
        self._states = [other for other in self._states if other is not state]
        if not self._states:
            raise DeviceError(
                f"stopped early: {why}. What was measured is stored; `opperf-ml doctor` may tell more"
            )
        log.warning("warning: going on with %d other device(s): %s", len(self._states), why)


def _judge(state: _StationState, outcomes: list[Outcome]) -> None:
    why = ""
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            state.strikes, why = (
                state.strikes + _SEVERITY.get(outcome.kind, 1),
                f"{outcome.kind}: {outcome.reason}",
            )
        else:
            state.strikes, why = (state.strikes + 1 if outcome.flag else 0), outcome.flag
    if state.strikes >= _PATIENCE:
        raise WorkerLost(f"shape after shape fails on {state.station.label}. The last: {why}")


def in_turn(jobs: Sequence[Job]) -> Callable[[int], list[Job]]:
    waiting = iter(jobs)
    return lambda most: list(islice(waiting, most))


def probing(method: Method) -> Method:
    """The method for probes and controls. A profile of one shape would take longer to parse than it is worth."""
    return Method("eager", method.cache) if method.timer == "profiler" else method
