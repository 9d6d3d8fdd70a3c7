"""`opperf-ml restore`: bring back the model that a training replaced, or install a run's."""

import argparse

from opperf_ml.cli.parsing import keywords
from opperf_ml.cli.printing import report
from opperf_ml.workflows import Restored, restore


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op")
    parser.add_argument("--hardware")
    # `args.run` is taken: it is the subcommand's function.
    parser.add_argument(
        "--run", dest="run_id", metavar="ID", help="install the model of this MLflow run instead"
    )


def run(args: argparse.Namespace) -> None:
    result = restore(**keywords(args, "run_id"), run=args.run_id)
    models = result if isinstance(result, list) else [result]
    describe = _swapped_text if args.run_id is None else _installed_text
    report(args, result, "\n".join(map(describe, models)))


def _swapped_text(restored: Restored) -> str:
    return (
        f"restored the previous {restored.op} model for {restored.hardware};"
        " the same command undoes this"
    )


def _installed_text(restored: Restored) -> str:
    return f"installed the run's {restored.op} model as {restored.model}"
