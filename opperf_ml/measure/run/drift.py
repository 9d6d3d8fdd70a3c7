"""A control shape, timed between the others, shows which of them ran while the device was off its usual speed."""

import math
import statistics
from dataclasses import dataclass, field

from opperf_ml.measure.run.jobs import Job

TOLERANCE = {"cpu": 0.15, "cuda": 0.1, "npu": 0.1}
_EVERY_SHAPES, _EVERY_S = 12, 5.0


@dataclass
class Control:
    """The shape, and what it took when the op was first measured."""

    job: Job
    latency_us: float


@dataclass
class _Stretch:
    """From one timing of the control to the next."""

    control_us: float
    jobs: list[Job] = field(default_factory=list)  # Each with its row.
    seconds: float = 0.0


class Watch:
    """One device's timings of the control. Its usual speed is their median, since the first may itself be off."""

    def __init__(self, kind: str) -> None:
        self._reach = math.log1p(TOLERANCE[kind])
        self._stretches: list[_Stretch] = []

    @property
    def is_due(self) -> bool:
        last = self._stretches[-1] if self._stretches else None
        return not last or len(last.jobs) >= _EVERY_SHAPES or last.seconds >= _EVERY_S

    @property
    def is_open(self) -> bool:
        """Whether shapes have run since the last timing."""
        return bool(self._stretches and self._stretches[-1].jobs)

    @property
    def is_off(self) -> bool:
        return bool(self._stretches) and self.differ(self._stretches[-1].control_us, self.usual_us)

    @property
    def usual_us(self) -> float:
        """Timings that only waited for the device to recover do not count."""
        working = [each.control_us for each in self._stretches if each.seconds]
        return statistics.median(working or [self._stretches[-1].control_us])

    def differ(self, one_us: float, other_us: float) -> bool:
        return abs(math.log(one_us / other_us)) > self._reach

    def timed_control(self, latency_us: float) -> None:
        self._stretches.append(_Stretch(latency_us))

    def timed(self, jobs: list[Job], seconds: float) -> None:
        if self._stretches:
            self._stretches[-1].jobs += jobs
            self._stretches[-1].seconds += seconds

    def spoiled_s(self) -> float:
        return sum(each.seconds for each in self._spoiled())

    def take_spoiled(self) -> list[Job]:
        spoiled = self._spoiled()
        jobs = [job for each in spoiled for job in each.jobs]
        for each in spoiled:
            each.jobs = []
        return jobs

    def _spoiled(self) -> list[_Stretch]:
        usual_us = self.usual_us if self._stretches else 0.0
        off = [self.differ(each.control_us, usual_us) for each in self._stretches] + [False]
        return [
            each
            for place, each in enumerate(self._stretches)
            if each.jobs and (off[place] or off[place + 1])
        ]
