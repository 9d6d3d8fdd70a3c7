"""Noticing drift: a change of a device's speed during a run, as when another job starts on it.

One shape, the control, is timed again and again between the others. Where its time is off, the
shapes that ran next to it are spoiled, and should be timed again.
"""

import math
import statistics
from dataclasses import dataclass, field

from opperf_ml.measure.run.jobs import Job

# By kind of device, how far the control's time may be from its usual one.
_TOLERANCE = {"cpu": 0.15, "cuda": 0.1, "npu": 0.1}
_CONTROL_EVERY_SHAPES = 12
_CONTROL_EVERY_S = 5.0


@dataclass(frozen=True)
class ControlShape:
    """The control, and what it took when the op was first measured."""

    job: Job
    latency_us: float


@dataclass
class _Stretch:
    """A timing of the control, and the jobs that ran after it until the next."""

    control_us: float
    jobs: list[Job] = field(default_factory=list)  # Each has its row as `earlier`.
    seconds: float = 0.0


class DriftMonitor:
    """One device's timings of the control, and the jobs that ran between them."""

    def __init__(self, kind: str) -> None:
        self._log_tolerance = math.log1p(_TOLERANCE[kind])
        self._stretches: list[_Stretch] = []

    @property
    def is_control_due(self) -> bool:
        if not self._stretches:
            return True
        latest = self._stretches[-1]
        return len(latest.jobs) >= _CONTROL_EVERY_SHAPES or latest.seconds >= _CONTROL_EVERY_S

    @property
    def has_jobs_since_control(self) -> bool:
        return bool(self._stretches and self._stretches[-1].jobs)

    @property
    def is_drifting(self) -> bool:
        """Whether the control's latest time is off its usual one."""
        if not self._stretches:
            return False
        return self.differ(self._stretches[-1].control_us, self.usual_us)

    @property
    def usual_us(self) -> float:
        """The control's median time, since the first may itself be off.

        Timings that only waited for the device to recover do not count.
        """
        while_working_us = [stretch.control_us for stretch in self._stretches if stretch.seconds]
        return statistics.median(while_working_us or [self._stretches[-1].control_us])

    @property
    def spoiled_s(self) -> float:
        """The time that went into the spoiled jobs."""
        return sum(stretch.seconds for stretch in self._spoiled())

    def differ(self, latency_us: float, reference_us: float) -> bool:
        """Whether two times of the control are further apart than the tolerance."""
        return abs(math.log(latency_us / reference_us)) > self._log_tolerance

    def add_control(self, latency_us: float) -> None:
        self._stretches.append(_Stretch(latency_us))

    def add_jobs(self, jobs: list[Job], seconds: float) -> None:
        if self._stretches:
            self._stretches[-1].jobs += jobs
            self._stretches[-1].seconds += seconds

    def take_spoiled(self) -> list[Job]:
        """Hand over the spoiled jobs, and forget them."""
        jobs = []
        for stretch in self._spoiled():
            jobs += stretch.jobs
            stretch.jobs = []
        return jobs

    def _spoiled(self) -> list[_Stretch]:
        """The stretches that have jobs, and begin or end with a control that was off."""
        if not self._stretches:
            return []
        usual_us = self.usual_us
        off_before = [self.differ(stretch.control_us, usual_us) for stretch in self._stretches]
        off_after = [*off_before[1:], False]
        return [
            stretch
            for stretch, before, after in zip(self._stretches, off_before, off_after, strict=False)
            if stretch.jobs and (before or after)
        ]
