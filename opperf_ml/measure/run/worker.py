"""A worker process as the sampler sees it: asked with a time limit, and replaced when it can no longer be trusted."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Protocol

from opperf_ml.core.errors import DeviceError
from opperf_ml.measure.device.protocol import (
    CRASH,
    HANG,
    OUT_OF_MEMORY,
    DeviceInfo,
    Message,
    failure,
)

START_LIMIT_S = 300.0  # Loading CANN from a network file system takes minutes.
# The path comes from this process, so that files in the current folder cannot stand in for modules.
# Importing makes no garbage, so the collector rests until `main`.
ENTRY = "import gc, sys; gc.disable(); sys.path[:] = sys.argv[1:]; from opperf_ml.measure.device.child import main; main()"

_OVERRIDES = {
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # Or a broken torch_npu breaks `import torch`.
    "TASK_QUEUE_ENABLE": "1",  # Graph capture refuses 2.
    "ASCEND_LAUNCH_BLOCKING": "0",
    "CUDA_LAUNCH_BLOCKING": "0",
}
# Keeps freed memory in the process, so that a CPU's times are not page faults.
_KEEP_PAGES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**29)}


class WorkerLost(DeviceError):
    """A worker is gone for good. What it was asked is not to blame, and can go to another."""


class Station(Protocol):
    """Somewhere to measure: a worker here, a worker on a cluster, or a team of them."""

    label: str
    info: DeviceInfo

    def open(self) -> None: ...
    def request(self, message: Message, timeout_s: float) -> Message: ...
    def restart(self) -> None: ...
    def close(self) -> None: ...


class Worker:
    """One device, held by a child process. It is not a daemon, because the Ascend profiler skips parsing in one."""

    info: DeviceInfo

    def __init__(self, device: str, environment: Mapping[str, str] | None = None) -> None:
        self.label = device
        self._environment = {**_KEEP_PAGES, **os.environ, **_OVERRIDES, **(environment or {})}
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        self._closed = False

    def open(self) -> None:
        with self._lock:
            if self._closed:
                raise WorkerLost(f"{self.label} is closed")
            pipe = subprocess.PIPE
            # A session of its own keeps Ctrl-C from looking like a crash of the shape in hand.
            self._process = process = subprocess.Popen(
                [sys.executable, "-c", ENTRY, *sys.path], stdin=pipe, stdout=pipe, stderr=pipe, text=True,
                errors="replace", env=self._environment, start_new_session=True,
            )  # fmt: skip
        self._replies: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._log: deque[str] = deque(maxlen=30)
        assert process.stdout and process.stderr
        _follow(process.stdout, self._replies.put)
        self._logger = _follow(process.stderr, self._log.append)
        reply = self._exchange(process, {"do": "open", "device": self.label}, START_LIMIT_S)
        if "failure" in reply:
            self.restart()
            name = "a device" if self.label == "auto" else self.label
            raise WorkerLost(f"cannot open {name}: {reply['failure']['reason']}")
        self.info = DeviceInfo(**reply)
        self.label = self.info.device

    def request(self, message: Message, timeout_s: float) -> Message:
        """The reply, or a `failure`. After any failure but a full allocator, the next request gets a new process."""
        if self._process is None or self._process.poll() is not None:
            self.restart()
            self.open()
        if (process := self._process) is None:
            raise WorkerLost(f"{self.label} is closed")
        reply = self._exchange(process, message, timeout_s)
        if "failure" in reply and reply["failure"]["kind"] != OUT_OF_MEMORY:
            self.restart()
        return reply

    def restart(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process is None:
            return
        if process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(
                    process.pid, signal.SIGKILL
                )  # With msprof, or a compiler, if it started one.
        with suppress(
            subprocess.TimeoutExpired
        ):  # A process stuck in a driver outlasts even SIGKILL.
            process.wait(30)
        with suppress(OSError):
            assert process.stdin
            process.stdin.close()

    def close(self) -> None:
        self._closed = True
        self.restart()

    def _exchange(
        self, process: "subprocess.Popen[str]", message: Message, timeout_s: float
    ) -> Message:
        with suppress(OSError, ValueError):  # A dead worker shows below, with its last words.
            print(json.dumps({**message, "timeout_s": timeout_s}), file=process.stdin, flush=True)
        try:
            line = self._replies.get(timeout=timeout_s)
        except queue.Empty:
            return failure(HANG, f"no answer within {timeout_s:g} s")
        if line.endswith("\n"):
            reply: Message = json.loads(line)
            return reply
        self._logger.join(2)
        self.restart()
        code = process.returncode or 0
        ending = (
            f"was ended by signal {-code} ({signal.strsignal(-code)})"
            if code < 0
            else f"exited with {code}"
        )
        said = [
            line
            for line in list(self._log)
            if line.strip() and not line.startswith("Extension modules")
        ]
        return failure(CRASH, f"the worker {ending}. {' '.join(said[-4:])[-450:]}")


def _follow(stream: Iterable[str], take: Callable[[str], None]) -> threading.Thread:
    """Pass on each line of a pipe, then an empty string."""

    def pump() -> None:
        with stream:  # type: ignore[attr-defined]
            for line in stream:
                take(line)
        take("")

    thread = threading.Thread(target=pump, daemon=True)
    thread.start()
    return thread
