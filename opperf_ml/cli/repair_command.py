"""`opperf-ml repair`: check the measurement store, and keep the sound rows of a damaged one."""

import argparse
from pathlib import Path

from opperf_ml.cli.printing import report
from opperf_ml.core.errors import counted
from opperf_ml.workflows import Repaired, repair


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A damaged file is kept beside the new one. Stop whatever uses the home first."


def run(args: argparse.Namespace) -> None:
    result = repair(home=args.home)
    report(args, result, _text(result))


def _text(result: Repaired) -> str:
    if not Path(result.store).exists():
        return f"There is no store at {result.store}, so nothing was checked."
    kept = counted(result.kept, "measurement")
    if result.damaged_file is None:
        return f"The store is sound, and has {kept}."
    lost = "an unknown number" if result.lost is None else f"{result.lost:,}"
    lines = [f"Kept {kept}, and lost {lost}.", f"The damaged store is now {result.damaged_file}"]
    if not result.had_checksums:
        lines.append("It was from before checksums, so a kept row may have a changed time.")
    return "\n".join(lines)
