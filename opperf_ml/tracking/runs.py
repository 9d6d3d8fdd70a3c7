"""Logging a training or an evaluation as an MLflow run. No result depends on its success."""

import json
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.core import extras
from opperf_ml.core.home import Home
from opperf_ml.data.rows import Rows
from opperf_ml.query.scores import Scores
from opperf_ml.tracking import pyfunc, server

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import DatasetInput

log = logging.getLogger(__name__)

_LONGEST_PARAMETER = 500
_MOST_TABULATED = 10_000
# This makes the UI open on runs and metrics, not on LLM traces.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


class Dataset(NamedTuple):
    """Rows that a run used. Only their count, digest and origin are logged."""

    context: str  # "training" or "held-out"
    rows: Rows
    origin: str


@dataclass(frozen=True)
class Run:
    """All that one run logs.

    Attributes:
        name: The run's name in the UI.
        parameters: What it was given. Each is logged as text.
        metrics: Its results.
        write_artifacts: Writes its files into a scratch folder. A PNG is also logged as an image.
        children: The runs nested under it.
        began_at: When it began, in seconds since the epoch. By default, when it is logged.
        ended_at: When it ended, likewise.
        datasets: The rows that it used.
        curves: Gives the metrics that have a value at each of several steps.
        table: Its shapes, by column.
        bundle: The model that it trained.
    """

    name: str
    parameters: Mapping[str, object]
    metrics: Mapping[str, float]
    write_artifacts: Callable[[Path], None] | None = None
    children: Sequence["Run"] = ()
    began_at: float | None = None
    ended_at: float | None = None
    datasets: Sequence[Dataset] = ()
    curves: Callable[[], Mapping[str, Mapping[int, float]]] = dict
    table: Mapping[str, Sequence[object]] | None = None
    bundle: Bundle | None = None


def scores_as_metrics(scores: Scores) -> dict[str, float]:
    """Every overall figure, each regime's error and coverage, and any regret."""
    metrics = scores.figures()
    for regime, figures in scores.by_regime().items():
        metrics[f"{regime}/mape_pct"] = figures["mape_pct"]
        metrics[f"{regime}/coverage_pct"] = figures["coverage_pct"]
    if regret := scores.regret():
        metrics |= {name: value for name, value in regret.items() if name.endswith("_pct")}
    return metrics


def scores_as_table(scores: Scores) -> dict[str, list[object]]:
    """The shapes with their measured and predicted times, by column. The worst come first."""
    errors_pct = 100 * (scores.predicted_us / scores.rows.latency_us - 1)
    shown = np.argsort(-np.abs(errors_pct), kind="stable")[:_MOST_TABULATED]
    shapes = [scores.family.decode(codes) for codes in scores.rows.codes[shown]]
    table = {name: [shape[name] for shape in shapes] for name in scores.family.names}
    results = {
        "latency_us": scores.rows.latency_us,
        "predicted_us": scores.predicted_us,
        "error_pct": errors_pct,
        "low_us": scores.low_us,
        "high_us": scores.high_us,
    }
    return table | {name: column[shown].round(3).tolist() for name, column in results.items()}


def record_if_possible(home: Home, experiment: str, run: Run) -> str | None:
    """Like `record`, for work that can be done without the extra that holds MLflow."""
    if extras.installed("mlflow") and extras.installed("matplotlib"):
        return record(home, experiment, run)
    log.info("this is not logged to MLflow, which comes with the 'train' extra")
    return None


def record(home: Home, experiment: str, run: Run) -> str | None:
    """Log a run and return its id. If MLflow cannot take it, warn and return None."""
    try:
        with warnings.catch_warnings():
            # MLflow's use of its own dependencies is nothing that a user can act on.
            warnings.simplefilter("ignore")
            client = server.client(home)
            return _log_run(client, _experiment_id(client, home, experiment), run, tags={})
    except Exception as error:  # MLflow passes on the errors of its store and its transport.
        log.warning("warning: the run is not in MLflow (%.200s)", server.on_one_line(error))
        return None


def _experiment_id(client: "MlflowClient", home: Home, name: str) -> str:
    """The id of the named experiment, which is made if it is new and restored if it was deleted."""
    from mlflow.exceptions import MlflowException

    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        artifacts = None if server.remote_uri() else server.artifacts_uri(home)
        try:
            return str(client.create_experiment(name, artifacts, _EXPERIMENT_TAGS))
        except MlflowException:
            experiment = client.get_experiment_by_name(name)  # Another run may just have made it.
            if experiment is None:
                raise
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    return str(experiment.experiment_id)


def _log_run(client: "MlflowClient", experiment_id: str, run: Run, tags: dict[str, str]) -> str:
    began_ms = _milliseconds(run.began_at)
    run_id: str = client.create_run(experiment_id, began_ms, tags, run.name).info.run_id
    status = "FAILED"
    try:
        _log_metrics_and_parameters(client, run_id, run)
        if run.datasets:
            client.log_inputs(run_id, [_as_input(dataset) for dataset in run.datasets])
        for child in run.children:
            _log_run(client, experiment_id, child, tags={server.PARENT_TAG: run_id})
        if run.table:
            client.log_table(run_id, dict(run.table), "shapes.json")
        if run.write_artifacts:
            _log_artifacts(client, run_id, run.write_artifacts)
        if run.bundle:
            pyfunc.log_bundle(client, experiment_id, run_id, run.bundle)
        status = "FINISHED"
    finally:
        client.set_terminated(run_id, status, _milliseconds(run.ended_at))
    return run_id


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else int(1000 * seconds)


def _log_metrics_and_parameters(client: "MlflowClient", run_id: str, run: Run) -> None:
    from mlflow.entities import Metric, Param

    now_ms = int(1000 * time.time())
    metrics = [Metric(name, float(value), now_ms, step=0) for name, value in run.metrics.items()]
    for name, curve in run.curves().items():
        metrics += [Metric(name, value, now_ms, step) for step, value in curve.items()]
    parameters = [
        Param(name, str(value)[:_LONGEST_PARAMETER]) for name, value in run.parameters.items()
    ]
    client.log_batch(run_id, metrics, parameters)


def _as_input(dataset: Dataset) -> "DatasetInput":
    from mlflow import entities

    logged = entities.Dataset(
        name=f"{dataset.context}, {len(dataset.rows)} shapes",
        digest=dataset.rows.digest(),
        source_type="local",
        source=json.dumps({"uri": dataset.origin[:_LONGEST_PARAMETER]}),
        profile=json.dumps({"num_rows": len(dataset.rows)}),
    )
    context = entities.InputTag("mlflow.data.context", dataset.context)
    return entities.DatasetInput(logged, [context])


def _log_artifacts(client: "MlflowClient", run_id: str, write: Callable[[Path], None]) -> None:
    from PIL import Image

    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        client.log_artifacts(run_id, folder)
        # The UI's charts show an image that has a key for several runs at once.
        for path in sorted(Path(folder).glob("*.png")):
            with Image.open(path) as image:
                client.log_image(run_id, image, key=path.stem, step=0, synchronous=True)
