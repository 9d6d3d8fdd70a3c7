"""Logging a training or an evaluation as an MLflow run."""

import logging
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opperf_ml.core import extras
from opperf_ml.core.home import Home
from opperf_ml.serving.scoring import Scores
from opperf_ml.tracking import server

log = logging.getLogger(__name__)

_LONGEST_PARAMETER = 500


@dataclass(frozen=True)
class Run:
    name: str
    parameters: Mapping[str, Any]
    metrics: Mapping[str, float]
    write_artifacts: Callable[[Path], None] | None = None  # Into a scratch folder.
    children: Sequence["Run"] = field(default_factory=tuple)


def scores_as_metrics(scores: Scores) -> dict[str, float]:
    by_regime = {
        f"{regime}/{name}": each[name]
        for regime, each in scores.by_regime().items()
        for name in ("mape_pct", "coverage_pct")
    }
    return {**scores.figures(), **by_regime}


def record_if_possible(home: Home, experiment: str, run: Run) -> str | None:
    """For work that needs no extra itself."""
    if extras.installed("mlflow") and extras.installed("matplotlib"):
        return record(home, experiment, run)
    log.info("this is not logged to MLflow, which comes with the 'train' extra")
    return None


def record(home: Home, experiment: str, run: Run) -> str | None:
    """The run's id; None, with a warning, if MLflow cannot take it. No result depends on this."""
    server.prepare_environment()
    try:
        from mlflow import MlflowClient

        client = MlflowClient(server.users_uri() or server.home_uri(home))
        return _log(client, _experiment_id(client, home, experiment), run, {})
    except Exception as error:  # MLflow passes on the errors of whichever store and transport it uses.
        log.warning("warning: the run is not in MLflow (%.200s)", " ".join(str(error).split()))
        return None


def _experiment_id(client: Any, home: Home, name: str) -> str:
    from mlflow.exceptions import MlflowException

    if not client.get_experiment_by_name(name):
        artifacts = None if server.remote_uri() else (home.mlflow / "artifacts").as_uri()
        try:  # The tag makes the UI open on runs and metrics, not on LLM traces.
            client.create_experiment(name, artifacts, {"mlflow.experimentKind": "custom_model_development"})
        except MlflowException:
            if not client.get_experiment_by_name(name):  # Or another training has just made it.
                raise
    found = client.get_experiment_by_name(name)
    if found.lifecycle_stage == "deleted":
        client.restore_experiment(found.experiment_id)
    return str(found.experiment_id)


def _log(client: Any, experiment_id: str, run: Run, tags: dict[str, str]) -> str:
    from mlflow.entities import Metric, Param

    run_id: str = client.create_run(experiment_id, run_name=run.name, tags=tags).info.run_id
    now, status = int(1000 * time.time()), "FAILED"
    try:
        metrics = [Metric(name, float(value), now, 0) for name, value in run.metrics.items()]
        parameters = [Param(name, str(value)[:_LONGEST_PARAMETER]) for name, value in run.parameters.items()]
        client.log_batch(run_id, metrics, parameters)
        for child in run.children:
            _log(client, experiment_id, child, {"mlflow.parentRunId": run_id})
        if run.write_artifacts:
            with tempfile.TemporaryDirectory() as folder:
                run.write_artifacts(Path(folder))
                client.log_artifacts(run_id, folder)
        status = "FINISHED"
    finally:
        client.set_terminated(run_id, status)
    return run_id
