"""Probing a device with a few shapes, to learn its speed and which kernels work."""

import logging
import statistics
from collections.abc import Sequence

import numpy as np

from opperf_ml.core.errors import DeviceError
from opperf_ml.measure.device.protocol import Message
from opperf_ml.measure.run.dispatch import probing
from opperf_ml.measure.run.drift import Control
from opperf_ml.measure.run.jobs import Costs, Job, Method, screen
from opperf_ml.measure.run.ledger import Ledger
from opperf_ml.measure.run.worker import Station

log = logging.getLogger(__name__)

_PROBE_US = 1000.0
_EACH = 3
_HOPELESS = 10  # Failed probes, with none that worked.


def probe(
    station: Station,
    ledger: Ledger,
    method: Method,
    jobs: Sequence[Job],
    timeout_s: float,
    stores: bool,
) -> tuple[Costs, Control | None]:
    """What is learnt is stored, so that the same command makes the same plan again."""
    kept = ledger.probes()
    timed: list[tuple[Job, Message]] = []
    failed: dict[str, str] = {}
    for tried, job in enumerate(_probes([job for job in jobs if job.regime not in kept])):
        if tried >= _HOPELESS and not timed:
            break
        reply = station.request(probing(method).order(ledger.family.name, [job]), timeout_s)
        if "failure" not in reply:
            timed.append((job, reply["timings"][0]))
            continue
        failed[job.regime] = "{kind}: {reason}".format(**reply["failure"])
        if stores:
            ledger.record(job, reply, station.label)
    if failed and not timed and not any(job.regime in kept for job in jobs):
        raise DeviceError(
            f"stopped early: the first shapes all failed on {station.label}. {failed.popitem()[1]}"
        )

    found: Message = {
        regime: statistics.median(
            t["latency_us"] / job.nominal_us for job, t in timed if job.regime == regime
        )
        for regime in {job.regime for job, _ in timed}
    }
    broken = frozenset(failed.keys() - found.keys())
    for regime in sorted(broken):
        log.warning("warning: leaving out %s, where every probe failed. %s", regime, failed[regime])
    if timed:
        job, timing = min(timed, key=lambda pair: pair[1]["spread"])
        found["control"] = {"shape": job.shape, "latency_us": timing["latency_us"]}
        if stores:
            ledger.keep_probes(found)

    figures = {**found, **kept}
    first = figures.pop("control", None)
    costs = Costs(ledger.hardware, station.info.kind == "cpu", figures, broken)
    if first is None:
        return costs, None
    (job,) = screen(station, ledger.family, ledger.hardware, [first["shape"]])
    return costs, None if job.objection else Control(job, first["latency_us"])


def _probes(jobs: Sequence[Job]) -> list[Job]:
    """For each regime in turn, runnable shapes that are quick but past the launch cost, and differ in intensity."""
    by_regime: dict[str, list[Job]] = {}
    for job in jobs:
        if not job.objection:
            by_regime.setdefault(job.regime, []).append(job)
    chosen: list[tuple[int, Job]] = []
    for group in by_regime.values():
        near = sorted(group, key=lambda job: abs(np.log(job.nominal_us / _PROBE_US)))[
            : max(len(group) // 20, _EACH)
        ]
        near = sorted(
            sorted(near, key=lambda job: job.memory_bytes)[: max(len(near) * 2 // 3, _EACH)],
            key=_intensity,
        )
        places = dict.fromkeys(int(len(near) * (turn + 0.5) / _EACH) for turn in range(_EACH))
        chosen += enumerate(near[place] for place in places)
    return [job for _, job in sorted(chosen, key=lambda pair: pair[0])]


def _intensity(job: Job) -> float:
    return job.nominal_us / job.moved_bytes
