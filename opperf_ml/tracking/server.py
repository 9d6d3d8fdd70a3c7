"""Where MLflow keeps its data, and the settings that keep it quiet and local."""

import os
from urllib.parse import quote

from opperf_ml.core.home import Home

NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
# MLflow's own defaults retry an unreachable server for minutes.
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def prepare_environment() -> None:
    """Call before importing MLflow, which reads some of these on import."""
    os.environ.update({**_DEFAULTS, **os.environ, **NO_TELEMETRY})


def users_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def home_uri(home: Home) -> str:
    home.mlflow.mkdir(parents=True, exist_ok=True)
    return "sqlite:///" + quote(str(home.mlflow / "mlflow.db"), safe="/ ")
