"""One op's sampling run: ask, measure, store, tell."""

import dataclasses
import logging
import math
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice

import numpy as np

from opperf_ml.data.store import Failure, Measurement, Store
from opperf_ml.hardware import Hardware
from opperf_ml.measure.run.choosing import Chooser
from opperf_ml.measure.run.dispatch import Dispatcher
from opperf_ml.measure.run.fleet import Fleet, software_text
from opperf_ml.measure.run.jobs import Job, choose_method, screen, shape_text
from opperf_ml.measure.run.ledger import Ledger
from opperf_ml.measure.run.options import DEFAULT_BUDGET, OPEN_ENDED_BUDGET, Options
from opperf_ml.measure.run.planning import Plan, Planner
from opperf_ml.measure.run.worker import Station
from opperf_ml.model.bundle import Bundle
from opperf_ml.ops import Family, Shape
from opperf_ml.sampler import Sampler

log = logging.getLogger(__name__)

_HOLDOUT_TIME_SHARE = 0.3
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
        self, fleet: Fleet, family: Family, hardware: Hardware, store: Store, options: Options, base: Bundle | None
    ) -> None:
        """Shapes that `base` was trained on are measured last, because they cannot show its error."""
        together = family.name == "collective"
        self.stations: Sequence[Station] = [fleet.team()] if together else fleet.workers
        self.family, self.options, self._base = family, options, base
        self.method = choose_method(fleet.info.kind, options.timer, options.cache, together)
        self.ledger = Ledger(store, family, hardware, str(self.method), fleet.info.software)
        self._dtype = (options.dtype or hardware.default_dtype) if "dtype" in family.names else None
        self._measured = 0

    def run(self) -> Collected:
        info, hardware = self.stations[0].info, self.ledger.hardware
        labels = ", ".join(station.label for station in self.stations)
        log.info(
            "measuring %s on %s as %s, by %s (%s)",
            self.family.name, labels, hardware.name, self.method, software_text(info.software),
        )  # fmt: skip
        self.ledger.mention_others()
        with self.ledger.exclusive(self._dtype or ""):
            deadline = time.monotonic() + 60 * (self.options.minutes or math.inf)
            device_s = self._retry(deadline) if self.options.retry_failed else self._sample(deadline)
        rows, failures = self.ledger.rows(), self.ledger.failures()
        usable = [row for row in rows if not row.flag]
        if len(usable) < len(rows):
            log.warning("warning: %d rows are faster than the chip's peak, and are left out", len(rows) - len(usable))
        if failures:
            kinds = ", ".join(f"{kind} {count}" for kind, count in Counter(row.kind for row in failures).items())
            log.info("%d shapes have failed (%s); `retry_failed=True` tries them again", len(failures), kinds)
        train, holdout = ([row for row in usable if row.role == role] for role in ("train", "holdout"))
        return Collected(hardware, train, holdout, self._measured, failures, len(rows) - len(usable), device_s)

    def preview(self) -> list[tuple[Job, float, float]]:
        """What `run` would measure, each with its expected latency and seconds. Nothing is stored."""
        plan = Planner(self.stations[0], self.ledger, self.method, self.options, stores=False).plan()
        seconds_left = 60 * (self.options.minutes or math.inf) * len(self.stations)

        def within(jobs: Iterator[Job], seconds: float) -> Iterator[tuple[Job, float, float]]:
            for job in jobs:
                if (seconds := seconds - plan.costs.seconds(job)) < 0:
                    return
                yield job, plan.costs.latency_us(job), plan.costs.seconds(job)

        def chosen() -> Iterator[Job]:
            chooser, supply = self._chooser(plan, target_error=None)
            while jobs := supply(1):
                chooser.tell(jobs[0].shape, plan.costs.latency_us(jobs[0]))
                yield jobs[0]

        if self.options.retry_failed:
            return list(within(iter(self._failed_jobs()), seconds_left))
        held = list(within(iter(self._open_holdout(plan)), _HOLDOUT_TIME_SHARE * seconds_left))
        return held + list(within(chosen(), seconds_left - sum(seconds for _, _, seconds in held)))

    def _sample(self, deadline: float) -> float:
        plan = Planner(self.stations[0], self.ledger, self.method, self.options).plan()
        dispatcher = Dispatcher(self.stations, self.ledger, self.method, self.options.timeout_s, plan.control)
        held, now = self._open_holdout(plan), time.monotonic()
        outcomes = dispatcher.run(_in_turn(held), now + _HOLDOUT_TIME_SHARE * (deadline - now))
        self._follow(outcomes, "held-out", 0, len(held))
        chooser, supply = self._chooser(plan, self.options.target_error)

        def told() -> Iterator[Measurement | Failure]:
            for outcome in dispatcher.run(supply, deadline):
                chooser.tell(outcome.shape, _latency(outcome))
                yield outcome

        self._follow(told(), "training", chooser.measured, self._budget(plan))
        if chooser.on_target:
            log.info("the error on fresh shapes is %.1f%%, which meets the target", chooser.error_pct)
        elif time.monotonic() >= deadline:
            log.info("the time is up, with %d training shapes", chooser.measured)
        elif chooser.measured < (self.options.budget or 0):
            log.info("there are only %d shapes that this device can run", chooser.measured)
        elif self.options.target_error:
            log.info("the run ended before the error on fresh shapes met the target")
        return dispatcher.busy_s

    def _retry(self, deadline: float) -> float:
        jobs = self._failed_jobs()
        log.info("trying %d failed shapes again", len(jobs))
        dispatcher = Dispatcher(self.stations, self.ledger, self.method, self.options.timeout_s, None)
        self._follow(dispatcher.run(_in_turn(jobs), deadline, may_give_up=False), "retried", 0, len(jobs))
        return dispatcher.busy_s

    def _failed_jobs(self) -> list[Job]:
        failed = [row for row in self.ledger.failures() if self.options.dtype in (None, row.shape.get("dtype"))]
        jobs = screen(self.stations[0], self.family, self.ledger.hardware, [row.shape for row in failed])
        return [dataclasses.replace(j, role=row.role) for j, row in zip(jobs, failed, strict=True) if not j.objection]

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
        return options.budget or (OPEN_ENDED_BUDGET if options.minutes or options.target_error else DEFAULT_BUDGET)

    def _chooser(self, plan: Plan, target_error: float | None) -> tuple[Chooser, Callable[[int], list[Job]]]:
        key, options, stored = self.family.key, self.options, self._stored()
        held = {key(row.shape) for row in stored if row.role != "train"}
        kept = [index for index, job in enumerate(plan.candidates) if key(job.shape) not in held]
        jobs = {key(plan.candidates[index].shape): plan.candidates[index] for index in kept}

        def counts(shape: Shape) -> bool:
            return key(shape) in jobs or (not options.by_name and shape.get("dtype") == self._dtype)

        known = [(row.shape, _latency(row)) for row in stored if row.role == "train" and counts(row.shape)]
        budget = expected = self._budget(plan)
        if options.target_error:
            expected = min(budget, max(DEFAULT_BUDGET, len(known)))
        cost_s = [plan.costs.seconds(job) for job in jobs.values()] if options.minutes else None
        if cost_s and options.minutes:
            in_time = 60 * options.minutes * len(self.stations) / statistics.median(cost_s)
            expected = min(expected, len(known) + math.ceil(min(in_time, budget)))
        shapes = [job.shape for job in jobs.values()]
        sampler = Sampler(
            self.family, self.ledger.hardware, shapes, budget=expected,
            last_resort=self._known_to_base(shapes),
            seed=options.seed, strategy=options.strategy, cost_s=cost_s,
            importance=[plan.importance[index] for index in kept] if plan.importance else None,
        )  # fmt: skip
        chooser = Chooser(sampler, budget, target_error, known, expected)
        return chooser, lambda most: [jobs[key(shape)] for shape in chooser.take(most)]

    def _follow(self, outcomes: Iterator[Measurement | Failure], what: str, done: int, total: int) -> None:
        reported = time.monotonic()
        for outcome in outcomes:
            self._measured += isinstance(outcome, Measurement)
            done += _latency(outcome) is not None
            if isinstance(outcome, Failure):
                log.info("%s failed (%s): %.200s", shape_text(self.family, outcome.shape), outcome.kind, outcome.reason)
            if done == total or time.monotonic() - reported > _PROGRESS_EVERY_S:
                log.info("  %d%s %s shapes", done, "" if total == OPEN_ENDED_BUDGET else f" of {total}", what)
                reported = time.monotonic()


def _latency(outcome: Measurement | Failure) -> float | None:
    return outcome.latency_us if isinstance(outcome, Measurement) and not outcome.flag else None


def _in_turn(jobs: Sequence[Job]) -> Callable[[int], list[Job]]:
    waiting = iter(jobs)
    return lambda most: list(islice(waiting, most))
