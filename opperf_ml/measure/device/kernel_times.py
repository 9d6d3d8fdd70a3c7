"""Reading the calls that `profiling` marked out of a kernel_details.csv."""

import csv
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from opperf_ml.measure.device.protocol import Message
from opperf_ml.measure.device.repeats import summary

OPENING, CLOSING = "Sinh", "Cosh"  # Kernel types that no workload launches.


class ProfileError(RuntimeError):
    """The profile is missing or incomplete, through no fault of any one shape."""


class Kernel(NamedTuple):
    type: str
    duration_us: float
    blocks: int


def marked_calls(path: Path) -> list[list[Kernel]]:
    """The kernels between each opening marker and its closing one. A call may launch any number."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [
            {name: str(cell).strip() for name, cell in row.items()} for row in csv.DictReader(file)
        ]
    calls: list[list[Kernel]] = []
    current: list[Kernel] | None = None
    for row in sorted(rows, key=lambda row: Decimal(row["Start Time(us)"])):
        if row["Type"] == OPENING:
            current = []
        elif current is not None and row["Type"] == CLOSING:
            calls.append(current)
            current = None
        elif current is not None:
            blocks = row.get("Block Num") or row.get("Block Dim") or ""
            current.append(
                Kernel(
                    row["Type"],
                    float(row["Duration(us)"]),
                    int(blocks) if blocks.isdecimal() else 0,
                )
            )
    return calls


def timings(calls: Sequence[Sequence[Kernel]], counts: Sequence[int]) -> list[Message]:
    """One timing for each case, given how many calls each made."""
    if len(calls) != sum(counts):
        raise ProfileError(
            f"the profile holds {len(calls)} of the {sum(counts)} calls that were made"
        )
    results, first = [], 0
    for count in counts:
        own, first = calls[first : first + count], first + count
        fullest = max(own, key=len)
        whole = [call for call in own if len(call) == len(fullest)]  # The others lost a record.
        if not fullest or 2 * len(whole) < count:
            raise ProfileError("kernels are missing from the profile")
        kernels = [{"type": kernel.type, "blocks": kernel.blocks} for kernel in fullest]
        durations = [sum(kernel.duration_us for kernel in call) for call in whole]
        results.append({**summary(durations), "details": {"kernels": kernels}})
    return results
