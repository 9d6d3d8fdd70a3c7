"""Compiling with Numba, through a cache that cannot go stale."""

import gc
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numba
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.sigutils import normalize_signature
from numba.core.typing import Signature
from numba.extending import register_jitable

from opperf_ml.compiled.sources import source_digest
from opperf_ml.compiled.together import claimed

Function = TypeVar("Function", bound=Callable[..., Any])

# No arrays are allocated, so Numba's runtime is left out, and dividing by zero raises nothing.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
_UNWRITABLE_OR_DAMAGED_CACHE = (RuntimeError, OSError, EOFError, pickle.UnpicklingError)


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
    # Numba names the cache's files after the function, so a changed source gets new ones.
    function.__qualname__ = f"{name or function.__name__}_{source_digest(function)}"
    options = _OPTIONS | options
    try:
        return _compile(function, signature, options, as_c=as_c, cached=True)
    except _UNWRITABLE_OR_DAMAGED_CACHE:
        return _compile(function, signature, options, as_c=as_c, cached=False)


def _compile(
    function: Callable[..., Any],
    signature: str | Signature,
    options: dict[str, Any],
    *,
    as_c: bool,
    cached: bool,
) -> Any:
    compiled: Any
    if as_c:
        compiled = CFunc(function, normalize_signature(signature), locals={}, options=options)
    else:
        compiled = numba.njit(**options)(function)
    with ExitStack() as until_saved:
        if cached:
            compiled.enable_caching()
            _take_over_loading(compiled, function.__qualname__, until_saved)
        if as_c:
            compiled.compile()
        else:
            compiled.compile(signature)
    return compiled


def _take_over_loading(compiled: Any, name: str, until_saved: ExitStack) -> None:
    """Read the cache sooner than Numba would, and on a miss let only one process compile.

    Before it reads its cache, Numba imports its whole compiler and SciPy, which is half of the time
    to a first answer. Cached code needs only the runtime.
    """
    cache: Any = getattr(compiled, "_cache", None)
    if not hasattr(cache, "_load_overload"):
        return  # A Numba without this private method just takes the usual way.

    def load_or_claim(*arguments: Any) -> Any:
        loaded = cache._load_overload(*arguments)
        if loaded is not None:
            return loaded
        until_saved.enter_context(claimed(Path(cache.cache_path), name))
        until_saved.enter_context(_without_garbage_collection())
        return cache._load_overload(*arguments)  # Whoever we waited for may have saved it.

    rtsys.initialize(cpu_target.target_context)
    cache.load_overload = load_or_claim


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
