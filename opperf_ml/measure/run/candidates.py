"""What a run could measure on its devices, and what that would cost."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from opperf_ml import importers as formats
from opperf_ml.core.errors import DeviceError
from opperf_ml.llm.typical_shapes import Demand, demands
from opperf_ml.measure.run.drift import Control
from opperf_ml.measure.run.jobs import TOO_LARGE, Costs, Job, Method, screen
from opperf_ml.measure.run.ledger import Ledger
from opperf_ml.measure.run.options import DEFAULT_BUDGET, OPEN_ENDED_BUDGET, Options
from opperf_ml.measure.run.probes import probe
from opperf_ml.measure.run.team import Team
from opperf_ml.measure.run.worker import Station
from opperf_ml.ops import Family, Shape
from opperf_ml.sampling import grid

log = logging.getLogger(__name__)

_MAX_LATENCY_MS = {"npu": 1000.0, "cuda": 1000.0, "cpu": 10.0}
_MOST_DRAWS = 200_000
_DRAWS_BESIDE = 1000
_OWN_US_A_MINUTE = 60_000  # A shape of a deployment's may take a thousandth of the run.
_MODEL_SHARE = 0.6  # Of all importance, for the shapes of a model.


@dataclass(frozen=True)
class Plan:
    candidates: list[Job]
    importance: list[float] | None
    holdout: list[Job]
    costs: Costs
    control: Control | None
    demanded: list[Job]  # The model's own shapes, in the order of their `Demand`.

    def favouring(self, family: Family, weights: np.ndarray, share: float) -> "Plan":
        """The demanded shapes get `share` of all importance, by their weights. Each matters more than a grid shape."""
        by_key = {
            family.key(job.shape): weight
            for job, weight in zip(self.demanded, weights, strict=True)
        }
        own = np.array([by_key.get(family.key(job.shape), np.nan) for job in self.candidates])
        if not (marked := ~np.isnan(own)).any():
            return self
        even = max(share / (1 - share) * (~marked).sum() / marked.sum(), 3.0)
        relative = 0.2 + 0.8 * np.sqrt(own[marked]) / max(np.sqrt(own[marked]).mean(), 1e-30)
        importance = np.ones(len(own))
        importance[marked] = even * relative
        return dataclasses.replace(self, importance=importance.tolist())


@dataclass(frozen=True)
class Planner:
    station: Station
    ledger: Ledger
    method: Method
    options: Options
    only: Demand | None = None  # Keep to its regimes, and hold out sweeps of its own shapes.
    stores: bool = True

    def plan(self) -> Plan:
        family, hardware, options = self.ledger.family, self.ledger.hardware, self.options
        demand = self.only or demands(options.deployments(hardware)).get(family.name)
        shapes, demanded = self._grid(), self._screen(demand.shapes) if demand else []
        offered = (
            formats.read_shapes(options.shapes, family, hardware) if options.by_name else shapes
        )
        own = {family.key(job.shape) for job in demanded}
        jobs = demanded + self._screen([shape for shape in offered if family.key(shape) not in own])
        self._account_for_limits(demanded if self.only else jobs, by_name=options.by_name)
        to_probe = self._screen(shapes) + jobs if options.by_name else jobs
        costs, control = probe(
            self.station, self.ledger, self.method, to_probe, options.timeout_s, self.stores
        )
        limit_us = 1e3 * (options.max_latency_ms or _MAX_LATENCY_MS[self.station.info.kind])
        own_limit_us = limit_us
        if self.only and not options.max_latency_ms:
            own_limit_us = max(limit_us, min(_OWN_US_A_MINUTE * (options.minutes or 0), 1e6))

        def allowed(shapes: Sequence[Shape]) -> list[bool]:
            return [
                costs.affordable(job, own_limit_us)
                for job in screen(self.station, family, hardware, shapes)
            ]

        held = self._held_out(allowed) if options.holdout else []
        held_keys = {family.key(shape) for shape in held} - (own if self.only else set())
        if (
            options.by_name
        ):  # What was asked for by name is measured however slow, and is never held out.
            candidates = [job for job in jobs if not job.objection]
            held_keys -= {family.key(job.shape) for job in candidates}
        else:
            limits_us = (own_limit_us if family.key(job.shape) in own else limit_us for job in jobs)
            candidates = list(compress(jobs, map(costs.affordable, jobs, limits_us)))
            candidates = [job for job in candidates if family.key(job.shape) not in held_keys]
        if not candidates:
            raise DeviceError(
                f"no {family.name} shape is expected within {limit_us / 1e3:g} ms; raise `max_latency_ms=`"
            )
        holdout = [
            dataclasses.replace(j, role="holdout")
            for j in self._screen(held)
            if family.key(j.shape) in held_keys
        ]
        if options.model:
            fitting = sum(family.key(job.shape) in own for job in candidates)
            log.info(
                "the model runs %d %s shapes, of which %d are small and quick enough",
                len(own),
                family.name,
                fitting,
            )
        plan = Plan(candidates, None, holdout, costs, control, demanded)
        return plan.favouring(family, np.ones(len(demanded)), _MODEL_SHARE)

    def _fixed(self) -> dict[str, Any]:
        return (
            {"dtype": self.options.dtype}
            if self.options.dtype and "dtype" in self.ledger.family.names
            else {}
        )

    def _grid(self) -> list[Shape]:
        family, hardware, options = self.ledger.family, self.ledger.hardware, self.options
        if (
            self.only
        ):  # Some of the grid too, because the model that is trained will answer for other shapes.
            regimes = {family.regime(shape) for shape in self.only.shapes}
            dtypes = sorted({shape["dtype"] for shape in self.only.shapes if "dtype" in shape})
            settings = [{"dtype": each} for each in dtypes] or [{}]
            drawn = (
                grid.candidates(family, hardware, options.seed, each, draws=_DRAWS_BESIDE)
                for each in settings
            )
            return [
                shape for shapes in drawn for shape in shapes if family.regime(shape) in regimes
            ]
        open_ended = options.minutes or options.target_error
        draws = max(grid.DRAWS, 4 * (options.budget or (OPEN_ENDED_BUDGET if open_ended else 0)))
        shapes = grid.candidates(
            family, hardware, options.seed, self._fixed(), draws=min(draws, _MOST_DRAWS)
        )
        for layout in self.station.layouts() if isinstance(self.station, Team) else ():
            shapes += grid.candidates(family, hardware, options.seed, layout)
        return shapes

    def _held_out(self, allowed: Callable[[Sequence[Shape]], Sequence[bool]]) -> list[Shape]:
        family, hardware = self.ledger.family, self.ledger.hardware
        sweeps = min(max(round((self.options.budget or DEFAULT_BUDGET) / 75), 1), 4)
        if not self.only:
            return grid.holdout_sweeps(family, hardware, allowed, self._fixed(), sweeps)
        # The shapes that are called most, so that neither the probes nor a seed moves the sweeps.
        anchors = [
            self.only.shapes[place]
            for place in np.argsort(-self.only.calls.sum(axis=0), kind="stable")
        ]
        most = max(shape[family.sweep] for shape in anchors)
        swept = grid.holdout_sweeps(family, hardware, allowed, sweeps=sweeps, anchors=anchors)
        return [shape for shape in swept if shape[family.sweep] <= most]

    def _screen(self, shapes: Sequence[Shape]) -> list[Job]:
        distinct = {self.ledger.family.key(shape): shape for shape in shapes}
        return screen(
            self.station, self.ledger.family, self.ledger.hardware, list(distinct.values())
        )

    def _account_for_limits(self, jobs: Sequence[Job], by_name: bool) -> None:
        objections = Counter(job.objection for job in jobs if job.objection)
        if objections.total() == len(jobs):
            causes = "; ".join(cause for cause, _ in objections.most_common(3))
            raise DeviceError(
                f"{self.station.label} cannot run these {self.ledger.family.name} shapes: {causes}"
            )
        for cause, count in objections.most_common(None if by_name else 3):
            if by_name or (count > 0.1 * len(jobs) and not cause.startswith(TOO_LARGE)):
                log.info("leaving out %d of %d shapes: %s", count, len(jobs), cause)
