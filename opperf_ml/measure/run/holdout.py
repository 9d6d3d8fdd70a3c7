"""Measuring held-out shapes among the training ones.

If one group came after the other, a change in the device's speed would look like a model's error.
"""

import time
from collections import deque
from collections.abc import Iterable

from opperf_ml.measure.run.dispatch import Supply
from opperf_ml.measure.run.jobs import Job
from opperf_ml.measure.run.probes import Costs

# In a run with a time limit, held-out shapes take at most the first share of the time, and are
# paced to be done when the second share has passed.
HOLDOUT_TIME_SHARE = 0.3
_DONE_BY_TIME_SHARE = 0.8


class HoldoutInterleaver:
    """A supply of jobs in which the held-out ones keep pace with the training ones."""

    def __init__(
        self,
        holdout: Iterable[Job],
        training: Supply,
        *,
        training_count: int,
        costs: Costs,
        limit_s: float | None,
    ) -> None:
        """Start the clock.

        Args:
            holdout: The held-out jobs.
            training: The supply of training jobs.
            training_count: How many training jobs are expected.
            costs: What each job is expected to take.
            limit_s: How long the run may take, if it has a time limit.
        """
        self._holdout = deque(holdout)
        self._holdout_count = len(self._holdout)
        self._training = training
        self._training_count = max(training_count, 1)
        self._training_taken = 0
        self._costs = costs
        self._limit_s = limit_s
        self._began = time.monotonic()
        self._spent_s = {"train": 0.0, "holdout": 0.0}

    def take(self, most: int) -> list[Job]:
        """Up to `most` jobs of one role: held-out ones if they are due or no others are left."""
        jobs = [] if self._is_holdout_due() else self._training(most)
        self._training_taken += len(jobs)
        if not jobs:
            jobs = [self._holdout.popleft() for _ in range(min(most, len(self._holdout)))]
        for job in jobs:
            self._spent_s[job.role] += self._costs.seconds(job)
        return jobs

    def _is_holdout_due(self) -> bool:
        if not self._holdout:
            return False
        progress = self._training_taken / self._training_count
        if self._limit_s:
            if self._spent_s["holdout"] > HOLDOUT_TIME_SHARE * sum(self._spent_s.values()):
                return False
            elapsed_s = time.monotonic() - self._began
            progress = max(progress, elapsed_s / (_DONE_BY_TIME_SHARE * self._limit_s))
        holdout_taken = self._holdout_count - len(self._holdout)
        return holdout_taken <= progress * self._holdout_count
