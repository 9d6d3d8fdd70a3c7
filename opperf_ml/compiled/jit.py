"""Compiling with Numba, through a cache that cannot go stale."""

import gc
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.sigutils import normalize_signature
from numba.extending import register_jitable

from opperf_ml.compiled.sources import source_digest
from opperf_ml.compiled.together import claimed

Function = TypeVar("Function", bound=Callable[..., Any])


def jitable(function: Function) -> Function:
    """Leave `function` as plain Python, and let compiled code call it too. It must not allocate arrays."""
    return register_jitable(
        no_cfunc_wrapper=True, _nrt=False, error_model="numpy", forceinline=True
    )(function)


def compile_now(
    function: Callable[..., Any],
    signature: Any,
    *,
    name: str = "",
    as_c: bool = False,
    **options: Any,
) -> Any:
    """Compile for one signature, or load that from the cache. `as_c` gives a function that has an address."""
    # Numba names the cache after the function. `name` keeps closures of one function apart.
    function.__qualname__ = f"{name or function.__name__}_{source_digest(function)}"
    options = {"error_model": "numpy", "_nrt": False, **options}
    try:
        return _compile(function, signature, as_c, options, cached=True)
    except (
        RuntimeError,
        OSError,
        EOFError,
        pickle.UnpicklingError,
    ):  # The cache is unwritable, or damaged.
        return _compile(function, signature, as_c, options, cached=False)


def _compile(
    function: Callable[..., Any], signature: Any, as_c: bool, options: dict[str, Any], cached: bool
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
        compiled.compile(*([] if as_c else [signature]))
    return compiled


def _take_over_loading(compiled: Any, name: str, until_saved: ExitStack) -> None:
    """Before it reads its cache Numba imports its whole compiler, and SciPy: half of the time to a first answer.
    Cached code needs only the runtime. On a miss, one process compiles and the others then load its result.

    A Numba without this private method just takes the usual way.
    """
    if not (load := getattr(getattr(compiled, "_cache", None), "_load_overload", None)):
        return

    def load_or_claim(*arguments: Any) -> Any:
        if (found := load(*arguments)) is None:
            until_saved.enter_context(claimed(Path(compiled._cache.cache_path), name))
            until_saved.enter_context(_without_collection())
        return found or load(*arguments)

    rtsys.initialize(cpu_target.target_context)
    compiled._cache.load_overload = load_or_claim


@contextmanager
def _without_collection() -> Iterator[None]:
    """The compiler makes millions of objects, and looking through them takes a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
