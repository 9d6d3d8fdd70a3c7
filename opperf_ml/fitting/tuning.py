"""Optuna's search over the trees' settings and the trend's share, on cross-validated error.

The trees are the largest part of a query's time, so the same error then decides how few will do.
"""

import logging
from typing import NamedTuple

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, FloatDistribution

from opperf_ml.core.constants import assumed, fitted
from opperf_ml.fitting import trees
from opperf_ml.fitting.folds import CrossValidation
from opperf_ml.query.scores import errors_pct

log = logging.getLogger(__name__)

TREND_SHARE = fitted(
    0.7,
    "The share of the trend's correction that is kept unless tuning finds a clearly better one, "
    "chosen while the method was developed on the public tables.",
)
_WINNING_MARGIN = assumed(
    2,
    "On few rows the best of several trials is mostly luck, so a trial must beat the defaults by "
    "two standard errors.",
)
_FEWER_TREES = assumed(
    (128, 64), "The counts of trees to try in turn. Below these, a query gets little quicker."
)
_NEGLIGIBLE_RISE = assumed(
    0.01,
    "Fewer trees are kept if they raise the cross-validated error by at most this share of it.",
)
DEFAULTS = {"trend_share": TREND_SHARE, **trees.DEFAULTS}
_SEARCH_SPACE: dict[str, BaseDistribution] = {
    "trend_share": FloatDistribution(0.2, 1.0),
    "eta": FloatDistribution(0.01, 0.15, log=True),
    "subsample": FloatDistribution(0.5, 0.95),
    "colsample_bynode": FloatDistribution(0.15, 0.7, log=True),
    "min_child_weight": FloatDistribution(0.3, 4.0, log=True),
    "reg_lambda": FloatDistribution(1.0, 10.0, log=True),
    "huber_slope": FloatDistribution(0.02, 0.15, log=True),
}
_RANDOM_TRIALS = 4


class Trial(NamedTuple):
    """One choice of settings, and its cross-validated error."""

    settings: dict[str, float]
    mape_pct: float


class Tuning(NamedTuple):
    chosen: Trial
    predicted_us: np.ndarray  # Each row's out-of-fold prediction under the chosen settings.
    trials: list[Trial]


class _Outcome(NamedTuple):
    trial: Trial
    predicted_us: np.ndarray
    errors_pct: np.ndarray


def tune(validation: CrossValidation, trials: int) -> Tuning:
    """Try the defaults and then other settings. Keep the defaults unless one is clearly better."""
    trials = max(trials, 1)
    study = _study_from_defaults(validation.seed)
    defaults = best = _run_trial(study, validation, 1, trials)
    history = [defaults.trial]
    for number in range(2, trials + 1):
        outcome = _run_trial(study, validation, number, trials)
        history.append(outcome.trial)
        if outcome.trial.mape_pct < best.trial.mape_pct and _clearly_beats(outcome, defaults):
            best = outcome
    chosen = _with_fewest_trees(validation, best)
    return Tuning(chosen.trial, chosen.predicted_us, history)


def _with_fewest_trees(validation: CrossValidation, best: _Outcome) -> _Outcome:
    """Go on to fewer trees for as long as that costs next to nothing."""
    settings = best.trial.settings
    kept = best._replace(trial=Trial(trees.with_count(settings, trees.TREES), best.trial.mape_pct))
    for count in _FEWER_TREES:
        fewer = _outcome(validation, trees.with_count(settings, count))
        log.info("  with %d trees: %.2f%%", count, fewer.trial.mape_pct)
        if fewer.trial.mape_pct > (1 + _NEGLIGIBLE_RISE) * best.trial.mape_pct:
            break
        kept = fewer
    return kept


def _study_from_defaults(seed: int) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
    study = optuna.create_study(sampler=sampler)
    study.enqueue_trial(DEFAULTS)
    return study


def _run_trial(
    study: optuna.Study, validation: CrossValidation, number: int, trials: int
) -> _Outcome:
    asked = study.ask(_SEARCH_SPACE)
    outcome = _outcome(validation, asked.params)
    study.tell(asked, outcome.trial.mape_pct)
    log.info("  trial %d of %d: %.2f%%", number, trials, outcome.trial.mape_pct)
    return outcome


def _outcome(validation: CrossValidation, settings: dict[str, float]) -> _Outcome:
    predicted_us = validation.predict_us(settings)
    errors = errors_pct(predicted_us, validation.rows.latency_us)
    return _Outcome(Trial(settings, float(errors.mean())), predicted_us, errors)


def _clearly_beats(outcome: _Outcome, defaults: _Outcome) -> bool:
    gains = defaults.errors_pct - outcome.errors_pct
    return bool(gains.mean() > _WINNING_MARGIN * gains.std() / np.sqrt(len(gains)))
