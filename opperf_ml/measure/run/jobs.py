"""What a worker is asked to do: a job is a shape to time, and a timing method says how.

To screen shapes is to ask a device whether it can run each of them, and in how much memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opperf_ml.core.errors import DeviceError, UsageError
from opperf_ml.data.store import Measurement
from opperf_ml.features import Description, describe
from opperf_ml.hardware import Hardware
from opperf_ml.hardware.profile import GIB
from opperf_ml.measure.device.protocol import DeviceInfo, Message
from opperf_ml.measure.run.worker import START_LIMIT_S, Measurer
from opperf_ml.ops import Family, Shape

TOO_LARGE = "the shape needs more than"  # How the objection to a shape's memory begins.

# By kind of device: the share of its memory that a shape may take, and its timers, the best first.
_MEMORY_SHARE = {"npu": 0.7, "cuda": 0.7, "cpu": 0.4}
_TIMERS = {"npu": ("graph", "eager", "profiler"), "cuda": ("graph", "eager"), "cpu": ("eager",)}

_PROFILE_PARSING_S = 600.0
_PROFILE_S_PER_SHAPE = 5


@dataclass(frozen=True)
class Job:
    """A shape, with what is known about it before it is timed.

    Attributes:
        shape: Every field of the shape.
        regime: Its regime, which is the kernel and dtype that it runs. A case that the kernel's
            documents do not cover adds its name, so that it is probed apart.
        objection: Why the device cannot run it. Empty if it can.
        memory_bytes: The device memory that timing it takes.
        moved_bytes: The least traffic to memory of one call.
        nominal_us: Its time from the work terms and the hardware profile alone.
        role: "train" or "holdout".
        earlier: Its stored row, if it is being timed again.
        for_noise: Whether it is timed again only to see how far two timings differ.
    """

    shape: Shape
    regime: str
    objection: str
    memory_bytes: float
    moved_bytes: float
    nominal_us: float
    role: str = "train"
    earlier: Measurement | None = None
    for_noise: bool = False


@dataclass(frozen=True)
class TimingMethod:
    """A timer, and whether the inputs are cold or warm in the cache. Its text is a row's method."""

    timer: str
    cache: str

    def __str__(self) -> str:
        return f"{self.timer}-{self.cache}"

    @property
    def uses_profiler(self) -> bool:
        return self.timer == "profiler"

    def for_single_shapes(self) -> "TimingMethod":
        """The method for probes and the control shape, whose profile is not worth parsing."""
        return TimingMethod("eager", self.cache) if self.uses_profiler else self

    def time_limit_s(self, timeout_s: float, shapes: int = 1) -> float:
        """How long a request for this many shapes may take, given the user's limit for one."""
        if self.uses_profiler:
            return timeout_s + _PROFILE_PARSING_S + _PROFILE_S_PER_SHAPE * shapes
        return timeout_s

    def message(self, op: str, jobs: Sequence[Job], action: str = "measure") -> Message:
        """The request that has a worker measure these jobs, or "check" their results."""
        return {"do": action, "jobs": [self._job_message(op, job) for job in jobs]}

    def _job_message(self, op: str, job: Job) -> Message:
        return {
            "op": op,
            "timer": self.timer,
            "cache": self.cache,
            "shape": job.shape,
            "memory_bytes": job.memory_bytes,
            "moved_bytes": job.moved_bytes,
        }


def choose_method(
    kind: str, family: Family, timer: str | None = None, cache: str | None = None
) -> TimingMethod:
    """The timing method for a family on a kind of device, given what the user asked for.

    By default the cache is as in a real step: weights and KV caches come from memory, while the
    inputs of a vector op or a collective have only just been written. A user's kernel is timed
    warm, since a cold cache would have it made many times.
    """
    timers = list(_TIMERS[kind])
    subject = kind
    if family.across_devices:
        timers = [name for name in timers if name != "profiler"]
        subject = "a collective"
        cache = "warm"
    if timer is not None and timer not in timers:
        raise UsageError(f"`timer=` is {timer}; {subject} takes {' or '.join(timers)}")
    usual_cache = "warm" if family.on_vector_units or family.definition else "cold"
    return TimingMethod(timer or timers[0], cache or usual_cache)


def shape_text(family: Family, shape: Shape) -> str:
    """The fields that differ from a fixed default, as the predict command takes them."""
    return " ".join(
        f"{field.name}={shape[field.name]}"
        for field in family.fields
        if shape[field.name] != field.default
    )


def screen(
    measurer: Measurer, family: Family, hardware: Hardware, shapes: Sequence[Shape]
) -> list[Job]:
    """Make a job of each shape, with the device's objection to it if there is one."""
    request = {"do": "screen", "op": family.name, "shapes": list(shapes)}
    reply = measurer.request(request, START_LIMIT_S)
    if "failure" in reply:
        reason = reply["failure"]["reason"]
        raise DeviceError(f"{measurer.label} cannot take {family.name}: {reason}")

    described = describe(family, hardware, family.encode(shapes))
    nominal_us = _nominal_us(family, hardware, described)
    undocumented_cases = reply.get("undocumented") or [""] * len(shapes)
    jobs = []
    for index, shape in enumerate(shapes):
        regime = family.regimes[described.regimes[index]]
        case = undocumented_cases[index]
        memory_bytes = reply["memory_bytes"][index]
        job = Job(
            shape=shape,
            regime=f"{regime} at {case}" if case else regime,
            objection=reply["objections"][index] or _memory_objection(measurer.info, memory_bytes),
            memory_bytes=memory_bytes,
            moved_bytes=float(described.bytes[index]),
            nominal_us=float(nominal_us[index]),
        )
        jobs.append(job)
    return jobs


def _nominal_us(family: Family, hardware: Hardware, described: Description) -> np.ndarray:
    """Each shape's time by the family's roofline, with the weights that it has before any fit."""
    weights = [(weight.overlapped, weight.serial) for weight in family.weights.values()]
    overlapped, serial = np.array(weights, dtype=float).T
    terms_us = described.terms
    return (terms_us * overlapped).max(axis=1) + terms_us @ serial + hardware.launch_us


def _memory_objection(device: DeviceInfo, memory_bytes: float) -> str:
    room_bytes = _MEMORY_SHARE[device.kind] * device.memory_bytes
    return f"{TOO_LARGE} {room_bytes / GIB:.0f} GiB" if memory_bytes > room_bytes else ""
