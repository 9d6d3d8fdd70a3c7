"""Timing one case: by graph replay, or by eager calls.

A job's cache is "warm" if every call reads the same operands, and "cold" if the calls take turns
through so many copies that each reads its operands from memory.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice

import torch

from opperf_ml.measure.device.protocol import Message
from opperf_ml.measure.device.repeats import ACCELERATOR_PACE, CPU_PACE, until_stable
from opperf_ml.measure.device.torch_devices import Graph, TorchDevice
from opperf_ml.measure.workloads import Case
from opperf_ml.measure.workloads.workload import Operands

_MOST_CALLS = 128  # In one graph, and so the most copies to rotate through.
_MOST_WARM_UPS = 10
_SHORT_CALL_US = 200  # The time of an eager call below this may be nearly all the host's.

_CACHES_TO_FILL = 2  # One turn through the copies reads the cache's size this many times.
_USABLE_MEMORY_SHARE = 0.7
_MOST_CACHES_ON_CPU = 8  # Bounds the copies' size, because a host's memory has other users.

_IDLE_S = 1.0  # After this long with nothing to do, a chip may have lowered its clock.
_WAKING_SIZE = (4096, 4096)
_WAKING_PRODUCTS = 100


class CaptureError(RuntimeError):
    """A failed capture leaves torch on the capture stream, so the process is of no further use."""


@dataclass
class Rotation:
    """A case whose calls take turns through copies of its operands.

    Attributes:
        case: What is called.
        copies: Under a cold cache, so many that none is still cached when its turn comes again.
        call_us: The rough time of a call, with the host's share. It is 0 until that is known.
    """

    case: Case
    copies: list[Operands]
    call_us: float = 0.0

    def __post_init__(self) -> None:
        self._turns = cycle(self.copies)

    def run(self, calls: int) -> None:
        for operands in islice(self._turns, calls):
            self.case.call(*operands)


class Timer:
    """Times cases on one device.

    Attributes:
        device: Where the cases run.
        slowest_rank_us: While a collective is timed, turns this rank's time into the group's.
    """

    def __init__(self, device: TorchDevice) -> None:
        self.device = device
        self.slowest_rank_us: Callable[[float], float] | None = None
        self._pace = ACCELERATOR_PACE if device.runtime else CPU_PACE
        self._preparing_us = self._pace.cap_us / 10  # For the warm-ups, and again for the copies.
        self._last_used_s = -math.inf

    def measure(self, case: Case, job: Message) -> Message:
        """Time a case, with the timer and the cache that the job names."""
        self.raise_clock()
        rotation = self.prepare(case, job)
        timing = self._by_graph(rotation) if job["timer"] == "graph" else self._eagerly(rotation)
        self.device.synchronize()  # Errors surface late, and must land on this shape.
        self._last_used_s = time.monotonic()
        timing["details"]["copies"] = len(rotation.copies)
        return timing

    def raise_clock(self) -> None:
        """Bring an accelerator that has been idle back to its full clock, by giving it work."""
        if self.device.runtime and time.monotonic() - self._last_used_s > _IDLE_S:
            square = self.device.bench.normal("clock", _WAKING_SIZE, torch.float16, scale=1 / 64)
            for _ in range(_WAKING_PRODUCTS):
                torch.mm(square, square)
            self.device.synchronize()

    def prepare(self, case: Case, job: Message) -> Rotation:
        """Warm a case up, and under a cold cache make the copies of its operands."""
        operands = case.operands()
        call_us = self._warm_up(case, operands)
        count = self._copies_for_cold_cache(operands, call_us, job) if job["cache"] == "cold" else 1
        further_copies = [case.operands() for _ in range(count - 1)]
        rotation = Rotation(case, [operands, *further_copies], call_us)
        rotation.run(len(further_copies))
        self.device.synchronize()
        return rotation

    def elapsed_us(self, work: Callable[[], object]) -> float:
        """How long `work` takes. It is never 0, and all ranks of a collective get one answer."""
        time_us = self._device_us(work) if self.device.runtime else _host_us(work)
        return self.slowest_rank_us(time_us) if self.slowest_rank_us else float(time_us)

    def _device_us(self, work: Callable[[], object]) -> float:
        runtime = self.device.runtime
        assert runtime
        start = runtime.Event(enable_timing=True)
        end = runtime.Event(enable_timing=True)
        runtime.synchronize()
        start.record()
        work()
        end.record()
        runtime.synchronize()
        return max(start.elapsed_time(end) * 1e3, 1e-3)

    def _warm_up(self, case: Case, operands: Operands) -> float:
        """Call a case a few times, and return the rough time of a call."""
        first_us = self.elapsed_us(lambda: case.call(*operands))  # Loads or compiles the kernel.
        warm_ups = max(min(_MOST_WARM_UPS, int(self._preparing_us // first_us)), 1)
        return self.elapsed_us(lambda: Rotation(case, [operands]).run(warm_ups)) / warm_ups

    def _copies_for_cold_cache(self, operands: Operands, call_us: float, job: Message) -> int:
        """How many copies of the operands flush the cache, as far as memory and time allow."""
        info = self.device.info
        tensors = filter(torch.is_tensor, operands)  # A user's kernel keeps its own to itself.
        copy_bytes = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        copy_bytes = copy_bytes or job["moved_bytes"]
        # Idle experts, unselected keys and padding are never read, so they flush nothing.
        read_bytes = min(copy_bytes, job["moved_bytes"])
        needed = math.ceil(_CACHES_TO_FILL * info.cache_bytes / read_bytes)

        spare_bytes = _USABLE_MEMORY_SHARE * info.memory_bytes - job["memory_bytes"]
        if not self.device.runtime:
            spare_bytes = min(spare_bytes, _MOST_CACHES_ON_CPU * info.cache_bytes)
        within_memory = 1 + spare_bytes // copy_bytes
        within_time = max(self._preparing_us // call_us, 2)
        return max(int(min(needed, _MOST_CALLS, within_memory, within_time)), 1)

    def _eagerly(self, rotation: Rotation) -> Message:
        calls = math.ceil(self._pace.sample_us / rotation.call_us)

        def batch_us() -> float:
            return self.elapsed_us(lambda: rotation.run(calls))

        return until_stable(batch_us, calls, self._pace.cap_us)

    def _by_graph(self, rotation: Rotation) -> Message:
        calls = self._calls_per_graph(rotation)
        graph = self._capture(rotation, calls)
        self.elapsed_us(graph.replay)  # A warm-up.
        replays = math.ceil(self._pace.sample_us / self.elapsed_us(graph.replay))

        def replay_back_to_back() -> None:
            """Queue the replays, so that the host's cost of starting one is paid once a sample."""
            for _ in range(replays):
                graph.replay()

        timing = until_stable(
            lambda: self.elapsed_us(replay_back_to_back), calls * replays, self._pace.cap_us
        )
        graph.reset()  # Each live graph holds a stream, and there are only so many.
        return timing

    def _calls_per_graph(self, rotation: Rotation) -> int:
        """About enough calls to fill a sample, in whole turns through the copies."""
        if rotation.call_us < _SHORT_CALL_US:
            wanted = _MOST_CALLS
        else:
            wanted = math.ceil(self._pace.sample_us / rotation.call_us)
        turns = max(wanted // len(rotation.copies), 1)
        return len(rotation.copies) * turns

    def _capture(self, rotation: Rotation, calls: int) -> Graph:
        graph = self.device.new_graph()
        assert self.device.runtime
        try:
            with self.device.runtime.graph(graph):
                rotation.run(calls)
        except RuntimeError as error:
            raise CaptureError(
                f'{error.__context__ or error} (`timer="eager"` needs no graph)'
            ) from error
        return graph


def _host_us(work: Callable[[], object]) -> float:
    start_ns = time.perf_counter_ns()
    work()
    return max(time.perf_counter_ns() - start_ns, 1) / 1e3
