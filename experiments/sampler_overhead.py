"""How much of a sampling run is not spent measuring, and how well a shape's time repeats from run to run.

    python experiments/sampler_overhead.py [--device npu:0] [--op gemm]

Overhead is the command's wall time, less what any script would need: loading torch, opening the device and
timing the shapes. So it is our own start-up, probes, control shapes, choosing and storing. Exits with 1 at 10%.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from opperf_ml.ops import get_family

OVERHEAD_LIMIT = 0.10


def sample(args: argparse.Namespace, folder: Path, *words: object) -> tuple[dict, float]:
    """The command's result in an empty home, and its wall time."""
    device = ["--device", args.device] if args.device else []
    command = [
        sys.executable,
        "-m",
        "opperf_ml",
        "sample",
        "--op",
        args.op,
        *device,
        *map(str, words),
        "--json",
    ]
    began = time.perf_counter()
    done = subprocess.run(
        [*command, "--home", tempfile.mkdtemp(dir=folder)], stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout), time.perf_counter() - began


def opening_s(device: str | None) -> float:
    """The time for a bare script to reach the device."""
    script = f"import torch; torch.zeros(1, device={device!r}); import os; os._exit(0)"
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", script], check=True)
    return time.perf_counter() - began


def latencies(path: Path, fields: tuple[str, ...]) -> dict[tuple[str, ...], float]:
    with path.open(newline="") as file:
        return {
            tuple(row[name] for name in fields): float(row["latency_us"])
            for row in csv.DictReader(file)
        }


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device")
    parser.add_argument("--op", default="gemm")
    parser.add_argument("--budget", type=int, default=300)
    parser.add_argument("--shapes", type=int, default=30, help="how many of them to measure again")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    fields = get_family(args.op).names
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table, again = folder / "table.csv", folder / "again.csv"
        sample(
            args, folder, "--budget", 60, "--dry-run"
        )  # Numba compiles once per install, not once per run.
        result, wall_s = sample(args, folder, "--budget", args.budget, "--out", table)
        header, *rows = table.read_text().splitlines()
        again.write_text(
            "\n".join([header, *rows[:: max(len(rows) // args.shapes, 1)][: args.shapes]])
        )
        runs = []
        for seed in range(args.runs):  # Each is a new process, with the shapes in another order.
            sample(args, folder, "--shapes", again, "--seed", seed, "--out", table)
            runs.append(latencies(table, fields))

    opening = min(opening_s(args.device) for _ in range(2))
    overhead = 1 - (result["device_s"] + opening) / wall_s
    times = np.array([[run[shape] for run in runs] for shape in set.intersection(*map(set, runs))])
    spread = 100 * times.std(axis=1, ddof=1) / times.mean(axis=1)
    print(
        f"{result['measured']} {args.op} shapes on {result['hardware']}: {wall_s:.1f} s,", end=" "
    )
    print(
        f"of which {result['device_s']:.1f} s measuring and {opening:.1f} s opening the device. Overhead {overhead:.1%}"
    )
    print(f"run-to-run standard deviation of {len(times)} shapes over {args.runs} runs:", end=" ")
    print(
        f"median {np.median(spread):.1f}%, p90 {np.quantile(spread, 0.9):.1f}%, worst {spread.max():.1f}%"
    )
    return overhead >= OVERHEAD_LIMIT


if __name__ == "__main__":
    sys.exit(main())
