"""Letting processes that share a home take turns."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

log = logging.getLogger(__name__)


@contextmanager
def locked(path: Path, while_waiting: str = "") -> Iterator[None]:
    """Hold a lock file, and log `while_waiting` if another process has it first.

    The lock dies with its holder. Where the file system has no locks, the block runs without one.
    """
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, fallback_to_soft=False)  # A soft lock would outlive a kill.
    with ExitStack() as stack:
        try:
            stack.enter_context(lock.acquire(blocking=False))
        except Timeout:
            if while_waiting:
                log.info("%s", while_waiting)
            stack.enter_context(lock.acquire())
        except OSError as error:
            log.info(
                "cannot lock %s (%s), so do not run two jobs in this home at once", path, error
            )
        yield
