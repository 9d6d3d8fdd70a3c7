"""Probes: a few quick shapes of each regime, timed before any others.

They show which kernels work on the device and how fast they are, and one of them becomes the
control shape (see `drift`). A trained model could tell the speed too, but sampling never reads
one, since it may have seen the test rows.
"""

import logging
import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.core.errors import DeviceError
from opperf_ml.hardware import Hardware
from opperf_ml.measure.device import protocol
from opperf_ml.measure.device.repeats import seconds_to_measure
from opperf_ml.measure.run.drift import ControlShape
from opperf_ml.measure.run.jobs import Job, screen
from opperf_ml.measure.run.store_view import StoreView
from opperf_ml.measure.run.worker import Measurer, failure_text

log = logging.getLogger(__name__)

_IDEAL_PROBE_US = 1000.0  # Quick, but well past the cost of a launch.
_PROBES_PER_REGIME = 3
_SHORTLIST_ONE_IN = 20  # Of a regime's shapes, those that are nearest to the ideal time.
_HOPELESS_PROBES = 10  # If this many fail and none works, the rest are not tried.
_FILLS_PER_SHAPE = 4  # Setting a shape up costs about this many passes over its memory.
_CONTROL_KEY = "control"  # Among the stored results, whose other keys are regimes.


@dataclass(frozen=True)
class Costs:
    """What jobs are expected to cost on a device, judging by the probes.

    Attributes:
        hardware: The device's profile.
        on_cpu: Whether the device is a CPU.
        slowness: By regime, the measured time over the nominal one.
        broken: The regimes in which every probe failed.
    """

    hardware: Hardware
    on_cpu: bool
    slowness: Mapping[str, float] = field(default_factory=dict)
    broken: frozenset[str] = frozenset()

    def latency_us(self, job: Job) -> float:
        """The expected time of one call. A regime that was not probed is as slow as the median."""
        slowness = self.slowness.get(job.regime)
        return job.nominal_us * (slowness or statistics.median(self.slowness.values() or [1.0]))

    def seconds(self, job: Job) -> float:
        """The device time that measuring the job takes, with its repeats and its set-up."""
        timing_s = seconds_to_measure(self.latency_us(job), self.on_cpu)
        return timing_s + _FILLS_PER_SHAPE * self._fill_us(job) / 1e6

    def is_affordable(self, job: Job, max_latency_us: float) -> bool:
        """Whether the job can run, with neither a call nor filling its memory over the limit."""
        if job.objection or job.regime in self.broken:
            return False
        return max(self.latency_us(job), self._fill_us(job)) <= max_latency_us

    def _fill_us(self, job: Job) -> float:
        return job.memory_bytes / (self.hardware.bandwidth_tb_s * 1e6)


class _Timed(NamedTuple):
    """A probe that worked."""

    job: Job
    latency_us: float
    spread: float


