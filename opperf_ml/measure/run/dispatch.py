"""Keeping every measurer busy, each on its own thread, and storing each result at once."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from queue import SimpleQueue

from opperf_ml.core.errors import DeviceError
from opperf_ml.measure.run.drift import ControlShape
from opperf_ml.measure.run.jobs import Job
from opperf_ml.measure.run.monitored import MonitoredMeasurer
from opperf_ml.measure.run.store_view import Outcome, StoreView
from opperf_ml.measure.run.worker import Measurer, WorkerLost

log = logging.getLogger(__name__)

# A source of jobs. Given a count it returns up to that many, and none once it has run out.
Supply = Callable[[int], list[Job]]

_SHAPES_PER_PROFILE = 24
_JOBS_AHEAD = 5  # For each measurer, so that no device waits while the sampler thinks.
_MOST_REMEASURINGS = 3
_RECOVERY_CHECKS = 40
_RECOVERY_PAUSE_S = 0.25


@dataclass
class _Shared:
    """What the threads of one `Dispatcher.run` share.

    Attributes:
        deadline: When to stop, on the clock of `time.monotonic`.
        may_give_up: Whether a measurer on which shape after shape fails is given up.
        is_over: Whether the run has ended, for whatever reason.
        batches: The jobs that no thread has taken yet. A batch goes into one request.
        events: What the threads send back: each outcome, and their own future when they end.
    """

    deadline: float
    may_give_up: bool
    is_over: bool = False
    batches: deque[list[Job]] = field(default_factory=deque)
    events: SimpleQueue[Outcome | Future[None]] = field(default_factory=SimpleQueue)

    def goes_on(self) -> bool:
        return not self.is_over and time.monotonic() < self.deadline


class Dispatcher:
    """Shares jobs among measurers, and goes on without any that is lost."""

    def __init__(
        self,
        measurers: Sequence[Measurer],
        view: StoreView,
        timeout_s: float,
        control: ControlShape | None,
    ) -> None:
        self._devices = [
            MonitoredMeasurer(measurer, view, timeout_s, control) for measurer in measurers
        ]
        self._has_control = control is not None
        self._batch_size = _SHAPES_PER_PROFILE if view.method.uses_profiler else 1
        self._jobs_ahead = max(self._batch_size, _JOBS_AHEAD)
        self._request_seconds: list[float] = []

    @property
    def busy_s(self) -> float:
        """The time spent measuring, summed over the devices, without the control shape's."""
        return sum(self._request_seconds)

    @property
    def spoiled_s(self) -> float:
        """About how long `remeasure_spoiled` would take."""
        return sum(device.drift.spoiled_s for device in self._devices) / len(self._devices)

    def run(
        self, supply: Supply, deadline: float = math.inf, may_give_up: bool = True
    ) -> Iterator[Outcome]:
        """Measure jobs until the supply or the time runs out. Yield each outcome, once stored.

        Raises:
            DeviceError: Every measurer is lost.
        """
        shared = _Shared(deadline, may_give_up)
        running: dict[Future[None], MonitoredMeasurer] = {}
        threads = ThreadPoolExecutor(len(self._devices))
        in_flight = 0
        try:
            while True:
                in_flight += self._draw_ahead(supply, shared, in_flight)
                self._start_idle_devices(threads, shared, running)
                if not running:
                    return
                event = shared.events.get()
                if isinstance(event, Future):
                    self._check_ending(running.pop(event), event)
                else:
                    in_flight -= 1
                    yield event
        finally:
            shared.is_over = True
            for device in running.values():
                device.measurer.close()
            threads.shutdown()

    def measure_all(self, jobs: Sequence[Job], deadline: float) -> None:
        """Measure and store these jobs, for a caller that has no use for the outcomes."""
        for _ in self.run(supply_of(jobs), deadline):
            pass

    def remeasure_spoiled(self, deadline: float) -> None:
        """Time again the shapes that ran during drift, once the device's speed has come back."""
        for rounds_left in range(_MOST_REMEASURINGS, -1, -1):
            # With no round left there is nothing to wait for, so the deadline is put in the past.
            jobs = self._spoiled_after_recovery(deadline if rounds_left else 0.0)
            if not jobs:
                return
            if not rounds_left or time.monotonic() >= deadline:
                log.warning(
                    "warning: %d shapes ran while the device's speed was off, and stay as they are",
                    len(jobs),
                )
                return
            log.info("the device's speed changed, so %d shapes are measured again", len(jobs))
            self.measure_all(jobs, deadline)

    def warn_if_speed_changed(self) -> None:
        for device in self._devices:
            device.warn_if_speed_changed()

    def _draw_ahead(self, supply: Supply, shared: _Shared, in_flight: int) -> int:
        """Queue batches until enough jobs are in flight, and return how many jobs that added."""
        room = self._jobs_ahead * len(self._devices) - in_flight
        drawn = 0
        while shared.goes_on() and drawn < room:
            batch = supply(self._batch_size)
            if not batch:
                break
            shared.batches.append(batch)
            drawn += len(batch)
        return drawn

    def _start_idle_devices(
        self,
        threads: ThreadPoolExecutor,
        shared: _Shared,
        running: dict[Future[None], MonitoredMeasurer],
    ) -> None:
        for device in self._devices:
            if shared.batches and shared.goes_on() and device not in running.values():
                work = threads.submit(self._work, device, shared)
                running[work] = device
                work.add_done_callback(shared.events.put)

    def _work(self, device: MonitoredMeasurer, shared: _Shared) -> None:
        """Measure batches on one device until none is waiting. This is the body of a thread."""
        while shared.goes_on():
            try:
                batch = shared.batches.popleft()
            except IndexError:
                return
            try:
                attempt = device.attempt(batch)
            except WorkerLost:
                shared.batches.appendleft(batch)
                raise
            self._request_seconds.append(attempt.seconds)
            if attempt.failed and shared.is_over:  # We ended the worker ourselves.
                return
            if attempt.failed and len(batch) > 1:  # Halving finds the shape that spoils a profile.
                half = len(batch) // 2
                shared.batches.extendleft([batch[half:], batch[:half]])
                continue
            outcomes = device.record(attempt)
            for outcome in outcomes:
                shared.events.put(outcome)
            if shared.may_give_up:
                device.count_strikes(outcomes)

    def _check_ending(self, device: MonitoredMeasurer, work: Future[None]) -> None:
        """Give up a device whose thread ended by losing it, and raise any other error."""
        try:
            work.result()
        except WorkerLost as loss:
            device.measurer.close()
            self._devices.remove(device)
            if not self._devices:
                raise DeviceError(
                    f"stopped early: {loss}. What was measured is stored; `opperf-ml doctor` may"
                    " tell more"
                ) from loss
            log.warning("warning: going on with %d other device(s): %s", len(self._devices), loss)

    def _spoiled_after_recovery(self, deadline: float) -> list[Job]:
        if self._has_control:
            for device in self._devices:
                with suppress(WorkerLost):
                    self._await_recovery(device, deadline)
        return [job for device in self._devices for job in device.drift.take_spoiled()]

    def _await_recovery(self, device: MonitoredMeasurer, deadline: float) -> None:
        """Time the control until it is back at its usual speed, while there is time to spare."""
        if device.drift.has_jobs_since_control:
            device.time_control()
        for _ in range(_RECOVERY_CHECKS):
            if not device.drift.is_drifting or time.monotonic() + self.spoiled_s >= deadline:
                return
            time.sleep(_RECOVERY_PAUSE_S)
            device.time_control()


def supply_of(jobs: Sequence[Job]) -> Supply:
    """A supply that gives these jobs, in order."""
    remaining = iter(jobs)
    return lambda most: list(islice(remaining, most))
