"""How far a run's figures may be off.

A *width* is the distance from a figure to one end of its 90% interval, as a logarithm. Widths from
independent causes add as the sides of a right triangle do.

The run is served again with every time shorter, and again with every time longer, by the width of
TPOT. That gives TPOT and throughput, and shows an open loop that tips into overload. TTFT has
causes of error that TPOT lacks, so its ends are then moved further out.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opperf_ml.bundle.calibration import HIGH_LEVEL, LOW_LEVEL
from opperf_ml.core.constants import assumed
from opperf_ml.simulation.fitted_widths import fitted_widths, run_fit_of
from opperf_ml.simulation.fleet import Fleet, Served
from opperf_ml.simulation.metrics import Figures, StepKind
from opperf_ml.simulation.serving_fit import Widths, serving_fit
from opperf_ml.step.breakdown import OBSERVED, UNMEASURED_SOURCES
from opperf_ml.step.correction.prior import margin
from opperf_ml.step.correction.run_fit import RunFit
from opperf_ml.step.step_model import StepModel

_UNMEASURED_WIDTH = assumed(
    0.1, "Steps that rest on no measurement on their chip add this width, in proportion."
)
_UNSEEN_WIDTH = assumed(
    0.2, "A generation of chips, or a kind of fleet, with no published run adds this width."
)
_LEFT_AFTER_OBSERVING = assumed(
    Widths(ttft=0.5, tpot=0.25),
    "Observed steps say nothing of the front end or the queues, so these shares of a width stay.",
)
_TTFT_FIGURES = ("mean_ttft_us", "median_ttft_us", "p99_ttft_us")


class _End(NamedTuple):
    """One end of the interval."""

    sign: int  # -1 at the fast end, and 1 at the slow end.
    widths: Widths

    @property
    def slowdown(self) -> float:
        return math.exp(self.sign * self.widths.tpot)


def fast_and_slow(
    fleet: Fleet, served: Served, warmup_requests: int, unmeasured: float
) -> tuple[Figures, Figures]:
    """Under a target, faster steps can make a figure worse. So each end takes any run's extreme."""
    predicted = served.requests.figures(warmup_requests)
    runs = [predicted]
    for end in _ends(fleet, served, unmeasured):
        rerun = _figures_with(end.slowdown, fleet, served, warmup_requests)
        runs += [rerun, _with_ttft_moved_out(rerun, predicted, end)]
    best = {}
    worst = {}
    for name in vars(predicted):
        values = [getattr(figures, name) for figures in runs]
        more_is_better = name.endswith("_per_s")
        best[name] = max(values) if more_is_better else min(values)
        worst[name] = min(values) if more_is_better else max(values)
    return Figures(**best), Figures(**worst)


def slowdowns_at_the_ends(fleet: Fleet, served: Served) -> tuple[float, float]:
    """What `Fleet.serve` multiplies every time by, at the fast end and at the slow end."""
    fast, slow = _ends(fleet, served, unmeasured_share(fleet, served))
    return fast.slowdown, slow.slowdown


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


def steps_width(fleet: Fleet, served: Served, unmeasured: float) -> float:
    """The width that the steps give, before any is added for whole runs. The fit starts here."""
    high_width = math.log(_slowdown_at_quantile(fleet, served, HIGH_LEVEL))
    return math.hypot(high_width, _UNMEASURED_WIDTH * unmeasured)


