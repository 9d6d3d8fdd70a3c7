"""Promotion: putting a newly trained model in the home, unless the one that is there is better.

The model that is there is the incumbent. The two are compared in each regime, which is one kernel
at one dtype, and the new model replaces the incumbent only in those where it is no worse.
"""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.bundle.file import write_bundle
from opperf_ml.data.rows import Rows
from opperf_ml.query.scores import Scores, errors_pct, load_alone, score

if TYPE_CHECKING:
    from opperf_ml.train import Training

log = logging.getLogger(__name__)

_LEAST_COMPARED_ROWS = 5
_MOST_SEEN_BY_BASE = 0.5  # The share of the rows beyond which an adapted incumbent is flattered.
_TIE_PCT = 1e-6


@dataclass(frozen=True)
class Promotion:
    """Where a new model went.

    Attributes:
        installed: The home's model file, or None if the new model was worse in every regime.
        aside: Where the whole new model is kept, if it was worse in any regime.
        worse: For each such regime, the `rows` compared, `new_mape_pct` and `home_mape_pct`.
    """

    installed: Path | None
    aside: Path | None
    worse: dict[str, dict[str, float]]


def promote(training: "Training", directory: BundleDirectory, force: bool) -> Promotion:
    """Install the regimes in which the new model is no worse, or with `force` all of them."""
    bundle = training.bundle
    hardware_name = bundle.hardware.name
    op = bundle.family.name
    incumbent = directory.load_replaceable(hardware_name, op)  # None if it is damaged.
    worse = {}
    if incumbent and incumbent.family is bundle.family and not force:
        worse = _worse_regimes(training, incumbent)

    installed = None
    no_worse = {regime: model for regime, model in bundle.regimes.items() if regime not in worse}
    if no_worse:
        installed = directory.install(dataclasses.replace(bundle, regimes=no_worse))
    aside = None
    if worse:
        aside = directory.path(hardware_name, op, "aside")
        write_bundle(bundle, aside)
    return Promotion(installed, aside, worse)


def _worse_regimes(training: "Training", incumbent: Bundle) -> dict[str, dict[str, float]]:
    """Compare the two models on rows that neither was fitted on.

    Those are the held-out rows, or else the new training rows as cross-validation predicted them.
    """
    loaded = load_alone(incumbent)
    worse = {}
    for regime in sorted(training.bundle.regimes.keys() & incumbent.regimes.keys()):
        scores = training.scores if regime in training.scores.regimes else training.validation
        is_fair = (scores.regimes == regime) & ~incumbent.has_seen(scores.rows.codes)
        if is_fair.sum() < _LEAST_COMPARED_ROWS:
            log.info(
                "%s: too few rows are new to the model in the home to compare the two, so it is"
                " replaced",
                regime,
            )
            continue
        rows = scores.rows[is_fair]
        new_pct = scores.errors_pct()[is_fair]
        old_pct = errors_pct(score(loaded, rows, scores.basis).predicted_us, rows.latency_us)
        old_pct = _unflattered(old_pct, incumbent, regime, rows)
        if new_pct.mean() > old_pct.mean() + _margin_pct(scores, new_pct - old_pct):
            worse[regime] = {
                "rows": len(rows),
                "new_mape_pct": float(new_pct.mean()),
                "home_mape_pct": float(old_pct.mean()),
            }
    return worse


def _unflattered(old_pct: np.ndarray, incumbent: Bundle, regime: str, rows: Rows) -> np.ndarray:
    """The incumbent's errors, raised to its recorded error if its base has seen most rows."""
    if incumbent.has_seen(rows.codes, through_base=True).mean() <= _MOST_SEEN_BY_BASE:
        return old_pct
    recorded_pct = incumbent.regimes[regime].card["error"]["mape_pct"]
    return old_pct * max(recorded_pct / max(old_pct.mean(), 1e-9), 1)


def _margin_pct(scores: Scores, differences_pct: np.ndarray) -> float:
    """How much higher the new model's mean error must be for it to count as worse.

    In cross-validation it has a fifth fewer rows than it will have in use, so a near tie goes to
    it: the margin is then one standard error.
    """
    if scores.basis == "held-out":
        return _TIE_PCT
    return float(differences_pct.std() / np.sqrt(len(differences_pct)))
