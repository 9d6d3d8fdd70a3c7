"""One op's training, from its rows on: fit, score, save, and describe the run."""

import logging
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.bundle.file import write_bundle
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.rows import noise_pct
from opperf_ml.data.tables.sheet import Table
from opperf_ml.query.scores import Scored, regime_names
from opperf_ml.tracking import runs
from opperf_ml.workflows._arguments import base_bundle
from opperf_ml.workflows._train.promotion import Promotion, promote
from opperf_ml.workflows._train.rows import TrainingSet

if TYPE_CHECKING:
    from opperf_ml.train import Training

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained(Scored):
    op: str
    hardware: str
    training_rows: int
    error: dict[str, Any]
    model: str | None  # The saved file; None if all of it was kept aside.
    kept_aside: (
        dict[str, Any] | None
    )  # Its path, and the regimes in which it was worse than the home's model.
    example: dict[str, Any] = field(repr=False)  # A typical training shape.
    mlflow_run: str | None = None
    links: dict[str, str] = field(default_factory=dict, repr=False)  # Into MLflow's UI.


@dataclass(frozen=True)
class Fitter:
    home: Home
    base: PathOrName | None
    seed: int
    trials: int
    force: bool
    holdout: Table | None = None
    dtype: str | None = None
    only: str | None = None
    mix: bool = False

    def __call__(self, found: TrainingSet, began_at: float) -> tuple[Trained, runs.Run]:
        from opperf_ml.train import train

        family, hardware, directory = (
            found.family,
            found.hardware,
            BundleDirectory(self.home.models),
        )
        directory.load_replaceable(hardware.name, family.name)
        rows, held = found.split(self.holdout, self.dtype, self.only, self.mix)
        start = base_bundle(self.base, self.home, family, needed=False)
        for regime in sorted(set(regime_names(family, hardware, rows))) if self.base else ():
            if not (start and start.same_kernel(regime)):
                message = "warning: %s has no model of %s %s, so that is trained afresh"
                log.warning(message, self.base, family.name, regime)
        training = train(
            family, hardware, rows, holdout=held, base=start, seed=self.seed, trials=self.trials
        )
        promotion, noise = promote(training, directory, self.force), noise_pct(found.measurements)
        figures = {} if noise is None else {"noise_pct": noise}
        done = Trained(
            op=family.name,
            hardware=hardware.name,
            training_rows=len(rows),
            error=training.scores.summary() | figures,
            model=str(promotion.installed) if promotion.installed else None,
            kept_aside={"path": str(promotion.aside), "regimes": promotion.worse}
            if promotion.aside
            else None,
            example=family.brief(
                family.decode(rows.codes[rows.latency_us.argsort()[len(rows) // 2]]), hardware
            ),
        )
        return done, self._as_run(found, training, start, promotion, figures, began_at)

    def _as_run(
        self,
        found: TrainingSet,
        training: "Training",
        start: Bundle | None,
        promotion: Promotion,
        figures: dict[str, float],
        began_at: float,
    ) -> runs.Run:
        from opperf_ml.fitting.learning_curve import learning_curve
        from opperf_ml.plots.scores import draw_all

        scores, rows, metrics = (
            training.scores,
            training.rows,
            runs.scores_as_metrics(training.scores),
        )
        held = scores.rows if scores.basis == "held-out" else None

        def write_artifacts(folder: Path) -> None:
            draw_all(scores, folder)
            write_bundle(training.bundle, folder / f"{found.family.name}.npz")

        def curves() -> dict[str, dict[int, float]]:
            fewer = learning_curve(found.family, found.hardware, rows, held, start)
            return {"mape_by_shapes_pct": {**fewer, len(rows): metrics["mape_pct"]}}

        parameters = {
            "op": found.family.name,
            "hardware": found.hardware.name,
            "data": found.origin,
            "timing": "; ".join(rows.timing),
            "training_rows": len(rows),
            "training_digest": rows.digest(),
            "scored_on": scores.basis,
            "holdout_digest": held.digest() if held else None,
            "trials": len(training.trials),
            "kept_aside": ", ".join(promotion.worse) or None,
            "adapted_from": self.base,
            "seed": self.seed,
            **training.chosen.settings,
        }
        sets = {"training": rows, "held-out": held}
        return runs.Run(
            name=f"{metrics['mape_pct']:.1f}% {found.family.name} on {found.hardware.name}, {len(rows)} shapes",
            parameters=parameters,
            metrics={**metrics, **figures, "cross_validated_mape_pct": training.chosen.mape_pct},
            write_artifacts=write_artifacts,
            children=[
                runs.Run(
                    f"{trial.mape_pct:.1f}% trial {number}",
                    trial.settings,
                    {"cross_validated_mape_pct": trial.mape_pct},
                )
                for number, trial in enumerate(training.trials, 1)
            ],
            began_at=began_at,
            ended_at=time.time(),
            datasets=[
                runs.Dataset(context, each, found.origin) for context, each in sets.items() if each
            ],
            curves=curves,
            table=runs.scores_as_table(scores),
            bundle=training.bundle,
        )