@dataclass(frozen=True)
class Prober:
    """Probes one op on one measurer. Unless it is a dry run, the results are stored."""

    measurer: Measurer
    view: StoreView
    timeout_s: float
    dry_run: bool

    def probe(self, jobs: Sequence[Job]) -> tuple[Costs, ControlShape | None]:
        """Probe those regimes of `jobs` that no earlier run has probed.

        Stored results stand, so that the same command chooses the same shapes again.

        Raises:
            DeviceError: Every probe failed, and no earlier run had one that worked.
        """
        stored = self.view.probe_results()
        unprobed = [job for job in jobs if job.regime not in stored]
        timed, failures = self._time(_choose_probes(unprobed))
        if self.view.family.definition and failures and not timed:
            timed, failures = self._time(_spare_probes(unprobed, failures))
        if failures and not timed and len(unprobed) == len(jobs):
            *_, last_cause = failures.values()
            raise DeviceError(
                f"stopped early: the first shapes all failed on {self.measurer.label}. {last_cause}"
            )

        fresh = _results(timed)
        broken = frozenset(failures.keys() - fresh.keys())
        for regime in sorted(broken):
            cause = failures[regime]
            log.warning("warning: leaving out %s, where every probe failed. %s", regime, cause)
        if fresh and not self.dry_run:
            self.view.add_probe_results(fresh)

        slowness = fresh | stored
        control = slowness.pop(_CONTROL_KEY, None)
        on_cpu = self.measurer.info.kind == "cpu"
        return Costs(self.view.hardware, on_cpu, slowness, broken), self._control_shape(control)

    def _time(self, probes: Sequence[Job]) -> tuple[list[_Timed], dict[str, str]]:
        """Return the probes that worked, and by regime the cause of its last failure."""
        method = self.view.method.for_single_shapes()
        timed: list[_Timed] = []
        failures = {}
        for tried, job in enumerate(probes):
            if tried >= _HOPELESS_PROBES and not timed:
                break
            message = method.message(self.view.family.name, [job])
            reply = self.measurer.request(message, self.timeout_s)
            if "failure" in reply:
                failures[job.regime] = failure_text(reply)
                if not self.dry_run:
                    self.view.record(job, reply, self.measurer.label)
            else:
                (timing,) = reply["timings"]
                timed.append(_Timed(job, timing["latency_us"], timing["spread"]))
        return timed, failures

    def _control_shape(self, result: Mapping[str, Any] | None) -> ControlShape | None:
        if result is None:
            return None
        (job,) = screen(self.measurer, self.view.family, self.view.hardware, [result["shape"]])
        return None if job.objection else ControlShape(job, result["latency_us"])


def _results(timed: Sequence[_Timed]) -> dict[str, Any]:
    """Each regime's slowness, and the steadiest probe as the control, in their stored form."""
    ratios: dict[str, list[float]] = {}
    for probe in timed:
        ratios.setdefault(probe.job.regime, []).append(probe.latency_us / probe.job.nominal_us)
    results: dict[str, Any] = {regime: statistics.median(ratios[regime]) for regime in ratios}
    if timed:
        steadiest = min(timed, key=lambda probe: probe.spread)
        results[_CONTROL_KEY] = {"shape": steadiest.job.shape, "latency_us": steadiest.latency_us}
    return results


def _choose_probes(jobs: Sequence[Job]) -> list[Job]:
    """The probes of all regimes: the first of each, then the second of each, and so on."""
    by_regime: dict[str, list[Job]] = {}
    for job in jobs:
        if not job.objection:
            by_regime.setdefault(job.regime, []).append(job)
    probes: list[Job] = []
    for one_of_each in zip_longest(*map(_probes_of_regime, by_regime.values())):
        probes += filter(None, one_of_each)
    return probes


def _spare_probes(jobs: Sequence[Job], failures: Mapping[str, str]) -> list[Job]:
    """More probes for a user's kernel, of which many variants or the larger sizes may fail."""
    runnable = sorted((job for job in jobs if not job.objection), key=lambda job: job.nominal_us)
    quicker_half = runnable[: len(runnable) // 2 + 1]
    has_hung = any(cause.startswith(protocol.HANG) for cause in failures.values())
    count = min(1 if has_hung else _HOPELESS_PROBES, len(quicker_half))
    return random.Random(0).sample(quicker_half, count)


def _probes_of_regime(jobs: Sequence[Job]) -> list[Job]:
    """A few jobs that are near the ideal time, need little memory, and differ in intensity."""
    by_nearness = sorted(jobs, key=lambda job: abs(np.log(job.nominal_us / _IDEAL_PROBE_US)))
    nearest = by_nearness[: max(len(jobs) // _SHORTLIST_ONE_IN, _PROBES_PER_REGIME)]

    by_memory = sorted(nearest, key=lambda job: job.memory_bytes)
    two_thirds = len(nearest) * 2 // 3
    smallest = by_memory[: max(two_thirds, _PROBES_PER_REGIME)]

    by_intensity = sorted(smallest, key=lambda job: job.nominal_us / job.moved_bytes)
    evenly_spaced = [
        int(len(smallest) * (turn + 0.5) / _PROBES_PER_REGIME) for turn in range(_PROBES_PER_REGIME)
    ]
    return [by_intensity[index] for index in dict.fromkeys(evenly_spaced)]
