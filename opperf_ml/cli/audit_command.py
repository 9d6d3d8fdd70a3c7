"""`opperf-ml audit`: list the kernels of a profile that run slower than they should."""

import argparse
from collections.abc import Collection

from opperf_ml.cli.flags import with_flags
from opperf_ml.cli.parsing import keywords, positive_float, positive_int
from opperf_ml.cli.printing import columns, paragraphs, report, shape_text
from opperf_ml.cli.step_options import add_deployment_arguments, add_options
from opperf_ml.ops import FAMILIES, Shape
from opperf_ml.workflows import (
    Audited,
    AuditedKernel,
    ComparedPart,
    ComparedStep,
    KernelTime,
    Padding,
    RangedKernel,
    audit,
)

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
    "bound by",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "profile",
        metavar="PROFILE",
        help="a kernel_details.csv, a profiler's database, or their folder",
    )
    add("--hardware", help="the chip that was profiled (default: as in `predict`)")
    add(
        "--context",
        type=positive_int,
        metavar="TOKENS",
        help="the mean context of the decoding requests, which a profile does not record",
    )
    add(
        "--expert-tokens",
        type=positive_float,
        metavar="ROWS",
        help="the mean rows of one expert in a call, which a profile does not record",
    )
    add_deployment_arguments(parser)
    add_options(parser, ["dtype"])


def run(args: argparse.Namespace) -> None:
    audited = audit(**keywords(args))
    slower = [kernel for kernel in audited.kernels if kernel.lost_us > 0]
    text = paragraphs(
        _summary(audited, slower),
        _slower_table(slower),
        _paddings(audited.kernels),
        _ranged_table(audited.ranged),
        _unjudged_table(audited),
        _step_table(audited.step) if audited.step else "",
    )
    report(args, audited, text)


def _summary(audited: Audited, slower: list[AuditedKernel]) -> str:
    judged = (
        f"Judged {audited.judged_share:.0%} of {audited.working_us:,.0f} us of working time,"
        f" as {audited.hardware}"
    )
    if audited.ranged:
        judged += f"; {audited.ranged_share:.0%} of it only against a range"
    lines = [f"{judged}."]
    if audited.waiting:
        most = audited.waiting[0]
        lines.append(
            f"Waiting for other ranks took another {audited.waiting_us:,.0f} us,"
            f" {most.time_us:,.0f} us of it in {most.name}."
        )
    for op, level in audited.levels.items():
        if level != 1:
            lines.append(f"As a whole, {op} takes {level:.2f} times the model's time.")
    marked = sum(kernel.marked for kernel in slower)
    lines.append(f"Outside their interval, and marked *: {marked}.")
    return "\n".join(lines)


def _slower_table(slower: list[AuditedKernel]) -> str:
    shown = slower[:_ALWAYS_SHOWN] + [kernel for kernel in slower[_ALWAYS_SHOWN:] if kernel.marked]
    return columns([_HEADINGS, *map(_slower_row, shown)]) if shown else ""


def _slower_row(kernel: AuditedKernel) -> list[object]:
    return [
        "*" if kernel.marked else "",
        kernel.name,
        _short_shape(kernel.op, kernel.shape, kernel.open_fields),
        kernel.calls,
        f"{kernel.measured_us:,.1f}",
        f"{kernel.expected_us:,.1f}",
        f"{kernel.low_us:,.1f} to {kernel.high_us:,.1f}",
        f"{kernel.lost_us:,.0f}",
        kernel.bound,
    ]


def _paddings(kernels: list[AuditedKernel]) -> str:
    lines = [_padding_line(kernel, kernel.padded) for kernel in kernels if kernel.padded]
    return "\n".join(dict.fromkeys(lines))  # Several kernels may have one shape.


def _padding_line(kernel: AuditedKernel, padded: Padding) -> str:
    sizes = {name: padded["shape"][name] for name in FAMILIES[kernel.op].paddable}
    return (
        f"{_short_shape(kernel.op, kernel.shape)} would take {padded['expected_us']:,.1f} us,"
        f" not {kernel.expected_us:,.1f}, if padded to {shape_text(sizes)}"
    )


def _short_shape(op: str, shape: Shape, open_fields: Collection[str] = ()) -> str:
    """Write a shape without the fields that are at their default. An open field is a limit."""
    words = []
    for field in FAMILIES[op].fields:
        value = shape[field.name]
        if field.name in open_fields:
            words.append(f"{field.name}<={value}")
        elif value != field.default:
            words.append(f"{field.name}={value}")
    return " ".join(words)


def _ranged_table(ranged: list[RangedKernel]) -> str:
    if not ranged:
        return ""
    header = ["judged against a range", "shapes", "calls", "measured us", "allowed us"]
    text = columns([header, *map(_ranged_row, ranged[:_ALWAYS_SHOWN])])
    return text + _more(len(ranged))


def _ranged_row(kernel: RangedKernel) -> list[object]:
    sizes = {
        name: size if size == kernel.slowest[name] else f"{size}..{kernel.slowest[name]}"
        for name, size in kernel.quickest.items()
    }
    return [
        kernel.name,
        _short_shape(kernel.op, sizes),
        kernel.calls,
        f"{kernel.measured_us:,.1f}",
        f"{kernel.quickest_us:,.1f} to {kernel.slowest_us:,.1f}",
    ]


def _unjudged_table(audited: Audited) -> str:
    def row(kernel: KernelTime) -> list[object]:
        share = f"{kernel.time_us / audited.working_us:.1%}"
        return [
            kernel.name,
            kernel.calls,
            f"{kernel.time_us:,.0f}",
            share,
            with_flags(kernel.reason),
        ]

    if not audited.unjudged:
        return ""
    header = ["not judged", "calls", "time us", "share", "why"]
    text = columns([header, *map(row, audited.unjudged[:_ALWAYS_SHOWN])])
    return text + _more(len(audited.unjudged))


def _more(count: int) -> str:
    hidden = count - _ALWAYS_SHOWN
    return f"\nand {hidden:,} shorter, which --json lists" if hidden > 0 else ""


def _step_table(step: ComparedStep) -> str:
    whole = ComparedPart("all", step.profile_us, step.predicted_us)
    header = [f"a step (of {step.steps:,.4g})", "profile us", "predicted us", "difference", "ratio"]
    text = columns([header, *map(_step_row, [*step.parts, whole])])
    if step.context_is_inferred:
        text += (
            "\nThe context was inferred from attention's measured time, so that row is no check."
            " For decodes, give --context."
        )
    return text


def _step_row(part: ComparedPart) -> list[object]:
    is_on_both_sides = part.profile_us and part.predicted_us
    return [
        part.name,
        f"{part.profile_us:,.1f}",
        f"{part.predicted_us:,.1f}",
        f"{part.profile_us - part.predicted_us:+,.1f}",
        f"{part.profile_us / part.predicted_us:.2f}" if is_on_both_sides else "",
    ]
