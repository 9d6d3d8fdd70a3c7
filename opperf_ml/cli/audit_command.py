"""`opperf-ml audit`."""

import argparse

from opperf_ml.cli.shared import columns, keywords, report, shape_text
from opperf_ml.ops import FAMILIES
from opperf_ml.workflows import audit
from opperf_ml.workflows._audit import Audited, Kernel

_UNMARKED_SHOWN = 10
_HEADINGS = (
    "",
    "kernel",
    "shape",
    "calls",
    "measured us",
    "expected",
    "90% interval",
    "lost us",
    "limited by",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "profile",
        metavar="PROFILE",
        help="a kernel_details.csv, a profiler's database, or their folder",
    )
    parser.add_argument("--hardware", help="the chip that was profiled (default: as in `predict`)")


def run(args: argparse.Namespace) -> None:
    done = audit(**keywords(args))
    report(args, done, _text(done))


def _text(done: Audited) -> str:
    slower = [each for each in done.kernels if each.lost_us > 0]
    shown = [each for place, each in enumerate(slower) if each.marked or place < _UNMARKED_SHOWN]
    levels = "".join(
        f" As a whole, {op} takes {level:.2f} times the model's time."
        for op, level in done.levels.items()
        if level != 1
    )
    summary = (
        f"Judged {done.judged_share:.0%} of the device time, as {done.hardware}."
        f" Outside their interval, and marked *: {sum(each.marked for each in slower)}.{levels}"
    )
    paddings = dict.fromkeys(
        f"{_shape(each)} would take {each.padded['expected_us']:,.1f} us, not {each.expected_us:,.1f}, if padded to"
        f" {shape_text({name: each.padded['shape'][name] for name in 'mnk'})}"
        for each in done.kernels
        if each.padded
    )
    return "\n\n".join(
        filter(
            None,
            (
                summary,
                columns([_HEADINGS, *map(_row, shown)]) if shown else "",
                "\n".join(paddings),
            ),
        )
    )


def _row(each: Kernel) -> tuple[object, ...]:
    times = (
        f"{each.measured_us:,.1f}",
        f"{each.expected_us:,.1f}",
        f"{each.low_us:,.1f} to {each.high_us:,.1f}",
    )
    return (
        "*" if each.marked else "",
        each.name,
        _shape(each),
        each.calls,
        *times,
        f"{each.lost_us:,.0f}",
        each.limited_by,
    )


def _shape(kernel: Kernel) -> str:
    fields = FAMILIES[kernel.op].fields
    return shape_text(
        {each.name: value for each in fields if (value := kernel.shape[each.name]) != each.default}
    )
