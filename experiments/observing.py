"""How well `observe` learns, beside the online regression that schedulers use.

    python experiments/observing.py [TRACE ...]

It replays the public trace of a CPU engine and any others that are given, and then vLLM-Ascend's
table of steps. A TRACE is of SmolLM2-135M on a CPU, as `cpu_engine.py --trace` writes one. Every
model starts from an empty home.
"""

import copy
import csv
import json
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from command_line import parser_for
from public_data import data_folder

from opperf_ml import StepModel, UnmeasuredWarning

Batch = list[tuple[int, int]]  # Each request's new tokens and cached tokens.

SETTLING_STEPS = 100  # So many of a trace's first steps are not scored.
OBSERVED_ROWS = 200
SHUFFLES = 5
GAIN_RATES = (0.1, 0.2, 0.3, 0.5, 0.7)
# vLLM-Ascend's table does not say which model it measured, so we start from several, each at a TP.
STARTS = (("Qwen3-8B", 2), ("Qwen3-8B", 1), ("Qwen3-8B", 4), ("Qwen3-32B", 8), ("Qwen3-30B-A3B", 4))
_PLACEHOLDER_MS = 200.0  # That table's rows with this cost are no measurements.
_TYPICAL_STEP_US = 1e5  # It keeps the regression's terms near 1.
_TERM_COUNT = 5


class MeasuredStep(NamedTuple):
    batch: Batch
    measured_us: float


class TraceErrors(NamedTuple):
    step_count: int
    mape: float
    regression_mape: float  # At the gain rate that suits the trace best.
    under_quantile_pct: float  # The share of steps under our 0.95 quantile.


class TableErrors(NamedTuple):
    mape: float
    under_quantile_pct: float  # The share of steps under our 0.9 quantile.


def fresh(data: Path, model: str, hardware: str, **options: Any) -> StepModel:
    """Make a step model that has only the shipped models, and has observed nothing."""
    with tempfile.TemporaryDirectory() as home, warnings.catch_warnings():
        warnings.simplefilter("ignore", UnmeasuredWarning)
        return StepModel(data / f"steps/configs/{model}.json", hardware, home=home, **options)


def read_trace(path: Path) -> list[MeasuredStep]:
    records = [json.loads(line) for line in path.read_text().splitlines()]
    return [MeasuredStep(record["batch"], record["measured_us"]) for record in records]


def regression_terms(batch: Batch) -> np.ndarray:
    prompts = [(new, cached) for new, cached in batch if new > 1]
    prompt_tokens = sum(new for new, _ in prompts)
    decode_context = sum(cached for new, cached in batch if new == 1)
    attended_pairs = sum(new * (cached + (new + 1) / 2) for new, cached in prompts)
    return np.array(
        [1, len(batch), prompt_tokens / 100, decode_context / 1e4, attended_pairs / 1e5]
    )


def regression_us(steps: list[MeasuredStep], gain_rate: float) -> np.ndarray:
    """Predict each step by least squares on the relative errors of all earlier ones.

    That fit is multiplied by a gain, which moves by `gain_rate` of the way to each step's error.
    """
    gram = 1e-9 * np.eye(_TERM_COUNT)
    moment = np.zeros(_TERM_COUNT)
    gain = 1.0
    predicted_us = []
    for batch, measured_us in steps:
        terms = regression_terms(batch)
        fitted_us = _TYPICAL_STEP_US * terms @ np.linalg.solve(gram, moment)
        predicted_us.append(gain * fitted_us)
        if fitted_us > 0:
            gain += gain_rate * (np.clip(measured_us / fitted_us, 0.5, 2) - gain)
        relative_terms = terms * (_TYPICAL_STEP_US / measured_us)
        gram += np.outer(relative_terms, relative_terms)
        moment += relative_terms
    return np.array(predicted_us)


