"""How the leader's latencies rise with the rate."""

import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from opperf_ml.simulation.intervals import slowdowns_at_the_ends
from opperf_ml.workflows._plan.fleet import Answer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

_SHARES_OF_THE_RATE = (0.2, 0.45, 0.7, 0.85, 1.0, 1.1, 1.25, 1.5)


def save_figure(figure: "Figure | None", path: Path) -> None:
    from opperf_ml.plots.figures import save

    if figure:
        save(figure, path)
    else:
        log.warning("warning: there is no fleet with a rate to plot, so %s is not written", path)


def latency_figure(answer: Answer) -> "Figure | None":
    """There is none without a leader, nor for requests that all come at once."""
    from opperf_ml.plots.rates import Curve, rate_figure

    leader = answer.leader
    if not (leader and leader.trial.rate):
        return None
    log.info("simulating the leader at other rates")
    trial = leader.trial
    targets = answer.question.demand.targets
    runs = (trial.fleet.serve(leader.traffic.hastened(share)) for share in _SHARES_OF_THE_RATE)
    ttft_us, tpot_us = np.transpose([targets.latencies(served.requests) for served in runs])
    curves = [
        Curve(f"{targets.name} TTFT", ttft_us, _if_given(targets.ttft_us)),
        Curve(f"{targets.name} TPOT", tpot_us, _if_given(targets.tpot_us)),
    ]
    return rate_figure(
        rates=trial.rate * np.array(_SHARES_OF_THE_RATE),
        curves=[curve for curve in curves if curve.times_us.any()],
        planned_rate=trial.rate,
        slowdowns=slowdowns_at_the_ends(trial.fleet, trial.served),
        title=f"{leader.candidate.devices} x {leader.candidate.hardware}, {trial.choice}",
    )


def _if_given(target_us: float) -> float | None:
    return target_us if math.isfinite(target_us) else None
