"""Where MLflow keeps its data, and the settings that keep it quiet and local.

The data is a SQLite database in the home, unless the user has set MLFLOW_TRACKING_URI.
"""

import os
import shutil
import socket
import sqlite3
import sys
import uuid
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from opperf_ml.core.errors import StoreError, UsageError
from opperf_ml.core.home import Home
from opperf_ml.core.locks import locked

if TYPE_CHECKING:
    from mlflow import MlflowClient

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 5000
PARENT_TAG = "mlflow.parentRunId"
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
_DEFAULT_ENVIRONMENT = {
    # MLflow's own defaults retry an unreachable server for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def prepare_environment() -> None:
    """Set MLflow's variables. Call it before importing MLflow, which reads some on import."""
    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ.update(NO_TELEMETRY)


def users_uri() -> str | None:
    """The store that the user has chosen, if any."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def remote_uri() -> str | None:
    """The user's server, which has a UI and keeps the artifacts itself."""
    uri = users_uri()
    return uri if uri and uri.startswith(("http", "databricks")) else None


def artifacts_uri(home: Home) -> str:
    return (home.mlflow / "artifacts").as_uri()


def client(home: Home) -> "MlflowClient":
    """A client of the user's store, or else of the home's."""
    prepare_environment()
    from mlflow import MlflowClient

    return MlflowClient(users_uri() or home_uri(home))


def on_one_line(error: Exception) -> str:
    """An error's message without the line breaks that MLflow and its libraries put in."""
    return " ".join(str(error).split())


def home_uri(home: Home) -> str:
    """The address of the home's database, which is made if it is missing or half made."""
    database = home.mlflow / "mlflow.db"
    with locked(home.mlflow / ".lock"):
        if not _is_complete(database):
            _make_database(database, scratch=home.mlflow / "being-made")
    return _sqlite_uri(database)


def _make_database(database: Path, scratch: Path) -> None:
    """Make the database in a scratch folder, and move it into place once it is whole.

    MLflow makes its tables in many steps, and never recovers from half of them.
    """
    prepare_environment()
    from mlflow import MlflowClient

    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    # The name is new each time, because MLflow remembers a store by its address.
    new_database = scratch / f"{uuid.uuid4().hex}.db"
    MlflowClient(_sqlite_uri(new_database)).search_experiments()
    new_database.replace(database)
    shutil.rmtree(scratch, ignore_errors=True)


def _is_complete(database: Path) -> bool:
    """Whether it has an experiment.

    The default experiment is the last thing that MLflow makes, so a database without one holds
    no run.
    """
    if not database.exists():
        return False
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        table = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'experiments'")
        if table.fetchone() is None:
            return False
        return connection.execute("SELECT 1 FROM experiments").fetchone() is not None


def _sqlite_uri(database: Path) -> str:
    return "sqlite:///" + quote(os.fsencode(database), safe="/ ")


def ui_command(home: Home, port: int) -> list[str]:
    """The command line that serves the runs on loopback. The environment is made ready for it."""
    _check_port_is_free(port)
    try:
        store = users_uri() or home_uri(home)
    except sqlite3.Error as error:
        raise StoreError(f"cannot open MLflow's database in {home.mlflow}: {error}") from error
    prepare_environment()
    # We have no use for MLflow's background workers.
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    command = [sys.executable, "-m", "mlflow", "server"]
    command += ["--backend-store-uri", store]
    command += ["--default-artifact-root", artifacts_uri(home), "--no-serve-artifacts"]
    command += ["--host", LOOPBACK, "--port", str(port), "--workers", "1"]
    return command


def _check_port_is_free(port: int) -> None:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except (OSError, OverflowError) as error:
        raise UsageError(
            f"cannot serve on port {port} ({error}); choose another with `port=`"
        ) from error
