"""`opperf-ml doctor`: check this machine's device and software, for a report to paste in a bug."""

import argparse
import dataclasses
from typing import Any

from opperf_ml.cli.flags import with_flags
from opperf_ml.cli.measuring_options import add_device_arguments
from opperf_ml.cli.parsing import keywords
from opperf_ml.cli.printing import columns, report
from opperf_ml.core.errors import counted
from opperf_ml.measure.run.jobs import shape_text
from opperf_ml.measure.run.options import TIMERS
from opperf_ml.ops import FAMILIES
from opperf_ml.workflows import doctor
from opperf_ml.workflows._doctor import Diagnosis


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_arguments(parser)
    parser.add_argument(
        "--timer",
        type=str.lower,
        choices=TIMERS,
        help="the timer to try (default: as for sampling)",
    )


def run(args: argparse.Namespace) -> int:
    """Print the diagnosis, and return the exit status, which is 1 if anything is wrong."""
    diagnosis = _naming_flags(doctor(**keywords(args)))
    result = {
        **diagnosis.facts,
        "ok": diagnosis.ok,
        "problems": diagnosis.problems,
        "notes": diagnosis.notes,
        "checks": diagnosis.checks,
    }
    report(args, result, _text(diagnosis))
    return 0 if diagnosis.ok else 1


def _naming_flags(diagnosis: Diagnosis) -> Diagnosis:
    """The diagnosis with each keyword in its texts shown as the command's flag."""
    return dataclasses.replace(
        diagnosis,
        problems=[with_flags(problem) for problem in diagnosis.problems],
        notes=[with_flags(note) for note in diagnosis.notes],
        checks=[{**check, "detail": with_flags(check["detail"])} for check in diagnosis.checks],
    )


def _text(diagnosis: Diagnosis) -> str:
    remarks = [f"note: {note}" for note in diagnosis.notes]
    remarks += [f"problem: {problem}" for problem in diagnosis.problems]
    failed_checks = [check for check in diagnosis.checks if check["status"] == "failed"]
    faults = len(diagnosis.problems) + len(failed_checks)
    paragraphs = [
        columns(list(diagnosis.facts.items())),
        columns([_check_row(check) for check in diagnosis.checks]),
        "\n".join(remarks),
        f"{counted(faults, 'problem')} found" if faults else "No problem found",
    ]
    return "\n\n".join(filter(None, paragraphs))


def _check_row(check: dict[str, Any]) -> list[str]:
    shape = shape_text(FAMILIES[check["op"]], check["shape"])
    return [check["status"], check["op"], f"{shape}: {check['detail']}"]
