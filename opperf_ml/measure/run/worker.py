"""The handle of a worker: the child process that holds one device and times shapes on it.

Every request has a time limit, and a process that can no longer be trusted is replaced.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Protocol

from opperf_ml.core.errors import DeviceError
from opperf_ml.measure.device import protocol
from opperf_ml.measure.device.protocol import DeviceInfo, Message

START_LIMIT_S = 300.0  # Loading CANN from a network file system takes minutes.
# The worker's program. Its path comes from this process, so that files in the current folder
# cannot stand in for modules. Importing makes no garbage, so the collector rests until `main`.
ENTRY = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[1:];"
    " from opperf_ml.measure.device.child import main; main()"
)

_FORCED_ENVIRONMENT = {
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # Or a broken torch_npu breaks `import torch`.
    "TASK_QUEUE_ENABLE": "1",  # Graph capture refuses 2.
    "ASCEND_LAUNCH_BLOCKING": "0",
    "CUDA_LAUNCH_BLOCKING": "0",
}
# Keeps freed memory in the process, so that a CPU's times are not page faults.
_DEFAULT_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**29)}

_KILL_LIMIT_S = 30  # A process that is stuck in a driver outlasts even SIGKILL.
_STDERR_WAIT_S = 2
_STDERR_LINES_KEPT = 30
_LINES_QUOTED = 4
_CHARACTERS_QUOTED = 450


class WorkerLost(DeviceError):
    """A worker is gone for good. What it was asked is not to blame, and can go to another."""


class Measurer(Protocol):
    """Whatever times a shape: a worker on this host, one on a cluster, or a team of workers."""

    label: str
    info: DeviceInfo

    def open(self) -> None:
        """Open the device and fill in `info`."""

    def request(self, message: Message, timeout_s: float) -> Message:
        """Send a message, and return the reply or a `protocol.failure`."""

    def restart(self) -> None:
        """End the process. The next request starts a new one."""

    def close(self) -> None:
        """End the process for good."""


class Worker:
    """A `Measurer` on one device of this host.

    Its process is not a daemon, because the Ascend profiler skips parsing in one.
    """

    info: DeviceInfo

    def __init__(self, device: str, environment: Mapping[str, str] | None = None) -> None:
        self.label = device
        self._environment = {
            **_DEFAULT_ENVIRONMENT,
            **os.environ,
            **_FORCED_ENVIRONMENT,
            **(environment or {}),
        }
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def open(self) -> None:
        process = self._start_process()
        reply = self._exchange(process, {"do": "open", "device": self.label}, START_LIMIT_S)
        if "failure" in reply:
            self.restart()
            name = "a device" if self.label == "auto" else self.label
            raise WorkerLost(f"cannot open {name}: {reply['failure']['reason']}")
        self.info = DeviceInfo(**reply)
        self.label = self.info.device

    def request(self, message: Message, timeout_s: float) -> Message:
        """Return the reply or a failure. Any failure but a harmless one ends the process."""
        if self._process is None or self._process.poll() is not None:
            self.restart()
            self.open()
        process = self._process
        if process is None:  # Another thread has closed it meanwhile.
            raise WorkerLost(f"{self.label} is closed")
        reply = self._exchange(process, message, timeout_s)
        if "failure" in reply and reply["failure"]["kind"] not in protocol.HARMLESS:
            self.restart()
        return reply

    def restart(self) -> None:
        with self._lock:
            process = self._process
            self._process = None
        if process is not None:
            _kill(process)

    def close(self) -> None:
        self._is_closed = True
        self.restart()

    def _start_process(self) -> "subprocess.Popen[str]":
        with self._lock:
            if self._is_closed:
                raise WorkerLost(f"{self.label} is closed")
            process = subprocess.Popen(
                [sys.executable, "-c", ENTRY, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                env=self._environment,
                start_new_session=True,  # Or Ctrl-C would look like a crash of the shape in hand.
            )
            self._process = process
        assert process.stdout and process.stderr
        self._replies: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._stderr_lines: deque[str] = deque(maxlen=_STDERR_LINES_KEPT)
        _follow(process.stdout, self._replies.put)
        self._stderr_reader = _follow(process.stderr, self._stderr_lines.append)
        return process

    def _exchange(
        self, process: "subprocess.Popen[str]", message: Message, timeout_s: float
    ) -> Message:
        with suppress(OSError, ValueError):  # A dead worker shows below, with its last words.
            print(json.dumps({**message, "timeout_s": timeout_s}), file=process.stdin, flush=True)
        try:
            line = self._replies.get(timeout=timeout_s)
        except queue.Empty:
            return protocol.failure(protocol.HANG, f"no answer within {timeout_s:g} s")
        if not line.endswith("\n"):
            return self._crash_report(process)
        reply: Message = json.loads(line)
        return reply

    def _crash_report(self, process: "subprocess.Popen[str]") -> Message:
        """Say how a dead process ended, and what it last wrote to stderr."""
        self._stderr_reader.join(_STDERR_WAIT_S)
        self.restart()
        code = process.returncode or 0
        if code < 0:
            ending = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        else:
            ending = f"exited with {code}"
        lines = [
            line
            for line in list(self._stderr_lines)
            if line.strip() and not line.startswith("Extension modules")
        ]
        last_words = " ".join(lines[-_LINES_QUOTED:])[-_CHARACTERS_QUOTED:]
        return protocol.failure(protocol.CRASH, f"the worker {ending}. {last_words}")


def failure_text(reply: Message) -> str:
    """The kind and the reason of the failure in a reply."""
    failure = reply["failure"]
    return f"{failure['kind']}: {failure['reason']}"


def _kill(process: "subprocess.Popen[str]") -> None:
    """Kill a process together with any that it started, such as msprof or a compiler."""
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_KILL_LIMIT_S)
    assert process.stdin
    with suppress(OSError):
        process.stdin.close()


def _follow(pipe: IO[str], take_line: Callable[[str], None]) -> threading.Thread:
    """Start a thread that passes on each line of a pipe, and an empty string at its end."""

    def pass_on() -> None:
        with pipe:
            for line in pipe:
                take_line(line)
        take_line("")

    thread = threading.Thread(target=pass_on, daemon=True)
    thread.start()
    return thread
