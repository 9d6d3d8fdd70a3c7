"""Operator latency for LLM inference.

The names here, those of `workflows`, and `tiling.pp_matmul` are the public library.
"""

from opperf_ml.core.errors import (
    BundleError,
    ConfigError,
    DataError,
    DeviceError,
    HardwareError,
    MissingExtraError,
    OpperfError,
    ShapeError,
    StoreError,
    UnmeasuredError,
    UnmeasuredWarning,
    UsageError,
)
from opperf_ml.llm.limits import ServerLimits
from opperf_ml.llm.memory import CachePages, Memory, MemoryPart

# Importing the module, then rebinding its name, leaves `opperf_ml.predict` as the function.
from opperf_ml.predict import Estimate, Estimates, Predictor, RankedVariant, estimate, predict
from opperf_ml.simulation.forecasts.replica_model import Forecast, ReplicaModel
from opperf_ml.simulation.metrics import Figures
from opperf_ml.simulation.pools import Pool
from opperf_ml.simulation.result import Simulation
from opperf_ml.simulation.run import simulate
from opperf_ml.step.breakdown import StepPart
from opperf_ml.step.step_model import StepModel
from opperf_ml.version import __version__

__all__ = [
    "BundleError",
    "CachePages",
    "ConfigError",
    "DataError",
    "DeviceError",
    "Estimate",
    "Estimates",
    "Figures",
    "Forecast",
    "HardwareError",
    "Memory",
    "MemoryPart",
    "MissingExtraError",
    "OpperfError",
    "Pool",
    "Predictor",
    "RankedVariant",
    "ReplicaModel",
    "ServerLimits",
    "ShapeError",
    "Simulation",
    "StepModel",
    "StepPart",
    "StoreError",
    "UnmeasuredError",
    "UnmeasuredWarning",
    "UsageError",
    "__version__",
    "estimate",
    "predict",
    "simulate",
]
