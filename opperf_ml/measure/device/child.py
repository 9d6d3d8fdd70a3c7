"""The worker process: it holds one device, and does what the sampler asks."""

import dataclasses
import gc
import re
from functools import partial

import torch

from opperf_ml.core.errors import OpperfError
from opperf_ml.measure.device import protocol
from opperf_ml.measure.device.backends import open_backend
from opperf_ml.measure.device.kernel_times import ProfileError
from opperf_ml.measure.device.profiling import profile_jobs
from opperf_ml.measure.device.protocol import Message, failure
from opperf_ml.measure.device.ranks import Rank
from opperf_ml.measure.device.timers import CaptureError, Timer
from opperf_ml.measure.workloads import Bench, Case, collective, workload_for
from opperf_ml.ops.collective import MODEL_KINDS

_SIGNS = {
    protocol.OUT_OF_MEMORY: r"(?:NPU|CUDA|HIP) out of memory\. Tried|DefaultCPUAllocator: can't allocate",
    protocol.POISONED: r"The Inner error is reported as above",
    # 207001 reads as out of memory, but is also what a stuck launch gives.
    protocol.FAULT: r"\b(?:5070\d\d|20700[158]|E[EZ]9999)\b|(?:CUDA|HIP) error",
}


def diagnose(error: Exception) -> Message:
    if isinstance(error, CaptureError | ProfileError):
        return failure(
            protocol.CAPTURE if isinstance(error, CaptureError) else protocol.PROFILE, str(error)
        )
    kind = next(
        (kind for kind, sign in _SIGNS.items() if re.search(sign, str(error))), protocol.ERROR
    )
    reason = str(error) if isinstance(error, OpperfError) else f"{type(error).__name__}: {error}"
    return failure(protocol.OUT_OF_MEMORY if isinstance(error, MemoryError) else kind, reason)


class Handler:
    """Each request names one of the public methods."""

    def __call__(self, request: Message) -> Message:
        try:
            with torch.no_grad():
                reply: Message = getattr(self, request["do"])(request)
        except Exception as error:
            reply = diagnose(error)
        if reply.get("failure", {}).get("kind") == protocol.OUT_OF_MEMORY:
            self._backend.release_memory()  # Only now has the traceback let go of the tensors.
        return reply

    def open(self, request: Message) -> Message:
        self._backend = open_backend(request["device"])
        self._timer, self._rank = Timer(self._backend), Rank(self._backend)
        return dataclasses.asdict(self._backend.info)

    def screen(self, request: Message) -> Message:
        workload, bench, shapes = (
            workload_for(request["op"]),
            self._backend.bench,
            request["shapes"],
        )
        return {
            "objections": [workload.objection(bench, shape) for shape in shapes],
            "undocumented": [workload.undocumented(bench, shape) for shape in shapes],
            "memory_bytes": [float(workload.memory_bytes(bench, shape)) for shape in shapes],
        }

    def examples(self, request: Message) -> Message:
        return {"shapes": workload_for(request["op"]).examples}

    def listen(self, request: Message) -> Message:
        return {"port": self._rank.listen(request["address"])}

    def join(self, request: Message) -> Message:
        self._rank.join(request["place"], request["rank"], request["ranks"])
        return {}

    def measure(self, request: Message) -> Message:
        jobs = request["jobs"]
        if jobs[0]["timer"] == "profiler":
            return {"timings": profile_jobs(self._timer, jobs, self._build)}
        timings = [
            self._timer.measure(case, job) if (case := self._join_in(job)) else {} for job in jobs
        ]
        self._backend.release_memory()
        return {"timings": timings}

    def check(self, request: Message) -> Message:
        """How far the device's result is from the same problem's in fp32 on the CPU, and how far it may be."""
        (job,) = request["jobs"]
        workload, shape = workload_for(job["op"]), job["shape"]
        if not (case := self._join_in(job)):
            return {}
        got = _result(case)
        if "members" in job:
            wanted = collective.expected(shape)
        else:
            reference = (
                workload.npu_reference if self._backend.bench.on_npu else None
            ) or workload.portable
            wanted = _result(reference(Bench("cpu"), {**shape, "dtype": "fp32"}))
        if got.shape != wanted.shape:
            raise RuntimeError(f"the result has shape {list(got.shape)}, not {list(wanted.shape)}")
        return {
            "error": float((got - wanted).norm() / wanted.norm()),
            "tolerance": workload.allowed_error(shape),
        }

    def _build(self, job: Message) -> Case:
        return workload_for(job["op"]).build(self._backend.bench, job["shape"])

    def _join_in(self, job: Message) -> Case | None:
        """None for a rank that has no part in the job."""
        if "members" not in job:
            self._timer.agree = float
            return self._build(job)
        members = tuple(job["members"])
        group = self._rank.group(members)
        communicator = (
            self._rank.communicator(members) if job["shape"]["kind"] in MODEL_KINDS else ("", 0)
        )
        if group is None:
            return None
        self._timer.agree = partial(self._rank.slowest, group)
        bench = dataclasses.replace(self._backend.bench, group=group, communicator=communicator)
        return workload_for(job["op"]).build(bench, job["shape"])


def _result(case: Case) -> torch.Tensor:
    return case.result(case.call(*case.operands())).float().cpu()


def main() -> None:
    gc.freeze()  # A scan of all that torch loaded would land in the middle of a timing.
    gc.enable()
    protocol.serve(Handler)
