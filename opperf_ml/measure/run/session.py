"""One op's sampling run: ask, measure, store, tell."""

import logging
import math
import random
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain, compress

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.data.rows import AGAIN_US
from opperf_ml.data.store import Failure, Measurement, Store
from opperf_ml.hardware import Hardware
from opperf_ml.llm.typical_shapes import Demand
from opperf_ml.measure.run.candidates import Plan, Planner
from opperf_ml.measure.run.chooser import Chooser
from opperf_ml.measure.run.dispatch import Dispatcher, in_turn
from opperf_ml.measure.run.fleet import Fleet, software_text
from opperf_ml.measure.run.holdout import HOLDOUT_TIME_SHARE, Interleaving
from opperf_ml.measure.run.jobs import Job, choose_method, screen, shape_text
from opperf_ml.measure.run.ledger import Ledger
from opperf_ml.measure.run.options import DEFAULT_BUDGET, OPEN_ENDED_BUDGET, Options
from opperf_ml.measure.run.worker import Station
from opperf_ml.ops import Family, Shape
from opperf_ml.sampler import Sampler

log = logging.getLogger(__name__)

_NOISE_SHAPES, _NOISE_TIME_SHARE = 16, 0.04
_OVERRUN_S = 0.5  # For the shapes that were drawn ahead.
_PROGRESS_EVERY_S = 10.0


@dataclass(frozen=True)
class Collected:
    """The usable rows of one timing method and software, earlier runs' included."""

    hardware: Hardware
    train: list[Measurement]
    holdout: list[Measurement]
    measured: int = 0  # In this run.
    failures: Sequence[Failure] = ()
    flagged: int = 0
    device_s: float = 0.0  # In this run, over all devices.


