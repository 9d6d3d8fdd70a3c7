"""Ways of batching requests. Each engine's is a class in a file of its own, and is found here."""

import importlib
import pkgutil
from functools import cache

from opperf_ml.core.errors import UsageError
from opperf_ml.simulation.schedulers.continuous import ContinuousBatching

_WITHOUT_AN_ENGINE = "vllm"


@cache
def scheduler_of(engine: str | None) -> type[ContinuousBatching]:
    for file in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{file.name}")
        for value in vars(module).values():
            is_scheduler = isinstance(value, type) and issubclass(value, ContinuousBatching)
            if is_scheduler and vars(value).get("engine") == (engine or _WITHOUT_AN_ENGINE):
                return value
    raise UsageError(f"it is not known how {engine} forms its batches, so it cannot be simulated")
