"""How much another chip's model is worth: with no measurements, and adapted with a few dozen.

python experiments/transfer.py [--seeds 0 1 2] [--shapes 30]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from public_data import read_rows, replay, split, table

from opperf_ml.core.home import Home
from opperf_ml.data.rows import Rows
from opperf_ml.hardware import Hardware, profile_or_placeholder
from opperf_ml.ops import FAMILIES
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.donors import resolve
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.scores import score
from opperf_ml.train import train

GEMM = FAMILIES["gemm"]


def unmeasured(catalogue: Catalogue, hardware: Hardware, test: Rows) -> dict[str, dict[str, float]]:
    ways = {
        "analytical": resolve(GEMM, hardware, None, []),
        "transferred": catalogue.resolve(GEMM, hardware),
    }
    return {
        name: score(LoadedFamily(GEMM, hardware, each), test, "held-out").figures()
        for name, each in ways.items()
    }


def show(chip: str, runs: list[dict[str, dict[str, float]]]) -> dict[str, float]:
    errors = {}
    for way in runs[0]:
        errors[way], coverage = (
            np.mean([run[way][key] for run in runs]) for key in ("mape_pct", "coverage_pct")
        )
        print(
            f"{chip:14}{way:13}{runs[0][way]['rows']:6} shapes  MAPE {errors[way]:5.1f}%  in interval {coverage:3.0f}%"
        )
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--shapes", type=int, default=30)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty:
        catalogue = Catalogue(Home(Path(empty)))
    base = catalogue.bundle("h100-sxm", "gemm")
    for chip in ("h200-sxm", "a100-sxm"):
        hardware, rows = table(chip, "gemm")
        runs = []
        for seed in args.seeds:
            pool, test = split(rows, 0.3, seed)
            few = replay(GEMM, hardware, pool, args.shapes, seed)
            trained = {
                name: train(
                    GEMM, hardware, few, holdout=test, base=start, seed=seed, baselines=False
                ).scores.figures()
                for name, start in (("alone", None), ("adapted", base))
            }
            runs.append(unmeasured(catalogue, hardware, test) | trained)
        errors = show(chip, runs)
        print(f"{chip:14}adapted over alone: {errors['adapted'] / errors['alone']:.2f}")
    hardware = profile_or_placeholder("ascend-910b4")
    show(
        hardware.name,
        [unmeasured(catalogue, hardware, read_rows("raw/profiler/llm-train", hardware, "gemm"))],
    )


if __name__ == "__main__":
    main()
