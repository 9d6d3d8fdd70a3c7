"""The wall time and peak memory of the default training command.

    python experiments/training_time.py [--rows 1000 35000]

It trains on random rows of the H100 GEMM table.
"""

import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from command_line import parser_for
from public_data import data_folder


def training_s(csv_lines: list[str]) -> float:
    """Time the command on a table, in an empty home."""
    with tempfile.TemporaryDirectory() as home:
        table = Path(home) / "rows.csv"
        table.write_text("\n".join(csv_lines))
        command = [sys.executable, "-m", "opperf_ml", "train", "--op", "gemm"]
        command += ["--hardware", "h100-sxm", "--data", str(table), "--home", home]
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - started


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[1000, 35_000])
    args = parser.parse_args()
    header, *lines = (data_folder() / "tables/h100-sxm/gemm.csv").read_text().splitlines()
    # The smallest goes first, because the peak is that of all child processes so far.
    for row_count in sorted(args.rows):
        elapsed_s = training_s([header, *random.Random(0).sample(lines, row_count)])
        peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
        print(f"{row_count:7,} rows: {elapsed_s:4.0f} s, {peak_gb:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
