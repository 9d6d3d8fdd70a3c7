"""Held-out shapes are measured among the training ones, so that a change of speed does not set the two apart."""

import time
from collections import deque
from collections.abc import Callable, Iterable

from opperf_ml.measure.run.jobs import Costs, Job

HOLDOUT_TIME_SHARE = 0.3
_DONE_BY = 0.8  # Of a run's time.


class Interleaving:
    def __init__(
        self,
        held: Iterable[Job],
        training: Callable[[int], list[Job]],
        wanted: int,
        costs: Costs,
        seconds: float | None,
    ) -> None:
        """`wanted` is how many training shapes are expected, and `seconds` how long the run may take."""
        self._held, self._training, self._costs, self._seconds = (
            deque(held),
            training,
            costs,
            seconds,
        )
        self._total, self._wanted, self._began = len(self._held), max(wanted, 1), time.monotonic()
        self._trained, self._spent_s = 0, {"train": 0.0, "holdout": 0.0}

    def take(self, most: int) -> list[Job]:
        jobs = [] if self._holdout_is_due() else self._training(most)
        self._trained += len(jobs)
        jobs = jobs or [self._held.popleft() for _ in range(min(most, len(self._held)))]
        for job in jobs:
            self._spent_s[job.role] += self._costs.seconds(job)
        return jobs

    def _holdout_is_due(self) -> bool:
        progress = self._trained / self._wanted
        if self._seconds:
            if self._spent_s["holdout"] > HOLDOUT_TIME_SHARE * sum(self._spent_s.values()):
                return False
            progress = max(progress, (time.monotonic() - self._began) / (_DONE_BY * self._seconds))
        return bool(self._held) and self._total - len(self._held) <= progress * self._total
