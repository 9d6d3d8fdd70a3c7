"""The backlog: what a session has yet to measure, given what earlier runs have stored."""

import math
import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.data.store import Measurement
from opperf_ml.measure.run.budget import BudgetedSampler
from opperf_ml.measure.run.candidates import Candidates, ShapeKey
from opperf_ml.measure.run.jobs import Job, screen
from opperf_ml.measure.run.options import DEFAULT_BUDGET, OPEN_ENDED_BUDGET, MeasuringOptions
from opperf_ml.measure.run.store_view import Outcome, StoreView
from opperf_ml.measure.run.worker import Measurer
from opperf_ml.ops import Family, Shape
from opperf_ml.ops.defined.family import DefinedFamily
from opperf_ml.sampler import Sampler


@dataclass(frozen=True)
class TrainingJobs:
    """The training jobs, in the order in which a sampler chooses their shapes."""

    family: Family
    sampler: BudgetedSampler
    by_key: Mapping[ShapeKey, Job]

    def take(self, most: int) -> list[Job]:
        return [self.by_key[self.family.key(shape)] for shape in self.sampler.take(most)]


@dataclass(frozen=True)
class Backlog:
    """Works out which jobs the store still lacks.

    Attributes:
        view: The op's part of the store.
        options: What the user asked for.
        base: The model that will be adapted, if any. Shapes that it was trained on come last,
            because they cannot show its error.
        regimes: In a run for a whole deployment, the regimes that it runs. Otherwise None.
    """

    view: StoreView
    options: MeasuringOptions
    base: Bundle | None
    regimes: frozenset[str] | None

    @property
    def dtype(self) -> str | None:
        """The dtype that the budget is for. None for an op that has no such field."""
        family = self.view.family
        if "dtype" not in family.names:
            return None
        if isinstance(family, DefinedFamily):
            return self.options.dtype or family.domain.definition.dtypes[0]
        return self.options.dtype or self.view.hardware.default_dtype

    def is_in_scope(self, shape: Shape) -> bool:
        return self.regimes is None or self.view.family.regime(shape) in self.regimes

    def holdout_jobs(self, candidates: Candidates) -> list[Job]:
        """The held-out jobs that have no outcome yet.

        They are shuffled, so that a run that is cut short still covers every sweep, and drift does
        not look like a trend.
        """
        key = self.view.family.key
        problem = self.view.family.problem_key
        outcomes = self.view.outcomes()
        tried = {key(outcome.shape) for outcome in outcomes}
        trained = {
            problem(row.shape) for row in outcomes if row.role == "train" and usable_latency_us(row)
        }
        jobs = random.Random(0).sample(candidates.holdout, len(candidates.holdout))
        seen = self._seen_by_base([job.shape for job in jobs])
        if not seen.all():
            jobs = list(compress(jobs, ~seen))
        untried = [job for job in jobs if key(job.shape) not in tried]
        return [job for job in untried if problem(job.shape) not in trained]

    def failed_jobs(self, measurer: Measurer) -> list[Job]:
        """The shapes that failed before and that the device would run, each in its old role."""
        failures = [
            failure
            for failure in self.view.failures()
            if self.options.dtype in (None, failure.shape.get("dtype"))
        ]
        shapes = [failure.shape for failure in failures]
        jobs = screen(measurer, self.view.family, self.view.hardware, shapes)
        return [
            replace(job, role=failure.role)
            for job, failure in zip(jobs, failures, strict=True)
            if not job.objection
        ]

    def training_jobs(
        self, candidates: Candidates, device_s: float, stop_on_target: bool = True
    ) -> TrainingJobs:
        """Set up a sampler over the candidates, and tell it the stored results.

        Args:
            candidates: What could be measured.
            device_s: The time that the op is expected to get, summed over the devices.
            stop_on_target: Whether the user's target error, if any, ends the jobs.
        """
        family = self.view.family
        outcomes = self.view.outcomes()
        budget = self._budget(candidates)
        candidates = _without_held_out(candidates, outcomes)
        by_key = {family.key(job.shape): job for job in candidates.training}
        earlier = [outcome for outcome in outcomes if self._counts_toward_budget(outcome, by_key)]

        cost_s = None
        if self.options.minutes:
            cost_s = [candidates.costs.seconds(job) for job in candidates.training]
        expected = self._expected_total(budget, len(earlier), cost_s, device_s)
        sampler = BudgetedSampler(
            self._sampler(candidates, expected, cost_s),
            budget,
            target_error=self.options.target_error if stop_on_target else None,
            expected=expected,
        )
        for outcome in earlier:
            sampler.tell_stored(outcome.shape, usable_latency_us(outcome))
        return TrainingJobs(family, sampler, by_key)

    def _budget(self, candidates: Candidates) -> int:
        budget = self.options.budget
        if self.options.lists_shapes:
            listed = len(candidates.training)
            return min(budget or listed, listed)
        return budget or (OPEN_ENDED_BUDGET if self.options.is_open_ended else DEFAULT_BUDGET)

    def _counts_toward_budget(self, outcome: Outcome, offered: Mapping[ShapeKey, Job]) -> bool:
        if outcome.role != "train":
            return False
        if self.regimes is not None:
            return self.is_in_scope(outcome.shape)
        if self.view.family.key(outcome.shape) in offered:
            return True
        return not self.options.lists_shapes and outcome.shape.get("dtype") == self.dtype

    def _expected_total(
        self, budget: int, earlier: int, cost_s: list[float] | None, device_s: float
    ) -> int:
        """How many training shapes the run is likely to end with, the `earlier` ones included."""
        expected = budget
        if self.options.target_error:
            expected = min(budget, max(DEFAULT_BUDGET, earlier))
        if cost_s:
            fit_in_time = device_s / statistics.median(cost_s)
            expected = min(expected, earlier + math.ceil(min(fit_in_time, budget)))
        return expected

    def _sampler(
        self, candidates: Candidates, expected: int, cost_s: list[float] | None
    ) -> Sampler:
        shapes = [job.shape for job in candidates.training]
        return Sampler(
            self.view.family,
            self.view.hardware,
            shapes,
            budget=expected,
            seed=self.options.seed,
            strategy=self.options.sampling_strategy(self.view.family),
            importance=candidates.importance,
            cost_s=cost_s,
            last_resort=self._seen_by_base(shapes),
        )

    def _seen_by_base(self, shapes: Sequence[Shape]) -> np.ndarray:
        if not self.base:
            return np.zeros(len(shapes), bool)
        return self.base.has_seen(self.view.family.encode(shapes), through_base=True)


def usable_latency_us(outcome: Outcome) -> float | None:
    """An outcome's time, or None if it is a failure or is flagged."""
    return outcome.latency_us if isinstance(outcome, Measurement) and not outcome.flag else None


def _without_held_out(candidates: Candidates, outcomes: Sequence[Outcome]) -> Candidates:
    """Drop the training jobs whose shapes an earlier run has held out, in any variant."""
    key = candidates.family.problem_key
    held = {key(outcome.shape) for outcome in outcomes if outcome.role != "train"}
    is_free = [key(job.shape) not in held for job in candidates.training]
    importance = list(compress(candidates.importance, is_free)) if candidates.importance else None
    training = list(compress(candidates.training, is_free))
    return replace(candidates, training=training, importance=importance)
