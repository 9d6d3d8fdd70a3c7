"""`opperf-ml explain`."""

import argparse
import textwrap
from typing import Any

from opperf_ml.cli.predict_command import add_shape_arguments, given_shape
from opperf_ml.cli.shared import columns, report
from opperf_ml.workflows import explain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)


def run(args: argparse.Namespace) -> None:
    found = explain(
        args.op, given_shape(args), hardware=args.hardware, timing=args.timing, home=args.home
    )
    report(args, found, _text(found))


def _text(found: dict[str, Any]) -> str:
    origin = (
        f"{found['answered_by']}, timed by {found['timed_by']}"
        if found["timed_by"]
        else found["answered_by"]
    )
    parts = [
        _listing(f"{found['op']} on {found['hardware']}, answered from {origin}", found["shape"])
        + f"\n  {found['flops'] / 1e9:,.2f} GFLOP, at least {found['bytes'] / 1e6:,.1f} MB moved"
    ]
    if found["stages"]:
        rows = [
            [each["name"], f"{each['flops'] / 1e9:,.2f}", f"{each['bytes'] / 1e6:,.1f}"]
            for each in found["stages"]
        ]
        parts.append(columns([["Stage of a DeepSeek layer", "GFLOP", "MB"], *rows]))
    parts += [_listing(f"Tiling: {name}", values) for name, values in found["tiling"].items()]
    parts.append(_listing("Features", found["features"]))
    terms = [
        [name, *(f"{us:,.2f}" for us in each.values())] for name, each in found["terms"].items()
    ]
    terms += [
        ["launch", "", "", f"{found['launch_us']:,.2f}"],
        ["host", "", f"{found['host_floor_us']:,.2f}", ""],
    ]
    marked = [
        [
            f"{name}*" if name in found["empirical_terms"] else name,
            *times,
            "<- limits" if name == found["limited_by"] else "",
        ]
        for name, *times in terms
    ]
    note = (
        "\n* empirical: found by fitting, and not a documented fact of the hardware"
        if found["empirical_terms"]
        else ""
    )
    parts.append(
        columns([["Work term (us)", "at peak", "overlapped", "serial", ""], *marked]) + note
    )
    interval = f"90% interval {found['low_us']:,.2f} to {found['high_us']:,.2f}, {found['source']}"
    steps = [["roofline", f"{found['roofline_us']:,.2f} us"]]
    steps += [[name, f"{change:+.1f}%"] for name, change in found["corrections_pct"].items()]
    parts.append(columns([*steps, ["predicted", f"{found['predicted_us']:,.2f} us ({interval})"]]))
    return "\n\n".join(parts)


def _listing(title: str, values: dict[str, Any]) -> str:
    pairs = (
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in values.items()
    )
    return (
        title
        + "\n"
        + textwrap.fill(" ".join(pairs), 100, initial_indent="  ", subsequent_indent="  ")
    )
