"""Training: get rows, tune, fit, score, save and log."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opperf_ml.core import arguments, extras
from opperf_ml.core.errors import DataError, NewerBundleError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.formats.reading import as_tables
from opperf_ml.data.formats.sheet import Table, is_frame
from opperf_ml.measure.run.options import Options
from opperf_ml.model.bundle_file import write_bundle
from opperf_ml.model.directory import BundleDirectory
from opperf_ml.serving.scoring import regime_names
from opperf_ml.tracking import runs
from opperf_ml.workflows.inputs import base_bundle, family_or_all
from opperf_ml.workflows.promotion import Promotion, promote
from opperf_ml.workflows.results import Scored
from opperf_ml.workflows.training_rows import RowSource, TrainingSet

if TYPE_CHECKING:
    from opperf_ml.train import Training

log = logging.getLogger(__name__)

_MOST_TRIALS = 1000


@dataclass(frozen=True)
class Trained(Scored):
    op: str
    hardware: str
    training_rows: int
    error: dict[str, Any]
    model: str | None  # The saved file; None if all of it was kept aside.
    kept_aside: dict[str, Any] | None  # Its path, and the regimes in which it was worse than the home's model.
    mlflow_run: str | None
    example: dict[str, Any] = field(repr=False)  # A typical training shape.


def train(
    op: str,
    *,
    hardware: PathOrName | None = None,
    data: Table | None = None,
    holdout: Table | None = None,
    base: PathOrName | None = None,
    seed: int = 0,
    trials: int | None = None,
    force: bool = False,
    only: str | None = None,
    mix: bool = False,
    home: PathOrName | None = None,
    **measuring: Any,
) -> Any:
    """Train on `data`, the store or a device. Returns a `Trained`; for the op "all", a list of them.

    `data` and `holdout` are one table or several. `measuring` is as for `sample`.
    """
    family, folder = family_or_all(op), Home.find(home)
    extras.require("train", "training")
    from opperf_ml.train import DEFAULT_TRIALS
    from opperf_ml.train import train as fit

    trials = DEFAULT_TRIALS if trials is None else arguments.whole("trials", trials, 0, _MOST_TRIALS)
    options, directory = Options.of(measuring, seed, holdout=holdout is None), BundleDirectory(folder.models)
    data, holdout = (None if each is None else as_tables(each) for each in (data, holdout))
    if family:  # These two before any device time is spent.
        base_bundle(base, folder, family, needed=True)
    if missing := [each for each in holdout or () if not is_frame(each) and not Path(each).exists()]:
        raise DataError(f"`holdout=`: there is no {missing[0]}")

    def one(found: TrainingSet) -> Trained:
        each, profile = found.family, found.hardware
        directory.load_replaceable(profile.name, each.name)
        rows, held = found.split(holdout, options.dtype, only, mix)
        start = base_bundle(base, folder, each, needed=False)
        for regime in sorted(set(regime_names(each, profile, rows))) if base else ():
            if not (start and start.same_kernel(regime)):
                log.warning("warning: %s has no model of %s %s, so that is trained afresh", base, each.name, regime)
        training = fit(each, profile, rows, holdout=held, base=start, seed=options.seed, trials=trials)
        promotion = promote(training, directory, force)
        run = _as_run(found, training, promotion, {"adapted_from": base, "seed": options.seed})
        return _result(training, promotion, runs.record(folder, f"opperf-ml {each.name}", run))

    results = []
    for found in RowSource(family, str(hardware) if hardware else None, folder, base, options).training_sets(
        data, measuring
    ):
        try:
            results.append(one(found))
        except (DataError, NewerBundleError) as error:
            if family:
                raise
            log.warning("warning: no %s model: %s", found.family.name, error)
    if not results:
        raise DataError("no op has enough usable rows to train on")
    return results[0] if family else results


def _result(training: "Training", promotion: Promotion, run_id: str | None) -> Trained:
    bundle, rows = training.bundle, training.rows
    shape = bundle.family.decode(rows.codes[rows.latency_us.argsort()[len(rows) // 2]])
    defaults = bundle.family.defaults(shape, bundle.hardware).items()
    return Trained(
        op=bundle.family.name,
        hardware=bundle.hardware.name,
        training_rows=len(rows),
        error=training.scores.summary(),
        model=str(promotion.installed) if promotion.installed else None,
        kept_aside={"path": str(promotion.aside), "regimes": promotion.worse} if promotion.aside else None,
        mlflow_run=run_id,
        example={name: value for name, value in shape.items() if (name, value) not in defaults},
    )


def _as_run(found: TrainingSet, training: "Training", promotion: Promotion, given: dict[str, Any]) -> runs.Run:
    from opperf_ml.tracking.plots import draw_all

    def write_artifacts(folder: Path) -> None:
        draw_all(training.scores, folder)
        write_bundle(training.bundle, folder / f"{found.family.name}.npz")

    scores = training.scores
    parameters = {
        "op": found.family.name,
        "hardware": found.hardware.name,
        "data": found.origin,
        "timing": "; ".join(training.rows.timing),
        "training_rows": len(training.rows),
        "training_digest": training.rows.digest(),
        "scored_on": scores.basis,
        "holdout_digest": scores.rows.digest() if scores.basis == "held-out" else None,
        "trials": len(training.trials),
        "kept_aside": ", ".join(promotion.worse) or None,
        **given,
        **training.chosen.settings,
    }
    children = [
        runs.Run(f"trial {number}", trial.settings, {"cross_validated_mape_pct": trial.mape_pct})
        for number, trial in enumerate(training.trials, 1)
    ]
    metrics = {**runs.scores_as_metrics(scores), "cross_validated_mape_pct": training.chosen.mape_pct}
    name = f"{found.hardware.name}, {len(training.rows)} shapes"
    return runs.Run(name, parameters, metrics, write_artifacts, children)
