"""`opperf-ml doctor`: check this machine's device and software, and print a report to paste into a bug."""

import argparse

from opperf_ml.cli.flags import with_flags
from opperf_ml.cli.measuring_options import add_device_arguments
from opperf_ml.cli.shared import columns, keywords, report
from opperf_ml.core.errors import counted
from opperf_ml.measure.run.jobs import shape_text
from opperf_ml.measure.run.options import TIMERS
from opperf_ml.ops import FAMILIES
from opperf_ml.workflows import doctor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_arguments(parser)
    parser.add_argument(
        "--timer",
        type=str.lower,
        choices=TIMERS,
        help="the timer to try (default: as for sampling)",
    )


def run(args: argparse.Namespace) -> int:
    """Exits with 1 if anything is wrong."""
    found = doctor(**keywords(args))
    problems, notes = list(map(with_flags, found.problems)), list(map(with_flags, found.notes))
    checks = [{**check, "detail": with_flags(check["detail"])} for check in found.checks]
    faults = len(problems) + sum(check["status"] == "failed" for check in checks)
    rows = [
        (c["status"], c["op"], f"{shape_text(FAMILIES[c['op']], c['shape'])}: {c['detail']}")
        for c in checks
    ]
    parts = [
        columns(list(found.facts.items())),
        columns(rows),
        "\n".join(
            [*(f"note: {text}" for text in notes), *(f"problem: {text}" for text in problems)]
        ),
        f"{counted(faults, 'problem')} found" if faults else "No problem found",
    ]
    result = {**found.facts, "ok": found.ok, "problems": problems, "notes": notes, "checks": checks}
    report(args, result, "\n\n".join(filter(None, parts)))
    return 0 if found.ok else 1
