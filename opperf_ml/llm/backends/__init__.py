"""The backends: each is an engine on one vendor's chips. Any file here may list `BACKENDS`."""

import importlib
import pkgutil
from functools import cache

from opperf_ml.core import arguments
from opperf_ml.core.errors import UsageError
from opperf_ml.hardware import Hardware
from opperf_ml.llm.backends.base import (
    Backend,
    Dispatch,
    DispatchRule,
    ExpertSplit,
    HostCosts,
    Kernels,
)

__all__ = [
    "Backend",
    "Dispatch",
    "DispatchRule",
    "ExpertSplit",
    "HostCosts",
    "Kernels",
    "all_backends",
    "engine_names",
    "find_backend",
]


@cache
def all_backends() -> tuple[Backend, ...]:
    backends: list[Backend] = []
    for file in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{file.name}")
        backends += getattr(module, "BACKENDS", ())
    return tuple(backends)


def engine_names() -> list[str]:
    return sorted({backend.engine for backend in all_backends() if backend.engine})


def find_backend(engine: str | None, hardware: Hardware) -> Backend:
    """The backend of an engine on this chip. With no engine, that of the device alone."""
    if engine is not None:
        engine = arguments.one_of("engine", engine.removesuffix("-ascend"), engine_names())
    on_this_chip = {
        backend.engine: backend for backend in all_backends() if hardware.vendor in backend.vendors
    }
    if engine not in on_this_chip:
        covered = ", ".join(sorted(filter(None, on_this_chip)))
        raise UsageError(
            f"`engine=` is {engine}, which the step model does not cover on {hardware.name};"
            f" there it covers {covered}"
        )
    return on_this_chip[engine]
