"""Timing one case: by graph replay, or by eager calls."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch

from opperf_ml.measure.device.backends import Backend
from opperf_ml.measure.device.protocol import Message
from opperf_ml.measure.device.repeats import ACCELERATOR_PACE, CPU_PACE, until_stable
from opperf_ml.measure.workloads import Case

_MOST_CALLS = 128  # In one graph, and so the most copies to rotate through.
_WARM_UPS = 10
_IDLE_S = 1.0  # After this long with nothing to do, a chip may have lowered its clock.


class CaptureError(RuntimeError):
    """A failed capture leaves torch on the capture stream, so the process is of no further use."""


@dataclass
class Rotation:
    """A warmed-up case, with enough copies of its operands that none is still cached when its turn comes again."""

    case: Case
    copies: list[tuple[torch.Tensor, ...]]
    call_us: float  # Rough, with the host's share.

    def __post_init__(self) -> None:
        self._turns = cycle(self.copies)

    def run(self, calls: int) -> None:
        for operands in islice(self._turns, calls):
            self.case.call(*operands)


class Timer:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.agree: Callable[[float], float] = (
            float  # Turns one rank's figure into the whole group's.
        )
        self._pace = ACCELERATOR_PACE if backend.runtime else CPU_PACE
        self._last_used = -math.inf

    def prepare(self, case: Case, job: Message) -> Rotation:
        """Warm up, and under a cold cache make the copies."""
        first = case.operands()
        first_us = self.elapsed_us(lambda: case.call(*first))  # Loads or compiles the kernel.
        warm_ups = max(min(_WARM_UPS, int(self._pace.cap_us / 10 // first_us)), 1)
        call_us = self.elapsed_us(lambda: Rotation(case, [first], 0).run(warm_ups)) / warm_ups
        copies = 1
        if job["cache"] == "cold":
            held, info = (
                sum(tensor.untyped_storage().nbytes() for tensor in first),
                self.backend.info,
            )
            touched = min(
                held, job["moved_bytes"]
            )  # Idle experts, unselected keys and padding flush nothing.
            spare_bytes = 0.7 * info.memory_bytes - job["memory_bytes"]
            if not self.backend.runtime:  # A host's memory has other users.
                spare_bytes = min(spare_bytes, 8 * info.cache_bytes)
            affordable = min(
                _MOST_CALLS, 1 + spare_bytes // held, max(self._pace.cap_us / 10 // call_us, 2)
            )
            copies = max(int(min(math.ceil(2 * info.cache_bytes / touched), affordable)), 1)
        rotation = Rotation(case, [first, *(case.operands() for _ in range(copies - 1))], call_us)
        rotation.run(copies - 1)
        self.backend.synchronize()
        return rotation

    def measure(self, case: Case, job: Message) -> Message:
        self.raise_clock()
        rotation = self.prepare(case, job)
        timing = self._by_graph(rotation) if job["timer"] == "graph" else self._eagerly(rotation)
        self.backend.synchronize()  # Errors surface late, and must land on this shape.
        self._last_used = time.monotonic()
        timing["details"]["copies"] = len(rotation.copies)
        return timing

    def elapsed_us(self, work: Callable[[], Any]) -> float:
        runtime = self.backend.runtime
        if not runtime:
            began = time.perf_counter_ns()
            work()
            return self.agree(max(time.perf_counter_ns() - began, 1) / 1e3)
        start, end = runtime.Event(enable_timing=True), runtime.Event(enable_timing=True)
        runtime.synchronize()
        start.record()
        work()
        end.record()
        runtime.synchronize()
        return self.agree(max(start.elapsed_time(end) * 1e3, 1e-3))

    def raise_clock(self) -> None:
        if self.backend.runtime and time.monotonic() - self._last_used > _IDLE_S:
            square = self.backend.bench.normal("clock", (4096, 4096), torch.float16, 1 / 64)
            for _ in range(100):
                torch.mm(square, square)
            self.backend.synchronize()

    def _eagerly(self, rotation: Rotation) -> Message:
        calls = math.ceil(self._pace.sample_us / rotation.call_us)
        return until_stable(
            lambda: self.elapsed_us(lambda: rotation.run(calls)), calls, self._pace.cap_us
        )

    def _by_graph(self, rotation: Rotation) -> Message:
        # An eager call's time may be nearly all the host's, so short calls get the longest graph.
        wanted = (
            _MOST_CALLS
            if rotation.call_us < 200
            else math.ceil(self._pace.sample_us / rotation.call_us)
        )
        calls = len(rotation.copies) * max(wanted // len(rotation.copies), 1)
        graph = self.backend.new_graph()
        try:
            with self.backend.runtime.graph(graph):
                rotation.run(calls)
        except RuntimeError as error:
            raise CaptureError(
                f'{error.__context__ or error} (`timer="eager"` needs no graph)'
            ) from error
        # Replays are queued back to back, so that the host's cost of starting one is paid once a sample.
        self.elapsed_us(graph.replay)
        replays = math.ceil(self._pace.sample_us / self.elapsed_us(graph.replay))

        def batch_us() -> float:
            return self.elapsed_us(lambda: [graph.replay() for _ in range(replays)])

        timing = until_stable(batch_us, calls * replays, self._pace.cap_us)
        graph.reset()  # Each live graph holds a stream, and there are only so many.
        return timing
