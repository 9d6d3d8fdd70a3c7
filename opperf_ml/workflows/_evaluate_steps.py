"""Scoring a step model on a trace, which is a file of an engine's batches and their times."""

import copy
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.bundle.calibration import HIGH_LEVEL, LOW_LEVEL
from opperf_ml.core.errors import DataError
from opperf_ml.core.home import Home
from opperf_ml.query.scores import Scored, errors_pct
from opperf_ml.step.step_model import StepModel
from opperf_ml.step.trace import read_trace
from opperf_ml.tracking import runs

log = logging.getLogger(__name__)

_MOST_LINES_NAMED = 10
_TRACKED_FIGURES = ("mape_pct", "coverage_pct", "steps")


@dataclass(frozen=True)
class EvaluatedSteps(Scored):
    """How well a step model predicts the steps of a trace.

    Attributes:
        hardware: The chip's name.
        error: The figures of the step model as it was given: "mape_pct", "median_pct",
            "coverage_pct" and "steps". Under "by_kind" are the same for "decode" steps, and for
            "mixed" ones, which have a prompt.
        observing: The same figures, when the model learns from each step after predicting it.
        unusable: How many lines of the trace were left out.
        passed: Whether the mean error, as given, is within `max_error`.
        mlflow_run: The id of the MLflow run, if one was recorded.
    """

    hardware: str
    error: dict[str, Any]
    observing: dict[str, Any]
    unusable: int
    passed: bool
    mlflow_run: str | None


class _Predictions(NamedTuple):
    """Each step's predicted time, and the ends of its 90% interval."""

    time_us: np.ndarray
    low_us: np.ndarray
    high_us: np.ndarray


@dataclass(frozen=True)
class _Replay:
    """A trace's steps, beside what was predicted for them."""

    measured_us: np.ndarray
    kinds: dict[str, np.ndarray]  # For each kind of step in the trace, which steps are of it.
    as_given: _Predictions
    observing: _Predictions
    unusable_lines: int

    def summary(self, predictions: _Predictions) -> dict[str, Any]:
        by_kind = {kind: self._figures(predictions, steps) for kind, steps in self.kinds.items()}
        return {**self._figures(predictions, slice(None)), "by_kind": by_kind}

    def draw(self, folder: Path) -> None:
        from opperf_ml.plots.steps import draw_trace

        predicted_us = {"as given": self.as_given.time_us, "observing": self.observing.time_us}
        draw_trace(self.measured_us, predicted_us, self.kinds, folder / "steps.png")

    def _figures(self, predictions: _Predictions, steps: np.ndarray | slice) -> dict[str, float]:
        measured_us = self.measured_us[steps]
        predicted_us, low_us, high_us = (column[steps] for column in predictions)
        errors = errors_pct(predicted_us, measured_us)
        is_covered = (low_us <= measured_us) & (measured_us <= high_us)
        return {
            "mape_pct": round(float(errors.mean()), 3),
            "median_pct": round(float(np.median(errors)), 3),
            "coverage_pct": round(float(100 * is_covered.mean()), 3),
            "steps": len(measured_us),
        }


def evaluate_steps(
    trace: Path, step: StepModel, max_error: float, home: Home, parameters: dict[str, Any]
) -> EvaluatedSteps:
    """Score the step model, which is left unchanged, and record a run with these `parameters`."""
    replay = _replay(trace, step)
    error = replay.summary(replay.as_given)
    observing = replay.summary(replay.observing)
    passed = error["mape_pct"] <= max_error
    run = runs.Run(
        name=f"{error['mape_pct']:.1f}% {trace.name} on {step.hardware}",
        parameters={**parameters, "hardware": step.hardware, "steps": trace, "passed": passed},
        metrics=_metrics(error, prefix="") | _metrics(observing, prefix="observing/"),
        write_artifacts=replay.draw,
    )
    return EvaluatedSteps(
        hardware=step.hardware,
        error=error,
        observing=observing,
        unusable=replay.unusable_lines,
        passed=passed,
        mlflow_run=runs.record_if_possible(home, "opperf-ml steps", run),
    )


def _replay(trace: Path, step: StepModel) -> _Replay:
    """Predict each step with the model as it is, and with a copy that learns as it goes."""
    learner = copy.copy(step)
    unusable: list[str] = []
    measured_us = []
    most_new_tokens = []
    as_given = []
    observing = []
    for batch, time_us in read_trace(trace, unusable):
        measured_us.append(time_us)
        most_new_tokens.append(max(new for new, _ in batch))
        as_given.append(_time_and_interval(step, batch))
        observing.append(_time_and_interval(learner, batch))
        learner.observe(batch, time_us)
    if not measured_us:
        first_reason = f". {unusable[0]}" if unusable else ""
        raise DataError(f"{trace} holds no steps{first_reason}")
    for reason in unusable[:_MOST_LINES_NAMED]:
        log.warning("left out: %s", reason)
    return _Replay(
        measured_us=np.array(measured_us, dtype=float),
        kinds=_kinds(has_prompt=np.array(most_new_tokens) > 1 + step.speculative_tokens),
        as_given=_Predictions(*np.transpose(as_given)),
        observing=_Predictions(*np.transpose(observing)),
        unusable_lines=len(unusable),
    )


def _time_and_interval(step: StepModel, batch: list[tuple[int, int]]) -> list[float]:
    return [step.predict(batch, quantile=level) for level in (None, LOW_LEVEL, HIGH_LEVEL)]


def _kinds(has_prompt: np.ndarray) -> dict[str, np.ndarray]:
    kinds = {"decode": ~has_prompt, "mixed": has_prompt}
    return {kind: steps for kind, steps in kinds.items() if steps.any()}


def _metrics(summary: dict[str, Any], prefix: str) -> dict[str, float]:
    """Flatten a summary into MLflow's metrics, such as "observing/decode/mape_pct"."""
    metrics = {f"{prefix}{name}": summary[name] for name in _TRACKED_FIGURES}
    for kind, figures in summary["by_kind"].items():
        metrics |= {f"{prefix}{kind}/{name}": figures[name] for name in _TRACKED_FIGURES}
    return metrics
