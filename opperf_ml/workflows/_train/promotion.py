"""Putting a newly trained model in the home, unless it is worse than the one that is there."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.bundle.file import write_bundle
from opperf_ml.query.scores import errors_pct, load_alone, score

if TYPE_CHECKING:
    from opperf_ml.train import Training

log = logging.getLogger(__name__)

_LEAST_COMPARED_ROWS = 5


@dataclass(frozen=True)
class Promotion:
    installed: Path | None
    aside: Path | None
    worse: dict[str, dict[str, float]]  # By regime: the rows compared, and both errors.


def promote(training: "Training", directory: BundleDirectory, force: bool) -> Promotion:
    bundle = training.bundle
    hardware, op = bundle.hardware.name, bundle.family.name
    incumbent = directory.load_replaceable(hardware, op)  # A damaged model has nothing to defend.
    worse = _worse_regimes(training, incumbent) if incumbent and not force else {}
    installed = aside = None
    if better := {name: model for name, model in bundle.regimes.items() if name not in worse}:
        installed = directory.install(dataclasses.replace(bundle, regimes=better))
    if worse:
        write_bundle(bundle, aside := directory.path(hardware, op, "aside"))
    return Promotion(installed, aside, worse)


def _worse_regimes(training: "Training", incumbent: Bundle) -> dict[str, dict[str, float]]:
    """Judged on rows that neither has seen: the held-out ones, or else new rows as predicted out of fold."""
    served, worse = load_alone(incumbent), {}
    for name in sorted(training.bundle.regimes.keys() & incumbent.regimes.keys()):
        scores = training.scores if name in training.scores.regimes else training.validation
        fair = (scores.regimes == name) & ~incumbent.has_seen(scores.rows.codes)
        if fair.sum() < _LEAST_COMPARED_ROWS:
            log.info(
                "%s: too few rows are new to the model in the home to compare the two, so it is replaced",
                name,
            )
            continue
        rows = scores.rows[fair]
        new = scores.errors_pct()[fair]
        old = errors_pct(score(served, rows, scores.basis).predicted_us, rows.latency_us)
        if (
            incumbent.has_seen(rows.codes, through_base=True).mean() > 0.5
        ):  # Its base's shapes flatter it.
            old = old * max(
                incumbent.regimes[name].card["error"]["mape_pct"] / max(old.mean(), 1e-9), 1
            )
        # Out of fold the new model has a fifth fewer rows than it will serve with, so a near tie goes to it.
        margin = (new - old).std() / np.sqrt(len(rows)) if scores.basis != "held-out" else 1e-6
        if new.mean() > old.mean() + margin:
            worse[name] = {
                "rows": len(rows),
                "new_mape_pct": float(new.mean()),
                "home_mape_pct": float(old.mean()),
            }
    return worse
