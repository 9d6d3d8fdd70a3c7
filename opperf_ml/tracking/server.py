"""Where MLflow keeps its data, and the settings that keep it quiet and local."""

import os
import shutil
import socket
import sqlite3
import sys
import uuid
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import quote

from opperf_ml.core.errors import StoreError, UsageError
from opperf_ml.core.home import Home
from opperf_ml.core.locks import locked

LOOPBACK, DEFAULT_PORT = "127.0.0.1", 5000
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
# MLflow's own defaults retry an unreachable server for minutes.
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def prepare_environment() -> None:
    """Call before importing MLflow, which reads some of these on import."""
    os.environ.update({**_DEFAULTS, **os.environ, **NO_TELEMETRY})


def users_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def remote_uri() -> str | None:
    """The user's server, which has a UI and keeps the artifacts itself."""
    uri = users_uri()
    return uri if uri and uri.startswith(("http", "databricks")) else None


def client(home: Home) -> Any:
    prepare_environment()
    from mlflow import MlflowClient

    return MlflowClient(users_uri() or home_uri(home))


def home_uri(home: Home) -> str:
    """MLflow makes its tables in many steps, and never recovers from half of them. So it makes them elsewhere."""
    database, scratch = home.mlflow / "mlflow.db", home.mlflow / "being-made"
    with locked(home.mlflow / ".lock"):
        if not _is_complete(database):
            prepare_environment()
            from mlflow import MlflowClient

            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            made = scratch / f"{uuid.uuid4().hex}.db"  # MLflow remembers a store by its address.
            MlflowClient(_uri(made)).search_experiments()
            made.replace(database)
            shutil.rmtree(scratch, ignore_errors=True)
    return _uri(database)


def _is_complete(database: Path) -> bool:
    """The default experiment is the last thing that MLflow makes, so a database without one holds no run."""
    if not database.exists():
        return False
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        has_table = connection.execute(
            "SELECT 1 FROM sqlite_master WHERE name = 'experiments'"
        ).fetchone()
        return bool(has_table and connection.execute("SELECT 1 FROM experiments").fetchone())


def _uri(database: Path) -> str:
    return "sqlite:///" + quote(os.fsencode(database), safe="/ ")


def ui_command(home: Home, port: int) -> list[str]:
    """The command line that serves the runs on loopback, with the environment made ready for it."""
    try:
        socket.create_server((LOOPBACK, port)).close()
    except (OSError, OverflowError) as error:
        raise UsageError(
            f"cannot serve on port {port} ({error}); choose another with `port=`"
        ) from error
    try:
        uri = users_uri() or home_uri(home)
    except sqlite3.Error as error:
        raise StoreError(f"cannot open MLflow's database in {home.mlflow}: {error}") from error
    prepare_environment()
    os.environ.setdefault(
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false"
    )  # Background workers that we have no use for.
    artifacts = (home.mlflow / "artifacts").as_uri()
    options = [
        "--backend-store-uri",
        uri,
        "--default-artifact-root",
        artifacts,
        "--no-serve-artifacts",
    ]
    address = ["--host", LOOPBACK, "--port", str(port), "--workers", "1"]
    return [sys.executable, "-m", "mlflow", "server", *options, *address]
