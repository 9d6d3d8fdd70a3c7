"""Measurements to a model bundle."""

import dataclasses
import logging
from dataclasses import dataclass
from datetime import datetime, timezone

import numpy as np
from threadpoolctl import threadpool_limits

from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import Size
from opperf_ml.data.rows import Rows
from opperf_ml.features import Description, describe
from opperf_ml.fitting.adapting import Judged, base_models, judge
from opperf_ml.fitting.baselines import interpolate_us
from opperf_ml.fitting.folds import FOLDS, CrossValidation, final_layer, side_by_side
from opperf_ml.fitting.intervals import RegimeErrors, calibrate
from opperf_ml.fitting.tuning import Trial, tune
from opperf_ml.hardware import Hardware
from opperf_ml.model.bundle import Bundle
from opperf_ml.model.intervals import HIGH_LEVEL, LEVELS, LOW_LEVEL, MOST_GRID_VALUES
from opperf_ml.model.regime import RegimeModel, fingerprints
from opperf_ml.model.roofline import Roofline
from opperf_ml.ops import Family
from opperf_ml.serving.scoring import Scores, score, serve_alone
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
) -> Training:
    """Fit on every one of `rows`. `holdout` is read only once the model is final; `base` is a model to adapt."""
    if not LEAST_ROWS <= len(rows) <= MOST_ROWS:
        raise DataError(
            f"training {family.name} takes {LEAST_ROWS} to {MOST_ROWS:,} distinct shapes, and there are {len(rows):,}"
        )
    shapes = describe(family, hardware, rows.codes)
    log.info("fitting %s for %s on %d shapes", family.name, hardware.name, len(rows))
    names = np.array(family.regimes)[shapes.regimes]
    with threadpool_limits(1):  # Threads in BLAS would make the last digits depend on the machine.
        validation = CrossValidation(family, hardware, shapes, rows.latency_us, base_models(base), seed)
        chosen, predicted_us, history = tune(validation, rows.latency_us, trials, seed)
        judged = judge(base, rows, names, predicted_us)
        models, bounds_us = _fit_models(family, hardware, shapes, rows, validation, chosen, predicted_us, judged, seed)
    for number, start in base_models(base).items():
        if model := models.get(name := family.regimes[number]):
            models[name] = dataclasses.replace(model, inherited=start.lineage())
    bundle = Bundle(family, hardware, models)
    validated = Scores("cross-validated", family, rows, names, predicted_us, *bounds_us)
    if baselines and holdout is None:
        validated = dataclasses.replace(validated, baselines_us=_fold_baselines(validation, validated))
    scores = validated = _as_judged(validated, judged)
    if holdout is not None:
        scores = score(serve_alone(bundle), holdout, "held-out")
        if baselines:
            scores = dataclasses.replace(scores, baselines_us=_held_out_baselines(bundle, rows, names, scores))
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
        log.info("%d %s shapes are not scored, because the base model was trained on them", left_out, scores.basis)
    basis = "estimated" if judged.optimism else scores.basis
    return dataclasses.replace(scores[judged.rows], basis=basis, optimism=judged.optimism)


def _fit_models(
    family: Family,
    hardware: Hardware,
    shapes: Description,
    rows: Rows,
    validation: CrossValidation,
    chosen: Trial,
    predicted_us: np.ndarray,
    judged: Judged,
    seed: int,
) -> tuple[dict[str, RegimeModel], np.ndarray]:
    """The regimes' models, and the [2, rows] interval around each judged row's out-of-fold prediction."""
    errors, fits = np.log(rows.latency_us / predicted_us), validation.whole
    members = {number: shapes.regimes == number for number in fits}
    calibrated = calibrate(
        {
            number: RegimeErrors(
                fits[number].inputs, fits[number].fitted.trend, validation.folds[own], errors[own], judged.rows[own]
            )
            for number, own in members.items()
        }
    )
    layers = side_by_side(lambda smooth: final_layer(family, hardware, smooth, chosen.settings, seed), fits.values())
    ranged = shapes.features[:, family.features.index(family.ranged)] if family.ranged else np.zeros(len(rows))
    ranges = np.column_stack([rows.codes, ranged])
    models, bounds_us = {}, np.zeros((2, len(rows)))
    for (number, own), layer in zip(members.items(), layers, strict=True):
        calibration, scales = calibrated[number]
        reach = np.interp([LOW_LEVEL, HIGH_LEVEL], LEVELS, calibration.quantiles)
        scored, name = own & judged.rows, family.regimes[number]
        bounds_us[:, scored] = predicted_us[scored] * np.exp(np.outer(reach, scales))
        models[name] = RegimeModel(
            layers=(*fits[number].inherited, layer),
            calibration=calibration.widened(judged.optimism.get(name, 1.0)),
            measured_range=np.array([ranges[own].min(axis=0), ranges[own].max(axis=0)]),
            grid=_coarse_grid(family, rows.codes[own]),
            seen=np.sort(fingerprints(family, rows.codes[own])),
        )
    return models, bounds_us


def _coarse_grid(family: Family, codes: np.ndarray) -> np.ndarray:
    grid = np.zeros((len(family.fields), MOST_GRID_VALUES))
    for index, values in enumerate(map(np.unique, codes.T)):
        # Where most values occur once or twice, the folds have already tested unseen ones.
        if isinstance(family.fields[index], Size) and len(values) <= min(MOST_GRID_VALUES, len(codes) / 3):
            grid[index] = np.pad(values, (0, MOST_GRID_VALUES - len(values)), "edge")
    return grid


def _held_out_baselines(bundle: Bundle, rows: Rows, regimes: np.ndarray, held: Scores) -> dict[str, np.ndarray]:
    shapes = describe(bundle.family, bundle.hardware, held.rows.codes)
    roofline_us = Roofline.analytical(bundle.family, bundle.hardware).time_us(shapes)
    for name, model in bundle.regimes.items():
        roofline_us[held.regimes == name] = model.layers[-1].roofline.time_us(shapes[held.regimes == name])
    interpolated_us = interpolate_us(rows, regimes, held.rows.codes, held.regimes)
    return {"roofline": roofline_us, "interpolation": interpolated_us}


def _fold_baselines(validation: CrossValidation, scores: Scores) -> dict[str, np.ndarray]:
    rows, regimes, interpolated_us = scores.rows, scores.regimes, np.empty(len(scores.rows))
    for fold in range(FOLDS):
        out = validation.folds == fold
        interpolated_us[out] = interpolate_us(rows[~out], regimes[~out], rows.codes[out], regimes[out])
    return {"roofline": validation.roofline_us, "interpolation": interpolated_us}
