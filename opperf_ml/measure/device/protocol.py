"""What passes between the sampler and a worker process: one JSON object a line, each way.

A request says what to `do` and gives a `timeout_s`. The reply is the answer, or a `failure`.
"""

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
Variants = dict[str, dict[str, str]]

# The kinds of failure.
OUT_OF_MEMORY = "out of memory"  # From torch's allocator.
KERNEL = "kernel error"  # A user's kernel raised while it was being made, or on its first call.
FAULT = "device fault"
POISONED = "poisoned task queue"
CAPTURE = "graph capture"
PROFILE = "profiler"
HANG = "hang"
CRASH = "crash"
ERROR = "error"
HARMLESS = (OUT_OF_MEMORY, KERNEL)  # These leave a worker fit to go on.

_LONGEST_REASON = 2000
# What torch_npu puts before the cause of an asynchronous failure.
_BOILERPLATE = re.compile(
    r"The Inner error is reported as above\. The process exits for this inner error, and "
    r"|Since the operator is called asynchronously.{0,200}?BLOCKING=1\. ?"
    r"|Note: ASCEND_LAUNCH_BLOCKING=1.{0,200}?debugging\. ?"
)
# The sampler kills a hung worker at the time limit. After this much more, the worker ends itself.
_GRACE_S = 5


@dataclass(frozen=True)
class DeviceInfo:
    """What a worker reports about the device that it has opened.

    Attributes:
        kind: "npu", "cuda" or "cpu".
        device: Its name in torch, such as "npu:0".
        chip: Its name from the maker.
        memory_bytes: All of its memory.
        free_bytes: The memory that was free when it was opened.
        cache_bytes: The size of its last cache before memory.
        cores: An NPU's cube cores, a GPU's multiprocessors, or torch's threads on a CPU.
        software: The version of each part of the software, by name.
        identity: Which of its host's devices it is, whatever is hidden from the worker.
        notices: Warnings for the user, such as that the device is busy.
        variants: By "op" or "op dtype", the call or setting that sets that op's rows apart from
            others measured with the same software.
    """

    kind: str
    device: str
    chip: str
    memory_bytes: int
    free_bytes: int
    cache_bytes: int
    cores: int
    software: dict[str, str]
    identity: str = ""
    notices: list[str] = field(default_factory=list)
    variants: Variants = field(default_factory=dict)

    def software_for(self, op: str, dtype: str | None) -> dict[str, str]:
        """The software, with the variant that applies to an op in a dtype."""
        for_any_dtype = self.variants.get(op, {})
        variant = self.variants.get(f"{op} {dtype}", for_any_dtype)
        return {**self.software, **variant}


def failure(kind: str, reason: str) -> Message:
    """A reply that reports a failure, with its reason cut down to one line."""
    line = _BOILERPLATE.sub("", " ".join(reason.split()))
    return {"failure": {"kind": kind, "reason": line[:_LONGEST_REASON]}}


def serve(make_handler: Callable[[], Callable[[Message], Message]]) -> None:
    """Answer requests until the sampler goes away, however it goes."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Vendor libraries print.
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def read_requests() -> None:
        for line in os.fdopen(os.dup(sys.stdin.fileno())):
            requests.put(line)
        os._exit(0)  # Also in the middle of a shape: an orphan must not hold the device.

    threading.Thread(target=read_requests, daemon=True).start()
    faulthandler.enable(all_threads=False)
    handle = make_handler()
    while True:
        request = json.loads(requests.get())
        # This timer fires even if the request never lets go of the GIL.
        faulthandler.dump_traceback_later(request["timeout_s"] + _GRACE_S, exit=True)
        reply = handle(request)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), file=replies, flush=True)
