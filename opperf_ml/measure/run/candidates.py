"""Finding the candidates: all the shapes that a run could measure on its devices.

They come from the theory grid, which holds the shapes that an op is likely to meet, or from the
user's own list. With a model, the shapes that it runs are added: those are its demanded shapes.
"""

import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from opperf_ml import importers
from opperf_ml.core.errors import DeviceError
from opperf_ml.hardware import Hardware
from opperf_ml.llm.typical_shapes import Demand, demands
from opperf_ml.measure.run.drift import ControlShape
from opperf_ml.measure.run.jobs import TOO_LARGE, Job, screen
from opperf_ml.measure.run.options import DEFAULT_BUDGET, OPEN_ENDED_BUDGET, MeasuringOptions
from opperf_ml.measure.run.probes import Costs, Prober
from opperf_ml.measure.run.store_view import StoreView
from opperf_ml.measure.run.team import Team
from opperf_ml.measure.run.worker import Measurer
from opperf_ml.ops import Family, Shape
from opperf_ml.ops.defined.family import DefinedFamily
from opperf_ml.sampling import grid

log = logging.getLogger(__name__)

ShapeKey = tuple[Any, ...]  # From `Family.key`.

_MAX_LATENCY_MS = {"npu": 1000.0, "cuda": 1000.0, "cpu": 10.0}  # By kind of device.
# In a run for a whole deployment, a demanded shape may take a thousandth of the run, up to 1 s.
_DEMANDED_US_PER_MINUTE = 60_000
_LONGEST_DEMANDED_US = 1e6

_DRAWS_PER_BUDGETED_SHAPE = 4
_MOST_DRAWS = 200_000
_DRAWS_BESIDE_DEPLOYMENT = 1000
_BUDGET_PER_SWEEP = 75
_MOST_SWEEPS = 4

_DEMANDED_SHARE = 0.6  # Of all importance.
_LEAST_MEAN_IMPORTANCE = 3.0  # Of a demanded shape, where any other has 1.
# Part of the demanded shapes' importance is shared equally, and the rest by their weights.
_EQUAL_PART = 0.2
_WEIGHTED_PART = 0.8

_MOST_CAUSES_SHOWN = 3
_SHARE_WORTH_MENTIONING = 0.1  # Of the shapes, left out for one cause.


@dataclass(frozen=True)
class Candidates:
    """What a run could measure of one op, and what that would cost.

    Attributes:
        family: The op.
        training: The jobs among which the sampler chooses.
        holdout: The jobs of the held-out sweeps. They are all measured, but never trained on.
        demanded: The model's shapes in the order of their `Demand`, measurable or not.
        costs: What each job is expected to take.
        control: The shape that shows drift, if there is one.
        importance: How much each training job matters. None if they all matter alike.
    """

    family: Family
    training: list[Job]
    holdout: list[Job]
    demanded: list[Job]
    costs: Costs
    control: ControlShape | None
    importance: list[float] | None = None

    def can_train_on(self, job: Job) -> bool:
        return self.family.key(job.shape) in self._training_keys

    def favouring_demanded(self, weights: np.ndarray, share: float) -> "Candidates":
        """Give the demanded shapes `share` of all importance, each according to its weight."""
        key = self.family.key
        weight_of = {
            key(job.shape): weight for job, weight in zip(self.demanded, weights, strict=True)
        }
        job_weights = np.array([weight_of.get(key(job.shape), np.nan) for job in self.training])
        is_demanded = ~np.isnan(job_weights)
        if not is_demanded.any():
            return self

        mean_for_share = share / (1 - share) * (~is_demanded).sum() / is_demanded.sum()
        roots = np.sqrt(job_weights[is_demanded])
        relative = _EQUAL_PART + _WEIGHTED_PART * roots / max(roots.mean(), 1e-30)
        importance = np.ones(len(job_weights))
        importance[is_demanded] = max(mean_for_share, _LEAST_MEAN_IMPORTANCE) * relative
        return dataclasses.replace(self, importance=importance.tolist())

    @cached_property
    def _training_keys(self) -> set[ShapeKey]:
        return {self.family.key(job.shape) for job in self.training}


