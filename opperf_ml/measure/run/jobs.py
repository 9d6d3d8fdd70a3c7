"""Shapes as a device sees them: whether it can run each, and at what cost in time and memory."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from opperf_ml.core.errors import DeviceError, UsageError
from opperf_ml.data.store import Measurement
from opperf_ml.features import describe
from opperf_ml.hardware import Hardware
from opperf_ml.hardware.profile import GIB
from opperf_ml.measure.device.protocol import Message
from opperf_ml.measure.device.repeats import seconds_to_measure
from opperf_ml.measure.run.worker import START_LIMIT_S, Station
from opperf_ml.ops import Family, Shape

TOO_LARGE = "the shape needs more than"
_MEMORY_SHARE = {"npu": 0.7, "cuda": 0.7, "cpu": 0.4}
_TIMERS = {"npu": ("graph", "eager", "profiler"), "cuda": ("graph", "eager"), "cpu": ("eager",)}
_PARSING_S = 600.0


@dataclass(frozen=True)
class Job:
    shape: Shape
    regime: str  # With the case's name, where it is probed apart.
    objection: str  # Why the device cannot run it; empty if it can.
    memory_bytes: float
    moved_bytes: float
    nominal_us: float  # From the work terms and the profile alone.
    role: str = "train"
    earlier: Measurement | None = None  # Its stored row, if it is timed again...
    for_noise: bool = False  # ...only to see how far two timings differ.


@dataclass(frozen=True)
class Method:
    timer: str
    cache: str

    def __str__(self) -> str:
        return f"{self.timer}-{self.cache}"

    def time_limit_s(self, timeout_s: float, shapes: int = 1) -> float:
        return timeout_s + _PARSING_S + 5 * shapes if self.timer == "profiler" else timeout_s

    def order(self, op: str, jobs: Sequence[Job], action: str = "measure") -> Message:
        common = {"op": op, "timer": self.timer, "cache": self.cache}
        own = [
            {"shape": job.shape, "memory_bytes": job.memory_bytes, "moved_bytes": job.moved_bytes}
            for job in jobs
        ]
        return {"do": action, "jobs": [{**common, **each} for each in own]}


def choose_method(kind: str, timer: str | None, cache: str | None, family: Family) -> Method:
    """By default, as in a step: weights and caches come from memory, and other inputs were only just written."""
    collective = family.name == "collective"
    possible = _TIMERS[kind][:2] if collective else _TIMERS[kind]
    if timer not in (None, *possible):
        raise UsageError(
            f"`timer=` is {timer}; {'a collective' if collective else kind} takes {' or '.join(possible)}"
        )
    return Method(
        timer or possible[0],
        "warm" if collective else cache or ("warm" if family.on_vector_units else "cold"),
    )


def shape_text(family: Family, shape: Shape) -> str:
    """The fields that differ from a fixed default, as the predict command takes them."""
    return " ".join(
        f"{each.name}={shape[each.name]}"
        for each in family.fields
        if shape[each.name] != each.default
    )


def screen(
    station: Station, family: Family, hardware: Hardware, shapes: Sequence[Shape]
) -> list[Job]:
    reply = station.request(
        {"do": "screen", "op": family.name, "shapes": list(shapes)}, START_LIMIT_S
    )
    if "failure" in reply:
        raise DeviceError(
            f"{station.label} cannot take {family.name}: {reply['failure']['reason']}"
        )
    described = describe(family, hardware, family.encode(shapes))
    overlapped, serial = np.array(
        [(weight.overlapped, weight.serial) for weight in family.weights.values()], dtype=float
    ).T
    nominal_us = (
        (described.terms * overlapped).max(axis=1) + described.terms @ serial + hardware.launch_us
    )
    room = _MEMORY_SHARE[station.info.kind] * station.info.memory_bytes
    too_large = f"{TOO_LARGE} {room / GIB:.0f} GiB"
    cases = zip(described.regimes, reply.get("undocumented") or [""] * len(shapes), strict=True)
    regimes = [family.regimes[index] + (f" at {case}" if case else "") for index, case in cases]
    rows = zip(
        shapes,
        regimes,
        reply["objections"],
        reply["memory_bytes"],
        described.bytes,
        nominal_us,
        strict=True,
    )
    return [
        Job(
            shape,
            regime,
            objection or (too_large if memory > room else ""),
            memory,
            float(moved),
            float(nominal),
        )
        for shape, regime, objection, memory, moved, nominal in rows
    ]


@dataclass(frozen=True)
class Costs:
    """Expected times, from a few probes on the device. Sampling never reads a model, which may have seen test rows."""

    hardware: Hardware
    on_cpu: bool
    slowness: Mapping[str, float] = field(
        default_factory=dict
    )  # Measured over nominal time, by regime.
    broken: frozenset[str] = frozenset()  # Regimes in which every probe failed.

    def latency_us(self, job: Job) -> float:
        return job.nominal_us * (
            self.slowness.get(job.regime) or statistics.median(self.slowness.values() or [1.0])
        )

    def filling_us(self, job: Job) -> float:
        return job.memory_bytes / (self.hardware.bandwidth_tb_s * 1e6)

    def seconds(self, job: Job) -> float:
        """Device time to measure it."""
        return (
            seconds_to_measure(self.latency_us(job), self.on_cpu) + 4 * self.filling_us(job) / 1e6
        )

    def affordable(self, job: Job, max_latency_us: float) -> bool:
        runnable = not job.objection and job.regime not in self.broken
        return runnable and max(self.latency_us(job), self.filling_us(job)) <= max_latency_us