def trace_errors(model: StepModel, steps: list[MeasuredStep]) -> dict[str, TraceErrors]:
    """Predict each step and then observe it. Return the errors on decodes and on mixed steps."""
    predicted_us = np.empty(len(steps))
    high_us = np.empty(len(steps))
    for number, step in enumerate(steps):
        predicted_us[number] = model.predict(step.batch)
        high_us[number] = model.predict(step.batch, quantile=0.95)
        model.observe(step.batch, step.measured_us)

    measured_us = np.array([step.measured_us for step in steps])
    is_settled = np.arange(len(steps)) >= SETTLING_STEPS
    is_mixed = np.array([any(new > 1 for new, _ in step.batch) for step in steps])
    our_errors = np.abs(predicted_us / measured_us - 1)
    regression_errors = min(
        (np.abs(regression_us(steps, rate) / measured_us - 1) for rate in GAIN_RATES),
        key=lambda errors: errors[is_settled].mean(),
    )

    def errors_on(is_scored: np.ndarray) -> TraceErrors:
        return TraceErrors(
            step_count=int(is_scored.sum()),
            mape=100 * our_errors[is_scored].mean(),
            regression_mape=100 * regression_errors[is_scored].mean(),
            under_quantile_pct=100 * (measured_us <= high_us)[is_scored].mean(),
        )

    return {"decode": errors_on(is_settled & ~is_mixed), "mixed": errors_on(is_settled & is_mixed)}


def vllm_ascend_steps(data: Path) -> list[MeasuredStep]:
    """Read vLLM-Ascend's table of 910B3 steps. Each has some decodes and at most one prompt."""
    steps = []
    with (data / "raw/vllm-ascend/A2-B3-BLK128.csv").open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            cost_ms = float(row["cost"])
            if cost_ms == _PLACEHOLDER_MS:
                continue
            decode = (1, int(row["ctx_len"]) - 1)
            batch = [decode] * int(row["d_num"])
            if prompt_tokens := int(row["p_len"]):
                batch.append((prompt_tokens, 0))
            steps.append(MeasuredStep(batch, 1000 * cost_ms))
    return steps


def table_errors(model: StepModel, steps: list[MeasuredStep], seed: int) -> TableErrors:
    """Observe a random few of the steps, and score the rest."""
    shuffled = [steps[index] for index in np.random.default_rng(seed).permutation(len(steps))]
    for step in shuffled[:OBSERVED_ROWS]:
        model.observe(step.batch, step.measured_us)
    scored = shuffled[OBSERVED_ROWS:]
    measured_us = np.array([step.measured_us for step in scored])
    predicted_us = np.array([model.predict(step.batch) for step in scored])
    high_us = np.array([model.predict(step.batch, quantile=0.9) for step in scored])
    return TableErrors(
        mape=100 * np.abs(predicted_us / measured_us - 1).mean(),
        under_quantile_pct=100 * (measured_us <= high_us).mean(),
    )


def report_trace(data: Path, trace: Path) -> None:
    model = fresh(data, "SmolLM2-135M", "cpu", dtype="bf16")
    for kind, errors in trace_errors(model, read_trace(trace)).items():
        print(
            f"{trace.name}, {kind} {errors.step_count} steps: MAPE {errors.mape:.1f},"
            f" regression {errors.regression_mape:.1f}; {errors.under_quantile_pct:.1f}% under 0.95"
        )


def report_table(data: Path) -> None:
    steps = vllm_ascend_steps(data)
    for name, tp in STARTS:
        model = fresh(data, name, "ascend-910b3", tp=tp)
        by_seed = [table_errors(copy.copy(model), steps, seed) for seed in range(SHUFFLES)]
        mean = TableErrors(*np.mean(by_seed, axis=0))
        print(
            f"vLLM-Ascend's table from {name}, TP {tp}:"
            f" MAPE {mean.mape:.2f}; {mean.under_quantile_pct:.1f}% under 0.9"
        )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("traces", nargs="*", type=Path)
    args = parser.parse_args()
    data = data_folder()
    for trace in (data / "steps/vllm-cpu-trace.jsonl", *args.traces):
        report_trace(data, trace)
    report_table(data)


if __name__ == "__main__":
    main()
