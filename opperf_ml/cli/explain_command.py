"""`opperf-ml explain`: show the tiling, work terms and corrections behind a prediction."""

import argparse
import textwrap
from typing import Any

from opperf_ml.cli.printing import columns, paragraphs, report
from opperf_ml.cli.shape_options import add_shape_arguments, typed_shape
from opperf_ml.workflows import ExplainedStage, Explanation, explain

_LINE_WIDTH = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)


def run(args: argparse.Namespace) -> None:
    explanation = explain(
        args.op, typed_shape(args), hardware=args.hardware, timing=args.timing, home=args.home
    )
    tilings = [_listing(f"Tiling: {name}", plan) for name, plan in explanation["tiling"].items()]
    text = paragraphs(
        _heading(explanation),
        _stages_table(explanation["stages"]),
        *tilings,
        _listing("Features", explanation["features"]),
        _terms_table(explanation),
        _corrections_table(explanation),
    )
    report(args, explanation, text)


def _heading(explanation: Explanation) -> str:
    title = f"{explanation['op']} on {explanation['hardware']}"
    title += f", answered from {explanation['answered_by']}"
    if explanation["timed_by"]:
        title += f", timed by {explanation['timed_by']}"
    gigaflop = explanation["flops"] / 1e9
    megabytes = explanation["bytes"] / 1e6
    work = f"  {gigaflop:,.2f} GFLOP, at least {megabytes:,.1f} MB moved"
    return _listing(title, explanation["shape"]) + "\n" + work


def _stages_table(stages: list[ExplainedStage]) -> str:
    if not stages:
        return ""
    rows = [["Stage of a DeepSeek layer", "GFLOP", "MB"]]
    for stage in stages:
        rows.append([stage["name"], f"{stage['flops'] / 1e9:,.2f}", f"{stage['bytes'] / 1e6:,.1f}"])
    return columns(rows)


def _terms_table(explanation: Explanation) -> str:
    def row(
        name: str,
        at_peak_us: float | None = None,
        overlapped_us: float | None = None,
        serial_us: float | None = None,
    ) -> list[str]:
        title = f"{name}*" if name in explanation["empirical_terms"] else name
        times_us = (at_peak_us, overlapped_us, serial_us)
        cells = ["" if time_us is None else f"{time_us:,.2f}" for time_us in times_us]
        return [title, *cells, "<- limits" if name == explanation["limited_by"] else ""]

    rows = [["Work term (us)", "at peak", "overlapped", "serial", ""]]
    rows += [row(name, **term) for name, term in explanation["terms"].items()]
    rows.append(row("launch", serial_us=explanation["launch_us"]))
    rows.append(row("host", overlapped_us=explanation["host_floor_us"]))
    text = columns(rows)
    if explanation["empirical_terms"]:
        text += "\n* empirical: found by fitting, and not a documented fact of the hardware"
    return text


def _corrections_table(explanation: Explanation) -> str:
    """Lay out the way from the roofline's time to the prediction."""
    interval = f"90% interval {explanation['low_us']:,.2f} to {explanation['high_us']:,.2f}"
    prediction = f"{explanation['predicted_us']:,.2f} us ({interval}, {explanation['source']})"
    rows = [["roofline", f"{explanation['roofline_us']:,.2f} us"]]
    rows += [[name, f"{change:+.1f}%"] for name, change in explanation["corrections_pct"].items()]
    rows.append(["predicted", prediction])
    return columns(rows)


def _listing(title: str, values: dict[str, Any]) -> str:
    """Write a title over indented lines of name=value."""
    pairs = " ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in values.items()
    )
    lines = textwrap.fill(pairs, _LINE_WIDTH, initial_indent="  ", subsequent_indent="  ")
    return f"{title}\n{lines}"
