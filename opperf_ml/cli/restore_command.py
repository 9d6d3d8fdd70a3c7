"""`opperf-ml restore`."""

import argparse

from opperf_ml.cli.shared import keywords, report
from opperf_ml.workflows import restore


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op", required=True)
    parser.add_argument("--hardware")


def run(args: argparse.Namespace) -> None:
    done = restore(**keywords(args))
    report(args, done, f"restored the previous {done.op} model for {done.hardware}; the same command undoes this")
