"""One measurer during a run: timing jobs on it, while watching its speed and its failures."""

import logging
import time
from dataclasses import replace
from typing import NamedTuple

from opperf_ml.data.store import Failure, Measurement
from opperf_ml.measure.device import protocol
from opperf_ml.measure.device.protocol import Message
from opperf_ml.measure.run.drift import ControlShape, DriftMonitor
from opperf_ml.measure.run.jobs import Job
from opperf_ml.measure.run.store_view import Outcome, StoreView
from opperf_ml.measure.run.worker import Measurer, WorkerLost

log = logging.getLogger(__name__)

# A measurer is given up when its failures in a row add up to this many strikes. A failure is one
# strike, except for the kinds that waste most time, and for a kernel's own error: half of its
# variants may well not compile.
_MOST_STRIKES = 12
_STRIKES = {
    protocol.KERNEL: 0.4,
    protocol.HANG: 4,
    protocol.FAULT: 2,
    protocol.POISONED: 2,
    protocol.CRASH: 2,
    protocol.PROFILE: 6,
}


class Attempt(NamedTuple):
    """One request to time some jobs, with the worker's reply and how long that took."""

    jobs: list[Job]
    reply: Message
    seconds: float

    @property
    def failed(self) -> bool:
        return "failure" in self.reply


class MonitoredMeasurer:
    """Times jobs on a measurer, and the control shape between them (see `drift`)."""

    def __init__(
        self, measurer: Measurer, view: StoreView, timeout_s: float, control: ControlShape | None
    ) -> None:
        self.measurer = measurer
        self.drift = DriftMonitor(measurer.info.kind)
        self._view = view
        self._timeout_s = timeout_s
        self._control = control
        self._control_ratio: float | None = None  # The control's latest time over its first.
        self._strikes = 0.0
        # One variant may hang or crash on every shape, and be drawn several times in a row.
        self._most_strikes = _MOST_STRIKES * (2 if view.family.tunable else 1)

    def attempt(self, jobs: list[Job]) -> Attempt:
        """Time jobs in one request, after the control shape if that is due."""
        if self.drift.is_control_due:
            self.time_control()
        method = self._view.method
        began = time.monotonic()
        reply = self.measurer.request(
            method.message(self._view.family.name, jobs),
            method.time_limit_s(self._timeout_s, len(jobs)),
        )
        return Attempt(jobs, reply, time.monotonic() - began)

    def record(self, attempt: Attempt) -> list[Outcome]:
        """Store the outcome of each job. An attempt that failed must have only one."""
        device_label = f"{self.measurer.label} ({self.measurer.info.chip})"
        results = [attempt.reply] if attempt.failed else attempt.reply["timings"]
        outcomes = []
        timed_jobs = []
        for job, result in zip(attempt.jobs, results, strict=True):
            if self._control_ratio and "details" in result:
                result["details"]["control_drift"] = round(self._control_ratio, 3)
            outcome = self._view.record(job, result, device_label)
            outcomes.append(outcome)
            if isinstance(outcome, Measurement):
                timed_jobs.append(replace(job, earlier=outcome))
        self.drift.add_jobs(timed_jobs, attempt.seconds)
        return outcomes

    def count_strikes(self, outcomes: list[Outcome]) -> None:
        """Raise `WorkerLost` once too many shapes in a row have failed or been flagged."""
        last_cause = ""
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                self._strikes += _STRIKES.get(outcome.kind, 1)
                last_cause = f"{outcome.kind}: {outcome.reason}"
            elif outcome.flag:
                self._strikes += 1
                last_cause = outcome.flag
            else:
                self._strikes = 0
        if self._strikes >= self._most_strikes:
            raise WorkerLost(
                f"shape after shape fails on {self.measurer.label}. The last: {last_cause}"
            )

    def time_control(self) -> None:
        """Time the control shape, if there is one. If it fails, it counts as at its usual speed."""
        control = self._control
        if not control:
            return
        method = self._view.method.for_single_shapes()
        message = method.message(self._view.family.name, [control.job])
        reply = self.measurer.request(message, self._timeout_s)
        if "failure" in reply:
            reason = reply["failure"]["reason"]
            log.warning("warning: the control shape failed on %s: %s", self.measurer.label, reason)
            latency_us = self.drift.usual_us if self._control_ratio else control.latency_us
        else:
            latency_us = reply["timings"][0]["latency_us"]
            self._control_ratio = latency_us / control.latency_us
        self.drift.add_control(latency_us)

    def warn_if_speed_changed(self) -> None:
        """Warn of a change since the op's first run, whose rows cannot all be measured again."""
        if not (self._control and self._control_ratio):
            return
        usual_us = self.drift.usual_us
        if self.drift.differ(usual_us, self._control.latency_us):
            log.warning(
                "warning: a control shape on %s now takes %.2f times what it first took. Either now"
                " or then, the device was busy or ran at another clock",
                self.measurer.label,
                usual_us / self._control.latency_us,
            )
