"""The file in which a server keeps what it has learned.

Two servers' corrections cannot be merged. So a server holds its file for as long as it runs, and
one that finds the file held takes the next free name: NAME.server2, NAME.server3 and so on.
"""

import logging
from itertools import count
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from opperf_ml.core.errors import OpperfError
from opperf_ml.step.step_model import StepModel

log = logging.getLogger(__name__)


class CorrectionFile:
    """Resumes a step model's learning, and saves it. A fault costs a warning, and never raises."""

    def __init__(self, step: StepModel, given_path: Path) -> None:
        self._step = step
        self._path, self._lock = _hold_free_name(given_path)
        if self._path != given_path:
            log.info("another server has %s, so this one saves to %s", given_path, self._path)
        self._may_save = True
        self._resume(self._path if self._path.exists() else given_path)

    def save(self) -> None:
        if not self._may_save:
            return
        try:
            self._step.save_correction(self._path)
        except OpperfError as error:
            log.warning("%s", error)

    def close(self) -> None:
        self._may_save = False
        self._lock.release()

    def _resume(self, path: Path) -> None:
        if not path.exists():
            return
        try:
            self._step.load_correction(path)
        except OpperfError as error:
            log.warning("%s. Learning afresh, and leaving that file as it is", error)
            self._may_save = path != self._path
            return
        log.info("resuming from %d steps in %s", self._step.observations, path)


def _hold_free_name(given_path: Path) -> tuple[Path, BaseFileLock]:
    """Return the first name that no running server holds, and its lock, which dies with us."""
    path = given_path
    next_servers = count(2)
    while True:
        target = path.resolve()
        lock_path = target.with_name(f".{target.name}.lock")
        lock = FileLock(lock_path, thread_local=False, fallback_to_soft=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            path = given_path.with_stem(f"{given_path.stem}.server{next(next_servers)}")
            continue
        except OSError as error:
            log.info("cannot lock %s (%s), so give no other server that file", path, error)
        return path, lock
