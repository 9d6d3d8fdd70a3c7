"""What is timed for each op family: a module of the family's name, with a `WORKLOAD`."""

import importlib

from opperf_ml.measure.workloads.bench import Bench, Case, Workload

__all__ = ["Bench", "Case", "Workload", "workload_for"]


def workload_for(op: str) -> Workload:
    workload: Workload = importlib.import_module(f"{__name__}.{op}").WORKLOAD
    return workload
