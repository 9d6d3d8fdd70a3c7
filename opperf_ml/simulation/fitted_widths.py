"""How far a run's means may be off, once its deployment has been fitted to other runs."""

import math

import numpy as np

from opperf_ml.bundle.calibration import HIGH_LEVEL
from opperf_ml.simulation.fleet import Fleet, Served
from opperf_ml.simulation.sensitivity import with_front_end
from opperf_ml.simulation.serving_fit import Widths
from opperf_ml.step.correction.prior import margin
from opperf_ml.step.correction.run_fit import RunFit, error_scale
from opperf_ml.step.correction.run_prior import run_prior
from opperf_ml.step.posteriors import step_sensitivity


def run_fit_of(fleet: Fleet) -> RunFit | None:
    """The fit that sets a run's intervals. Observed steps say more, and none covers two pools."""
    step = fleet.servers.step
    return None if step.observations or fleet.prefill else step._correction.run_fit


def fitted_widths(fit: RunFit, fleet: Fleet, served: Served) -> Widths:
    """They are least for a load whose typical steps are like those of the fitted runs."""
    kinds = served.steps.kinds
    by_kind = [step_sensitivity(fleet.servers.step, kind.typical_step) for kind in kinds]
    tpot = np.average(by_kind, axis=0, weights=[kind.time_us for kind in kinds])
    log = served.requests
    of_prompts = by_kind[-1]
    ttft = with_front_end(of_prompts, fleet, log.traffic, float(log.ttft_us.mean()))
    prior = run_prior()
    return Widths(
        ttft=math.log(margin(HIGH_LEVEL, error_scale(fit, ttft, prior.ttft_noise))),
        tpot=math.log(margin(HIGH_LEVEL, error_scale(fit, tpot, prior.tpot_noise))),
    )
