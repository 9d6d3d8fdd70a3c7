"""What `train` and `evaluate` share: choosing rows by their timing, and showing scores."""

import argparse
from typing import Any

from opperf_ml.cli.printing import columns, shape_text
from opperf_ml.core.errors import counted

_HEADINGS = {
    "mape_pct": "MAPE",
    "median_pct": "median",
    "p90_pct": "p90",
    "worst_pct": "worst",
    "coverage_pct": "in 90% interval",
}
_BASELINE_SUFFIX = "_mape_pct"  # As in "roofline_mape_pct".


def add_timing_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", metavar="TEXT", help="keep the rows whose timing method or software contains this"
    )
    parser.add_argument(
        "--mix", action="store_true", help="count all timing methods and software versions as one"
    )


def scores_text(error: dict[str, Any]) -> str:
    """Lay out a result's `error`: the model, its parts, the simpler baselines and the noise."""
    rows: list[list[object]] = [["", "shapes", *_HEADINGS.values()]]
    rows.append(_full_row("opperf-ml", error))
    for parts in (error["by_regime"], error["by_timing"]):
        if len(parts) > 1:
            rows += [_full_row(f"  {name}", figures) for name, figures in parts.items()]
    for name, value in error.items():
        if name.endswith(_BASELINE_SUFFIX):
            baseline = name.removesuffix(_BASELINE_SUFFIX)
            rows.append(_mape_row(f"{baseline} alone", error["rows"], value))
    if "noise_pct" in error:
        rows.append(_mape_row("noise floor", "", error["noise_pct"]))
    table = columns(rows)
    return f"{table}\n{_regret_text(error['variants'])}" if "variants" in error else table


def _regret_text(regret: dict[str, Any]) -> str:
    return (
        f"On {counted(regret['shapes'], 'shape')}, the variant that it picks is"
        f" {regret['regret_pct']:.1f}% slower than the best (at worst"
        f" {regret['worst_regret_pct']:.1f}%).\nThe best fixed variant,"
        f" {shape_text(regret['fixed_variant'])}, is {regret['fixed_regret_pct']:.1f}% slower."
    )


def _full_row(title: str, figures: dict[str, Any]) -> list[object]:
    return [title, figures["rows"], *(f"{figures[name]:.1f}%" for name in _HEADINGS)]


def _mape_row(title: str, shapes: int | str, mape_pct: float) -> list[object]:
    blanks = [""] * (len(_HEADINGS) - 1)
    return [title, shapes, f"{mape_pct:.1f}%", *blanks]
