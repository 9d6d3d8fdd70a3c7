"""How long `simulate` and `plan` take.

    python experiments/simulation_speed.py

It also shows whether a simulation's memory grows with its steps.
"""

import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path
from typing import Any

from public_data import data_folder

from opperf_ml import StepModel, UnmeasuredWarning, simulate
from opperf_ml.workflows import plan

REQUESTS = 1000
TOKENS = 2048  # Of each request's prompt, and of its output.
LONG_OUTPUT_TOKENS = 32_768
LOADS: list[dict[str, Any]] = [
    {"concurrency": 1},
    {"concurrency": 64},
    {"rate": 0.4},
    {"concurrency": 64, "target_ms": 300},
]


def report_times(step: StepModel) -> None:
    for load in LOADS:
        started = time.perf_counter()
        run = simulate(step, requests=REQUESTS, input_tokens=TOKENS, output_tokens=TOKENS, **load)
        elapsed_s = time.perf_counter() - started
        print(f"{REQUESTS:,} requests, {load}: {run.steps:,} steps in {elapsed_s:.2f} s")


def report_memory(step: StepModel) -> None:
    for output_tokens in (TOKENS, LONG_OUTPUT_TOKENS):
        tracemalloc.start()
        run = simulate(
            step, concurrency=8, requests=REQUESTS, input_tokens=TOKENS, output_tokens=output_tokens
        )
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        print(f"{run.steps:,} steps: peak {peak_bytes / 1e3:.0f} kB")


def report_plan(configs: Path, home: str) -> None:
    started = time.perf_counter()
    planned = plan(
        configs / "DeepSeek-V3.json",
        hardware="ascend-910-9392",
        devices=32,
        dtype="w8a8",
        ttft_ms=5000,
        tpot_ms=100,
        input_tokens=TOKENS,
        output_tokens=TOKENS,
        home=home,
    )
    elapsed_s = time.perf_counter() - started
    print(f"plan, DeepSeek-V3 on 32 dies: {len(planned.candidates)} runs in {elapsed_s:.1f} s")


def main() -> None:
    warnings.simplefilter("ignore", UnmeasuredWarning)
    configs = data_folder() / "raw/model-configs"
    with tempfile.TemporaryDirectory() as home:
        step = StepModel(configs / "Qwen3-32B.json", "ascend-910b2", tp=4, engine="vllm", home=home)
        report_times(step)
        report_memory(step)
        report_plan(configs, home)


if __name__ == "__main__":
    main()
