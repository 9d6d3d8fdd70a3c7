"""How long `audit` takes for each distinct shape, beside release aeba5ca.

    python experiments/audit_speed.py [SHAPES]

Both audit the same made-up profiles of matrix products, which the release can judge too. Each call
takes up to a tenth longer than predicted. The release comes from this repository's history. Each
has a process of its own, and its time is the least CPU time of a few audits, less that of a profile
of a few shapes, which is the cost of loading the model.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from fleet_speed import RELEASE, ROOT, unpack_release

CHIP = "ascend-910b2"
WIDTHS = (1024, 2048, 4096, 7168, 8192)
FEW_SHAPES = 5
REPEATS = 3


def write_profile(path: Path, count: int, aligned_weights: bool) -> None:
    """Write one call of each of `count` shapes. Unaligned sizes have the most paddings to try."""
    from opperf_ml import Predictor

    rng = np.random.default_rng(0)
    m = rng.permutation(count) + 1
    n, k = (
        rng.choice(WIDTHS, (2, count)) if aligned_weights else rng.integers(500, 8192, (2, count))
    )
    predicted_us = Predictor(CHIP, timing="serving").predict_many("gemm", {"m": m, "n": n, "k": k})
    profile = {
        "Type": "MatMulV2",
        "Duration(us)": predicted_us * rng.uniform(1.0, 1.1, count),
        "Input Shapes": [f"{m},{k};{n},{k}" for m, n, k in zip(m, n, k, strict=True)],
        "Input Data Types": "DT_BF16;DT_BF16",
        "Input Formats": "ND;ND",
        "Output Shapes": [f"{m},{n}" for m, n in zip(m, n, strict=True)],
        "Output Data Types": "DT_BF16",
        "Output Formats": "ND",
    }
    pd.DataFrame(profile).to_csv(path, index=False)


def time_audits(paths: list[str]) -> list[tuple[float, int]]:
    """Return the seconds and the listed kernels of each profile, with this process's package."""
    from opperf_ml.workflows import audit

    results = []
    for path in paths:
        times_s = []
        for _ in range(REPEATS):
            started_s = time.process_time()
            audited = audit(path, hardware=CHIP)
            times_s.append(time.process_time() - started_s)
        results.append((min(times_s), len(audited.kernels)))
    return results


def in_a_process(checkout: Path, home: Path, paths: list[Path]) -> list[tuple[float, int]]:
    environment = os.environ | {"PYTHONPATH": str(checkout), "OPPERF_ML_HOME": str(home)}
    command = [sys.executable, __file__, "--time", *map(str, paths)]
    return json.loads(subprocess.check_output(command, env=environment))


def main(count: int) -> None:
    profiles = {"few": (FEW_SHAPES, True), "aligned": (count, True), "unaligned": (count, False)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = [folder / f"{title}.csv" for title in profiles]
        for path, (shapes, aligned_weights) in zip(paths, profiles.values(), strict=True):
            write_profile(path, shapes, aligned_weights)
        unpack_release(folder)
        released = in_a_process(folder, folder / "home", paths)
        today = in_a_process(ROOT, folder / "home", paths)

    def us_for_each_shape(runs: list[tuple[float, int]], place: int) -> float:
        return 1e6 * (runs[place][0] - runs[0][0]) / (count - FEW_SHAPES)

    for place, title in list(enumerate(profiles))[1:]:
        released_us = us_for_each_shape(released, place)
        today_us = us_for_each_shape(today, place)
        print(
            f"{count:,} shapes with {title} weights: {today_us:,.0f} us each, against"
            f" {released_us:,.0f} in {RELEASE}, so {released_us / today_us:.1f} times as fast."
            f" They list {today[place][1]:,} and {released[place][1]:,} kernels"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--time"]:
        print(json.dumps(time_audits(sys.argv[2:])))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 3000)
