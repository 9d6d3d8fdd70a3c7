"""The loop of sampling one op: ask the sampler, measure, store, and tell the sampler."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from opperf_ml.data.rows import AGAIN_US
from opperf_ml.data.store import Failure, Measurement
from opperf_ml.measure.run.backlog import Backlog, usable_latency_us
from opperf_ml.measure.run.candidates import Candidates
from opperf_ml.measure.run.dispatch import Dispatcher
from opperf_ml.measure.run.holdout import HoldoutInterleaver
from opperf_ml.measure.run.jobs import Job, shape_text
from opperf_ml.measure.run.options import OPEN_ENDED_BUDGET
from opperf_ml.measure.run.worker import Measurer
from opperf_ml.ops import Family

log = logging.getLogger(__name__)

# The noise floor is how far two timings of one shape differ. It is found from a few held-out
# shapes, in a share of the time that is kept for them at the end.
NOISE_TIME_SHARE = 0.04
_NOISE_SHAPES = 16

_OVERRUN_S = 0.5  # Past a deadline, for the shapes that were drawn ahead.
_PROGRESS_EVERY_S = 10.0


class SamplingRun:
    """Measures an op's backlog, in one go or in several turns.

    Attributes:
        sampler: Chooses the training shapes, and knows their count and the error so far.
        measured: How many shapes this run has measured, held-out ones included.
    """

    def __init__(
        self,
        measurers: Sequence[Measurer],
        backlog: Backlog,
        candidates: Candidates,
        expected_s: float,
    ) -> None:
        """Get ready to measure. `expected_s` is how long this op is expected to get."""
        self._view = backlog.view
        self._options = backlog.options
        self._candidates = candidates
        self._dispatcher = Dispatcher(
            measurers, self._view, self._options.timeout_s, candidates.control
        )
        holdout = backlog.holdout_jobs(candidates)
        training = backlog.training_jobs(candidates, device_s=expected_s * len(measurers))
        self.sampler = training.sampler
        self.measured = 0
        self._jobs = HoldoutInterleaver(
            holdout,
            training.take,
            training_count=self.sampler.expected - self.sampler.measured,
            costs=candidates.costs,
            limit_s=expected_s if self._options.minutes else None,
        )
        self._progress_logged_at = time.monotonic()

    @property
    def busy_s(self) -> float:
        """The time spent measuring, summed over the devices."""
        return self._dispatcher.busy_s

    def measure_until(self, deadline: float) -> bool:
        """Measure until the deadline at the latest, and return whether anything may be left.

        Time is kept back for measuring again the shapes that drift has spoiled.
        """
        has_more = True

        def supply(most: int) -> list[Job]:
            nonlocal has_more
            if time.monotonic() + self._dispatcher.spoiled_s >= deadline:
                return []
            jobs = self._jobs.take(most)
            has_more = bool(jobs)
            return jobs

        for outcome in self._dispatcher.run(supply, deadline + _OVERRUN_S):
            if outcome.role == "train":
                self.sampler.tell(outcome.shape, usable_latency_us(outcome))
            if isinstance(outcome, Measurement):
                self.measured += 1
            else:
                log_failure(self._view.family, outcome)
            self._log_progress()
        self._dispatcher.remeasure_spoiled(deadline + _OVERRUN_S)
        return has_more

    def finish(self, deadline: float) -> None:
        """Measure the noise floor, and tell the user how the run ended."""
        self._dispatcher.measure_all(self._noise_jobs(), deadline)
        self._dispatcher.remeasure_spoiled(deadline)
        self._dispatcher.warn_if_speed_changed()
        self._log_ending()

    def _noise_jobs(self) -> list[Job]:
        """Of the first few held-out rows, those that have been timed only once."""
        key = self._view.family.key
        holdout = {key(job.shape): job for job in self._candidates.holdout}
        rows = [
            row
            for row in self._view.measurements()
            if row.role != "train" and not row.flag and key(row.shape) in holdout
        ]
        return [
            replace(holdout[key(row.shape)], earlier=row, for_noise=True)
            for row in rows[:_NOISE_SHAPES]
            if AGAIN_US not in row.details
        ]

    def _log_progress(self) -> None:
        if time.monotonic() - self._progress_logged_at <= _PROGRESS_EVERY_S:
            return
        budget = self.sampler.budget
        of_budget = "" if budget == OPEN_ENDED_BUDGET else f" of {budget}"
        op = self._view.family.name
        log.info("  %d%s %s shapes for training", self.sampler.measured, of_budget, op)
        self._progress_logged_at = time.monotonic()

    def _log_ending(self) -> None:
        """Say why the run ended, unless it simply spent its budget."""
        sampler = self.sampler
        if sampler.is_on_target:
            error_pct = sampler.error_pct
            log.info("the error on fresh shapes is %.1f%%, which meets the target", error_pct)
        elif self._options.minutes and not sampler.is_exhausted:
            op = self._view.family.name
            log.info("the time is up, with %d %s shapes for training", sampler.measured, op)
        elif sampler.measured < (self._options.budget or 0):
            log.info("there are only %d shapes that this device can run", sampler.measured)
        elif self._options.target_error:
            log.info("the run ended before the error on fresh shapes met the target")


def log_failure(family: Family, failure: Failure) -> None:
    shape = shape_text(family, failure.shape)
    log.info("%s failed (%s): %.600s", shape, failure.kind, failure.reason)
