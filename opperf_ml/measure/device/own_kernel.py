"""Running a user's kernel in the worker. The *maker* is the function that returns its call."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from opperf_ml.core.fields import Shape
from opperf_ml.measure.device.torch_devices import TorchDevice
from opperf_ml.measure.kernel_file import KernelFile, code_digest
from opperf_ml.measure.workloads import Case


class KernelError(Exception):
    """A user's code raised, or is not what it must be. The message says where."""


@cache
def load_maker(kernel: KernelFile) -> Callable[..., Any]:
    """Run the kernel's file as a module, which may import its neighbours."""
    path = Path(kernel.path)
    module = ModuleType(path.stem)
    module.__file__ = kernel.path
    sys.modules.setdefault(module.__name__, module)
    sys.path.insert(0, str(path.parent))
    with _faults_located(kernel):
        source = path.read_bytes()
        if code_digest(source) != kernel.digest:
            raise KernelError("the file has been edited since this run began")
        exec(compile(source, kernel.path, "exec"), vars(module))
    maker: Callable[..., Any] | None = getattr(module, kernel.function, None)
    if not callable(maker):
        raise KernelError(f"the file has no function {kernel.function}")
    return maker


def build_case(kernel: KernelFile, device: TorchDevice, shape: Shape) -> Case:
    """Make a case whose one operand is a call, so that a cold cache rotates through several."""
    maker = load_maker(kernel)
    _check_arguments(kernel, maker, shape)

    def ready_call() -> tuple[Any]:
        with _faults_located(kernel):
            call = maker(device.bench.device, **shape)
            if not callable(call):
                raise KernelError(
                    f"{kernel.function} returned {type(call).__name__}; it must return the call to"
                    " time, as in `return lambda: torch.mm(a, b)`"
                )
            call()  # Most kernels compile now.
            device.synchronize()
        return (call,)

    return Case(call=lambda call: call(), operands=ready_call)


def _check_arguments(kernel: KernelFile, maker: Callable[..., Any], shape: Shape) -> None:
    """Python's own words for a forgotten `device` are "multiple values for argument 'm'"."""
    try:
        inspect.signature(maker, follow_wrapped=False).bind("device", **shape)
    except TypeError as error:
        wanted = f"{kernel.function}(device, {', '.join(shape)})"
        raise KernelError(f"the function must be {wanted}: {error}") from None
    except ValueError:  # A compiled function may not tell its arguments.
        return


@contextmanager
def _faults_located(kernel: KernelFile) -> Iterator[None]:
    """Turn any exception into a `KernelError` that names the last line of the user's file."""
    try:
        yield
    except KernelError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == kernel.path]
        place = f"{Path(kernel.path).name}, line {lines[-1]}: " if lines else ""
        raise KernelError(f"{place}{type(error).__name__}: {error}") from error
