"""`opperf-ml ui`."""

import argparse
import os
import socket
import sys

from opperf_ml.cli.shared import positive_int, report
from opperf_ml.core import extras
from opperf_ml.core.errors import UsageError
from opperf_ml.core.home import Home
from opperf_ml.tracking import server

_LOOPBACK = "127.0.0.1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=positive_int, default=5000, help="on 127.0.0.1 (default: 5000)")


def run(args: argparse.Namespace) -> None:
    extras.require("train", "the MLflow UI", "mlflow")
    home = Home.find(args.home)
    uri = server.users_uri() or server.home_uri(home)
    if uri.startswith(("http", "databricks")):
        report(args, {"url": uri}, f"MLFLOW_TRACKING_URI is set, so the runs and their UI are at {uri}")
        return
    try:
        socket.create_server((_LOOPBACK, args.port)).close()
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot serve on port {args.port} ({error}); choose another with --port") from error
    url = f"http://{_LOOPBACK}:{args.port}"
    report(args, {"url": url}, f"Serving MLflow at {url}; Ctrl-C stops it")
    sys.stdout.flush()
    server.prepare_environment()
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")  # Background workers that we have no use for.
    artifacts = (home.mlflow / "artifacts").as_uri()
    options = ["--backend-store-uri", uri, "--default-artifact-root", artifacts, "--no-serve-artifacts"]
    address = ["--host", _LOOPBACK, "--port", str(args.port), "--workers", "1"]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", "server", *options, *address])
