"""Kernel durations from the Ascend profiler. Parsing takes seconds, so one profile holds many shapes."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from opperf_ml.measure.device.kernel_times import ProfileError, marked_calls, timings
from opperf_ml.measure.device.protocol import Message
from opperf_ml.measure.device.timers import Timer
from opperf_ml.measure.workloads import Case

_LEAST_CALLS, _MOST_CALLS, _CASE_US = 5, 30, 200_000
_LEAD_IN = 50  # The first records of a profile sometimes go missing.


def new_profile(profiler: Any, folder: str) -> Any:
    """Both the level and a metric are needed for shapes and block counts."""
    return profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        on_trace_ready=profiler.tensorboard_trace_handler(folder),
        experimental_config=profiler._ExperimentalConfig(
            profiler_level=profiler.ProfilerLevel.Level1,
            aic_metrics=profiler.AiCMetrics.PipeUtilization,
            export_type=profiler.ExportType.Text,
        ),
    )


def profile_jobs(
    timer: Timer, jobs: Sequence[Message], build: Callable[[Message], Case]
) -> list[Message]:
    if not shutil.which("msprof"):
        raise ProfileError(
            "msprof is not on PATH, so profiles cannot be parsed. Source CANN's set_env.sh"
        )
    bench, counts, copies = timer.backend.bench, [], []
    marker = bench.full((8,), 0.0)
    timer.raise_clock()
    with tempfile.TemporaryDirectory(prefix="opperf-ml-") as folder:
        with new_profile(bench.ops.profiler, folder):
            for _ in range(_LEAD_IN):
                torch.cosh(marker)
            for job in jobs:
                rotation = timer.prepare(build(job), job)
                counts.append(min(max(int(_CASE_US / rotation.call_us), _LEAST_CALLS), _MOST_CALLS))
                copies.append(len(rotation.copies))
                for _ in range(counts[-1]):
                    torch.sinh(marker)
                    rotation.run(1)
                    torch.cosh(marker)
                timer.backend.synchronize()
                del rotation
                timer.backend.release_memory()
        results = timings(marked_calls(_kernel_details(bench.ops.profiler, Path(folder))), counts)
    for result, count in zip(results, copies, strict=True):
        result["details"]["copies"] = count
    return results


def _kernel_details(profiler: Any, folder: Path) -> Path:
    pattern = "*_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv"
    if not any(folder.glob(pattern)):
        profiler.profiler.analyse(
            str(folder)
        )  # Parsing on exit fails silently in some multi-device runs.
    for path in folder.glob(pattern):
        return path
    raise ProfileError(
        "the profiler wrote no kernel_details.csv. Check that the driver, CANN and torch-npu match"
    )