@dataclass(frozen=True)
class CandidateFinder:
    """Finds one op's candidates on a measurer.

    Attributes:
        measurer: Where shapes are screened and probed.
        view: The op's part of the store.
        options: What the user asked for.
        deployment_demand: In a run for a whole deployment, its shapes of this op. The candidates
            then keep to their regimes, and the held-out sweeps pass through them.
    """

    measurer: Measurer
    view: StoreView
    options: MeasuringOptions
    deployment_demand: Demand | None = None

    def find(self, dry_run: bool = False) -> Candidates:
        """Screen the shapes, probe the device, and keep those that are quick enough.

        Raises:
            DeviceError: The device can run none of the shapes, or none within the time limit.
        """
        demand = self.deployment_demand or self._model_demand()
        grid_shapes = self._grid_shapes()
        demanded = self._screen(demand.shapes) if demand else []
        jobs = demanded + self._other_jobs(grid_shapes, demanded)
        self._report_objections(demanded if self.deployment_demand else jobs)

        # A user's list may have no shape that makes a good probe.
        probe_pool = self._screen(grid_shapes) + jobs if self.options.lists_shapes else jobs
        prober = Prober(self.measurer, self.view, self.options.timeout_s, dry_run)
        costs, control = prober.probe(probe_pool)

        training, holdout = self._split(jobs, demanded, costs)
        candidates = Candidates(self._family, training, holdout, demanded, costs, control)
        if self.options.model:
            log.info(
                "the model runs %d %s shapes, of which %d are small and quick enough",
                len(demanded),
                self._family.name,
                sum(map(candidates.can_train_on, demanded)),
            )
        return candidates.favouring_demanded(np.ones(len(demanded)), _DEMANDED_SHARE)

    @property
    def _family(self) -> Family:
        return self.view.family

    @property
    def _hardware(self) -> Hardware:
        return self.view.hardware

    @property
    def _limit_us(self) -> float:
        """The longest that a shape may be expected to take."""
        return 1e3 * (self.options.max_latency_ms or _MAX_LATENCY_MS[self.measurer.info.kind])

    @property
    def _demanded_limit_us(self) -> float:
        """The limit for demanded and held-out shapes, which a long run for a deployment raises."""
        if not self.deployment_demand or self.options.max_latency_ms:
            return self._limit_us
        by_minutes_us = _DEMANDED_US_PER_MINUTE * (self.options.minutes or 0)
        return max(self._limit_us, min(by_minutes_us, _LONGEST_DEMANDED_US))

    @property
    def _fixed_fields(self) -> Shape:
        if self.options.dtype and "dtype" in self._family.names:
            return {"dtype": self.options.dtype}
        return {}

    def _model_demand(self) -> Demand | None:
        return demands(self.options.deployments(self._hardware)).get(self._family.name)

    def _grid_shapes(self) -> list[Shape]:
        if self.deployment_demand:
            return self._grid_shapes_beside(self.deployment_demand)
        budget = self.options.budget or (OPEN_ENDED_BUDGET if self.options.is_open_ended else 0)
        draws = min(max(grid.DRAWS, _DRAWS_PER_BUDGETED_SHAPE * budget), _MOST_DRAWS)
        shapes = self._draw(self._fixed_fields, draws)
        if isinstance(self.measurer, Team):
            for layout in self.measurer.layouts():
                shapes += grid.candidates(self._family, self._hardware, self.options.seed, layout)
        return shapes

    def _grid_shapes_beside(self, demand: Demand) -> list[Shape]:
        """Some of the grid in the demand's regimes, since the model will answer for others too."""
        regimes = {self._family.regime(shape) for shape in demand.shapes}
        dtypes = sorted({shape["dtype"] for shape in demand.shapes if "dtype" in shape})
        shapes = []
        for fixed_fields in [{"dtype": dtype} for dtype in dtypes] or [{}]:
            shapes += self._draw(fixed_fields, _DRAWS_BESIDE_DEPLOYMENT)
        return [shape for shape in shapes if self._family.regime(shape) in regimes]

    def _draw(self, fixed_fields: Shape, draws: int) -> list[Shape]:
        seed = self.options.seed
        return grid.candidates(self._family, self._hardware, seed, fixed_fields, draws=draws)

    def _other_jobs(self, grid_shapes: list[Shape], demanded: list[Job]) -> list[Job]:
        """The user's shapes or else the grid's, without those that are demanded."""
        shapes = grid_shapes
        if self.options.lists_shapes:
            shapes = importers.read_shapes(self.options.shapes, self._family, self._hardware)
        taken = self._keys(demanded)
        return self._screen([shape for shape in shapes if self._family.key(shape) not in taken])

    def _split(
        self, jobs: list[Job], demanded: list[Job], costs: Costs
    ) -> tuple[list[Job], list[Job]]:
        """Return the training jobs and the held-out ones. No shape is in both, in any variant."""
        key = self._family.problem_key
        holdout = self._holdout_jobs(costs) if self.options.holdout else []
        if self.options.lists_shapes:  # A listed shape is measured however slow, to be trained on.
            training = [job for job in jobs if not job.objection]
            never_held = {key(job.shape) for job in training}
        else:
            training = self._affordable(jobs, demanded, costs)
            if self._family.definition:  # Its user chose the ranges, and expects all of them.
                self._report_slow(sum(not job.objection for job in jobs), len(training))
            never_held = self._keys(demanded) if self.deployment_demand else set()

        holdout = [job for job in holdout if key(job.shape) not in never_held]
        held = {key(job.shape) for job in holdout}
        training = [job for job in training if key(job.shape) not in held]
        if not training:
            raise DeviceError(
                f"no {self._family.name} shape is expected within {self._limit_us / 1e3:g} ms;"
                " raise `max_latency_ms=`"
            )
        return training, holdout

    def _affordable(self, jobs: list[Job], demanded: list[Job], costs: Costs) -> list[Job]:
        limits_us = dict.fromkeys(self._keys(demanded), self._demanded_limit_us)
        usual_limit_us = self._limit_us
        return [
            job
            for job in jobs
            if costs.is_affordable(job, limits_us.get(self._family.key(job.shape), usual_limit_us))
        ]

    def _report_slow(self, runnable: int, affordable: int) -> None:
        if runnable - affordable > _SHARE_WORTH_MENTIONING * runnable:
            log.info(
                "leaving out %.0f%% of the grid, which is expected to take over %g ms a call;"
                " `max_latency_ms=` raises that",
                100 * (1 - affordable / runnable),
                self._limit_us / 1e3,
            )

    def _holdout_jobs(self, costs: Costs) -> list[Job]:
        def are_affordable(shapes: Sequence[Shape]) -> list[bool]:
            jobs = screen(self.measurer, self._family, self._hardware, shapes)
            return [costs.is_affordable(job, self._demanded_limit_us) for job in jobs]

        jobs = self._screen(self._holdout_sweeps(are_affordable))
        return [dataclasses.replace(job, role="holdout") for job in jobs]

    def _holdout_sweeps(self, allowed: Callable[[Sequence[Shape]], list[bool]]) -> list[Shape]:
        """Lines of shapes along the field that varies most at run time, more for a large budget."""
        family = self._family
        budget = self.options.budget or DEFAULT_BUDGET
        if isinstance(family, DefinedFamily):
            return grid.holdout_problems(
                family, self._hardware, allowed, self._fixed_fields, budget
            )
        sweeps = min(max(round(budget / _BUDGET_PER_SWEEP), 1), _MOST_SWEEPS)
        demand = self.deployment_demand
        if not demand:
            return grid.holdout_sweeps(family, self._hardware, allowed, self._fixed_fields, sweeps)

        # Through the shapes that are called most, so that neither probes nor seed move the sweeps.
        most_called_first = np.argsort(-demand.calls.sum(axis=0), kind="stable")
        anchors = [demand.shapes[index] for index in most_called_first]
        shapes = grid.holdout_sweeps(
            family, self._hardware, allowed, sweeps=sweeps, anchors=anchors
        )
        largest = max(shape[family.sweep] for shape in anchors)
        return [shape for shape in shapes if shape[family.sweep] <= largest]

    def _report_objections(self, jobs: Sequence[Job]) -> None:
        """Log why shapes are left out, or raise if all of them are.

        Every cause is logged for a user's list. For the grid only the common ones are, and never
        that shapes are too large, which is expected.
        """
        objections = Counter(job.objection for job in jobs if job.objection)
        commonest = objections.most_common(_MOST_CAUSES_SHOWN)
        if objections.total() == len(jobs):
            causes = "; ".join(cause for cause, _ in commonest)
            raise DeviceError(
                f"{self.measurer.label} cannot run these {self._family.name} shapes: {causes}"
            )
        if self.options.lists_shapes:
            shown = objections.most_common()
        else:
            shown = [
                (cause, count)
                for cause, count in commonest
                if count > _SHARE_WORTH_MENTIONING * len(jobs) and not cause.startswith(TOO_LARGE)
            ]
        for cause, count in shown:
            log.info("leaving out %d of %d shapes: %s", count, len(jobs), cause)

    def _screen(self, shapes: Sequence[Shape]) -> list[Job]:
        """A job for each distinct shape."""
        distinct = {self._family.key(shape): shape for shape in shapes}
        return screen(self.measurer, self._family, self._hardware, list(distinct.values()))

    def _keys(self, jobs: Sequence[Job]) -> set[ShapeKey]:
        return {self._family.key(job.shape) for job in jobs}
