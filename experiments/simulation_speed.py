"""How long `simulate` and `plan` take, and whether memory grows with the steps.

python experiments/simulation_speed.py
"""

import tempfile
import time
import tracemalloc
import warnings

from public_data import data_folder

from opperf_ml import StepModel, UnmeasuredWarning, simulate
from opperf_ml.workflows import plan


def main() -> None:
    warnings.simplefilter("ignore", UnmeasuredWarning)
    configs, lengths = (
        data_folder() / "raw/model-configs",
        {"input_tokens": 2048, "output_tokens": 2048},
    )
    with tempfile.TemporaryDirectory() as home:
        step = StepModel(configs / "Qwen3-32B.json", "ascend-910b2", tp=4, engine="vllm", home=home)
        for load in (
            {"concurrency": 1},
            {"concurrency": 64},
            {"rate": 0.4},
            {"concurrency": 64, "target_ms": 300},
        ):
            started = time.perf_counter()
            run = simulate(step, requests=1000, **load, **lengths)
            print(
                f"1,000 requests, {load}: {run.steps:,} steps in {time.perf_counter() - started:.2f} s"
            )
        for output_tokens in (2048, 32_768):
            tracemalloc.start()
            run = simulate(
                step, concurrency=8, requests=1000, input_tokens=2048, output_tokens=output_tokens
            )
            print(f"{run.steps:,} steps: peak {tracemalloc.get_traced_memory()[1] / 1e3:.0f} kB")
            tracemalloc.stop()
        started, deployment = (
            time.perf_counter(),
            {"hardware": "ascend-910-9392", "devices": 32, "dtype": "w8a8"},
        )
        done = plan(
            configs / "DeepSeek-V3.json",
            **deployment,
            ttft_ms=5000,
            tpot_ms=100,
            **lengths,
            home=home,
        )
        print(
            f"plan, DeepSeek-V3 on 32 dies: {len(done.candidates)} runs in {time.perf_counter() - started:.1f} s"
        )


if __name__ == "__main__":
    main()
