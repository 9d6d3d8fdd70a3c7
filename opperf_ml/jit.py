"""Compiling with Numba, through a cache that cannot go stale."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.extending import register_jitable

_PACKAGE = Path(__file__).parent
_COMPILED_SOURCES = (
    "dtypes.py",
    "features.py",
    "hardware/profile.py",
    "model/roofline.py",
    "model/calibration.py",
    "model/trees.py",
    "ops/*.py",
    "tiling/*.py",
    "serving/calls.py",
    "serving/engine.py",
    "serving/layout.py",
    "serving/pointers.py",
    "serving/vectors.py",
    "llm/kernels.py",
)
Function = TypeVar("Function", bound=Callable[..., Any])


def jitable(function: Function) -> Function:
    """Leave `function` as plain Python, and let compiled code call it too. It must not allocate arrays."""
    return register_jitable(no_cfunc_wrapper=True, _nrt=False, error_model="numpy", forceinline=True)(function)


@cache
def _source_digest() -> str:
    paths = sorted(path for pattern in _COMPILED_SOURCES for path in _PACKAGE.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:10]


def compile_now(
    function: Callable[..., Any], signature: Any, *, name: str = "", as_c: bool = False, **options: Any
) -> Any:
    """Compile for one signature, or load that from the cache. `as_c` gives a function that has an address."""
    # Numba watches only the function's own file, and names the cache after the function. The digest covers
    # the other files that are compiled in, and `name` keeps closures of one function apart.
    function.__qualname__ = f"{name or function.__name__}_{_source_digest()}"
    decorator = numba.cfunc if as_c else numba.njit
    options = {"error_model": "numpy", "_nrt": False, **options}
    try:
        return decorator(signature, cache=True, **options)(function)
    except (RuntimeError, OSError):  # No cache folder can be written: a read-only install and home.
        return decorator(signature, **options)(function)
