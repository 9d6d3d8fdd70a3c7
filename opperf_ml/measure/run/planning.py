"""What a run could measure on its devices, and what that would cost."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from opperf_ml.core.errors import DeviceError
from opperf_ml.data import formats
from opperf_ml.llm import model_shapes
from opperf_ml.measure import grid
from opperf_ml.measure.run.dispatch import Control
from opperf_ml.measure.run.jobs import TOO_LARGE, Costs, Job, Method, screen
from opperf_ml.measure.run.ledger import Ledger
from opperf_ml.measure.run.options import DEFAULT_BUDGET, OPEN_ENDED_BUDGET, Options
from opperf_ml.measure.run.probing import probe
from opperf_ml.measure.run.team import Team
from opperf_ml.measure.run.worker import Station
from opperf_ml.ops import Shape

log = logging.getLogger(__name__)

_MAX_LATENCY_MS = {"npu": 1000.0, "cuda": 1000.0, "cpu": 10.0}
_MOST_DRAWS = 200_000
_MODEL_SHARE = 0.6  # Of all importance, for the shapes of a model.


@dataclass(frozen=True)
class Plan:
    candidates: list[Job]
    importance: list[float] | None
    holdout: list[Job]
    costs: Costs
    control: Control | None


@dataclass(frozen=True)
class Planner:
    station: Station
    ledger: Ledger
    method: Method
    options: Options
    stores: bool = True

    def plan(self) -> Plan:
        family, hardware, options = self.ledger.family, self.ledger.hardware, self.options
        fixed = {"dtype": options.dtype} if options.dtype and "dtype" in family.names else {}
        limit_us = 1e3 * (options.max_latency_ms or _MAX_LATENCY_MS[self.station.info.kind])
        open_ended = options.minutes or options.target_error
        draws = max(grid.DRAWS, 4 * (options.budget or (OPEN_ENDED_BUDGET if open_ended else 0)))
        shapes = grid.candidates(family, hardware, options.seed, fixed, draws=min(draws, _MOST_DRAWS))
        for layout in self.station.layouts() if isinstance(self.station, Team) else ():
            shapes += grid.candidates(family, hardware, options.seed, {**fixed, **layout})
        favoured = self._model_shapes()
        offered = formats.read_shapes(options.shapes, family, hardware) if options.by_name else shapes
        jobs = self._screen([*favoured, *offered])
        self._account_for_limits(jobs, by_name=options.by_name)
        to_probe = self._screen(shapes) + jobs if options.by_name else jobs
        costs, control = probe(self.station, self.ledger, self.method, to_probe, options.timeout_s, self.stores)

        def allowed(shapes: Sequence[Shape]) -> list[bool]:
            return [costs.affordable(job, limit_us) for job in screen(self.station, family, hardware, shapes)]

        sweeps = min(max(round((options.budget or DEFAULT_BUDGET) / 75), 1), 4)
        held = grid.holdout_sweeps(family, hardware, allowed, fixed, sweeps) if options.holdout else []
        held_keys = {family.key(shape) for shape in held}
        if options.by_name:  # What was asked for by name is measured however slow, and is never held out.
            candidates = [job for job in jobs if not job.objection]
            held_keys -= {family.key(job.shape) for job in candidates}
        else:
            candidates = [j for j in jobs if costs.affordable(j, limit_us) and family.key(j.shape) not in held_keys]
        if not candidates:
            raise DeviceError(
                f"no {family.name} shape is expected within {limit_us / 1e3:g} ms; raise `max_latency_ms=`"
            )
        holdout = [
            dataclasses.replace(j, role="holdout") for j in self._screen(held) if family.key(j.shape) in held_keys
        ]
        return Plan(candidates, self._importance(candidates, favoured), holdout, costs, control)

    def _screen(self, shapes: Sequence[Shape]) -> list[Job]:
        distinct = {self.ledger.family.key(shape): shape for shape in shapes}
        return screen(self.station, self.ledger.family, self.ledger.hardware, list(distinct.values()))

    def _model_shapes(self) -> list[Shape]:
        if not self.options.model:
            return []
        hardware, op = self.ledger.hardware, self.ledger.family.name
        runs = [model_shapes(self.options.model, tp, hardware, self.options.dtype) for tp in self.options.tp]
        return [shape for run in runs for own_op, shape in run if own_op == op]

    def _importance(self, candidates: Sequence[Job], favoured: Sequence[Shape]) -> list[float] | None:
        family = self.ledger.family
        keys = {family.key(shape) for shape in favoured}
        marks = [family.key(job.shape) in keys for job in candidates]
        if self.options.model:
            log.info("the model runs %d %s shapes, of which %d fit the device", len(keys), family.name, sum(marks))
        if not any(marks):
            return None
        weight = max(_MODEL_SHARE / (1 - _MODEL_SHARE) * (len(marks) - sum(marks)) / sum(marks), 3.0)
        return [weight if mark else 1.0 for mark in marks]

    def _account_for_limits(self, jobs: Sequence[Job], by_name: bool) -> None:
        objections = Counter(job.objection for job in jobs if job.objection)
        if objections.total() == len(jobs):
            causes = "; ".join(cause for cause, _ in objections.most_common(3))
            raise DeviceError(f"{self.station.label} cannot run these {self.ledger.family.name} shapes: {causes}")
        for cause, count in objections.most_common(None if by_name else 3):
            if by_name or (count > 0.1 * len(jobs) and not cause.startswith(TOO_LARGE)):
                log.info("leaving out %d of %d shapes: %s", count, len(jobs), cause)
