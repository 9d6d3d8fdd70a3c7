"""One op's training, from its rows on: fit a model, save it, and describe the run for MLflow."""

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
from opperf_ml.data.rows import Rows, noise_pct
from opperf_ml.ops import Shape
from opperf_ml.query.scores import Scored, regime_names
from opperf_ml.tracking import runs
from opperf_ml.workflows._arguments import base_bundle
from opperf_ml.workflows._train.promotion import Promotion, promote
from opperf_ml.workflows._train.rows import RowChoice, TrainingSet

if TYPE_CHECKING:
    from opperf_ml.train import Training

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained(Scored):
    """A model that `train` made of one op on one chip.

    Attributes:
        op: The op's name.
        hardware: The chip's name.
        training_rows: How many distinct shapes it was fitted on.
        error: Its error figures, such as `mape_pct`, `p90_pct` and `coverage_pct`, overall and
            `by_regime`. `basis` says on which rows: "held-out", "cross-validated" or "estimated".
        model: The path of the saved file, or None if all of the model was kept aside.
        kept_aside: None, unless it was worse than the home's model somewhere. Then it has the
            `path` of the whole new model, and the `regimes` in which that was worse.
        example: A typical training shape, to try `predict` on.
        mlflow_run: The id of its MLflow run, if it has one of its own.
        links: Addresses in MLflow's UI, by name.
    """

    op: str
    hardware: str
    training_rows: int
    error: dict[str, Any]
    model: str | None
    kept_aside: dict[str, Any] | None
    example: dict[str, Any] = field(repr=False)
    mlflow_run: str | None = None
    links: dict[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Trainer:
    """Trains models in the way that one call of `train` asks for."""

    home: Home
    base: PathOrName | None
    seed: int
    trials: int
    force: bool
    row_choice: RowChoice = field(default_factory=RowChoice)

    def train(self, training_set: TrainingSet, began_at: float) -> tuple[Trained, runs.Run]:
        """Fit and save a model. Return the result, and an MLflow run for the caller to log.

        `began_at` is when the work on this op began, in seconds since the epoch.
        """
        from opperf_ml.train import train

        family = training_set.family
        hardware = training_set.hardware
        directory = BundleDirectory(self.home.models)
        # A model that must not be replaced is refused before the fit.
        directory.load_replaceable(hardware.name, family.name)
        rows, holdout = training_set.split(self.row_choice)
        base = self._base_model(training_set, rows)
        training = train(
            family,
            hardware,
            rows,
            holdout=holdout,
            failed=training_set.failed_codes(rows, self.row_choice),
            base=base,
            seed=self.seed,
            trials=self.trials,
        )
        promotion = promote(training, directory, self.force)
        report = _Report(self, training_set, base, training, promotion)
        return report.as_result(), report.as_run(began_at)

    def _base_model(self, training_set: TrainingSet, rows: Rows) -> Bundle | None:
        """Load the model to adapt, and warn of each regime of the rows that it lacks."""
        if not self.base:
            return None
        family = training_set.family
        base = base_bundle(self.base, self.home, family, needed=False)
        for regime in sorted(set(regime_names(family, training_set.hardware, rows))):
            if not (base and base.same_kernel(regime)):
                message = "warning: %s has no model of %s %s, so that is trained afresh"
                log.warning(message, self.base, family.name, regime)
        return base


@dataclass(frozen=True)
class _Report:
    """A finished training, which can be told as the caller's result and as an MLflow run."""

    trainer: Trainer
    training_set: TrainingSet
    base: Bundle | None
    training: "Training"
    promotion: Promotion

    def as_result(self) -> Trained:
        promotion = self.promotion
        kept_aside = None
        if promotion.aside:
            kept_aside = {"path": str(promotion.aside), "regimes": promotion.worse}
        return Trained(
            op=self.training_set.family.name,
            hardware=self.training_set.hardware.name,
            training_rows=len(self.training.rows),
            error=self.training.scores.summary() | self._noise_floor(),
            model=str(promotion.installed) if promotion.installed else None,
            kept_aside=kept_aside,
            example=self._median_shape(),
        )

    def as_run(self, began_at: float) -> runs.Run:
        training = self.training
        metrics = runs.scores_as_metrics(training.scores) | self._noise_floor()
        metrics["cross_validated_mape_pct"] = training.chosen.mape_pct
        subject = f"{self.training_set.family.name} on {self.training_set.hardware.name}"
        return runs.Run(
            name=f"{metrics['mape_pct']:.1f}% {subject}, {len(training.rows)} shapes",
            parameters=self._parameters(),
            metrics=metrics,
            write_artifacts=self._write_artifacts,
            children=self._trial_runs(),
            began_at=began_at,
            ended_at=time.time(),
            datasets=self._datasets(),
            curves=lambda: self._curves(metrics["mape_pct"]),
            table=runs.scores_as_table(training.scores),
            bundle=training.bundle,
        )

    @property
    def _holdout(self) -> Rows | None:
        scores = self.training.scores
        return scores.rows if scores.basis == "held-out" else None

    def _noise_floor(self) -> dict[str, float]:
        """The error that a perfect model would show, if any shapes were timed twice."""
        noise = noise_pct(self.training_set.measurements)
        return {} if noise is None else {"noise_pct": noise}

    def _median_shape(self) -> Shape:
        """The training shape with the median latency, without the fields at their defaults."""
        family = self.training_set.family
        rows = self.training.rows
        median_row = rows.latency_us.argsort()[len(rows) // 2]
        return family.brief(family.decode(rows.codes[median_row]), self.training_set.hardware)

    def _parameters(self) -> dict[str, Any]:
        training = self.training
        return {
            "op": self.training_set.family.name,
            "hardware": self.training_set.hardware.name,
            "data": self.training_set.origin,
            "timing": "; ".join(training.rows.timing),
            "training_rows": len(training.rows),
            "training_digest": training.rows.digest(),
            "scored_on": training.scores.basis,
            "holdout_digest": self._holdout.digest() if self._holdout else None,
            "trials": len(training.trials),
            "kept_aside": ", ".join(self.promotion.worse) or None,
            "adapted_from": self.trainer.base,
            "seed": self.trainer.seed,
            **training.chosen.settings,
        }

    def _trial_runs(self) -> list[runs.Run]:
        return [
            runs.Run(
                name=f"{trial.mape_pct:.1f}% trial {number}",
                parameters=trial.settings,
                metrics={"cross_validated_mape_pct": trial.mape_pct},
            )
            for number, trial in enumerate(self.training.trials, 1)
        ]

    def _datasets(self) -> list[runs.Dataset]:
        origin = self.training_set.origin
        datasets = [runs.Dataset("training", self.training.rows, origin)]
        if self._holdout:
            datasets.append(runs.Dataset("held-out", self._holdout, origin))
        return datasets

    def _write_artifacts(self, folder: Path) -> None:
        from opperf_ml.plots.scores import draw_all

        draw_all(self.training.scores, folder)
        write_bundle(self.training.bundle, folder / f"{self.training_set.family.name}.npz")

    def _curves(self, mape_pct: float) -> dict[str, dict[int, float]]:
        """The learning curve: the error with fewer training shapes, and `mape_pct` with all."""
        from opperf_ml.fitting.learning_curve import learning_curve

        rows = self.training.rows
        with_fewer = learning_curve(
            self.training_set.family, self.training_set.hardware, rows, self._holdout, self.base
        )
        return {"mape_by_shapes_pct": {**with_fewer, len(rows): mape_pct}}
