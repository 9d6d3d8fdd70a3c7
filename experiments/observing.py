"""How well `observe` learns, beside the online regression that schedulers use.

    python experiments/observing.py [TRACE ...]

A TRACE is of SmolLM2-135M on a CPU, as `cpu_engine.py --trace` writes one. The home is empty.
"""

import argparse
import copy
import csv
import json
import tempfile
import warnings
from pathlib import Path

import numpy as np
from public_data import data_folder

from opperf_ml import StepModel, UnmeasuredWarning

Steps = list[tuple[list[tuple[int, int]], float]]

SETTLING_STEPS, OBSERVED_ROWS = 100, 200
# vLLM-Ascend's table does not say which model it measured.
STARTS = (("Qwen3-8B", 2), ("Qwen3-8B", 1), ("Qwen3-8B", 4), ("Qwen3-32B", 8), ("Qwen3-30B-A3B", 4))
_PLACEHOLDER_MS = 200.0


def fresh(data: Path, model: str, hardware: str, **options) -> StepModel:
    with tempfile.TemporaryDirectory() as home, warnings.catch_warnings():
        warnings.simplefilter("ignore", UnmeasuredWarning)
        return StepModel(data / f"steps/configs/{model}.json", hardware, home=home, **options)


def read_trace(path: Path) -> Steps:
    return [
        (step["batch"], step["measured_us"])
        for step in map(json.loads, path.read_text().splitlines())
    ]


def regression_us(steps: Steps, following: float) -> np.ndarray:
    """Least squares on relative errors over all earlier steps, times a gain that follows the last few."""
    gram, moment, gain, predicted = 1e-9 * np.eye(5), np.zeros(5), 1.0, []
    for batch, measured_us in steps:
        prompts = [(new, cached) for new, cached in batch if new > 1]
        context = sum(cached for new, cached in batch if new == 1)
        pairs = sum(new * (cached + (new + 1) / 2) for new, cached in prompts)
        terms = np.array(
            [1, len(batch), sum(new for new, _ in prompts) / 100, context / 1e4, pairs / 1e5]
        )
        fitted_us = 1e5 * terms @ np.linalg.solve(gram, moment)
        predicted.append(gain * fitted_us)
        gain += (
            following * (np.clip(measured_us / fitted_us, 0.5, 2) - gain) if fitted_us > 0 else 0
        )
        terms *= 1e5 / measured_us
        gram, moment = gram + np.outer(terms, terms), moment + terms
    return np.array(predicted)


def trace_errors(step: StepModel, steps: Steps) -> dict[str, tuple[int, float, float, float]]:
    """By kind: the steps, our MAPE, the regression's at its best setting, and the share under our 0.95 quantile."""
    ours = []
    for batch, measured_us in steps:
        ours.append((step.predict(batch), step.predict(batch, quantile=0.95)))
        step.observe(batch, measured_us)
    measured, (predicted, high) = np.array([us for _, us in steps]), np.transpose(ours)
    rivals = np.abs(
        np.array([regression_us(steps, each) for each in (0.1, 0.2, 0.3, 0.5, 0.7)]) / measured - 1
    )
    mixed, settled = (
        np.array([max(batch)[0] > 1 for batch, _ in steps]),
        np.arange(len(steps)) >= SETTLING_STEPS,
    )
    best = rivals[rivals[:, settled].mean(axis=1).argmin()]
    figures = 100 * np.array([np.abs(predicted / measured - 1), best, measured <= high])
    kinds = {"decode": settled & ~mixed, "mixed": settled & mixed}
    return {
        name: (int(own.sum()), *figures[:, own].mean(axis=1).tolist())
        for name, own in kinds.items()
    }


def vllm_ascend_steps(data: Path) -> Steps:
    steps = []
    with (data / "raw/vllm-ascend/A2-B3-BLK128.csv").open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            if float(row["cost"]) != _PLACEHOLDER_MS:
                prompt = [(int(row["p_len"]), 0)] if int(row["p_len"]) else []
                steps.append(
                    (
                        [(1, int(row["ctx_len"]) - 1)] * int(row["d_num"]) + prompt,
                        1000 * float(row["cost"]),
                    )
                )
    return steps


def table_errors(step: StepModel, steps: Steps, seed: int) -> tuple[float, float]:
    """On the rows that are not observed: the MAPE, and the share under the 0.9 quantile."""
    shuffled = [steps[index] for index in np.random.default_rng(seed).permutation(len(steps))]
    for batch, time_us in shuffled[:OBSERVED_ROWS]:
        step.observe(batch, time_us)
    ratios = np.array(
        [
            [step.predict(b, quantile=q) / us for q in (None, 0.9)]
            for b, us in shuffled[OBSERVED_ROWS:]
        ]
    )
    return 100 * np.abs(ratios[:, 0] - 1).mean(), 100 * (ratios[:, 1] >= 1).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path)
    data = data_folder()
    for path in (data / "steps/vllm-cpu-trace.jsonl", *parser.parse_args().traces):
        for kind, figures in trace_errors(
            fresh(data, "SmolLM2-135M", "cpu", dtype="bf16"), read_trace(path)
        ).items():
            print(
                "{}, {} {} steps: MAPE {:.1f}, regression {:.1f}; {:.1f}% under 0.95".format(
                    path.name, kind, *figures
                )
            )
    steps = vllm_ascend_steps(data)
    for model, tp in STARTS:
        start = fresh(data, model, "ascend-910b3", tp=tp)
        error, covered = np.mean(
            [table_errors(copy.copy(start), steps, seed) for seed in range(5)], axis=0
        )
        print(
            f"vLLM-Ascend's table from {model}, TP {tp}: MAPE {error:.2f}; {covered:.1f}% under 0.9"
        )


if __name__ == "__main__":
    main()
