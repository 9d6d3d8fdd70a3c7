"""What passes between the sampler and a worker process: one JSON object a line, each way."""

import faulthandler
import json
import os
import queue
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

OUT_OF_MEMORY = "out of memory"  # From torch's allocator: the one failure that leaves a worker fit to go on.
FAULT = "device fault"
POISONED = "poisoned task queue"
CAPTURE = "graph capture"
PROFILE = "profiler"
HANG = "hang"
CRASH = "crash"
ERROR = "error"

_GRACE_S = 5  # The sampler kills a hung worker at the limit. After this much more, the worker ends itself.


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
    host: str = ""
    notices: list[str] = field(default_factory=list)


def failure(kind: str, reason: str) -> Message:
    return {"failure": {"kind": kind, "reason": " ".join(reason.split())[:600]}}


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
        faulthandler.dump_traceback_later(request["timeout_s"] + _GRACE_S, exit=True)  # Works without the GIL.
        reply = handle(request)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), file=replies, flush=True)
