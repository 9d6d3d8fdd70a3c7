"""How much of a sampling run is not spent measuring, and how well a time repeats between runs.

    python experiments/sampler_overhead.py [--device npu:0] [--op gemm]

Overhead is the command's wall time, less what any script would need: loading torch, opening the
device and timing the shapes. So it is our own start-up, probes, control shapes, choosing and
storing. The exit status is 1 if it reaches 10%.
"""

import csv
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from command_line import parser_for

from opperf_ml.ops import get_family

OVERHEAD_LIMIT = 0.10


class Finished(NamedTuple):
    result: dict[str, Any]  # The command's JSON.
    wall_s: float


@dataclass(frozen=True)
class SampleCommand:
    """`opperf-ml sample`, for one op and device."""

    op: str
    device: str | None

    def run(self, *flags: str | int | Path) -> Finished:
        """Run it in a new process and an empty home."""
        command = [sys.executable, "-m", "opperf_ml", "sample", "--json", "--op", self.op]
        if self.device:
            command += ["--device", self.device]
        command += [str(flag) for flag in flags]
        with tempfile.TemporaryDirectory() as home:
            started = time.perf_counter()
            process = subprocess.run([*command, "--home", home], stdout=subprocess.PIPE, check=True)
            return Finished(json.loads(process.stdout), time.perf_counter() - started)


def bare_opening_s(device: str | None) -> float:
    """Time a script that only reaches the device."""
    script = f"import torch; torch.zeros(1, device={device!r}); import os; os._exit(0)"
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", script], check=True)
    return time.perf_counter() - started


def thin_table(table: Path, row_count: int) -> None:
    """Keep only so many of a CSV file's rows, evenly spaced."""
    header, *rows = table.read_text().splitlines()
    stride = max(len(rows) // row_count, 1)
    table.write_text("\n".join([header, *rows[::stride][:row_count]]))


def latencies_by_shape(table: Path, op: str) -> dict[tuple[str, ...], float]:
    fields = get_family(op).names
    with table.open(newline="") as file:
        return {
            tuple(row[name] for name in fields): float(row["latency_us"])
            for row in csv.DictReader(file)
        }


def measure_again(sample: SampleCommand, shapes: Path, run_count: int) -> np.ndarray:
    """Return [shapes, runs] of latencies, for the shapes that every run measured."""
    table = shapes.with_name("again.csv")
    runs = []
    for seed in range(run_count):  # Each seed takes the shapes in another order.
        sample.run("--shapes", shapes, "--seed", seed, "--out", table)
        runs.append(latencies_by_shape(table, sample.op))
    in_every_run = set(runs[0]).intersection(*runs)
    return np.array([[run[shape] for run in runs] for shape in in_every_run])


def report_overhead(sample: SampleCommand, finished: Finished) -> float:
    """Print where a run's time went, and return the share that was overhead."""
    result = finished.result
    opening_s = min(bare_opening_s(sample.device) for _ in range(2))
    overhead = 1 - (result["device_s"] + opening_s) / finished.wall_s
    print(
        f"{result['measured']} {sample.op} shapes on {result['hardware']}: {finished.wall_s:.1f} s,"
        f" of which {result['device_s']:.1f} s measuring and {opening_s:.1f} s opening the device."
        f" Overhead {overhead:.1%}"
    )
    return overhead


def report_spread(latencies_us: np.ndarray) -> None:
    shape_count, run_count = latencies_us.shape
    spread_pct = 100 * latencies_us.std(axis=1, ddof=1) / latencies_us.mean(axis=1)
    print(
        f"run-to-run standard deviation of {shape_count} shapes over {run_count} runs:"
        f" median {np.median(spread_pct):.1f}%, p90 {np.quantile(spread_pct, 0.9):.1f}%,"
        f" worst {spread_pct.max():.1f}%"
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--device")
    parser.add_argument("--op", default="gemm")
    parser.add_argument("--budget", type=int, default=300)
    parser.add_argument("--shapes", type=int, default=30, help="how many of them to measure again")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    sample = SampleCommand(args.op, args.device)
    sample.run("--budget", 60, "--dry-run")  # Numba compiles once per install, not once per run.
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch) / "table.csv"
        finished = sample.run("--budget", args.budget, "--out", table)
        thin_table(table, args.shapes)
        latencies_us = measure_again(sample, table, args.runs)
    overhead = report_overhead(sample, finished)
    report_spread(latencies_us)
    if overhead >= OVERHEAD_LIMIT:
        sys.exit(1)


if __name__ == "__main__":
    main()
