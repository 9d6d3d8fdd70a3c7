"""Reading the times of calls out of the Ascend profiler's kernel_details.csv.

The file lists kernels, and a call may launch any number of them. So `profiling` launches a marker
kernel before each call and another after it.
"""

import csv
from collections.abc import Sequence
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from opperf_ml.measure.device.protocol import Message
from opperf_ml.measure.device.repeats import summary

# The markers are kernel types that no workload launches.
_OPENING_MARKER = "Sinh"
_CLOSING_MARKER = "Cosh"


class ProfileError(RuntimeError):
    """The profile is missing or incomplete, through no fault of any one shape."""


class Kernel(NamedTuple):
    """One launch of a kernel. `blocks` is 0 where the profile gives no count."""

    type: str
    duration_us: float
    blocks: int


Call = Sequence[Kernel]


def marked_calls(path: Path) -> list[Call]:
    """The kernels between each opening marker and its closing one."""
    calls: list[Call] = []
    open_call: list[Kernel] | None = None
    for row in _rows_in_time_order(path):
        if row["Type"] == _OPENING_MARKER:
            open_call = []
        elif open_call is None:
            continue
        elif row["Type"] == _CLOSING_MARKER:
            calls.append(open_call)
            open_call = None
        else:
            open_call.append(_kernel(row))
    return calls


def timings(calls: Sequence[Call], call_counts: Sequence[int]) -> list[Message]:
    """One timing for each case, given how many of the calls each made in its turn."""
    if len(calls) != sum(call_counts):
        raise ProfileError(
            f"the profile holds {len(calls)} of the {sum(call_counts)} calls that were made"
        )
    remaining = iter(calls)
    return [_timing(list(islice(remaining, count))) for count in call_counts]


def _timing(calls: Sequence[Call]) -> Message:
    """The timing of one case. A call with fewer kernels than the rest has lost a record."""
    fullest = max(calls, key=len)
    complete = [call for call in calls if len(call) == len(fullest)]
    if not fullest or 2 * len(complete) < len(calls):
        raise ProfileError("kernels are missing from the profile")
    kernels = [{"type": kernel.type, "blocks": kernel.blocks} for kernel in fullest]
    durations_us = [sum(kernel.duration_us for kernel in call) for call in complete]
    return {**summary(durations_us), "details": {"kernels": kernels}}


def _rows_in_time_order(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [
            {name: str(cell).strip() for name, cell in row.items()} for row in csv.DictReader(file)
        ]
    return sorted(rows, key=lambda row: Decimal(row["Start Time(us)"]))


def _kernel(row: dict[str, str]) -> Kernel:
    blocks = row.get("Block Num") or row.get("Block Dim") or ""
    return Kernel(
        type=row["Type"],
        duration_us=float(row["Duration(us)"]),
        blocks=int(blocks) if blocks.isdecimal() else 0,
    )