class Session:
    def __init__(
        self,
        fleet: Fleet,
        family: Family,
        hardware: Hardware,
        store: Store,
        options: Options,
        base: Bundle | None,
        only: Demand | None = None,
    ) -> None:
        """Shapes that `base` was trained on are measured last, because they cannot show its error. With `only`, the
        run keeps to that demand's dtypes and kinds."""
        self.stations: Sequence[Station] = (
            [fleet.team()] if family.name == "collective" else fleet.workers
        )
        self.family, self.options, self._base = family, options, base
        self.method = choose_method(fleet.info.kind, options.timer, options.cache, family)
        self.ledger = Ledger(store, family, hardware, str(self.method), fleet.info)
        self.planner = Planner(self.stations[0], self.ledger, self.method, options, only)
        self._dtype = (options.dtype or hardware.default_dtype) if "dtype" in family.names else None
        self._regimes = {family.regime(shape) for shape in only.shapes} if only else None
        self._measured = 0

    def run(self) -> Collected:
        self.announce()
        with self.exclusive():
            seconds = 60 * (self.options.minutes or math.inf)
            deadline = time.monotonic() + seconds
            if self.options.retry_failed:
                self._retry(deadline)
            else:
                self.begin(self.planner.plan(), seconds)
                self.measure_until(
                    deadline - _NOISE_TIME_SHARE * seconds if self.options.minutes else deadline
                )
                self.finish(deadline)
        return self.collected()

    def announce(self) -> None:
        labels, software = (
            ", ".join(each.label for each in self.stations),
            software_text(self.ledger.device.software),
        )
        name = self.ledger.hardware.name
        log.info(
            "measuring %s on %s as %s, by %s (%s)",
            self.family.name,
            labels,
            name,
            self.method,
            software,
        )
        self.ledger.mention_others()

    def exclusive(self) -> AbstractContextManager[None]:
        return self.ledger.exclusive(self._dtype or "")

    def begin(self, plan: Plan, seconds: float) -> None:
        """`seconds` is how long this op is expected to get."""
        self._plan, held = plan, self._open_holdout(plan)
        self._dispatcher = Dispatcher(
            self.stations, self.ledger, self.method, self.options.timeout_s, plan.control
        )
        self.chooser, training = self._chooser(plan, self.options.target_error, seconds)
        wanted, limit_s = (
            self.chooser.expected - self.chooser.measured,
            seconds if self.options.minutes else None,
        )
        self._jobs = Interleaving(held, training, wanted, plan.costs, limit_s)
        self._reported_at = time.monotonic()

    def measure_until(self, deadline: float) -> bool:
        """Time is kept back for the shapes that drift has spoiled. False once nothing is left to measure."""
        has_more = True

        def supply(most: int) -> list[Job]:
            nonlocal has_more
            if time.monotonic() + self._dispatcher.spoiled_s >= deadline:
                return []
            has_more = bool(jobs := self._jobs.take(most))
            return jobs

        for outcome in self._dispatcher.run(supply, deadline + _OVERRUN_S):
            if outcome.role == "train":
                self.chooser.tell(outcome.shape, _latency(outcome))
            self._note(outcome)
            if time.monotonic() - self._reported_at > _PROGRESS_EVERY_S:
                total = (
                    ""
                    if (budget := self._budget(self._plan)) == OPEN_ENDED_BUDGET
                    else f" of {budget}"
                )
                log.info(
                    "  %d%s %s shapes for training", self.chooser.measured, total, self.family.name
                )
                self._reported_at = time.monotonic()
        deque(self._dispatcher.remeasure(deadline + _OVERRUN_S), maxlen=0)
        return has_more

    def finish(self, deadline: float) -> None:
        """Time a few held-out shapes again, for the noise floor."""
        rows = [row for row in self.ledger.rows() if row.role != "train" and not row.flag]
        planned = {self.family.key(job.shape): job for job in self._plan.holdout}
        rows = [row for row in rows if self.family.key(row.shape) in planned][:_NOISE_SHAPES]
        again = [row for row in rows if AGAIN_US not in row.details]
        jobs = [
            replace(planned[self.family.key(row.shape)], earlier=row, for_noise=True)
            for row in again
        ]
        deque(
            chain(
                self._dispatcher.run(in_turn(jobs), deadline), self._dispatcher.remeasure(deadline)
            ),
            maxlen=0,
        )
        self._dispatcher.warn_of_change()
        if self.chooser.on_target:
            log.info(
                "the error on fresh shapes is %.1f%%, which meets the target",
                self.chooser.error_pct,
            )
        elif self.options.minutes and not self.chooser.is_spent:
            log.info(
                "the time is up, with %d %s shapes for training",
                self.chooser.measured,
                self.family.name,
            )
        elif self.chooser.measured < (self.options.budget or 0):
            log.info("there are only %d shapes that this device can run", self.chooser.measured)
        elif self.options.target_error:
            log.info("the run ended before the error on fresh shapes met the target")

    def collected(self) -> Collected:
        rows, failures = (
            [row for row in self.ledger.rows() if self._is_wanted(row.shape)],
            self.ledger.failures(),
        )
        usable = [row for row in rows if not row.flag]
        if len(usable) < len(rows):
            log.warning(
                "warning: %d rows are faster than the chip's peak, and are left out",
                len(rows) - len(usable),
            )
        if failures:
            kinds = ", ".join(
                f"{kind} {count}" for kind, count in Counter(row.kind for row in failures).items()
            )
            log.info(
                "%d shapes have failed (%s); `retry_failed=True` tries them again",
                len(failures),
                kinds,
            )
        train, holdout = (
            [row for row in usable if row.role == role] for role in ("train", "holdout")
        )
        flagged = len(rows) - len(usable)
        return Collected(
            self.ledger.hardware, train, holdout, self._measured, failures, flagged, self.busy_s
        )

    @property
    def busy_s(self) -> float:
        return self._dispatcher.busy_s

    def preview(self) -> list[tuple[Job, float, float]]:
        """What `run` would measure, each with its expected latency and seconds. Nothing is stored."""
        plan = replace(self.planner, stores=False).plan()
        seconds_left = 60 * (self.options.minutes or math.inf) * len(self.stations)

        def within(jobs: Iterator[Job], seconds: float) -> Iterator[tuple[Job, float, float]]:
            for job in jobs:
                if (seconds := seconds - plan.costs.seconds(job)) < 0:
                    return
                yield job, plan.costs.latency_us(job), plan.costs.seconds(job)

        def chosen() -> Iterator[Job]:
            chooser, supply = self._chooser(plan, None, seconds_left / len(self.stations))
            while jobs := supply(1):
                chooser.tell(jobs[0].shape, plan.costs.latency_us(jobs[0]))
                yield jobs[0]

        if self.options.retry_failed:
            return list(within(iter(self._failed_jobs()), seconds_left))
        held = list(within(iter(self._open_holdout(plan)), HOLDOUT_TIME_SHARE * seconds_left))
        return held + list(within(chosen(), seconds_left - sum(seconds for _, _, seconds in held)))

    def _retry(self, deadline: float) -> None:
        jobs = self._failed_jobs()
        log.info("trying %d failed shapes again", len(jobs))
        self._dispatcher = Dispatcher(
            self.stations, self.ledger, self.method, self.options.timeout_s, None
        )
        for outcome in self._dispatcher.run(in_turn(jobs), deadline, may_give_up=False):
            self._note(outcome)

    def _is_wanted(self, shape: Shape) -> bool:
        return self._regimes is None or self.family.regime(shape) in self._regimes

    def _failed_jobs(self) -> list[Job]:
        failed = [
            row
            for row in self.ledger.failures()
            if self.options.dtype in (None, row.shape.get("dtype"))
        ]
        jobs = screen(
            self.stations[0], self.family, self.ledger.hardware, [row.shape for row in failed]
        )
        return [
            replace(j, role=row.role)
            for j, row in zip(jobs, failed, strict=True)
            if not j.objection
        ]

    def _stored(self) -> list[Measurement | Failure]:
        return [*self.ledger.rows(), *self.ledger.failures()]

    def _open_holdout(self, plan: Plan) -> list[Job]:
        """Shuffled, so that a run cut short still covers every sweep and drift does not look like a trend."""
        done = {self.family.key(row.shape) for row in self._stored()}
        jobs = random.Random(0).sample(plan.holdout, len(plan.holdout))
        if not (seen := self._known_to_base([job.shape for job in jobs])).all():
            jobs = list(compress(jobs, ~seen))
        return [job for job in jobs if self.family.key(job.shape) not in done]

    def _known_to_base(self, shapes: Sequence[Shape]) -> np.ndarray:
        if not self._base:
            return np.zeros(len(shapes), bool)
        return self._base.has_seen(self.family.encode(shapes), through_base=True)

    def _budget(self, plan: Plan) -> int:
        options = self.options
        if options.by_name:
            return min(options.budget or len(plan.candidates), len(plan.candidates))
        return options.budget or (
            OPEN_ENDED_BUDGET if options.minutes or options.target_error else DEFAULT_BUDGET
        )

    def _chooser(
        self, plan: Plan, target_error: float | None, seconds: float
    ) -> tuple[Chooser, Callable[[int], list[Job]]]:
        key, options, stored = self.family.key, self.options, self._stored()
        held = {key(row.shape) for row in stored if row.role != "train"}
        kept = [index for index, job in enumerate(plan.candidates) if key(job.shape) not in held]
        jobs = {key(plan.candidates[index].shape): plan.candidates[index] for index in kept}

        def counts(shape: Shape) -> bool:
            if self._regimes is not None:
                return self._is_wanted(shape)
            return key(shape) in jobs or (not options.by_name and shape.get("dtype") == self._dtype)

        known = [
            (row.shape, _latency(row))
            for row in stored
            if row.role == "train" and counts(row.shape)
        ]
        budget = expected = self._budget(plan)
        if options.target_error:
            expected = min(budget, max(DEFAULT_BUDGET, len(known)))
        cost_s = [plan.costs.seconds(job) for job in jobs.values()] if options.minutes else None
        if cost_s and options.minutes:
            in_time = seconds * len(self.stations) / statistics.median(cost_s)
            expected = min(expected, len(known) + math.ceil(min(in_time, budget)))
        shapes = [job.shape for job in jobs.values()]
        sampler = Sampler(
            self.family, self.ledger.hardware, shapes, budget=expected,
            last_resort=self._known_to_base(shapes),
            seed=options.seed, strategy=options.sampling, cost_s=cost_s,
            importance=[plan.importance[index] for index in kept] if plan.importance else None,
        )  # fmt: skip
        chooser = Chooser(sampler, budget, target_error, known, expected)
        return chooser, lambda most: [jobs[key(shape)] for shape in chooser.take(most)]

    def _note(self, outcome: Measurement | Failure) -> None:
        self._measured += isinstance(outcome, Measurement)
        if isinstance(outcome, Failure):
            log.info(
                "%s failed (%s): %.600s",
                shape_text(self.family, outcome.shape),
                outcome.kind,
                outcome.reason,
            )


def _latency(outcome: Measurement | Failure) -> float | None:
    return outcome.latency_us if isinstance(outcome, Measurement) and not outcome.flag else None
