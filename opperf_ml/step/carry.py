"""Carrying a correction from the split that it was learned on to another split of the model.

Two splits share their server's front end, and a fitted share of their steps' errors. So the front
end carries whole, the steps' correction shrinks to that share, and the rest is in doubt again.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from opperf_ml.core import arguments
from opperf_ml.core.constants import assumed
from opperf_ml.core.files import PathOrName
from opperf_ml.llm.options import SPLIT_OPTION_NAMES
from opperf_ml.step.correction.apply import FIGURES
from opperf_ml.step.correction.file import read_saved
from opperf_ml.step.correction.identity import differences, identity_of, refuse_any
from opperf_ml.step.correction.kalman import Correction
from opperf_ml.step.correction.run_fit import UNKNOWNS, Posterior
from opperf_ml.step.correction.run_prior import RunPrior, run_prior
from opperf_ml.step.posteriors import posterior_of, with_correction, with_posterior
from opperf_ml.step.step_model import StepModel

_BEYOND_TP = assumed(
    0.75,
    "Published runs differ only in tp. To a split that differs otherwise, this much less carries.",
)


def carried(source: PathOrName | StepModel, step: StepModel) -> tuple[StepModel, str]:
    """Apply a saved correction, or another step model's, to any split of the same deployment.

    Returns:
        A corrected copy of `step`, and a note for the user. For the split that the correction was
        learned on, it is applied as it is and the note is empty.

    Raises:
        BundleError: The file is damaged, or is for another model, chip, type or engine.
    """
    if isinstance(source, StepModel):
        name = "the correction"
        learned_for = identity_of(source._deployment)
        correction = source._correction
    else:
        path = arguments.path("correction", source)
        name = str(path)
        learned_for, correction = read_saved(path)
    changes = differences(learned_for, step._deployment)
    refuse_any(
        name,
        {option: pair for option, pair in changes.items() if option not in SPLIT_OPTION_NAMES},
        remedy="a correction carries only to other splits of one model, chip, type and engine",
    )
    if not changes or not correction.has_learned:
        return with_correction(step, correction), ""
    prior = run_prior()
    share = prior.split_share * (1.0 if _differs_only_in_tp(changes) else _BEYOND_TP)
    return with_posterior(step, shrunk(correction, share, prior)), _note(changes, share)


def shrunk(correction: Correction, share: float, prior: RunPrior) -> Posterior:
    """The posterior for a split whose steps' errors have this correlation with the learned ones."""
    prior_covariance = prior.covariance()
    learned = posterior_of(correction, prior_covariance)
    shares = np.where(np.arange(UNKNOWNS) < FIGURES, share, 1.0)
    kept = np.outer(shares, shares)
    covariance = kept * learned.covariance + (1 - kept) * learned.noise_factor**2 * prior_covariance
    # A large correction may well carry whole, so the interval reaches as far as what was dropped.
    dropped = (1 - shares) * learned.unknowns
    return Posterior(
        unknowns=shares * learned.unknowns,
        covariance=covariance + np.outer(dropped, dropped),
        noise_factor=learned.noise_factor,
        carried_share=share * learned.carried_share,
    )


def _differs_only_in_tp(changed_options: Collection[str]) -> bool:
    return set(changed_options) == {"tp"}


def _note(changes: Mapping[str, tuple[Any, Any]], share: float) -> str:
    learned_on = ", ".join(f"{option} {learned!r:.10}" for option, (learned, _) in changes.items())
    note = (
        f"the correction was learned with {learned_on}, so {share:.0%} of its change to the steps"
        " is kept here, and the intervals are wider"
    )
    if _differs_only_in_tp(changes):
        return note
    return f"{note}; that share is assumed, since published runs differ only in tp"
