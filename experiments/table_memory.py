"""The peak memory of `predict --shapes` and of `status`.

    python experiments/table_memory.py

Each runs on a large input, and on one a tenth of its size. The peak is read from /proc, so this
needs Linux.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from opperf_ml.core.home import Home
from opperf_ml.data.store import Measurement, Store
from opperf_ml.hardware import profile_or_placeholder
from opperf_ml.ops import FAMILIES

PREDICTED_ROWS = 2_000_000
STORED_ROWS = 500_000
# This runs the command, and ends its stderr with a line such as "VmHWM: 190000 kB".
MEASURED_COMMAND = """
from opperf_ml.cli import main
main()
raise SystemExit(next(line for line in open("/proc/self/status") if "VmHWM" in line))
"""


def peak_mb(*arguments: str | Path) -> float:
    """Run the command in a fresh process, and return that process's peak memory."""
    process = subprocess.run(
        [sys.executable, "-c", MEASURED_COMMAND, *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    if "opperf-ml:" in process.stderr:
        sys.exit(process.stderr)
    *_, peak_kib, _unit = process.stderr.split()
    return int(peak_kib) * 1024 / 1e6


def random_gemm_sizes(row_count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1, 16_385, (row_count, 3))


def predict_mb(folder: Path, flags: list[str | Path], row_count: int) -> float:
    shapes = folder / "shapes.csv"
    sizes = random_gemm_sizes(row_count)
    np.savetxt(shapes, sizes, fmt="%d", delimiter=",", header="m,n,k", comments="")
    return peak_mb("predict", "--op", "gemm", "--shapes", shapes, *flags)


def status_mb(folder: Path, row_count: int) -> float:
    home = Home(folder / str(row_count))
    defaults = FAMILIES["gemm"].shape((1, 1, 1), profile_or_placeholder("cpu"))
    made_up = (
        Measurement("gemm", defaults | {"m": m, "n": n, "k": k}, 1.0, "table")
        for m, n, k in random_gemm_sizes(row_count).tolist()
    )
    Store(home.store).add("cpu", made_up)
    return peak_mb("status", "--home", home.root)


def report(name: str, row_count: int, measure_mb: Callable[[int], float]) -> None:
    tenth_mb = measure_mb(row_count // 10)
    whole_mb = measure_mb(row_count)
    print(
        f"{name:22}{row_count:10,} rows: {whole_mb:4.0f} MB,"
        f" {whole_mb / tenth_mb:.2f} times that of a tenth",
        flush=True,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["OPPERF_ML_HOME"] = scratch
        folder = Path(scratch)
        predict_mb(folder, flags=[], row_count=1)  # This compiles, if nothing has yet.
        outputs: dict[str, list[str | Path]] = {
            "to CSV": ["--out", folder / "out.csv"],
            "to Parquet": ["--out", folder / "out.parquet"],
            "as JSON": ["--json"],
        }
        for name, flags in outputs.items():
            report(f"predict, {name}", PREDICTED_ROWS, partial(predict_mb, folder, flags))
        report("status", STORED_ROWS, partial(status_mb, folder))


if __name__ == "__main__":
    main()
