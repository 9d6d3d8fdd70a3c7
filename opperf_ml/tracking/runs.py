"""Logging a training or an evaluation as an MLflow run."""

import json
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.core import extras
from opperf_ml.core.home import Home
from opperf_ml.data.rows import Rows
from opperf_ml.query.scores import Scores
from opperf_ml.tracking import pyfunc, server

log = logging.getLogger(__name__)

_LONGEST_PARAMETER = 500
_MOST_TABULATED = 10_000


class Dataset(NamedTuple):
    context: str  # "training" or "held-out"
    rows: Rows
    origin: str


@dataclass(frozen=True)
class Run:
    name: str
    parameters: Mapping[str, Any]
    metrics: Mapping[str, float]
    write_artifacts: Callable[[Path], None] | None = (
        None  # Into a scratch folder. Each PNG is also logged as an image.
    )
    children: Sequence["Run"] = field(default_factory=tuple)
    began_at: float | None = None  # Seconds since the epoch.
    ended_at: float | None = None
    datasets: Sequence[Dataset] = ()
    curves: Callable[[], Mapping[str, Mapping[int, float]]] = dict  # Metrics by step.
    table: Mapping[str, Sequence[Any]] | None = None  # By column.
    bundle: Bundle | None = None


def scores_as_metrics(scores: Scores) -> dict[str, float]:
    by_regime = {
        f"{regime}/{name}": each[name]
        for regime, each in scores.by_regime().items()
        for name in ("mape_pct", "coverage_pct")
    }
    return {**scores.figures(), **by_regime}


def scores_as_table(scores: Scores) -> dict[str, list[Any]]:
    """The worst shapes first."""
    errors = 100 * (scores.predicted_us / scores.rows.latency_us - 1)
    shown = np.argsort(-np.abs(errors), kind="stable")[:_MOST_TABULATED]
    shapes = [scores.family.decode(codes) for codes in scores.rows.codes[shown]]
    times = {
        "latency_us": scores.rows.latency_us,
        "predicted_us": scores.predicted_us,
        "error_pct": errors,
    }
    times |= {"low_us": scores.low_us, "high_us": scores.high_us}
    fields = {name: [shape[name] for shape in shapes] for name in scores.family.names}
    return fields | {name: column[shown].round(3).tolist() for name, column in times.items()}


def record_if_possible(home: Home, experiment: str, run: Run) -> str | None:
    """For work that needs no extra itself."""
    if extras.installed("mlflow") and extras.installed("matplotlib"):
        return record(home, experiment, run)
    log.info("this is not logged to MLflow, which comes with the 'train' extra")
    return None


def record(home: Home, experiment: str, run: Run) -> str | None:
    """The run's id; None, with a warning, if MLflow cannot take it. No result depends on this."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore"
            )  # MLflow's use of its own dependencies is nothing that a user can act on.
            client = server.client(home)
            return _log(client, _experiment_id(client, home, experiment), run, {})
    except (
        Exception
    ) as error:  # MLflow passes on the errors of whichever store and transport it uses.
        log.warning("warning: the run is not in MLflow (%.200s)", " ".join(str(error).split()))
        return None


def _experiment_id(client: Any, home: Home, name: str) -> str:
    from mlflow.exceptions import MlflowException

    if not client.get_experiment_by_name(name):
        artifacts = None if server.remote_uri() else (home.mlflow / "artifacts").as_uri()
        try:  # The tag makes the UI open on runs and metrics, not on LLM traces.
            client.create_experiment(
                name, artifacts, {"mlflow.experimentKind": "custom_model_development"}
            )
        except MlflowException:
            if not client.get_experiment_by_name(name):  # Or another training has just made it.
                raise
    found = client.get_experiment_by_name(name)
    if found.lifecycle_stage == "deleted":
        client.restore_experiment(found.experiment_id)
    return str(found.experiment_id)


def _log(client: Any, experiment_id: str, run: Run, tags: dict[str, str]) -> str:
    from mlflow.entities import Metric, Param

    began_ms, ended_ms = (each and int(1000 * each) for each in (run.began_at, run.ended_at))
    run_id: str = client.create_run(experiment_id, began_ms, tags, run.name).info.run_id
    now, status = int(1000 * time.time()), "FAILED"
    try:
        metrics = [Metric(name, float(value), now, 0) for name, value in run.metrics.items()]
        metrics += [
            Metric(name, y, now, step)
            for name, curve in run.curves().items()
            for step, y in curve.items()
        ]
        parameters = [
            Param(name, str(value)[:_LONGEST_PARAMETER]) for name, value in run.parameters.items()
        ]
        client.log_batch(run_id, metrics, parameters)
        if run.datasets:
            client.log_inputs(run_id, list(map(_as_input, run.datasets)))
        for child in run.children:
            _log(client, experiment_id, child, {"mlflow.parentRunId": run_id})
        if run.table:
            client.log_table(run_id, dict(run.table), "shapes.json")
        if run.write_artifacts:
            _log_artifacts(client, run_id, run.write_artifacts)
        if run.bundle:
            pyfunc.log_bundle(client, experiment_id, run_id, run.bundle)
        status = "FINISHED"
    finally:
        client.set_terminated(run_id, status, ended_ms)
    return run_id


def _as_input(dataset: Dataset) -> Any:
    from mlflow import entities

    source, profile = (
        json.dumps({"uri": dataset.origin[:_LONGEST_PARAMETER]}),
        json.dumps({"num_rows": len(dataset.rows)}),
    )
    name = f"{dataset.context}, {len(dataset.rows)} shapes"
    logged = entities.Dataset(name, dataset.rows.digest(), "local", source, profile=profile)
    return entities.DatasetInput(
        logged, [entities.InputTag("mlflow.data.context", dataset.context)]
    )


def _log_artifacts(client: Any, run_id: str, write: Callable[[Path], None]) -> None:
    """An image with a key is one that the UI's charts show for several runs at once."""
    from PIL import Image

    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        client.log_artifacts(run_id, folder)
        for path in sorted(Path(folder).glob("*.png")):
            with Image.open(path) as image:
                client.log_image(run_id, image, key=path.stem, step=0, synchronous=True)
