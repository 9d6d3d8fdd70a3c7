"""Taking machine code out of Numba as bytes, and putting it back.

Numba's public cache ignores a read-only folder, and runs what it loads unchecked. So our cache uses
Numba's private parts, and only here. They are imported where they are used, and whatever goes wrong
with them is a `CannotCache`, on which the caller compiles by public means.
"""

import hashlib
import inspect
import json
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite
import numba

# The newest Numba that was seen to run our cached code with only its runtime set up.
_NEWEST_TESTED = (0, 68)
_FINGERPRINT_LENGTH = 16


class CannotCache(Exception):
    """Machine code cannot be saved or loaded. The message is the cause."""


@dataclass(frozen=True)
class Job:
    """A function to compile, as `jit.compile_now` describes its arguments."""

    function: Callable[..., Any]
    signature: Any
    options: dict[str, Any]
    as_c: bool


def fingerprint(job: Job) -> str:
    """A digest of the job, the compiler and the CPU. The function's name covers its imports."""
    with _private_means():
        from numba.core.registry import cpu_target
        from numba.core.serialize import dumps

        captured = [cell.cell_contents for cell in job.function.__closure__ or ()]
        parts = (
            Path(inspect.getfile(job.function)).read_bytes(),
            dumps(captured),
            str(job.signature),
            json.dumps(job.options, sort_keys=True, default=sorted),  # A set has no fixed order.
            job.as_c,
            sys.implementation.cache_tag,
            getattr(sys, "abiflags", ""),
            numba.__version__,
            llvmlite.__version__,
            cpu_target.target_context.codegen().magic_tuple(),
        )
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_FINGERPRINT_LENGTH]


def load(job: Job, code: bytes) -> Any:
    """Make the compiled function from what `compile_for_saving` gave in some process."""
    with _private_means():
        return _compile_with(job, _CacheStandIn(code))


def compile_for_saving(job: Job) -> tuple[Any, Callable[[], bytes]]:
    """Compile a job. Return the compiled function, and a call that gives its code."""
    stand_in = _CacheStandIn(None)
    with _private_means():
        return _compile_with(job, stand_in), stand_in.new_code


class _CacheStandIn:
    """What Numba takes for a function's cache. It hands over given code, or receives new code."""

    cache_path = None

    def __init__(self, code: bytes | None) -> None:
        self._code = code
        self._result: Any = None

    def load_overload(self, _signature: Any, context: Any) -> Any:
        from numba.core.compiler import CompileResult

        if self._code is None:
            return None
        _prepare_for_loading(context)
        return CompileResult._rebuild(context, *pickle.loads(self._code))

    def save_overload(self, _signature: Any, result: Any) -> None:
        self._result = result

    def new_code(self) -> bytes:
        with _private_means():
            from numba.core.serialize import dumps

            if self._result is None:
                raise LookupError("the compiled code was not handed over")
            if self._result.library.has_dynamic_globals:
                raise ValueError("the code holds addresses of this process")
            return dumps(self._result._reduce())


def _compile_with(job: Job, stand_in: _CacheStandIn) -> Any:
    from numba.core.ccallback import CFunc
    from numba.core.sigutils import normalize_signature

    compiled: Any
    if job.as_c:
        signature = normalize_signature(job.signature)
        compiled = CFunc(job.function, signature, locals={}, options=job.options)
        compiled._cache = stand_in
        compiled.compile()
    else:
        compiled = numba.njit(**job.options)(job.function)
        compiled._cache = stand_in
        compiled.compile(job.signature)
    return compiled


def _prepare_for_loading(context: Any) -> None:
    """Set up what loaded code calls.

    Numba's own way imports its whole compiler and SciPy, which is half of the time to a first
    answer. But a missing symbol would crash, so an untested Numba gets its own way.
    """
    from numba.core.runtime import rtsys

    if numba.version_info.short <= _NEWEST_TESTED:
        rtsys.initialize(context)
    else:
        context.refresh()


@contextmanager
def _private_means() -> Iterator[None]:
    try:
        yield
    except numba.NumbaError:
        raise  # The function itself does not compile.
    except Exception as error:
        raise CannotCache(f"Numba {numba.__version__} gave {error!r}") from error
