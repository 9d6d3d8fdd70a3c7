"""The worker process: it holds one device, and does what the sampler asks.

A job is one shape of one op, with the timer and the state of the cache to measure it under. A
collective's job also lists its `members`, the ranks that take part. The job of an op that a user
defined names the `kernel` that makes its call.
"""

import dataclasses
import gc
import re
from functools import partial

import torch

from opperf_ml.core.errors import OpperfError
from opperf_ml.measure.device import protocol
from opperf_ml.measure.device.kernel_times import ProfileError
from opperf_ml.measure.device.own_kernel import KernelError, build_case, load_maker
from opperf_ml.measure.device.profiling import profile_jobs
from opperf_ml.measure.device.protocol import Message, failure
from opperf_ml.measure.device.ranks import Rank
from opperf_ml.measure.device.timers import CaptureError, Timer
from opperf_ml.measure.device.torch_devices import open_device
from opperf_ml.measure.kernel_file import KernelFile
from opperf_ml.measure.workloads import Case, mc2, workload_for

# How torch words each kind of failure. The first pattern that matches decides.
_FAILURE_PATTERNS = {
    protocol.OUT_OF_MEMORY: (
        r"(?:NPU|CUDA|HIP) out of memory\. Tried|DefaultCPUAllocator: can't allocate"
    ),
    protocol.POISONED: r"The Inner error is reported as above",
    # 207001 reads as out of memory, but is also what a stuck launch gives.
    protocol.FAULT: r"\b(?:5070\d\d|20700[158]|E[EZ]9999)\b|(?:CUDA|HIP) error",
}


def diagnose(error: Exception) -> Message:
    """Turn an exception into a reply that gives the kind of failure and its reason."""
    if isinstance(error, CaptureError):
        return failure(protocol.CAPTURE, str(error))
    if isinstance(error, ProfileError):
        return failure(protocol.PROFILE, str(error))
    reason = (
        str(error)
        if isinstance(error, OpperfError | KernelError)
        else f"{type(error).__name__}: {error}"
    )
    if isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError):
        return failure(protocol.OUT_OF_MEMORY, reason)
    for kind, pattern in _FAILURE_PATTERNS.items():
        if re.search(pattern, str(error)):
            return failure(kind, reason)
    return failure(protocol.KERNEL if isinstance(error, KernelError) else protocol.ERROR, reason)


class Handler:
    """Answers requests. The `do` of a request names one of the public methods; `open` is first."""

    def __call__(self, request: Message) -> Message:
        try:
            with torch.no_grad():
                reply: Message = getattr(self, request["do"])(request)
        except Exception as error:
            reply = diagnose(error)
        if "failure" in reply and reply["failure"]["kind"] in protocol.HARMLESS:
            self._device.release_memory()  # Only now has the traceback let go of the tensors.
        return reply

    def open(self, request: Message) -> Message:
        """Open the device, and reply with its `DeviceInfo`."""
        self._device = open_device(request["device"])
        self._timer = Timer(self._device)
        self._rank = Rank(self._device)
        return dataclasses.asdict(self._device.info)

    def screen(self, request: Message) -> Message:
        """Say, without running them, whether the device takes each shape and in how much memory."""
        workload = workload_for(request["op"])
        bench = self._device.bench
        shapes = request["shapes"]
        return {
            "objections": [workload.objection(bench, shape) for shape in shapes],
            "undocumented": [workload.undocumented(bench, shape) for shape in shapes],
            "memory_bytes": [float(workload.memory_bytes(bench, shape)) for shape in shapes],
        }

    def load(self, request: Message) -> Message:
        """Import a user's kernel, to see that it can be."""
        load_maker(KernelFile(**request["kernel"]))
        return {}

    def examples(self, request: Message) -> Message:
        """Reply with the tiny shapes on which an op's workload is checked."""
        return {"shapes": workload_for(request["op"]).examples}

    def listen(self, request: Message) -> Message:
        """Open the port at which the other ranks will meet this one."""
        return {"port": self._rank.listen(request["address"])}

    def join(self, request: Message) -> Message:
        """Join the process group of a team."""
        self._rank.join(request["place"], request["rank"], request["ranks"])
        return {}

    def measure(self, request: Message) -> Message:
        """Reply with a timing for each job. It is empty if this rank has no part in the job."""
        jobs = request["jobs"]
        if jobs[0]["timer"] == "profiler":
            return {"timings": profile_jobs(self._timer, jobs, self._build)}
        timings = []
        for job in jobs:
            case = self._take_part(job)
            timings.append(self._timer.measure(case, job) if case else {})
        self._device.release_memory()
        return {"timings": timings}

    def check(self, request: Message) -> Message:
        """Say how far the device's result is from the right one, and how far it may be."""
        (job,) = request["jobs"]
        workload = workload_for(job["op"])
        case = self._take_part(job)
        if case is None:
            return {}
        result = case.run_once().float().cpu()
        expected = workload.expected_result(self._device.bench, job["shape"])
        if result.shape != expected.shape:
            raise RuntimeError(
                f"the result has shape {list(result.shape)}, not {list(expected.shape)}"
            )
        return {
            "error": float((result - expected).norm() / expected.norm()),
            "tolerance": workload.allowed_error(job["shape"]),
        }

    def _build(self, job: Message) -> Case:
        if "kernel" in job:
            return build_case(KernelFile(**job["kernel"]), self._device, job["shape"])
        return workload_for(job["op"]).build(self._device.bench, job["shape"])

    def _take_part(self, job: Message) -> Case | None:
        """Set the timer up for a job, and build this rank's part of it, if it has one."""
        if "members" not in job:
            self._timer.slowest_rank_us = None
            return self._build(job)
        # Every rank must ask for the group and the communicator, even one that is no member.
        members = tuple(job["members"])
        group = self._rank.group(members)
        communicator = self._rank.communicator(members) if mc2.is_mc2(job["shape"]) else None
        if group is None:
            return None
        self._timer.slowest_rank_us = partial(self._rank.slowest_us, group)
        bench = dataclasses.replace(self._device.bench, group=group, communicator=communicator)
        return workload_for(job["op"]).build(bench, job["shape"])


def main() -> None:
    gc.freeze()  # A scan of all that torch loaded would land in the middle of a timing.
    gc.enable()
    protocol.serve(Handler)
