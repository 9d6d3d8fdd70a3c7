"""`opperf-ml ui`."""

import argparse
import os
import sys

from opperf_ml.cli.shared import links_text, positive_int, report
from opperf_ml.core import extras
from opperf_ml.core.home import Home
from opperf_ml.tracking import server
from opperf_ml.tracking.lookup import experiment_links


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--port",
        type=positive_int,
        default=server.DEFAULT_PORT,
        help="on 127.0.0.1 (default: 5000)",
    )


def run(args: argparse.Namespace) -> None:
    extras.require("train", "the MLflow UI", "mlflow")
    home, command = Home.find(args.home), None
    if url := server.remote_uri():
        lines = [f"MLFLOW_TRACKING_URI is set, so the runs and their UI are at {url}"]
    else:
        command, url = server.ui_command(home, args.port), f"http://{server.LOOPBACK}:{args.port}"
        lines = [f"Serving MLflow on port {args.port}; Ctrl-C stops it."]
    links = experiment_links(home, args.port)
    lines += [f"{name}\n{links_text(own)}" for name, own in links.items()] or [
        f"There are no runs yet at {url}"
    ]
    report(args, {"url": url, "links": links}, "\n".join(lines))
    if command:
        sys.stdout.flush()
        os.execv(command[0], command)
