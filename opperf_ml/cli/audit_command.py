"""`opperf-ml audit`: list the kernels of a profile that run slower than they should."""

import argparse

from opperf_ml.cli.parsing import keywords
from opperf_ml.cli.printing import columns, paragraphs, report, shape_text
from opperf_ml.ops import FAMILIES
from opperf_ml.workflows import Audited, AuditedKernel, Padding, audit

_ALWAYS_SHOWN = 10  # Below these, a kernel is shown only if it is marked.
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
    audited = audit(**keywords(args))
    slower = [kernel for kernel in audited.kernels if kernel.lost_us > 0]
    text = paragraphs(_summary(audited, slower), _table(slower), _paddings(audited.kernels))
    report(args, audited, text)


def _summary(audited: Audited, slower: list[AuditedKernel]) -> str:
    marked = sum(kernel.marked for kernel in slower)
    sentences = [
        f"Judged {audited.judged_share:.0%} of the device time, as {audited.hardware}.",
        f"Outside their interval, and marked *: {marked}.",
    ]
    for op, level in audited.levels.items():
        if level != 1:
            sentences.append(f"As a whole, {op} takes {level:.2f} times the model's time.")
    return " ".join(sentences)


def _table(slower: list[AuditedKernel]) -> str:
    shown = slower[:_ALWAYS_SHOWN] + [kernel for kernel in slower[_ALWAYS_SHOWN:] if kernel.marked]
    return columns([_HEADINGS, *map(_row, shown)]) if shown else ""


def _row(kernel: AuditedKernel) -> list[object]:
    return [
        "*" if kernel.marked else "",
        kernel.name,
        _short_shape(kernel),
        kernel.calls,
        f"{kernel.measured_us:,.1f}",
        f"{kernel.expected_us:,.1f}",
        f"{kernel.low_us:,.1f} to {kernel.high_us:,.1f}",
        f"{kernel.lost_us:,.0f}",
        kernel.limited_by,
    ]


def _paddings(kernels: list[AuditedKernel]) -> str:
    lines = [_padding_line(kernel, kernel.padded) for kernel in kernels if kernel.padded]
    return "\n".join(dict.fromkeys(lines))  # Several kernels may have one shape.


def _padding_line(kernel: AuditedKernel, padded: Padding) -> str:
    sizes = {name: padded["shape"][name] for name in FAMILIES[kernel.op].paddable}
    return (
        f"{_short_shape(kernel)} would take {padded['expected_us']:,.1f} us,"
        f" not {kernel.expected_us:,.1f}, if padded to {shape_text(sizes)}"
    )


def _short_shape(kernel: AuditedKernel) -> str:
    """Write the kernel's shape without the fields that are at their default."""
    fields = FAMILIES[kernel.op].fields
    names = [field.name for field in fields if kernel.shape[field.name] != field.default]
    return shape_text({name: kernel.shape[name] for name in names})
