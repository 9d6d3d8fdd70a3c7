"""What passes between the sampler and a worker process: one JSON object a line, each way."""

import faulthandler
import json
import os
import queue
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

OUT_OF_MEMORY = (
    "out of memory"  # From torch's allocator: the one failure that leaves a worker fit to go on.
)
FAULT = "device fault"
POISONED = "poisoned task queue"
CAPTURE = "graph capture"
PROFILE = "profiler"
HANG = "hang"
CRASH = "crash"
ERROR = "error"

_LONGEST_REASON = 2000
# What torch_npu puts before the cause of an asynchronous failure.
_BOILERPLATE = re.compile(
    r"The Inner error is reported as above\. The process exits for this inner error, and "
    r"|Since the operator is called asynchronously.{0,200}?BLOCKING=1\. ?"
    r"|Note: ASCEND_LAUNCH_BLOCKING=1.{0,200}?debugging\. ?"
)
_GRACE_S = (
    5  # The sampler kills a hung worker at the limit. After this much more, the worker ends itself.
)


@dataclass(frozen=True)
class DeviceInfo:
    kind: str  # npu, cuda or cpu
    device: str  # As torch names it.
    chip: str
    memory_bytes: int
    free_bytes: int
    cache_bytes: int
    cores: int
    software: dict[str, str]
    identity: str = ""  # Which of its host's devices it is, whatever is hidden from the worker.
    notices: list[str] = field(default_factory=list)
    # By "op" or "op dtype": the call or setting that sets its rows apart from others of the same software.
    variants: dict[str, dict[str, str]] = field(default_factory=dict)

    def software_for(self, op: str, dtype: str | None) -> dict[str, str]:
        return {**self.software, **self.variants.get(f"{op} {dtype}", self.variants.get(op, {}))}


def failure(kind: str, reason: str) -> Message:
    return {
        "failure": {
            "kind": kind,
            "reason": _BOILERPLATE.sub("", " ".join(reason.split()))[:_LONGEST_REASON],
        }
    }


def serve(make_handler: Callable[[], Callable[[Message], Message]]) -> None:
    """Answer requests until the sampler goes away, however it goes."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Vendor libraries print.
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in os.fdopen(os.dup(sys.stdin.fileno())):
            requests.put(line)
        os._exit(0)  # Also in the middle of a shape: an orphan must not hold the device.

    threading.Thread(target=listen, daemon=True).start()
    faulthandler.enable(all_threads=False)
    handle = make_handler()
    while True:
        request = json.loads(requests.get())
        faulthandler.dump_traceback_later(
            request["timeout_s"] + _GRACE_S, exit=True
        )  # Works without the GIL.
        reply = handle(request)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), file=replies, flush=True)
