"""Between a step model's correction and a posterior over the unknowns of a fit to runs."""

import copy
from dataclasses import replace

import numpy as np

from opperf_ml.core.constants import assumed
from opperf_ml.step.batch import Batch
from opperf_ml.step.correction.apply import FIGURES
from opperf_ml.step.correction.kalman import Correction
from opperf_ml.step.correction.run_fit import (
    FRONT_END_GAIN,
    FRONT_END_US,
    GAINS,
    IS_TIME,
    UNKNOWNS,
    Posterior,
    RunFit,
    error_scale,
)
from opperf_ml.step.step_model import StepModel

_STEP_NOISE = assumed(0.05, "Single steps stray this far from what a run's means say of them.")


def with_correction(step: StepModel, correction: Correction) -> StepModel:
    corrected = copy.copy(step)
    corrected._correction = correction
    return corrected


def with_posterior(step: StepModel, posterior: Posterior) -> StepModel:
    """A copy of `step` that is corrected by the posterior, in place of anything it had learned."""
    figures = posterior.unknowns.copy()
    figures[GAINS] = np.exp(figures[GAINS])
    correction = Correction(state=figures[:FIGURES])
    corrected = with_correction(step, correction)
    decodes = [(1 + step.speculative_tokens, 1000)] * 16
    step_scales = tuple(
        error_scale(posterior, step_sensitivity(corrected, typical_batch), _STEP_NOISE)
        for typical_batch in (decodes, [*decodes, (1024, 0)])
    )
    run_fit = RunFit(
        front_end_us=float(figures[FRONT_END_US]),
        front_end_gain=1 + float(figures[FRONT_END_GAIN]),
        covariance=posterior.covariance,
        noise_factor=posterior.noise_factor,
        carried_share=posterior.carried_share,
        step_scales=step_scales,
    )
    return with_correction(step, replace(correction, run_fit=run_fit))


def posterior_of(correction: Correction, prior_covariance: np.ndarray) -> Posterior:
    """What a correction has learned, from runs or steps. The prior stands for what it has not."""
    state = correction.state
    unknowns = np.zeros(UNKNOWNS)
    unknowns[:FIGURES] = state
    unknowns[GAINS] = np.log(state[GAINS])
    posterior = Posterior(unknowns, prior_covariance)
    if fit := correction.run_fit:
        unknowns[FRONT_END_US] = fit.front_end_us
        unknowns[FRONT_END_GAIN] = fit.front_end_gain - 1
        posterior = Posterior(unknowns, fit.covariance, fit.noise_factor, fit.carried_share)
    if correction.covariance is None:
        return posterior
    # Observed steps say more of the figures than runs do, and nothing of the front end.
    units = np.where(IS_TIME[:FIGURES], 1.0, state)
    covariance = np.zeros((UNKNOWNS, UNKNOWNS))
    covariance[:FIGURES, :FIGURES] = correction.covariance / np.outer(units, units)
    covariance[FIGURES:, FIGURES:] = posterior.covariance[FIGURES:, FIGURES:]
    return posterior._replace(covariance=covariance)


def step_sensitivity(step: StepModel, batch: Batch) -> np.ndarray:
    """The derivatives of the logarithm of a step's time, by the unknowns."""
    sensitivity = np.zeros(UNKNOWNS)
    if priced := step._pricer.time_and_parts(step._correction, batch):
        _, times = priced
        sensitivity[:FIGURES] = step._correction.sensitivity(times)
    return sensitivity
