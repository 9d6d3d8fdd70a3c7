"""A session: measuring one op on an open fleet, from finding shapes to collecting the rows."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.data.store import Failure, Measurement, Store
from opperf_ml.hardware import Hardware
from opperf_ml.llm.typical_shapes import Demand
from opperf_ml.measure.run.backlog import Backlog
from opperf_ml.measure.run.candidates import CandidateFinder, Candidates
from opperf_ml.measure.run.dispatch import Dispatcher, supply_of
from opperf_ml.measure.run.fleet import Fleet, software_text
from opperf_ml.measure.run.holdout import HOLDOUT_TIME_SHARE
from opperf_ml.measure.run.jobs import Job, choose_method
from opperf_ml.measure.run.options import MeasuringOptions
from opperf_ml.measure.run.probes import Costs
from opperf_ml.measure.run.sampling_run import NOISE_TIME_SHARE, SamplingRun, log_failure
from opperf_ml.measure.run.store_view import StoreView
from opperf_ml.measure.run.worker import Measurer
from opperf_ml.ops import Family

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """What the sessions of one run share: the open devices, their hardware, and the store."""

    fleet: Fleet
    hardware: Hardware
    store: Store
    options: MeasuringOptions


@dataclass(frozen=True)
class Collected:
    """One op's rows by one timing method and software, those of earlier runs included.

    Attributes:
        hardware: What the rows are filed under.
        train: The usable training rows.
        holdout: The usable held-out rows.
        measured: How many shapes this run measured.
        failures: The shapes that have failed.
        flagged: How many rows are left out for being faster than the chip's peak.
        device_s: The time that this run spent measuring, summed over the devices.
    """

    hardware: Hardware
    train: list[Measurement]
    holdout: list[Measurement]
    measured: int = 0
    failures: Sequence[Failure] = ()
    flagged: int = 0
    device_s: float = 0.0


class ExpectedJob(NamedTuple):
    """A job of a dry run, with the expected time of one call and of measuring it."""

    job: Job
    latency_us: float
    seconds: float


class Session:
    """Measures one op. `run` does all of it; a deployment calls the steps one by one."""

    def __init__(
        self,
        setup: Setup,
        family: Family,
        base: Bundle | None,
        deployment_demand: Demand | None = None,
    ) -> None:
        """Choose how to time the op. Nothing is measured yet.

        Args:
            setup: The devices, the store and the user's options.
            family: The op.
            base: The model that will be adapted. Shapes that it was trained on are measured last.
            deployment_demand: In a run for a whole deployment, its shapes of this op. The session
                then keeps to their regimes.
        """
        fleet = setup.fleet
        options = setup.options
        self.family = family
        self.hardware = setup.hardware
        self.measurers: Sequence[Measurer] = fleet.workers
        if family.across_devices:
            self.measurers = [fleet.team()]
        self._options = options

        method = choose_method(fleet.info.kind, family, options.timer, options.cache)
        self._view = StoreView(setup.store, family, setup.hardware, method, fleet.info)
        self._finder = CandidateFinder(self.measurers[0], self._view, options, deployment_demand)
        regimes = None
        if deployment_demand:
            regimes = frozenset(map(family.regime, deployment_demand.shapes))
        self._backlog = Backlog(self._view, options, base, regimes)

    def run(self) -> Collected:
        """Measure what the options ask for and the store lacks."""
        self.announce()
        with self.exclusive():
            deadline = time.monotonic() + self._limit_s
            if self._options.retry_failed:
                return self._retry_failed(deadline)
            sampling = self.start_sampling(self.find_candidates(), self._limit_s)
            noise_s = NOISE_TIME_SHARE * self._limit_s if self._options.minutes else 0.0
            sampling.measure_until(deadline - noise_s)
            sampling.finish(deadline)
        return self.collect(sampling.measured, sampling.busy_s)

    def preview(self) -> list[ExpectedJob]:
        """The jobs that `run` would measure. Only probes are timed, and nothing is stored."""
        candidates = self._finder.find(dry_run=True)
        costs = candidates.costs
        device_s = self._limit_s * len(self.measurers)
        if self._options.retry_failed:
            return _those_in_time(self._backlog.failed_jobs(self.measurers[0]), costs, device_s)

        holdout_jobs = self._backlog.holdout_jobs(candidates)
        holdout = _those_in_time(holdout_jobs, costs, HOLDOUT_TIME_SHARE * device_s)
        left_s = device_s - sum(expected.seconds for expected in holdout)
        training_jobs = self._rehearse_sampling(candidates, device_s)
        return holdout + _those_in_time(training_jobs, costs, left_s)

    def announce(self) -> None:
        log.info(
            "measuring %s on %s as %s, by %s (%s)",
            self.family.name,
            ", ".join(measurer.label for measurer in self.measurers),
            self.hardware.name,
            self._view.method,
            software_text(self._view.device.software),
        )
        self._view.log_rows_left_aside()

    def exclusive(self) -> AbstractContextManager[None]:
        """A lock that keeps other processes from measuring the same shapes meanwhile."""
        return self._view.exclusive(self._backlog.dtype or "")

    def find_candidates(self) -> Candidates:
        return self._finder.find()

    def start_sampling(self, candidates: Candidates, expected_s: float) -> SamplingRun:
        """Get ready to measure candidates. `expected_s` is how long the op is expected to get."""
        return SamplingRun(self.measurers, self._backlog, candidates, expected_s)

    def collect(self, measured: int, device_s: float) -> Collected:
        """Read the op's rows back from the store, and mention those that cannot be used."""
        rows = [row for row in self._view.measurements() if self._backlog.is_in_scope(row.shape)]
        usable = [row for row in rows if not row.flag]
        flagged = len(rows) - len(usable)
        if flagged:
            log.warning(
                "warning: %d rows are faster than the chip's peak, and are left out", flagged
            )
        failures = self._view.failures()
        if failures:
            _log_failure_counts(failures)
        return Collected(
            hardware=self.hardware,
            train=[row for row in usable if row.role == "train"],
            holdout=[row for row in usable if row.role == "holdout"],
            measured=measured,
            failures=failures,
            flagged=flagged,
            device_s=device_s,
        )

    @property
    def _limit_s(self) -> float:
        return 60 * (self._options.minutes or math.inf)

    def _retry_failed(self, deadline: float) -> Collected:
        jobs = self._backlog.failed_jobs(self.measurers[0])
        log.info("trying %d failed shapes again", len(jobs))
        dispatcher = Dispatcher(self.measurers, self._view, self._options.timeout_s, control=None)
        measured = 0
        for outcome in dispatcher.run(supply_of(jobs), deadline, may_give_up=False):
            if isinstance(outcome, Measurement):
                measured += 1
            else:
                log_failure(self.family, outcome)
        return self.collect(measured, dispatcher.busy_s)

    def _rehearse_sampling(self, candidates: Candidates, device_s: float) -> Iterator[Job]:
        """The training jobs that the sampler would choose, if each took its expected time."""
        training = self._backlog.training_jobs(candidates, device_s, stop_on_target=False)
        while taken := training.take(1):
            (job,) = taken
            training.sampler.tell(job.shape, candidates.costs.latency_us(job))
            yield job


def _those_in_time(jobs: Iterable[Job], costs: Costs, device_s: float) -> list[ExpectedJob]:
    """The first of the jobs, as many as can be measured in `device_s`."""
    in_time = []
    for job in jobs:
        seconds = costs.seconds(job)
        device_s -= seconds
        if device_s < 0:
            break
        in_time.append(ExpectedJob(job, costs.latency_us(job), seconds))
    return in_time


def _log_failure_counts(failures: Sequence[Failure]) -> None:
    counts = Counter(failure.kind for failure in failures)
    kinds = ", ".join(f"{kind} {count}" for kind, count in counts.items())
    log.info(
        "%d shapes have failed (%s); `retry_failed=True` tries them again", len(failures), kinds
    )
