"""Compiling with Numba, through a cache that cannot go stale, and whose faults cost only time."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol, TypeVar

import numba
from numba.core.typing import Signature
from numba.extending import register_jitable

from opperf_ml.compiled import machine_code
from opperf_ml.compiled.cache import CacheEntry, cache_folders, writable_folder
from opperf_ml.compiled.machine_code import CannotCache, Job
from opperf_ml.compiled.sources import source_digest
from opperf_ml.compiled.together import claimed

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

# No arrays are allocated, so Numba's runtime is left out, and dividing by zero raises nothing.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}


class CFunction(Protocol):
    """What `compile_now` gives with `as_c`. The address is good while this is alive."""

    address: int


def jitable(function: Function) -> Function:
    """Leave `function` as plain Python, and let compiled code call it too.

    It must not allocate arrays.
    """
    return register_jitable(no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)(function)


def compile_now(
    function: Callable[..., Any],
    signature: str | Signature,
    *,
    name: str = "",
    as_c: bool = False,
    **options: Any,
) -> Any:
    """Compile a function for one signature, or load that from the cache.

    Args:
        function: The function, which may call `jitable` ones.
        signature: Its types, as Numba writes them.
        name: What to call it in the cache. This keeps closures of one function apart.
        as_c: Whether to make a C function, which has an `address`, and not a Python callable.
        **options: More of Numba's options, such as `nogil`.
    """
    # The cache's file and the code's symbols take this name, so a changed source gets new ones.
    function.__qualname__ = f"{name or function.__name__}_{source_digest(function)}"
    job = Job(function, signature, _OPTIONS | options, as_c)
    try:
        return _load_or_compile(job)
    except CannotCache as cause:
        _warn_once(str(cause))
        return _compile_by_public_means(job)


def _load_or_compile(job: Job) -> Any:
    name = f"{job.function.__qualname__}.{machine_code.fingerprint(job)}"
    entry = CacheEntry(name)
    if code := entry.read():
        return machine_code.load(job, code)

    folder = writable_folder()
    if folder is None:
        folders = ", ".join(map(str, cache_folders()))
        raise CannotCache(
            "it lacks sound code for this CPU and these versions, and none of its folders can be"
            f" written ({folders}). Set NUMBA_CACHE_DIR to one that can"
        )
    with claimed(folder, name), _without_garbage_collection():
        if code := entry.read():  # Whoever we waited for has saved it.
            return machine_code.load(job, code)
        compiled, new_code = machine_code.compile_for_saving(job)
        try:
            entry.write(folder, new_code())
        except CannotCache as cause:
            _warn_once(str(cause))
        except OSError as error:
            _warn_once(f"cannot write in {folder}: {error.strerror}")
    return compiled


def _compile_by_public_means(job: Job) -> Any:
    with _without_garbage_collection():
        if job.as_c:
            return numba.cfunc(job.signature, **job.options)(job.function)
        dispatcher = numba.njit(**job.options)(job.function)
        dispatcher.compile(job.signature)
        return dispatcher


@cache
def _warn_once(cause: str) -> None:
    log.warning("opperf-ml's compile cache is of no use, so every start will compile: %s", cause)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The compiler makes millions of objects, and scanning them takes a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
