"""Finding the likeliest correction, given a prior and some runs' mean latencies.

Each round simulates every run once, takes the logarithms of its latencies as linear in the
unknowns, and solves that. Two or three rounds are usually enough.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opperf_ml.core.constants import assumed
from opperf_ml.simulation.sensitivity import Responses
from opperf_ml.step.correction.run_fit import GAINS, LOWEST, UNKNOWNS, Posterior
from opperf_ml.step.correction.run_prior import RunPrior
from opperf_ml.step.posteriors import with_posterior
from opperf_ml.step.step_model import StepModel
from opperf_ml.workflows._fit_runs.results import MeasuredRun

TAILS = assumed(
    4,
    "Deployments, and single TTFTs, are off as Student's t is with these degrees of freedom.",
)

_MOST_ROUNDS = 8
_SETTLED = 0.25  # A round that would move no latency by this share of its noise is not taken.
_REWEIGHTINGS = 10
_LONGEST_MOVE = 1.5  # Of any logarithm, in one round.
_RETREAT = 3  # After a move that made things worse, one this many times shorter is tried.


class Evidence(NamedTuple):
    """The measured latencies against one simulation. Each array has a row for each latency."""

    errors: np.ndarray  # The logarithm of measured over simulated.
    sensitivities: np.ndarray
    is_ttft: np.ndarray

    def noise(self, prior: RunPrior) -> np.ndarray:
        return np.where(self.is_ttft, prior.ttft_noise, prior.tpot_noise)


def evidence_of(runs: Sequence[MeasuredRun], simulated: Sequence[Responses]) -> Evidence:
    rows = []
    for run, responses in zip(runs, simulated, strict=True):
        rows.append((run.tpot_us, responses.tpot, False))
        if run.ttft_us and run.fits_ttft:
            rows.append((run.ttft_us, responses.ttft, True))
    return Evidence(
        errors=np.log([measured_us / response.time_us for measured_us, response, _ in rows]),
        sensitivities=np.array([response.sensitivity for _, response, _ in rows]),
        is_ttft=np.array([is_ttft for _, _, is_ttft in rows]),
    )


def fit(
    step: StepModel, runs: Sequence[MeasuredRun], before: Sequence[Responses], prior: RunPrior
) -> tuple[StepModel, Sequence[Responses]]:
    """Return a fitted copy of `step`, and how it serves the runs.

    `step` has no correction, and `before` is how it serves them.
    """
    unknowns = np.zeros(UNKNOWNS)
    simulated = before
    evidence = evidence_of(runs, simulated)
    tpot_error = float(evidence.errors[~evidence.is_ttft].mean())
    # A deployment that is far off in every run is taken to be so in all its steps alike.
    wide_prior = prior._replace(common_gain=max(prior.common_gain, abs(tpot_error)))
    solution = _solve(wide_prior, evidence, unknowns)
    move = _bounded(solution.unknowns)
    for _ in range(_MOST_ROUNDS):
        if (np.abs(evidence.sensitivities @ move) < _SETTLED * evidence.noise(prior)).all():
            break
        trial = unknowns + move
        trial_step = with_posterior(step, Posterior(trial, solution.covariance))
        trial_simulated = [run.simulated_with(trial_step) for run in runs]
        trial_evidence = evidence_of(runs, trial_simulated)
        if _cost(wide_prior, trial_evidence, trial) > _cost(wide_prior, evidence, unknowns):
            move = move / _RETREAT
            continue
        unknowns = trial
        simulated = trial_simulated
        evidence = trial_evidence
        solution = _solve(wide_prior, evidence, unknowns)
        move = _bounded(solution.unknowns - unknowns)
    noise_factor = _noise_factor(prior, evidence, unknowns)
    posterior = Posterior(unknowns, noise_factor**2 * solution.covariance, noise_factor)
    return with_posterior(step, posterior), simulated


def _solve(prior: RunPrior, evidence: Evidence, simulated_at: np.ndarray) -> Posterior:
    """Solve the linear problem. A TTFT that the rest cannot explain counts for less."""
    rows = evidence.sensitivities
    errors = evidence.errors + rows @ simulated_at
    noise = evidence.noise(prior)
    prior_covariance = prior.covariance()
    spread = prior_covariance @ rows.T
    variances = noise**2
    for _ in range(_REWEIGHTINGS):
        gain = np.linalg.solve(rows @ spread + np.diag(variances), spread.T).T
        covariance = prior_covariance - gain @ spread.T
        unknowns = _above_lowest(gain @ errors, covariance)
        misses = errors - rows @ unknowns
        heavy_tailed = (TAILS * noise**2 + misses**2) / (TAILS + 1)
        variances = np.where(evidence.is_ttft, heavy_tailed, noise**2)
    return Posterior(unknowns, (covariance + covariance.T) / 2)


def _above_lowest(unknowns: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Hold any unknown that falls too low at its lowest, and let the others make up for it."""
    held: list[int] = []
    allowed = unknowns
    while (too_low := np.flatnonzero(allowed < LOWEST)).size:
        held.append(int(too_low[0]))
        pull = np.linalg.solve(covariance[np.ix_(held, held)], unknowns[held] - LOWEST[held])
        allowed = unknowns - covariance[:, held] @ pull
        allowed[held] = LOWEST[held]
    return allowed


def _bounded(move: np.ndarray) -> np.ndarray:
    return move / max(np.abs(move[GAINS]).max() / _LONGEST_MOVE, 1.0)


def _cost(prior: RunPrior, evidence: Evidence, unknowns: np.ndarray) -> float:
    """Twice the negative logarithm of the posterior's density, less a constant."""
    squares = (evidence.errors / evidence.noise(prior)) ** 2
    heavy_tailed = (TAILS + 1) * np.log1p(squares / TAILS)
    misfit = np.where(evidence.is_ttft, heavy_tailed, squares).sum()
    return float(misfit + unknowns @ np.linalg.solve(prior.covariance(), unknowns))


def _noise_factor(prior: RunPrior, evidence: Evidence, unknowns: np.ndarray) -> float:
    """A deployment that was far from its prediction is also the less sure to follow its fit."""
    return float(
        np.sqrt((TAILS + _cost(prior, evidence, unknowns)) / (TAILS + len(evidence.errors)))
    )
