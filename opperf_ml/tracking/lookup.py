"""Finding logged runs again: links into MLflow's UI, and the bundles that the runs hold."""

import json
import logging
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.file import read_bundle
from opperf_ml.core import extras
from opperf_ml.core.errors import OpperfError, UsageError
from opperf_ml.core.home import Home
from opperf_ml.tracking import server

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as LoggedRun

log = logging.getLogger(__name__)

_RUN_ID = re.compile(r"[0-9a-f]{32}")
_RUNS_SEARCHED = 200
_NOT_GENAI = "workflowType=machine_learning"  # Opens the UI's pages for runs, not for LLM traces.
# Two runs are worth comparing if they agree in these parameters.
_COMPARABLE_IN = ("hardware", "holdout_digest", "model")


def is_run_id(text: str) -> bool:
    return bool(_RUN_ID.fullmatch(text))


def run_links(home: Home, run_id: str | None) -> dict[str, str]:
    """Links to the runs of a run's experiment, and to its comparison with the one before it.

    There are none if the run was not logged, or if MLflow cannot be read.
    """
    if not run_id:
        return {}
    try:
        client = server.client(home)
        return _links(client, client.get_run(run_id), server.DEFAULT_PORT)
    except Exception as error:  # MLflow passes on the errors of its store and its transport.
        log.warning("warning: MLflow gives no links (%.200s)", error)
        return {}


def experiment_links(home: Home, port: int) -> dict[str, dict[str, str]]:
    """The links of the latest run of each of our experiments. The most recent comes first."""
    try:
        client = server.client(home)
        latest = _latest_runs(client)
        newest_first = sorted(latest, key=lambda name: -latest[name].info.start_time)
        return {name: _links(client, latest[name], port) for name in newest_first}
    except Exception as error:  # MLflow passes on the errors of its store and its transport.
        log.warning("warning: MLflow gives no links (%.200s)", error)
        return {}


def _latest_runs(client: "MlflowClient") -> dict[str, "LoggedRun"]:
    """The latest run of each of our experiments that has one, by the experiment's name."""
    latest = {}
    for experiment in client.search_experiments(filter_string="name LIKE 'opperf-ml %'"):
        if runs := _top_level_runs(client, experiment.experiment_id):
            latest[experiment.name] = runs[0]
    return latest


def _top_level_runs(client: "MlflowClient", experiment_id: str) -> list["LoggedRun"]:
    """The runs that are no child of another, with the latest first."""
    runs = client.search_runs(
        [experiment_id], "params.hardware LIKE '%'", max_results=_RUNS_SEARCHED
    )
    return [run for run in runs if server.PARENT_TAG not in run.data.tags]


def _links(client: "MlflowClient", run: "LoggedRun", port: int) -> dict[str, str]:
    ui = _ui_address(port)
    experiment_id = run.info.experiment_id
    links = {"runs": f"{ui}/experiments/{experiment_id}/runs?{_NOT_GENAI}"}
    if previous := _previous_comparable_run(client, run):
        run_ids = quote(json.dumps([previous.info.run_id, run.info.run_id]))
        experiment_ids = quote(json.dumps([experiment_id]))
        query = f"runs={run_ids}&experiments={experiment_ids}&{_NOT_GENAI}"
        links["comparison"] = f"{ui}/compare-runs?{query}"
    return links


def _ui_address(port: int) -> str:
    """The start of every link. It leaves out any user name and password of a remote server."""
    url = urlsplit(server.remote_uri() or f"http://{server.LOOPBACK}:{port}")
    _credentials, _, host = url.netloc.rpartition("@")
    return f"{url.scheme}://{host}{url.path.rstrip('/')}/#"


def _previous_comparable_run(client: "MlflowClient", run: "LoggedRun") -> "LoggedRun | None":
    for other in _top_level_runs(client, run.info.experiment_id):
        is_comparable = all(
            other.data.params.get(name) == run.data.params.get(name) for name in _COMPARABLE_IN
        )
        if is_comparable and other.info.run_id != run.info.run_id:
            return other
    return None


def run_bundles(home: Home, run_id: str) -> list[Bundle]:
    """The bundle that a training logged. That of a whole deployment has one for each op."""
    extras.require("train", "reading a run", "mlflow")
    run_id = str(run_id).strip().lower()
    if not is_run_id(run_id):
        raise UsageError(
            f"the run is {run_id!r:.60}; it must be an MLflow run's id, of 32 hexadecimal digits"
        )
    try:
        bundles = _download_bundles(server.client(home), run_id)
    except OpperfError:
        raise
    except Exception as error:
        reason = server.on_one_line(error)
        raise UsageError(f"cannot read the run {run_id} from MLflow: {reason:.200}") from error
    if not bundles:
        raise UsageError(f"the run {run_id} holds no model; name the run of a training")
    return bundles


def _download_bundles(client: "MlflowClient", run_id: str) -> list[Bundle]:
    """The bundles of a run and of its children."""
    run = client.get_run(run_id)
    children = client.search_runs(
        [run.info.experiment_id], f"tags.`{server.PARENT_TAG}` = '{run_id}'"
    )
    bundles = [_download_bundle(client, holder) for holder in (run, *children)]
    return [bundle for bundle in bundles if bundle is not None]


def _download_bundle(client: "MlflowClient", run: "LoggedRun") -> Bundle | None:
    op = run.data.params.get("op", "")
    if not op.isidentifier():
        return None
    file_name = f"{op}.npz"
    if file_name not in [artifact.path for artifact in client.list_artifacts(run.info.run_id)]:
        return None
    with tempfile.TemporaryDirectory() as folder:
        return read_bundle(Path(client.download_artifacts(run.info.run_id, file_name, folder)))
