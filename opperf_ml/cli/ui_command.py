"""`opperf-ml ui`: serve the MLflow UI on loopback, and print links to the runs."""

import argparse
import os
import sys

from opperf_ml.cli.parsing import positive_int
from opperf_ml.cli.printing import links_text, report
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
    home = Home.find(args.home)
    if url := server.remote_uri():
        heading = f"MLFLOW_TRACKING_URI is set, so the runs and their UI are at {url}"
        _report_links(args, home, url, heading)
        return
    command = server.ui_command(home, args.port)
    url = f"http://{server.LOOPBACK}:{args.port}"
    _report_links(args, home, url, f"Serving MLflow on port {args.port}; Ctrl-C stops it.")
    sys.stdout.flush()  # The server replaces this process, and with it whatever is buffered.
    os.execv(command[0], command)


def _report_links(args: argparse.Namespace, home: Home, url: str, heading: str) -> None:
    links_by_experiment = experiment_links(home, args.port)
    lines = [heading]
    for experiment, links in links_by_experiment.items():
        lines += [experiment, links_text(links)]
    if not links_by_experiment:
        lines.append(f"There are no runs yet at {url}")
    report(args, {"url": url, "links": links_by_experiment}, "\n".join(lines))
