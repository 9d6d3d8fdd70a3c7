"""What `train` and `evaluate` share: choosing rows by their timing, and showing scores."""

import argparse
from typing import Any

from opperf_ml.cli.shared import columns

_HEADINGS = {
    "mape_pct": "MAPE",
    "median_pct": "median",
    "p90_pct": "p90",
    "worst_pct": "worst",
    "coverage_pct": "in 90% interval",
}


def add_timing_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--only", metavar="TEXT", help="keep the rows whose timing method or software contains this"
    )
    add("--mix", action="store_true", help="count all timing methods and software versions as one")


def scores_text(summary: dict[str, Any]) -> str:
    def line(name: str, figures: dict[str, Any]) -> list[object]:
        return [name, figures["rows"], *(f"{figures[key]:.1f}%" for key in _HEADINGS)]

    rows: list[list[object]] = [["", "shapes", *_HEADINGS.values()], line("opperf-ml", summary)]
    for parts in (summary["by_regime"], summary["by_timing"]):
        rows += [line(f"  {name}", figures) for name, figures in parts.items() if len(parts) > 1]
    baselines = [name.removesuffix("_mape_pct") for name in summary if name.endswith("_mape_pct")]
    blanks = [""] * (len(_HEADINGS) - 1)
    rows += [
        [f"{name} alone", summary["rows"], f"{summary[f'{name}_mape_pct']:.1f}%", *blanks]
        for name in baselines
    ]
    if "noise_pct" in summary:
        rows.append(["noise floor", "", f"{summary['noise_pct']:.1f}%", *blanks])
    return columns(rows)
