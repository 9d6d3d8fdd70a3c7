"""The `opperf-ml` command, which parses flags and prints results.

The work is in `opperf_ml.workflows`. Each subcommand is a module `NAME_command` with
`add_arguments(parser)` and `run(args)`, which may return an exit status.
"""

import argparse
import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from opperf_ml.cli.flags import with_flags
from opperf_ml.core.errors import OpperfError, UsageError
from opperf_ml.version import __version__

log = logging.getLogger("opperf_ml")

_COMMANDS = {
    "train": "measure if needed, then tune, fit, score, log and save a model",
    "sample": "measure shapes on a device, or replay a table",
    "define": "define an op of your own, with its variants",
    "predict": "predict one shape, a sweep or a table",
    "explain": "say what limits a kernel, and what is behind its prediction",
    "step": "predict a whole LLM step, operator by operator",
    "memory": "show whether a deployment fits, and where its memory goes",
    "simulate": "simulate serving a load: TTFT, TPOT and throughput",
    "fit-runs": "correct the step model with the results of `vllm bench serve`",
    "plan": "find the best way to split a model over some devices",
    "evaluate": "score the saved model on fresh measurements, or the step model on a trace",
    "audit": "list the kernels of a profile that run slower than they should",
    "compare": "compare two chips, labels, bundles or MLflow runs",
    "import": "add profiles or tables to the measurement store",
    "export": "write stored measurements, or predicted tables for other tools",
    "restore": "bring back the model that the last training replaced, or install a run's",
    "status": "list the measurements and models at hand",
    "repair": "check the measurement store, and keep the sound rows of a damaged one",
    "doctor": "check this machine's device and software",
    "warmup": "compile now, as for a container image",
    "ui": "serve the MLflow UI on loopback",
}

_USER_ERROR = 2
# A shell reports a program that a signal ended as 128 plus the signal's number.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


class _Parser(argparse.ArgumentParser):
    """A parser that raises on a mistake, so that it gets one line like any other."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


class _FlagFormatter(logging.Formatter):
    """A formatter that shows the keywords in the library's messages as flags."""

    def format(self, record: logging.LogRecord) -> str:
        return with_flags(super().format(record))


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command line, by default this process's, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A user's text may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = _parser(words).parse_args(words or ["--help"])
        with _messages_on_stderr():
            return args.run(args) or 0
    except BrokenPipeError:
        # Otherwise the flush at exit complains again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (OpperfError, OSError) as error:
        _complain(with_flags(str(error)))
        return _USER_ERROR
    except KeyboardInterrupt:
        _complain("interrupted. What was measured is stored; the same command goes on from there")
        return _INTERRUPTED


@contextmanager
def _messages_on_stderr() -> Iterator[None]:
    """Show the library's progress and Python's warnings, one line each."""
    handler = logging.StreamHandler()
    handler.setFormatter(_FlagFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("warning: %s", message)
            yield
    finally:
        log.removeHandler(handler)


def _complain(message: str) -> None:
    one_line = " ".join(message.splitlines())
    print(f"opperf-ml: {one_line}", file=sys.stderr)


def _parser(words: list[str]) -> argparse.ArgumentParser:
    """Build the parser, with the flags of only those subcommands that `words` names."""
    # Without abbreviations, a new flag can never change what an existing command line means.
    parser = _Parser(
        prog="opperf-ml",
        description="Predict operator latency for LLM inference.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"opperf-ml {__version__}")
    _add_common_flags(parser, default=None)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary.capitalize() + ".", allow_abbrev=False
        )
        if name in words:  # Only the command in use is imported, to keep start-up short.
            module = importlib.import_module(f"opperf_ml.cli.{name.replace('-', '_')}_command")
            module.add_arguments(command)
            # A default here would overwrite a flag that was given before the subcommand.
            _add_common_flags(command, default=argparse.SUPPRESS)
            command.set_defaults(run=module.run)
    return parser


def _add_common_flags(parser: argparse.ArgumentParser, default: str | None) -> None:
    parser.add_argument(
        "--home",
        metavar="DIR",
        default=default,
        help="folder of measurements, models and MLflow data",
    )
    parser.add_argument(
        "--json", action="store_true", default=default, help="print the result as JSON"
    )
