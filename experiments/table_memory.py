"""Peak memory of `predict --shapes` and `status`, on a large input and on one a tenth of its size.

python experiments/table_memory.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from opperf_ml.core.home import Home
from opperf_ml.data.store import Measurement, Store
from opperf_ml.hardware import profile_or_placeholder
from opperf_ml.ops import FAMILIES

PEAK = """
from opperf_ml.cli import main
main()
raise SystemExit(next(line for line in open("/proc/self/status") if "VmHWM" in line))
"""


def peak_mb(*words: object) -> float:
    command = [sys.executable, "-c", PEAK, *map(str, words)]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if "opperf-ml:" in done.stderr:
        sys.exit(done.stderr)
    return int(done.stderr.split()[-2]) * 1024 / 1e6


def sizes(rows: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1, 16385, (rows, 3))


def predicting(folder: Path, rows: int, *words: object) -> float:
    np.savetxt(folder / "shapes.csv", sizes(rows), "%d", ",", header="m,n,k", comments="")
    return peak_mb("predict", "--op", "gemm", "--shapes", folder / "shapes.csv", *words)


def listing(folder: Path, rows: int) -> float:
    home, shape = (
        Home(folder / str(rows)),
        FAMILIES["gemm"].shape((1, 1, 1), profile_or_placeholder("cpu")),
    )
    made_up = (
        Measurement("gemm", shape | {"m": m, "n": n, "k": k}, 1.0, "table")
        for m, n, k in sizes(rows).tolist()
    )
    Store(home.store).add("cpu", made_up)
    return peak_mb("status", "--home", home.root)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, os.environ["OPPERF_ML_HOME"] = Path(name), name
        predicting(folder, 1)  # Compiles, if nothing has yet.
        cases = {
            "predict, to CSV": (
                2_000_000,
                lambda rows: predicting(folder, rows, "--out", folder / "out.csv"),
            ),
            "predict, to Parquet": (
                2_000_000,
                lambda rows: predicting(folder, rows, "--out", folder / "out.parquet"),
            ),
            "predict, as JSON": (2_000_000, lambda rows: predicting(folder, rows, "--json")),
            "status": (500_000, lambda rows: listing(folder, rows)),
        }
        for case, (rows, measure) in cases.items():
            small, large = measure(rows // 10), measure(rows)
            print(
                f"{case:22}{rows:10,} rows: {large:4.0f} MB, {large / small:.2f} times that of a tenth",
                flush=True,
            )


if __name__ == "__main__":
    main()
