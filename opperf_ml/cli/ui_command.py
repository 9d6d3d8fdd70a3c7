"""`opperf-ml ui`."""

import argparse
import os
import sys

from opperf_ml.cli.shared import positive_int, report
from opperf_ml.core import extras
from opperf_ml.core.home import Home
from opperf_ml.tracking import server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=positive_int, default=5000, help="on 127.0.0.1 (default: 5000)")


def run(args: argparse.Namespace) -> None:
    extras.require("train", "the MLflow UI", "mlflow")
    if uri := server.remote_uri():
        report(args, {"url": uri}, f"MLFLOW_TRACKING_URI is set, so the runs and their UI are at {uri}")
        return
    command, url = server.ui_command(Home.find(args.home), args.port), f"http://{server.LOOPBACK}:{args.port}"
    report(args, {"url": url}, f"Serving MLflow at {url}; Ctrl-C stops it")
    sys.stdout.flush()
    os.execv(command[0], command)
