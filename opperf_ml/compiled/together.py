"""Sharing the first compile among the processes that need it.

A process claims a function with a lock file in the cache's folder. It goes over its jobs twice. In
the first pass it skips whatever another process has claimed, and in the second it waits for that
and loads it.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

_LONGEST_WAIT_S = 120  # Then the holder is taken to be stuck.
_CHECKOUT = Path(__file__).parents[2]


class _ClaimedElsewhere(Exception):
    """Another process is compiling this."""


class _FirstPass:
    """A pass that waits for nobody, and starts a helper process once anything must be compiled."""

    def __init__(self, helper_code: str, cleanup: ExitStack) -> None:
        self._helper_code = helper_code
        self._cleanup = cleanup
        self._has_missed = False

    def note_cache_miss(self, folder: Path) -> None:
        if self._has_missed:
            return
        self._has_missed = True
        if self._helper_code and _usable_cores() > 1 and sys.executable:
            # One helper is enough for all the processes that share the cache.
            with suppress(_ClaimedElsewhere, OSError):
                self._cleanup.enter_context(_locked(folder / "helper.lock", wait=False))
                self._cleanup.enter_context(_child_running(self._helper_code))


_first_pass = ContextVar[_FirstPass | None]("first_pass", default=None)


def compile_together(jobs: Sequence[Callable[[], object]], helper_code: str = "") -> None:
    """Run jobs that compile or load, leaving until last those that another process is busy with.

    If any has to be compiled, and there is a second core, one child process runs `helper_code`
    meanwhile.
    """
    with ExitStack() as cleanup:
        token = _first_pass.set(_FirstPass(helper_code, cleanup))
        try:
            for job in jobs:
                with suppress(_ClaimedElsewhere):
                    job()
        finally:
            _first_pass.reset(token)
        for job in jobs:
            job()


@contextmanager
def claimed(folder: Path, name: str) -> Iterator[None]:
    """Hold the right to compile the function `name`, which the cache in `folder` lacks."""
    first_pass = _first_pass.get()
    if first_pass:
        first_pass.note_cache_miss(folder)
    with _locked(folder / f"{name}.lock", wait=first_pass is None):
        yield


@contextmanager
def _locked(path: Path, wait: bool) -> Iterator[None]:
    """Hold a lock file. Where no lock is to be had, the work is merely done twice."""
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        try:
            lock = FileLock(path, fallback_to_soft=False)
            stack.enter_context(lock.acquire(timeout=_LONGEST_WAIT_S if wait else 0))
        except Timeout:
            if not wait:
                raise _ClaimedElsewhere from None
        except OSError:
            pass
        yield


@contextmanager
def _child_running(code: str) -> Iterator[None]:
    """Run `code` in a child that imports this very package, and nothing from the working folder."""
    search_path = [str(folder) for folder in (_CHECKOUT, *sys.path) if folder]
    with subprocess.Popen(
        [sys.executable, "-c", f"import sys; sys.path[:] = {search_path!r}; {code}"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as child:
        try:
            yield
        finally:
            child.kill()


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
