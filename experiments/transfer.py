"""How much another chip's GEMM model is worth: with no measurements, and adapted with a few dozen.

    python experiments/transfer.py [--seeds 0 1 2] [--shapes 30]

The H200 and the A100 borrow the shipped H100 model. The 910B4 borrows the 910B2's, and has too few
public shapes to adapt on.
"""

import tempfile
from pathlib import Path

import numpy as np
from command_line import parser_for
from public_data import LLM_TRAIN_PROFILE, TEST_SHARE, main_table, read_rows, replay, split

from opperf_ml.core.home import Home
from opperf_ml.data.rows import Rows
from opperf_ml.hardware import Hardware, profile_or_placeholder
from opperf_ml.ops import FAMILIES
from opperf_ml.query.catalogue import Catalogue
from opperf_ml.query.donors import resolve
from opperf_ml.query.loaded_family import LoadedFamily
from opperf_ml.query.scores import score
from opperf_ml.train import train

Trial = dict[str, dict[str, float]]  # The `Scores.figures` of each way to get a model.

GEMM = FAMILIES["gemm"]


def without_measurements(catalogue: Catalogue, hardware: Hardware, test: Rows) -> Trial:
    """Score the chip's profile alone, and the shipped model that it borrows."""
    ways = {
        "analytical": resolve(GEMM, hardware, None, []),
        "transferred": catalogue.resolve(GEMM, hardware),
    }
    return {
        way: score(LoadedFamily(GEMM, hardware, resolved), test, "held-out").figures()
        for way, resolved in ways.items()
    }


def every_way(catalogue: Catalogue, chip: str, shape_count: int, seed: int) -> Trial:
    """Also score a few measured shapes: alone, and on top of the H100's model."""
    hardware, rows = main_table(chip, "gemm")
    pool, test = split(rows, TEST_SHARE, seed)
    few = replay(GEMM, hardware, pool, shape_count, seed)
    trial = without_measurements(catalogue, hardware, test)
    bases = {"alone": None, "adapted": catalogue.bundle("h100-sxm", "gemm")}
    for way, base in bases.items():
        training = train(GEMM, hardware, few, holdout=test, base=base, seed=seed, baselines=False)
        trial[way] = training.scores.figures()
    return trial


def mean_figure(trials: list[Trial], way: str, figure: str) -> float:
    return float(np.mean([trial[way][figure] for trial in trials]))


def print_means(chip: str, trials: list[Trial]) -> None:
    for way, first_figures in trials[0].items():
        mape = mean_figure(trials, way, "mape_pct")
        coverage = mean_figure(trials, way, "coverage_pct")
        print(
            f"{chip:14}{way:13}{first_figures['rows']:6} shapes"
            f"  MAPE {mape:5.1f}%  in interval {coverage:3.0f}%"
        )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--shapes", type=int, default=30, help="how many are measured")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty_home:
        catalogue = Catalogue(Home(Path(empty_home)))

    for chip in ("h200-sxm", "a100-sxm"):
        trials = [every_way(catalogue, chip, args.shapes, seed) for seed in args.seeds]
        print_means(chip, trials)
        adapted_mape = mean_figure(trials, "adapted", "mape_pct")
        alone_mape = mean_figure(trials, "alone", "mape_pct")
        print(f"{chip:14}adapted over alone: {adapted_mape / alone_mape:.2f}")

    hardware = profile_or_placeholder("ascend-910b4")
    profiled = read_rows(LLM_TRAIN_PROFILE, hardware, "gemm")
    print_means(hardware.name, [without_measurements(catalogue, hardware, profiled)])


if __name__ == "__main__":
    main()
