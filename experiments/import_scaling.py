"""How the time and memory of reading a profile grow with its length, as ratios within one run.

    python experiments/import_scaling.py [--rows 1000000]

The profiles are made up, with a real `kernel_details.csv`'s width. In the "repeated" one a few hundred
shapes recur, as in a real run. In the "distinct" one every tenth row is a new shape.
"""

import argparse
import csv
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

from opperf_ml.hardware import profile_or_placeholder
from opperf_ml.importers import read_measurements
from opperf_ml.importers.cann.tensors import TITLES, Call, Tensor

COUNTERS = 36


def write_profile(path: Path, rows: int, shapes: int) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["Name", "Type", "Duration(us)", *TITLES, *(f"counter_{i}" for i in range(COUNTERS))]
        )
        for row in range(rows):
            shape = row % shapes
            x = Tensor((1 + shape, 64), "bf16")
            kernel, inputs = (
                ("MatMulV2", [x, Tensor((64, 64), "bf16")]),
                ("RmsNorm", [x, Tensor((64,), "bf16")]),
                ("Cast", [x]),
            )[shape % 3]
            cells = Call(inputs, [x]).cells().values()
            writer.writerow(
                [
                    f"aclnn{kernel}",
                    kernel,
                    f"{20 + row % 977 / 100:.3f}",
                    *cells,
                    *["0.125"] * COUNTERS,
                ]
            )


def read(path: Path) -> tuple[float, float]:
    """CPU seconds, and peak memory of the whole process."""
    started = time.process_time()
    read_measurements([path], profile_or_placeholder("ascend-910b2"))
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=1_000_000, help="length of the longest profile")
    longest = parser.parse_args().rows
    print(f"{'shapes':10}{'rows':>11}{'rows x':>8}{'time x':>8}{'memory x':>10}")
    # A fresh process for each read, because a process's peak memory never falls.
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, None, (), 1) as pool,
    ):
        path = Path(folder) / "kernel_details.csv"
        for kind in ("repeated", "distinct"):
            costs = []
            for factor in (1, 2, 5, 10):
                rows = longest * factor // 10
                write_profile(path, rows, 300 if kind == "repeated" else max(rows // 10, 3))
                costs.append(pool.apply(read, (path,)))
                seconds, memory = (
                    cost / first for cost, first in zip(costs[-1], costs[0], strict=True)
                )
                print(f"{kind:10}{rows:11,}{factor:8}{seconds:8.1f}{memory:10.2f}", flush=True)


if __name__ == "__main__":
    main()
