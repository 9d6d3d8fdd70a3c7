"""Compiling ahead of time."""

import time

import numpy as np

from opperf_ml.features import describe
from opperf_ml.hardware import Hardware
from opperf_ml.ops import FAMILIES
from opperf_ml.query import entry_points as calls
from opperf_ml.step import kernel as kernels


def warmup() -> float:
    """Compile all that prediction and `StepModel` need into the cache, and return the seconds that took."""
    started, family = time.perf_counter(), FAMILIES["gemm"]
    calls.prepare(list(FAMILIES))
    kernels.compiled()
    describe(family, Hardware("any"), np.zeros((0, len(family.fields))))
    return time.perf_counter() - started
