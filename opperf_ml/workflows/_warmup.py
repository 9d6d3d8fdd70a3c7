"""Compiling ahead of time."""

import time

import numpy as np

from opperf_ml.features import describe
from opperf_ml.hardware import Hardware
from opperf_ml.ops import FAMILIES
from opperf_ml.ops.defined.program import interpreter
from opperf_ml.query import entry_points
from opperf_ml.step import kernel


def warmup() -> float:
    """Compile all that prediction and `StepModel` need, and keep it in the compile cache.

    Call it while building a container image, so that no process there waits for the compiler.

    Returns:
        The seconds that it took.
    """
    started = time.perf_counter()
    entry_points.prepare(list(FAMILIES))
    interpreter()  # Every op that a user defines runs on it.
    kernel.compiled()
    interpreter()  # Of the ops that users define.
    _compile_describing()
    return time.perf_counter() - started


def _compile_describing() -> None:
    """Compile the loop that describes shapes. All families share it, so any one will do."""
    family = next(iter(FAMILIES.values()))
    no_shapes = np.zeros((0, len(family.fields)))
    describe(family, Hardware("any"), no_shapes)
