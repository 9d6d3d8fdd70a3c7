"""Operator latency for LLM inference. The names here, and `tiling.pp_matmul`, are the public library."""

from opperf_ml.errors import (
    BundleError,
    HardwareError,
    OpperfError,
    ShapeError,
    UnmeasuredError,
    UnmeasuredWarning,
    UsageError,
)

# Importing the module first, then rebinding its name, leaves `opperf_ml.predict` as the function for good.
from opperf_ml.predict import Estimate, Estimates, Predictor, estimate, predict
from opperf_ml.version import __version__

__all__ = [
    "BundleError",
    "Estimate",
    "Estimates",
    "HardwareError",
    "OpperfError",
    "Predictor",
    "ShapeError",
    "UnmeasuredError",
    "UnmeasuredWarning",
    "UsageError",
    "__version__",
    "estimate",
    "predict",
]
