"""Measurements to a model bundle."""

import dataclasses
import logging
from dataclasses import dataclass
from datetime import datetime, timezone

import numpy as np
from threadpoolctl import threadpool_limits

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.roofline import Roofline
from opperf_ml.bundle.timing import Timing
from opperf_ml.core.errors import DataError
from opperf_ml.data.rows import Rows
from opperf_ml.features import describe
from opperf_ml.fitting.assemble import assemble
from opperf_ml.fitting.baselines import interpolate_us
from opperf_ml.fitting.folds import FOLDS, CrossValidation
from opperf_ml.fitting.smooth import Start
from opperf_ml.fitting.transfer import Judged, base_models, judge
from opperf_ml.fitting.tuning import Trial, tune
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family
from opperf_ml.query.scores import Scores, load_alone, score
from opperf_ml.version import __version__

log = logging.getLogger(__name__)

LEAST_ROWS, MOST_ROWS = 10, 200_000
DEFAULT_TRIALS = 8


@dataclass(frozen=True)
class Training:
    bundle: Bundle
    rows: Rows
    scores: Scores  # On the held-out rows if there were any, else `validation`.
    validation: Scores
    chosen: Trial
    trials: list[Trial]


def train(
    family: Family,
    hardware: Hardware,
    rows: Rows,
    *,
    holdout: Rows | None = None,
    base: Bundle | None = None,
    seed: int = 0,
    trials: int = DEFAULT_TRIALS,
    baselines: bool = True,
    least_rows: int = LEAST_ROWS,
) -> Training:
    """Fit on every one of `rows`. `holdout` is read only once the model is final; `base` is a model to adapt."""
    if not least_rows <= len(rows) <= MOST_ROWS:
        raise DataError(
            f"training {family.name} takes {least_rows} to {MOST_ROWS:,} distinct shapes, and there are {len(rows):,}"
        )
    shapes = describe(family, hardware, rows.codes)
    log.info("fitting %s for %s on %d shapes", family.name, hardware.name, len(rows))
    for index, name in enumerate(rows.timing if len(rows.timing) > 1 else ()):
        log.info("  %d timed by %s", (rows.timed_by == index).sum(), name)
    names = np.array(family.regimes)[shapes.regimes]
    start = Start(
        family, hardware, base_models(base), [Timing.named(name, hardware) for name in rows.timing]
    )
    with threadpool_limits(1):  # Threads in BLAS would make the last digits depend on the machine.
        validation = CrossValidation(start, shapes, rows, seed)
        chosen, predicted_us, history = tune(validation, rows.latency_us, trials, seed)
        judged = judge(base, rows, names, predicted_us)
        models, bounds_us = assemble(
            start, shapes, rows, validation, chosen.settings, predicted_us, judged, seed
        )
    bundle = Bundle(family, hardware, models)
    validated = Scores("cross-validated", family, rows, names, predicted_us, *bounds_us)
    if baselines and holdout is None:
        validated = dataclasses.replace(
            validated, baselines_us=_fold_baselines(validation, validated)
        )
    scores = validated = _as_judged(validated, judged)
    if holdout is not None:
        scores = score(load_alone(bundle), holdout, "held-out")
        if baselines:
            scores = dataclasses.replace(
                scores, baselines_us=_held_out_baselines(bundle, rows, names, scores)
            )
        scores = _as_judged(scores, judge(base, holdout, scores.regimes, scores.predicted_us))
    card = {
        "trained_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "version": __version__,
        "timing": list(rows.timing),
        "seed": seed,
        "settings": chosen.settings,
        "adapted_from": base.hardware.name if base else None,
    }
    for name, model in models.items():
        scored = scores if name in scores.regimes else validated
        error = {"basis": scored.basis, "digest": scored.rows.digest(), **scored.figures(name)}
        own = rows[names == name]
        model.card.update(card, rows=len(own), rows_digest=own.digest(), error=error)
    return Training(bundle, rows, scores, validated, chosen, history)


def _as_judged(scores: Scores, judged: Judged) -> Scores:
    if left_out := int((~judged.rows).sum()):
        log.info(
            "%d %s shapes are not scored, because the base model was trained on them",
            left_out,
            scores.basis,
        )
    basis = "estimated" if judged.optimism else scores.basis
    return dataclasses.replace(scores[judged.rows], basis=basis, optimism=judged.optimism)


def _held_out_baselines(
    bundle: Bundle, rows: Rows, regimes: np.ndarray, held: Scores
) -> dict[str, np.ndarray]:
    shapes = describe(bundle.family, bundle.hardware, held.rows.codes)
    roofline_us = Roofline.analytical(bundle.family, bundle.hardware).time_us(shapes)
    timings = np.array(held.rows.timing)[held.rows.timed_by]
    for name, model in bundle.regimes.items():
        for each in model.by_timing:
            own = (held.regimes == name) & (
                (each is model) | (timings == (each.timing and each.timing.name))
            )
            roofline_us[own] = each.layers[-1].roofline.time_us(shapes[own])
    interpolated_us = interpolate_us(rows, regimes, held.rows.codes, held.regimes)
    return {"roofline": roofline_us, "interpolation": interpolated_us}


def _fold_baselines(validation: CrossValidation, scores: Scores) -> dict[str, np.ndarray]:
    rows, regimes, interpolated_us = scores.rows, scores.regimes, np.empty(len(scores.rows))
    for fold in range(FOLDS):
        out = validation.folds == fold
        interpolated_us[out] = interpolate_us(
            rows[~out], regimes[~out], rows.codes[out], regimes[out]
        )
    return {"roofline": validation.roofline_us, "interpolation": interpolated_us}
