"""How far a run's figures may be off: the same run with faster steps, and with slower ones."""

import numpy as np

from opperf_ml.bundle.calibration import HIGH_LEVEL, LOW_LEVEL
from opperf_ml.simulation.fleet import Fleet, Served
from opperf_ml.simulation.metrics import Figures, StepKind
from opperf_ml.step.breakdown import OBSERVED, UNMEASURED_SOURCES
from opperf_ml.step.step_model import StepModel


def fast_and_slow(fleet: Fleet, served: Served, warmup_requests: int) -> tuple[Figures, Figures]:
    """Under a target, faster steps can make a figure worse. So each end takes any run's extreme."""
    runs = [served.requests.figures(warmup_requests)]
    for level in (LOW_LEVEL, HIGH_LEVEL):
        slowdown = _slowdown_at_quantile(fleet, served, level)
        runs.append(_figures_with(slowdown, fleet, served, warmup_requests))
    best = {}
    worst = {}
    for name in vars(runs[0]):
        values = [getattr(figures, name) for figures in runs]
        more_is_better = name.endswith("_per_s")
        best[name] = max(values) if more_is_better else min(values)
        worst[name] = min(values) if more_is_better else max(values)
    return Figures(**best), Figures(**worst)


def unmeasured_share(fleet: Fleet, served: Served) -> float:
    """The share of the time that rests on no measurement, going by the run's typical steps."""
    total_us = 0.0
    unmeasured_us = 0.0
    for step, kind in _kinds_of_step(fleet, served):
        for part in step.breakdown(kind.typical_step):
            if part.source == OBSERVED:  # A correction of the whole step, and no operator.
                continue
            total_us += kind.time_us * part.share
            if part.source in UNMEASURED_SOURCES:
                unmeasured_us += kind.time_us * part.share
    return unmeasured_us / (total_us or 1)


def _kinds_of_step(fleet: Fleet, served: Served) -> list[tuple[StepModel, StepKind]]:
    kinds = [(fleet.servers.step, kind) for kind in served.steps.kinds]
    if fleet.prefill and served.prefill_steps:
        kinds += [(fleet.prefill.step, kind) for kind in served.prefill_steps.kinds]
    return kinds


def _slowdown_at_quantile(fleet: Fleet, served: Served, level: float) -> float:
    """How many times longer the run's typical steps are at this quantile."""
    kinds = _kinds_of_step(fleet, served)
    if not kinds:
        return 1.0
    factors = [
        step.predict(kind.typical_step, quantile=level) / step.predict(kind.typical_step)
        for step, kind in kinds
    ]
    return float(np.average(factors, weights=[kind.time_us for _, kind in kinds]))


def _figures_with(slowdown: float, fleet: Fleet, served: Served, warmup_requests: int) -> Figures:
    traffic = served.requests.traffic
    takes_the_same_steps = traffic.concurrency and not fleet.servers.goes_by_time
    if takes_the_same_steps:
        return served.requests.figures(warmup_requests, slowdown)
    return fleet.serve(traffic, slowdown).requests.figures(warmup_requests)
