"""How the time and memory of reading a profile grow with its length, as ratios within one run.

    python experiments/import_scaling.py [--rows 1000000]

The profiles are made up, with a real `kernel_details.csv`'s width. In the "repeated" one a few
hundred shapes recur, as in a real run. In the "distinct" one every tenth row is a new shape.
"""

import csv
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from command_line import parser_for

from opperf_ml.hardware import profile_or_placeholder
from opperf_ml.importers import read_measurements
from opperf_ml.importers.cann.tensors import TITLES, Call, Tensor

COUNTERS = 36  # Columns that the importer ignores.
REPEATED_SHAPES = 300
TENTHS_OF_LONGEST = (1, 2, 5, 10)
# Each kernel, with the inputs that follow its activation.
KERNELS = [
    ("MatMulV2", [Tensor((64, 64), "bf16")]),
    ("RmsNorm", [Tensor((64,), "bf16")]),
    ("Cast", []),
]


class Cost(NamedTuple):
    cpu_s: float
    peak_memory: int  # Of the whole process, in the system's own unit.


def write_profile(path: Path, row_count: int, shape_count: int) -> None:
    counter_titles = [f"counter_{number}" for number in range(COUNTERS)]
    counters = ["0.125"] * COUNTERS
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["Name", "Type", "Duration(us)", *TITLES, *counter_titles])
        for row in range(row_count):
            shape_number = row % shape_count
            kernel, weights = KERNELS[shape_number % len(KERNELS)]
            activation = Tensor((1 + shape_number, 64), "bf16")
            tensors = Call([activation, *weights], [activation]).cells().values()
            duration_us = 20 + row % 977 / 100  # It varies, as real times do.
            writer.writerow([f"aclnn{kernel}", kernel, f"{duration_us:.3f}", *tensors, *counters])


def cost_of_reading(path: Path) -> Cost:
    started = time.process_time()
    read_measurements([path], profile_or_placeholder("ascend-910b2"))
    return Cost(time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def measure(row_count: int, shape_count: int) -> Cost:
    """Write a profile and read it in a fresh process, since a process's peak memory never falls."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel_details.csv"
        write_profile(path, row_count, shape_count)
        with multiprocessing.get_context("spawn").Pool(processes=1) as pool:
            return pool.apply(cost_of_reading, (path,))


def report(kind: str, longest: int) -> None:
    """Print each length's costs as multiples of the shortest's."""
    shortest = None
    for tenths in TENTHS_OF_LONGEST:
        row_count = longest * tenths // 10
        shape_count = REPEATED_SHAPES if kind == "repeated" else max(row_count // 10, len(KERNELS))
        cost = measure(row_count, shape_count)
        shortest = shortest or cost
        time_ratio = cost.cpu_s / shortest.cpu_s
        memory_ratio = cost.peak_memory / shortest.peak_memory
        print(
            f"{kind:10}{row_count:11,}{tenths:8}{time_ratio:8.1f}{memory_ratio:10.2f}", flush=True
        )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="length of the longest profile")
    args = parser.parse_args()
    print(f"{'shapes':10}{'rows':>11}{'rows x':>8}{'time x':>8}{'memory x':>10}")
    for kind in ("repeated", "distinct"):
        report(kind, args.rows)


if __name__ == "__main__":
    main()
