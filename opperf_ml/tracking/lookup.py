"""Finding logged runs again: links into the UI, and the bundles that they hold."""

import json
import logging
import re
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.bundle.file import read_bundle
from opperf_ml.core import extras
from opperf_ml.core.errors import OpperfError, UsageError
from opperf_ml.core.home import Home
from opperf_ml.ops import FAMILIES
from opperf_ml.tracking import server

log = logging.getLogger(__name__)

_RUN_ID = re.compile(r"[0-9a-f]{32}")
_RUNS_SEARCHED = 200
_NOT_GENAI = "workflowType=machine_learning"


def is_run_id(text: str) -> bool:
    return bool(_RUN_ID.fullmatch(text))


def run_links(home: Home, run_id: str | None) -> dict[str, str]:
    """To the runs of its experiment, and to its comparison with the one before it. Empty if MLflow cannot say."""
    try:
        client = server.client(home) if run_id else None
        return _links(client, client.get_run(run_id), server.DEFAULT_PORT) if client else {}
    except Exception as error:  # As in `runs.record`.
        log.warning("warning: MLflow gives no links (%.200s)", error)
        return {}


def experiment_links(home: Home, port: int) -> dict[str, dict[str, str]]:
    """For each of our experiments, the links of its latest run. The most recent comes first."""
    try:
        client = server.client(home)
        ours = client.search_experiments(filter_string="name LIKE 'opperf-ml %'")
        latest = {
            each.name: runs[0] for each in ours if (runs := _top_runs(client, each.experiment_id))
        }
        by_age = sorted(latest, key=lambda name: -latest[name].info.start_time)
        return {name: _links(client, latest[name], port) for name in by_age}
    except Exception as error:
        log.warning("warning: MLflow gives no links (%.200s)", error)
        return {}


def _top_runs(client: Any, experiment_id: str) -> list[Any]:
    """The latest first."""
    found = client.search_runs(
        [experiment_id], "params.hardware LIKE '%'", max_results=_RUNS_SEARCHED
    )
    return [run for run in found if "mlflow.parentRunId" not in run.data.tags]


def _links(client: Any, run: Any, port: int) -> dict[str, str]:
    def likeness(each: Any) -> list[str | None]:
        return [each.data.params.get(name) for name in ("hardware", "holdout_digest", "model")]

    experiment, parts = (
        run.info.experiment_id,
        urlsplit(server.remote_uri() or f"http://{server.LOOPBACK}:{port}"),
    )
    site = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/#"  # Without any password.
    links = {"runs": f"{site}/experiments/{experiment}/runs?{_NOT_GENAI}"}
    others = (each for each in _top_runs(client, experiment) if each.info.run_id != run.info.run_id)
    if previous := next((each for each in others if likeness(each) == likeness(run)), None):
        ids, experiments = (
            quote(json.dumps(each))
            for each in ([previous.info.run_id, run.info.run_id], [experiment])
        )
        links["comparison"] = (
            f"{site}/compare-runs?runs={ids}&experiments={experiments}&{_NOT_GENAI}"
        )
    return links


def run_bundles(home: Home, run_id: str) -> list[Bundle]:
    """The model that a training logged; for a whole deployment's, one for each op."""
    extras.require("train", "reading a run", "mlflow")
    if not is_run_id(run_id := str(run_id).strip().lower()):
        raise UsageError(
            f"the run is {run_id!r:.60}; it must be an MLflow run's id, of 32 hexadecimal digits"
        )
    try:
        client = server.client(home)
        run = client.get_run(run_id)
        children = client.search_runs(
            [run.info.experiment_id], f"tags.`mlflow.parentRunId` = '{run_id}'"
        )
        bundles = []
        for each in (run, *children):
            name, owner = f"{each.data.params.get('op')}.npz", each.info.run_id
            if each.data.params.get("op") in FAMILIES and name in [
                file.path for file in client.list_artifacts(owner)
            ]:
                with tempfile.TemporaryDirectory() as folder:
                    bundles.append(
                        read_bundle(Path(client.download_artifacts(owner, name, folder)))
                    )
    except OpperfError:
        raise
    except Exception as error:
        raise UsageError(
            f"cannot read the run {run_id} from MLflow: {' '.join(str(error).split()):.200}"
        ) from error
    if not bundles:
        raise UsageError(f"the run {run_id} holds no model; name the run of a training")
    return bundles
