"""Optuna's search over the trees' settings and the trend's share, on cross-validated error."""

import logging
from typing import NamedTuple

import numpy as np
import optuna

from opperf_ml.fitting import trees
from opperf_ml.fitting.folds import CrossValidation

log = logging.getLogger(__name__)

DEFAULTS = {"trend_share": 0.7, **trees.DEFAULTS}
_SPACE = {  # name: (least, most, searched on a log scale)
    "trend_share": (0.2, 1.0, False),
    "eta": (0.01, 0.15, True),
    "subsample": (0.5, 0.95, False),
    "colsample_bynode": (0.15, 0.7, True),
    "min_child_weight": (0.3, 4.0, True),
    "reg_lambda": (1.0, 10.0, True),
    "huber_slope": (0.02, 0.15, True),
}
_RANDOM_TRIALS = 4


class Trial(NamedTuple):
    settings: dict[str, float]
    mape_pct: float


def tune(
    validation: CrossValidation, latency_us: np.ndarray, trials: int, seed: int
) -> tuple[Trial, np.ndarray, list[Trial]]:
    """The chosen trial, its out-of-fold predictions, and all trials. The first trial is the defaults."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
    )
    study.enqueue_trial(DEFAULTS)
    history: list[Trial] = []
    for number in range(max(trials, 1)):
        asked = study.ask()
        settings = {
            name: asked.suggest_float(name, low, high, log=scale)
            for name, (low, high, scale) in _SPACE.items()
        }
        predicted_us = validation.predict_us(settings)
        errors = 100 * np.abs(predicted_us / latency_us - 1)
        trial = Trial(settings, float(errors.mean()))
        study.tell(asked, trial.mape_pct)
        history.append(trial)
        log.info("  trial %d of %d: %.2f%%", number + 1, max(trials, 1), trial.mape_pct)
        if not number:
            default_errors, chosen = errors, (trial, predicted_us)
        elif trial.mape_pct < chosen[0].mape_pct and _clearly_better(errors, default_errors):
            chosen = (trial, predicted_us)
    return *chosen, history


def _clearly_better(errors: np.ndarray, default_errors: np.ndarray) -> bool:
    """On few rows the best of several trials is mostly luck, so a trial must win by two standard errors."""
    gains = default_errors - errors
    return bool(gains.mean() > 2 * gains.std() / np.sqrt(len(gains)))
