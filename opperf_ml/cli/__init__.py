"""The `opperf-ml` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`.

This package parses and prints. The work is in `opperf_ml.workflows`.
"""

import argparse
import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from opperf_ml.cli.flags import with_flags
from opperf_ml.core.errors import OpperfError, UsageError
from opperf_ml.version import __version__

_COMMANDS = {
    "train": "measure if needed, then tune, fit, score, log and save a model",
    "sample": "measure shapes on a device, or replay a table",
    "predict": "predict one shape, a sweep or a table",
    "explain": "show the tiling, work terms and corrections behind a prediction",
    "step": "predict a whole LLM step, operator by operator",
    "simulate": "simulate serving a load: TTFT, TPOT and throughput",
    "plan": "find the best way to split a model over some devices",
    "evaluate": "score the saved model on fresh measurements, or the step model on a trace",
    "audit": "list the kernels of a profile that run slower than they should",
    "compare": "compare two chips, labels, bundles or MLflow runs",
    "import": "add profiles or tables to the measurement store",
    "export": "write stored measurements, or predicted tables for other tools",
    "restore": "bring back the model that the last training replaced, or install a run's",
    "status": "list the measurements and models at hand",
    "doctor": "check this machine's device and software",
    "warmup": "compile now, as for a container image",
    "ui": "serve the MLflow UI on loopback",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


class _FlagFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return with_flags(super().format(record))


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    log = logging.getLogger("opperf_ml")
    handler = logging.StreamHandler()
    handler.setFormatter(_FlagFormatter())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            errors="backslashreplace"
        )  # A user's text may not fit the terminal's encoding.
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        args = _parser(words).parse_args(words or ["--help"])
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("warning: %s", message)
            return args.run(args) or 0
    except BrokenPipeError:
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
        )  # Or the flush at exit complains again.
        return 141
    except (OpperfError, OSError) as error:
        print(f"opperf-ml: {' '.join(with_flags(str(error)).splitlines())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(
            "opperf-ml: interrupted. What was measured is stored; the same command goes on from there",
            file=sys.stderr,
        )
        return 130
    finally:
        log.removeHandler(handler)


def _parser(words: list[str]) -> argparse.ArgumentParser:
    # Without abbreviations, a new flag can never change what an existing command line means.
    parser = _Parser(
        prog="opperf-ml",
        description="Predict operator latency for LLM inference.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"opperf-ml {__version__}")
    _add_shared(parser, default=None)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary.capitalize() + ".", allow_abbrev=False
        )
        if name in words:  # Only the command in use is imported, to keep start-up short.
            module = importlib.import_module(f"opperf_ml.cli.{name}_command")
            module.add_arguments(command)
            _add_shared(command, default=argparse.SUPPRESS)
            command.set_defaults(run=module.run)
    return parser


def _add_shared(parser: argparse.ArgumentParser, default: str | None) -> None:
    parser.add_argument(
        "--home",
        metavar="DIR",
        default=default,
        help="folder of measurements, models and MLflow data",
    )
    parser.add_argument(
        "--json", action="store_true", default=default, help="print the result as JSON"
    )