def _ends(fleet: Fleet, served: Served, unmeasured: float) -> tuple[_End, _End]:
    fit = run_fit_of(fleet)
    if fit and served.steps.kinds:
        widths = _widths_after(fit, fleet, served, unmeasured)
        return _End(-1, widths), _End(1, widths)
    low = math.log(_slowdown_at_quantile(fleet, served, LOW_LEVEL))
    high = math.log(_slowdown_at_quantile(fleet, served, HIGH_LEVEL))
    doubt = _doubt_left(fleet.servers.step, (high - low) / 2)
    unmeasured_width = doubt * _UNMEASURED_WIDTH * unmeasured
    whole_runs = _widths_of_whole_runs(fleet)
    ttft_width = max(doubt, _LEFT_AFTER_OBSERVING.ttft) * whole_runs.ttft
    tpot_width = max(doubt, _LEFT_AFTER_OBSERVING.tpot) * whole_runs.tpot

    def end(sign: int, step_width: float) -> _End:
        ttft = math.hypot(step_width, unmeasured_width, ttft_width)
        tpot = math.hypot(step_width, unmeasured_width, tpot_width)
        return _End(sign, Widths(ttft, tpot))

    return end(-1, low), end(1, high)


def _widths_after(fit: RunFit, fleet: Fleet, served: Served, unmeasured: float) -> Widths:
    """A fit to runs has widths of its own. Carried from another split, it leaves more in doubt."""
    fitted = fitted_widths(fit, fleet, served)
    doubt = math.sqrt(1 - fit.carried_share**2)
    unmeasured_width = doubt * _UNMEASURED_WIDTH * unmeasured
    whole_runs = _widths_of_whole_runs(fleet)
    ttft_width = max(doubt, _LEFT_AFTER_OBSERVING.ttft) * whole_runs.ttft
    tpot_width = max(doubt, _LEFT_AFTER_OBSERVING.tpot) * whole_runs.tpot
    return Widths(
        ttft=math.hypot(fitted.ttft, unmeasured_width, ttft_width),
        tpot=math.hypot(fitted.tpot, unmeasured_width, tpot_width),
    )


def _doubt_left(step: StepModel, step_width: float) -> float:
    """The share of its steps' first width that is left after what it has learned."""
    return min(step_width / math.log(margin(HIGH_LEVEL, step._prior_scale)), 1.0)


def _widths_of_whole_runs(fleet: Fleet) -> Widths:
    """What published runs were off by, beyond the width of their steps."""
    fit = serving_fit()
    hardware = fleet.servers.step._deployment.hardware
    is_published = hardware.generation in fit.generations and hardware.vendor in fit.one_pool
    like_runs = [fit.one_pool[hardware.vendor]] if is_published else list(fit.one_pool.values())
    if fleet.prefill:
        like_runs.append(fit.two_pools)
    unseen_widths = [_UNSEEN_WIDTH for is_seen in (is_published, _is_usual(fleet)) if not is_seen]
    return Widths(
        ttft=math.hypot(max(widths.ttft for widths in like_runs), *unseen_widths),
        tpot=math.hypot(max(widths.tpot for widths in like_runs), *unseen_widths),
    )


def _is_usual(fleet: Fleet) -> bool:
    """No published run has a pipeline or context parallelism, nor two pools under vLLM."""
    steps = [servers.step for servers in (fleet.servers, fleet.prefill) if servers]
    if any(max(step.pp, step.dcp, step.pcp) > 1 for step in steps):
        return False
    return not fleet.prefill or fleet.servers.step.engine in serving_fit().two_pool_engines


def _with_ttft_moved_out(rerun: Figures, predicted: Figures, end: _End) -> Figures:
    """The rerun has moved TTFT already: by TPOT's width, or further if a queue has grown."""
    moved = {}
    for name in _TTFT_FIGURES:
        predicted_us = getattr(predicted, name)
        if predicted_us and getattr(rerun, name):
            rerun_width = math.log(getattr(rerun, name) / predicted_us)
            queue_variance = max(rerun_width**2 - end.widths.tpot**2, 0.0)
            width = math.sqrt(end.widths.ttft**2 + queue_variance)
            moved[name] = predicted_us * math.exp(end.sign * width)
    return replace(rerun, **moved)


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
    takes_the_same_steps = traffic.concurrency and not fleet.goes_by_time
    if takes_the_same_steps:
        return served.requests.figures(warmup_requests, slowdown)
    return fleet.serve(traffic, slowdown).requests.figures(warmup_requests)
