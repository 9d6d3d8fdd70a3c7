"""`opperf-ml restore`."""

import argparse

from opperf_ml.cli.shared import keywords, report
from opperf_ml.workflows import restore


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op")
    parser.add_argument("--hardware")
    parser.add_argument(
        "--run", dest="run_id", metavar="ID", help="install the model of this MLflow run instead"
    )


def run(args: argparse.Namespace) -> None:
    done = restore(**keywords(args, "run_id"), run=args.run_id)
    if args.run_id is None:
        report(
            args,
            done,
            f"restored the previous {done.op} model for {done.hardware}; the same command undoes this",
        )
        return
    installed = done if isinstance(done, list) else [done]
    report(
        args,
        done,
        "\n".join(f"installed the run's {each.op} model as {each.model}" for each in installed),
    )
