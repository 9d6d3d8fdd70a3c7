"""`opperf-ml status`: list the measurements and models at hand, or the hardware profiles."""

import argparse
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from opperf_ml.cli.printing import columns, paragraphs, report
from opperf_ml.workflows import Status, status

_PROFILE_FIGURES = (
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
    if args.profiles:
        profiles = status(profiles=True, home=args.home)
        report(args, profiles, _profiles_text(profiles))
    else:
        contents = status(home=args.home)
        report(args, contents, _home_text(contents))


def _profiles_text(profiles: list[dict[str, Any]]) -> str:
    table = columns([_PROFILE_FIGURES, *map(_profile_row, profiles)])
    return paragraphs(table, "? marks an unconfirmed figure.")


def _profile_row(profile: dict[str, Any]) -> list[object]:
    return [
        f"{profile[name]}?" if name in profile["unconfirmed"] else profile[name]
        for name in _PROFILE_FIGURES
    ]


def _home_text(contents: Status) -> str:
    return paragraphs(
        f"Home: {contents.home}",
        _titled_table("Measurements", contents.measurements),
        _titled_table("Models", contents.models),
        *contents.problems,
    )


def _titled_table(title: str, records: Sequence[Mapping[str, object]]) -> str:
    if not records:
        return f"{title}: none"
    names = list(dict.fromkeys(chain.from_iterable(records)))
    rows = [[record.get(name, "") for name in names] for record in records]
    return f"{title}:\n" + columns([names, *rows])
