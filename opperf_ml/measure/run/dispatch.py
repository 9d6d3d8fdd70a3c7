"""Keeping every station busy, and getting each result into the store at once."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue

from opperf_ml.core.errors import DeviceError
from opperf_ml.data.store import Failure, Measurement
from opperf_ml.measure.device import protocol
from opperf_ml.measure.device.protocol import Message
from opperf_ml.measure.run.jobs import Job, Method
from opperf_ml.measure.run.ledger import Ledger
from opperf_ml.measure.run.worker import Station, WorkerLost

log = logging.getLogger(__name__)

Outcome = Measurement | Failure

SHAPES_PER_PROFILE = 24
_AHEAD = 5
CONTROL_EVERY_S = 30.0
_DRIFT = {"cpu": 0.25, "cuda": 0.1, "npu": 0.1}
# A station is given up when its failures in a row add up to _PATIENCE. The slow kinds count for more.
_PATIENCE = 12
_SEVERITY = {protocol.HANG: 4, protocol.FAULT: 2, protocol.POISONED: 2, protocol.CRASH: 2, protocol.PROFILE: 6}


@dataclass
class Control:
    """A shape that is timed again now and then, and what it took when the op was first measured."""

    job: Job
    latency_us: float


@dataclass(eq=False)
class _Post:
    station: Station
    strikes: int = 0
    next_control: float = 0.0
    drift: float | None = None  # The control's last time over its first.
    warned: bool = False


@dataclass
class _Shift:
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
        self, stations: Sequence[Station], ledger: Ledger, method: Method, timeout_s: float, control: Control | None
    ) -> None:
        self._seconds: list[float] = []
        self._posts = [_Post(station) for station in stations]
        self._ledger, self._method, self._timeout_s, self._control = ledger, method, timeout_s, control

    def run(
        self, supply: Callable[[int], list[Job]], deadline: float = math.inf, may_give_up: bool = True
    ) -> Iterator[Outcome]:
        """Measure what `supply(most)` gives until it has no more, yielding each outcome once it is stored.

        Jobs are drawn a little ahead, so that no device waits while the sampler thinks.
        """
        size, ahead = (SHAPES_PER_PROFILE, SHAPES_PER_PROFILE) if self._method.timer == "profiler" else (1, _AHEAD)
        shift, out = _Shift(deadline, may_give_up), 0
        running: dict[Future[None], _Post] = {}
        threads = ThreadPoolExecutor(len(self._posts))
        try:
            while True:
                while shift.goes_on() and out < ahead * len(self._posts) and (jobs := supply(size)):
                    shift.waiting.append(jobs)
                    out += len(jobs)
                for post in self._posts:
                    if shift.waiting and shift.goes_on() and post not in running.values():
                        running[work := threads.submit(self._work, post, shift)] = post
                        work.add_done_callback(shift.events.put)
                if not running:
                    return
                event = shift.events.get()
                if not isinstance(event, Future):
                    out -= 1
                    yield event
                elif isinstance(error := event.exception(), WorkerLost):
                    self._retire(running.pop(event), str(error))
                else:
                    del running[event]
                    event.result()
        finally:
            shift.called_off = True
            for post in running.values():
                post.station.close()
            threads.shutdown()

    @property
    def busy_s(self) -> float:
        """Time spent measuring, over all stations, without the controls."""
        return sum(self._seconds)

    def _work(self, post: _Post, shift: _Shift) -> None:
        """On a thread of the station's own, until nothing is waiting."""
        while shift.goes_on():
            try:
                jobs = shift.waiting.popleft()
            except IndexError:
                return
            try:
                reply = self._measure(post, jobs)
            except WorkerLost:
                shift.waiting.appendleft(jobs)
                raise
            if "failure" in reply and shift.called_off:  # We ended the worker ourselves.
                return
            if "failure" in reply and len(jobs) > 1:  # Halving finds the shape that spoils a profile.
                shift.waiting.extendleft([jobs[len(jobs) // 2 :], jobs[: len(jobs) // 2]])
                continue
            outcomes = self._record(post, jobs, reply)
            for outcome in outcomes:
                shift.events.put(outcome)
            if shift.may_give_up:
                _judge(post, outcomes)

    def _measure(self, post: _Post, jobs: list[Job]) -> Message:
        if self._control and time.monotonic() >= post.next_control:
            self._time_control(post, self._control)
        began, limit_s = time.monotonic(), self._method.time_limit_s(self._timeout_s, len(jobs))
        reply = post.station.request(self._method.order(self._ledger.family.name, jobs), limit_s)
        self._seconds.append(time.monotonic() - began)
        return reply

    def _time_control(self, post: _Post, control: Control) -> None:
        order = probing(self._method).order(self._ledger.family.name, [control.job])
        reply = post.station.request(order, self._timeout_s)
        post.next_control = time.monotonic() + CONTROL_EVERY_S
        if "failure" in reply:
            log.warning("warning: the control shape failed on %s: %s", post.station.label, reply["failure"]["reason"])
            return
        post.drift = reply["timings"][0]["latency_us"] / control.latency_us
        drifted = abs(math.log(post.drift)) > math.log1p(_DRIFT[post.station.info.kind])
        if drifted and not post.warned:
            log.warning(
                "warning: a control shape on %s now takes %.2f times what it first took. Either now or then, the"
                " device was busy or ran at another clock", post.station.label, post.drift,
            )  # fmt: skip
        post.warned |= drifted

    def _record(self, post: _Post, jobs: list[Job], reply: Message) -> list[Outcome]:
        outcomes = []
        for job, result in zip(jobs, reply.get("timings", [reply]), strict=True):
            if post.drift and "details" in result:
                result["details"]["control_drift"] = round(post.drift, 3)
            outcomes.append(self._ledger.record(job, result, f"{post.station.label} ({post.station.info.chip})"))
        return outcomes

    def _retire(self, post: _Post, why: str) -> None:
        post.station.close()
        self._posts = [other for other in self._posts if other is not post]
        if not self._posts:
            raise DeviceError(f"stopped early: {why}. What was measured is stored; `opperf-ml doctor` may tell more")
        log.warning("warning: going on with %d other device(s): %s", len(self._posts), why)


def _judge(post: _Post, outcomes: list[Outcome]) -> None:
    why = ""
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            post.strikes, why = post.strikes + _SEVERITY.get(outcome.kind, 1), f"{outcome.kind}: {outcome.reason}"
        else:
            post.strikes, why = (post.strikes + 1 if outcome.flag else 0), outcome.flag
    if post.strikes >= _PATIENCE:
        raise WorkerLost(f"shape after shape fails on {post.station.label}. The last: {why}")


def probing(method: Method) -> Method:
    """The method for probes and controls. A profile of one shape would take longer to parse than it is worth."""
    return Method("eager", method.cache) if method.timer == "profiler" else method
