"""Compiling with Numba, through a cache that cannot go stale."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

_PACKAGE = Path(__file__).parent
_COMPILED_SOURCES = ("dtypes.py", "features.py", "hardware/profile.py", "ops/*.py", "tiling/*.py", "serving/*.py")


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
    options = {"error_model": "numpy", **options}
    try:
        return decorator(signature, cache=True, **options)(function)
    except (RuntimeError, OSError):  # No cache folder can be written: a read-only install and home.
        return decorator(signature, **options)(function)
