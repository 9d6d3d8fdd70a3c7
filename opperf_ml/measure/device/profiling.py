"""Timing cases by the kernel durations that the Ascend profiler records.

Parsing a profile takes seconds, so one profile holds many shapes.
"""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from opperf_ml.measure.device.kernel_times import ProfileError, marked_calls, timings
from opperf_ml.measure.device.protocol import Message
from opperf_ml.measure.device.timers import Timer
from opperf_ml.measure.workloads import Case

# A case is called often enough to fill _CASE_US, within these bounds.
_CASE_US = 200_000
_LEAST_CALLS = 5
_MOST_CALLS = 30
_LEAD_IN_KERNELS = 50  # The first records of a profile sometimes go missing.
_KERNEL_DETAILS = "*_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv"


class _MarkedRun(NamedTuple):
    """How often a case was called, and through how many copies of its operands."""

    calls: int
    copies: int


def profile_jobs(
    timer: Timer, jobs: Sequence[Message], build: Callable[[Message], Case]
) -> list[Message]:
    """Run all the jobs under one profile, and return a timing for each."""
    if not shutil.which("msprof"):
        raise ProfileError(
            "msprof is not on PATH, so profiles cannot be parsed. Source CANN's set_env.sh"
        )
    bench = timer.device.bench
    marker = bench.full((8,), 0.0)
    timer.raise_clock()
    runs = []
    with tempfile.TemporaryDirectory(prefix="opperf-ml-") as folder:
        with new_profile(bench.ops.profiler, folder):
            for _ in range(_LEAD_IN_KERNELS):
                torch.cosh(marker)
            for job in jobs:
                runs.append(_run_between_markers(timer, build(job), job, marker))
                timer.device.release_memory()
        calls = marked_calls(_kernel_details(bench.ops.profiler, Path(folder)))
    job_timings = timings(calls, [run.calls for run in runs])
    for timing, run in zip(job_timings, runs, strict=True):
        timing["details"]["copies"] = run.copies
    return job_timings


def new_profile(profiler: ModuleType, folder: str) -> AbstractContextManager[object]:
    """A profile that writes to `folder`. Shapes and block counts need both level and metric."""
    return profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        on_trace_ready=profiler.tensorboard_trace_handler(folder),
        experimental_config=profiler._ExperimentalConfig(
            profiler_level=profiler.ProfilerLevel.Level1,
            aic_metrics=profiler.AiCMetrics.PipeUtilization,
            export_type=profiler.ExportType.Text,
        ),
    )


def _run_between_markers(
    timer: Timer, case: Case, job: Message, marker: torch.Tensor
) -> _MarkedRun:
    """Call a case several times, each time between the markers that `kernel_times` looks for."""
    rotation = timer.prepare(case, job)
    calls = min(max(int(_CASE_US / rotation.call_us), _LEAST_CALLS), _MOST_CALLS)
    for _ in range(calls):
        torch.sinh(marker)
        rotation.run(1)
        torch.cosh(marker)
    timer.device.synchronize()
    return _MarkedRun(calls=calls, copies=len(rotation.copies))


def _kernel_details(profiler: ModuleType, folder: Path) -> Path:
    """Find the kernel_details.csv of the profile in `folder`."""
    if not any(folder.glob(_KERNEL_DETAILS)):
        # Parsing on exit fails silently in some multi-device runs.
        profiler.profiler.analyse(str(folder))
    path = next(folder.glob(_KERNEL_DETAILS), None)
    if path is None:
        raise ProfileError(
            "the profiler wrote no kernel_details.csv. "
            "Check that the driver, CANN and torch-npu match"
        )
    return path
