"""`opperf-ml warmup`: compile now, as for a container image."""

import argparse

from opperf_ml.cli.printing import report
from opperf_ml.workflows import warmup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The cache is beside the package, or else in the user's cache folder."
        " NUMBA_CACHE_DIR moves it. It may be read-only afterwards."
    )


def run(args: argparse.Namespace) -> None:
    seconds = warmup()
    report(args, {"seconds": seconds}, f"Everything is compiled, after {seconds:.1f} s.")
