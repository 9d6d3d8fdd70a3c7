"""Whole-step error against public measurements, before and after `observe`.

    OPPERF_ML_SHARED=FOLDER python experiments/step_accuracy.py [--seeds 5] [--starts]

FOLDER holds `data/raw/model-configs` and `data/raw/vllm-ascend`. Only the shipped models are used.
"""

import argparse
import csv
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np

from opperf_ml import StepModel, UnmeasuredWarning

# Qwen3-8B, bf16, TP 2: the accuracy baselines of Ascend/msmodeling at 84fec853.
BASELINES = {
    "decode, 32 requests at context 1,536": ([(1, 1535)] * 32, 15_406.0),
    "prefill, 8 requests of 1,024 tokens": ([(1024, 0)] * 8, 437_720.0),
}
# The table does not say which model it measured. The first start is the published one.
STARTS = (("Qwen3-8B", 2), ("Qwen3-8B", 1), ("Qwen3-8B", 4), ("Qwen3-32B", 8), ("Qwen3-30B-A3B", 4))
OBSERVED_ROWS = 200
PLACEHOLDER_MS = 200.0


def baseline_errors(data: Path, home: str) -> dict[str, tuple[float, float, float]]:
    """For each baseline: the prediction, its relative error, and the share of it that is analytical."""
    step = StepModel(data / "raw/model-configs/Qwen3-8B.json", "ascend-910b2", tp=2, home=home)
    found = {}
    for name, (batch, measured_us) in BASELINES.items():
        analytical = sum(part.share for part in step.breakdown(batch) if part.source == "analytical")
        found[name] = step.predict(batch), step.predict(batch) / measured_us - 1, analytical
    return found


def measured_steps(data: Path) -> list[tuple[list[tuple[int, int]], float]]:
    steps = []
    with (data / "raw/vllm-ascend/A2-B3-BLK128.csv").open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            if float(row["cost"]) != PLACEHOLDER_MS:
                prompt = [(int(row["p_len"]), 0)] if int(row["p_len"]) else []
                steps.append(([(1, int(row["ctx_len"]) - 1)] * int(row["d_num"]) + prompt, 1000 * float(row["cost"])))
    return steps


def observed_errors(step: StepModel, steps: list, seed: int) -> tuple[float, float, float]:
    """On the rows that are not observed: MAPE before, MAPE after, and the share under the 0.9 quantile."""
    shuffled = [steps[index] for index in np.random.default_rng(seed).permutation(len(steps))]
    others = shuffled[OBSERVED_ROWS:]
    measured = np.array([time_us for _, time_us in others])

    def predicted(quantile: float | None = None) -> np.ndarray:
        return np.array([step.predict(batch, quantile=quantile) for batch, _ in others]) / measured

    before = np.abs(predicted() - 1).mean()
    for batch, time_us in shuffled[:OBSERVED_ROWS]:
        step.observe(batch, time_us)
    return before, np.abs(predicted() - 1).mean(), (predicted(0.9) >= 1).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--starts", action="store_true", help="also start from other models and splits")
    args = parser.parse_args()
    if not (folder := os.environ.get("OPPERF_ML_SHARED")):
        parser.error("set OPPERF_ML_SHARED to the folder that holds data/")
    data = Path(folder) / "data"
    warnings.simplefilter("ignore", UnmeasuredWarning)
    with tempfile.TemporaryDirectory() as home:
        print("Qwen3-8B, bf16, TP 2, ascend-910b2, with no observations")
        for name, (time_us, error, analytical) in baseline_errors(data, home).items():
            print(f"  {name}: {time_us / 1000:.2f} ms, error {error:+.1%}, {analytical:.0%} analytical")
        steps = measured_steps(data)
        print(f"vLLM-Ascend's {len(steps):,} steps on ascend-910b3, {OBSERVED_ROWS} observed, {args.seeds} seeds")
        for name, tp in STARTS if args.starts else STARTS[:1]:
            config = data / f"raw/model-configs/{name}.json"
            models = (StepModel(config, "ascend-910b3", tp, home=home) for _ in range(args.seeds))
            runs = np.array([observed_errors(step, steps, seed) for seed, step in enumerate(models)])
            before, after, covered = runs.mean(axis=0)
            print(
                f"  from {name}, TP {tp}: MAPE {before:.1%} before, {after:.2%} after (worst {runs[:, 1].max():.2%});"
                f" {covered:.1%} under the 0.9 quantile"
            )


if __name__ == "__main__":
    main()
