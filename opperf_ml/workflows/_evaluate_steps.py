"""Scoring the step model on a trace."""

import copy
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.bundle.calibration import HIGH_LEVEL, LOW_LEVEL
from opperf_ml.core.errors import DataError
from opperf_ml.core.home import Home
from opperf_ml.query.scores import Scored, errors_pct
from opperf_ml.step.step_model import StepModel
from opperf_ml.step.trace import read_trace
from opperf_ml.tracking import runs

log = logging.getLogger(__name__)

_MOST_NAMED = 10


@dataclass(frozen=True)
class EvaluatedSteps(Scored):
    hardware: str
    error: dict[str, Any]  # Of the step model as it was given: overall, and under "by_kind".
    observing: dict[str, Any]  # The same, when it also learns from each step after predicting it.
    unusable: int  # Lines.
    passed: bool
    mlflow_run: str | None


def evaluate_steps(
    trace: Path, step: StepModel, max_error: float, home: Home, parameters: dict[str, Any]
) -> EvaluatedSteps:
    learner, unusable, rows = copy.copy(step), list[str](), []
    for batch, measured_us in read_trace(trace, unusable):
        answers = [
            each.predict(batch, quantile=q)
            for each in (step, learner)
            for q in (None, LOW_LEVEL, HIGH_LEVEL)
        ]
        rows.append((max(batch)[0] > 1 + step.speculative_tokens, measured_us, *answers))
        learner.observe(batch, measured_us)
    if not rows:
        raise DataError(f"{trace} holds no steps" + "".join(f". {first}" for first in unusable[:1]))
    for reason in unusable[:_MOST_NAMED]:
        log.warning("left out: %s", reason)
    is_mixed, measured, *columns = np.transpose(rows)
    kinds = {
        name: own
        for name, own in (("decode", is_mixed == 0), ("mixed", is_mixed == 1))
        if own.any()
    }
    given, observing = (
        _summary(measured, np.array(each), kinds) for each in (columns[:3], columns[3:])
    )
    passed, metrics = given["mape_pct"] <= max_error, dict[str, float]()
    for prefix, summary in (("", given), ("observing/", observing)):
        for kind, figures in (
            ("", summary),
            *((f"{name}/", each) for name, each in summary["by_kind"].items()),
        ):
            metrics |= {
                f"{prefix}{kind}{name}": figures[name]
                for name in ("mape_pct", "coverage_pct", "steps")
            }

    def draw(folder: Path) -> None:
        from opperf_ml.plots.steps import draw_trace

        draw_trace(
            measured, {"as given": columns[0], "observing": columns[3]}, kinds, folder / "steps.png"
        )

    parameters = {**parameters, "hardware": step.hardware, "steps": trace, "passed": passed}
    run = runs.Run(
        f"{given['mape_pct']:.1f}% {trace.name} on {step.hardware}", parameters, metrics, draw
    )
    run_id = runs.record_if_possible(home, "opperf-ml steps", run)
    return EvaluatedSteps(step.hardware, given, observing, len(unusable), passed, run_id)


def _summary(
    measured: np.ndarray, answers: np.ndarray, kinds: dict[str, np.ndarray]
) -> dict[str, Any]:
    def figures(own: Any) -> dict[str, Any]:
        (predicted, low, high), truth = answers[:, own], measured[own]
        errors, covered = errors_pct(predicted, truth), (low <= truth) & (truth <= high)
        found = {
            "mape_pct": errors.mean(),
            "median_pct": np.median(errors),
            "coverage_pct": 100 * covered.mean(),
        }
        return {
            **{name: round(float(value), 3) for name, value in found.items()},
            "steps": len(truth),
        }

    return {**figures(slice(None)), "by_kind": {name: figures(own) for name, own in kinds.items()}}
