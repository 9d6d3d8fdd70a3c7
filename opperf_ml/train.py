"""Training: from measured rows to a bundle, which holds a model for each regime, and its scores."""

import logging
from dataclasses import dataclass, replace
from datetime import datetime, timezone

import numpy as np
from threadpoolctl import threadpool_limits

from opperf_ml.bundle import failing
from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.timing import Timing
from opperf_ml.core.errors import DataError
from opperf_ml.data.rows import Rows
from opperf_ml.features import describe
from opperf_ml.fitting.assemble import assemble
from opperf_ml.fitting.baselines import cross_validated_baselines, held_out_baselines
from opperf_ml.fitting.failing import failing_boxes
from opperf_ml.fitting.folds import CrossValidation
from opperf_ml.fitting.groups import StartingPoint
from opperf_ml.fitting.judging import Judged, judge
from opperf_ml.fitting.transfer import base_models
from opperf_ml.fitting.tuning import Trial, tune
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family
from opperf_ml.query.scores import Scores, load_alone, score
from opperf_ml.version import __version__

log = logging.getLogger(__name__)

LEAST_ROWS = 10
MOST_ROWS = 200_000
DEFAULT_TRIALS = 8


@dataclass(frozen=True)
class Training:
    """A trained bundle, and how well it does.

    Attributes:
        bundle: The models.
        rows: The rows that they were fitted to.
        scores: The scores on the held-out rows if there were any, or else `validation`.
        validation: The cross-validated scores.
        chosen: The trial whose settings were used.
        trials: Every trial, of which the first has the default settings.
    """

    bundle: Bundle
    rows: Rows
    scores: Scores
    validation: Scores
    chosen: Trial
    trials: list[Trial]


def train(
    family: Family,
    hardware: Hardware,
    rows: Rows,
    *,
    holdout: Rows | None = None,
    failed: np.ndarray | None = None,
    base: Bundle | None = None,
    seed: int = 0,
    trials: int = DEFAULT_TRIALS,
    baselines: bool = True,
    least_rows: int = LEAST_ROWS,
) -> Training:
    """Fit, tune, calibrate and score a model of one op on one chip.

    Args:
        family: The op.
        hardware: The chip.
        rows: The measurements. The model is fitted to every one of them.
        holdout: Measurements to score it on. They are read only once the model is final.
        failed: The codes of shapes that could not be run. Variants are not recommended near them.
        base: A model to adapt.
        seed: The seed of the folds, the search and the trees.
        trials: How many choices of settings to try.
        baselines: Whether to score the bare roofline and interpolation too.
        least_rows: The fewest rows to accept.

    Raises:
        DataError: There are too few or too many rows.
    """
    _check_count(family, rows, least_rows)
    _announce(family, hardware, rows)
    with threadpool_limits(1):  # Threads in BLAS would make the last digits depend on the machine.
        validation = _cross_validate(family, hardware, rows, base, seed)
        tuning = tune(validation, trials)
        regime_names = np.array(family.regimes)[validation.shapes.regimes]
        judged = judge(base, rows, regime_names, tuning.predicted_us)
        assembly = assemble(validation, tuning, judged)
    bundle = Bundle(family, hardware, assembly.models)

    out_of_fold = Scores(
        basis="cross-validated",
        family=family,
        rows=rows,
        regimes=regime_names,
        predicted_us=tuning.predicted_us,
        low_us=assembly.low_us,
        high_us=assembly.high_us,
    )
    if baselines and holdout is None:
        out_of_fold = _with_fold_baselines(out_of_fold, validation)
    scores = validated = _as_judged(out_of_fold, judged)
    if holdout is not None:
        scores = _score_held_out(bundle, holdout, out_of_fold, base=base, baselines=baselines)

    training = Training(bundle, rows, scores, validated, tuning.chosen, tuning.trials)
    _write_cards(training, regime_names, seed, base)
    if family.tunable and failed is not None:
        worked = rows.codes if holdout is None else np.vstack([rows.codes, holdout.codes])
        _note_failures(bundle, worked, failed)
    return training


def _check_count(family: Family, rows: Rows, least_rows: int) -> None:
    if not least_rows <= len(rows) <= MOST_ROWS:
        raise DataError(
            f"training {family.name} takes {least_rows} to {MOST_ROWS:,} distinct shapes, "
            f"and there are {len(rows):,}"
        )


def _announce(family: Family, hardware: Hardware, rows: Rows) -> None:
    log.info("fitting %s for %s on %d shapes", family.name, hardware.name, len(rows))
    if len(rows.timing) > 1:
        for index, name in enumerate(rows.timing):
            log.info("  %d timed by %s", (rows.timed_by == index).sum(), name)


def _cross_validate(
    family: Family, hardware: Hardware, rows: Rows, base: Bundle | None, seed: int
) -> CrossValidation:
    timings = [Timing.named(name, hardware) for name in rows.timing]
    start = StartingPoint(family, hardware, base_models(base), timings)
    return CrossValidation(start, describe(family, hardware, rows.codes), rows, seed)


def _with_fold_baselines(out_of_fold: Scores, validation: CrossValidation) -> Scores:
    baselines_us = cross_validated_baselines(out_of_fold, validation.folds, validation.roofline_us)
    return replace(out_of_fold, baselines_us=baselines_us)


def _score_held_out(
    bundle: Bundle, holdout: Rows, out_of_fold: Scores, *, base: Bundle | None, baselines: bool
) -> Scores:
    held = score(load_alone(bundle), holdout, "held-out")
    if baselines:
        held = replace(held, baselines_us=held_out_baselines(bundle, out_of_fold, held))
    return _as_judged(held, judge(base, holdout, held.regimes, held.predicted_us))


def _as_judged(scores: Scores, judged: Judged) -> Scores:
    """The scores of the judged rows alone. With an optimism, they are only an estimate."""
    unjudged = int((~judged.rows).sum())
    if unjudged:
        log.info(
            "%d %s shapes are not scored, because the base model was trained on them",
            unjudged,
            scores.basis,
        )
    basis = "estimated" if judged.optimism else scores.basis
    return replace(scores[judged.rows], basis=basis, optimism=judged.optimism)


def _note_failures(bundle: Bundle, worked: np.ndarray, failed: np.ndarray) -> None:
    """Record in each regime's model where its kernel is expected to fail."""
    family = bundle.family
    worked_in = describe(family, bundle.hardware, worked).regimes
    failed_in = describe(family, bundle.hardware, failed).regimes
    for regime, model in bundle.regimes.items():
        index = family.regimes.index(regime)
        boxes = failing_boxes(family, worked[worked_in == index], failed[failed_in == index])
        model.card[failing.CARD_KEY] = boxes.tolist()


def _write_cards(
    training: Training, regime_names: np.ndarray, seed: int, base: Bundle | None
) -> None:
    """Record in each regime's model how it was made, and its error."""
    provenance = {
        "trained_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "version": __version__,
        "timing": list(training.rows.timing),
        "seed": seed,
        "settings": training.chosen.settings,
        "adapted_from": base.hardware.name if base else None,
    }
    for regime, model in training.bundle.regimes.items():
        scores = training.scores if regime in training.scores.regimes else training.validation
        error = {"basis": scores.basis, "digest": scores.rows.digest(), **scores.figures(regime)}
        rows = training.rows[regime_names == regime]
        model.card.update(provenance, rows=len(rows), rows_digest=rows.digest(), error=error)
