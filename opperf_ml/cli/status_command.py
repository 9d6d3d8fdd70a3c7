"""`opperf-ml status`."""

import argparse
from typing import Any

from opperf_ml.cli.shared import columns, keywords, report
from opperf_ml.workflows import status

_FIGURES = (
    "name",
    "cores",
    "clock_mhz",
    "l2_mib",
    "memory_gib",
    "bandwidth_tb_s",
    "fp16_tflops",
    "int8_tops",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--profiles", action="store_true", help="list the hardware profiles instead"
    )


def run(args: argparse.Namespace) -> None:
    found = status(**keywords(args))
    if args.profiles:
        rows = [
            [f"{each[name]}?" if name in each["unconfirmed"] else each[name] for name in _FIGURES]
            for each in found
        ]
        report(args, found, columns([_FIGURES, *rows]) + "\n\n? marks an unconfirmed figure.")
        return
    tables = _table("Measurements", found.measurements), _table("Models", found.models)
    report(args, found, "\n\n".join([f"Home: {found.home}", *tables, *found.problems]))


def _table(title: str, rows: list[dict[str, Any]]) -> str:
    if not rows:
        return f"{title}: none"
    names = list(dict.fromkeys(name for row in rows for name in row))
    return f"{title}:\n" + columns(
        [names, *([row.get(name, "") for name in names] for row in rows)]
    )
