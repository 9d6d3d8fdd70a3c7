"""Wall time and peak memory of the default training command, on more and more rows of the H100 GEMM table.

python experiments/training_time.py [--rows 1000 35000]
"""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from public_data import data_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[1000, 35_000])
    header, *lines = (data_folder() / "tables" / "h100-sxm" / "gemm.csv").read_text().splitlines()
    for rows in sorted(
        parser.parse_args().rows
    ):  # Rising, because the peak is that of all children so far.
        with tempfile.TemporaryDirectory() as folder:
            table = Path(folder) / "rows.csv"
            table.write_text("\n".join([header, *random.Random(0).sample(lines, rows)]))
            words = [
                "train",
                "--op",
                "gemm",
                "--hardware",
                "h100-sxm",
                "--data",
                str(table),
                "--home",
                folder,
            ]
            started = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "opperf_ml", *words], check=True, capture_output=True
            )
        peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
        print(
            f"{rows:7,} rows: {time.perf_counter() - started:4.0f} s, {peak_gb:.1f} GB", flush=True
        )


if __name__ == "__main__":
    main()
