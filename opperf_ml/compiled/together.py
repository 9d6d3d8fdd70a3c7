"""Sharing the first compile among the processes that need it, through lock files in the cache's folder."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

_LONGEST_WAIT_S = 120  # Then the holder is taken to be stuck.
_on_miss = ContextVar[Callable[[Path], None] | None](
    "on_miss", default=None
)  # Set during a first pass.


class _Taken(Exception):
    """Another process is compiling this."""


def compile_together(jobs: Sequence[Callable[[], Any]], helper_code: str = "") -> None:
    """Run jobs that compile or load, leaving until last those that another process is busy with.

    If any has to be compiled, and there is a second core, one child process runs `helper_code` meanwhile.
    """
    with ExitStack() as helper:
        unstarted = [helper_code] if helper_code else []

        def start_helper(folder: Path) -> None:
            if unstarted and (code := unstarted.pop()) and _cores() > 1 and sys.executable:
                with suppress(_Taken, OSError):
                    helper.enter_context(_locked(folder / "helper.lock", wait=False))
                    helper.enter_context(_running(code))

        token = _on_miss.set(start_helper)
        try:
            for job in jobs:
                with suppress(_Taken):
                    job()
        finally:
            _on_miss.reset(token)
        for job in jobs:
            job()


@contextmanager
def claimed(folder: Path, name: str) -> Iterator[None]:
    """The right to compile `name`."""
    if on_miss := _on_miss.get():
        on_miss(folder)
    with _locked(folder / f"{name}.lock", wait=not on_miss):
        yield


@contextmanager
def _locked(path: Path, wait: bool) -> Iterator[None]:
    """Where no lock is to be had, the work is merely done twice."""
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        try:
            stack.enter_context(
                FileLock(path, fallback_to_soft=False).acquire(_LONGEST_WAIT_S if wait else 0)
            )
        except Timeout:
            if not wait:
                raise _Taken from None
        except OSError:
            pass
        yield


@contextmanager
def _running(code: str) -> Iterator[None]:
    """It imports this very copy of the package, and nothing from the working folder."""
    start = f"import sys; sys.path[:] = {[each for each in map(str, sys.path) if each]!r};"
    start += f" sys.path.insert(0, {str(Path(__file__).parents[2])!r}); "
    quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen([sys.executable, "-c", start + code], **quiet) as child:
        try:
            yield
        finally:
            child.kill()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
