"""Checking this machine's device and software."""

import dataclasses
import logging
import os
import platform
from dataclasses import dataclass
from typing import Any

from opperf_ml.core.errors import DeviceError, MissingExtraError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.hardware import Hardware
from opperf_ml.hardware.profile import GIB, MIB
from opperf_ml.measure.device.settings import Finding, findings, installed_versions
from opperf_ml.measure.run.fleet import Fleet, open_fleet, software_text
from opperf_ml.measure.run.identify import identify
from opperf_ml.measure.run.jobs import choose_method
from opperf_ml.measure.run.options import MeasuringOptions
from opperf_ml.measure.run.self_test import Check, check_family
from opperf_ml.ops import FAMILIES
from opperf_ml.version import __version__

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Diagnosis:
    """What `doctor` found.

    Attributes:
        facts: The versions of the software, and what the device reports of itself.
        ok: Whether there is no problem, and no check failed.
        problems: What keeps this machine from measuring.
        notes: What is worth knowing, though measuring works all the same.
        checks: For each shape that was tried, its `op`, `shape`, `status` ("ok", "failed" or
            "skipped"), a `detail` to read, its relative `error` from the CPU's result, and its
            `latency_us`.
    """

    facts: dict[str, str]
    ok: bool
    problems: list[str]
    notes: list[str]
    checks: list[dict[str, Any]]


def doctor(
    *,
    device: str | None = None,
    devices: str | None = None,
    ray: str | None = None,
    timer: str | None = None,
    home: PathOrName | None = None,
) -> Diagnosis:
    """Check that this machine can measure.

    A tiny shape goes down each path of each op on the device, and its result is compared with the
    CPU's. Settings and versions that are known to spoil measuring are reported too.

    Args:
        device: One device, such as "npu:0", "cuda:0" or "cpu". By default, the best that is here.
        devices: Several devices of this host, as in "npu:0-7". Checking collectives takes two.
        ray: The address of a Ray cluster, to use all its devices. `device` may name their kind.
        timer: The timer to try: "graph", "eager" or "profiler". By default, as for `sample`.
        home: The folder that holds the user's hardware profiles. By default, the usual home.

    Returns:
        A `Diagnosis`. A device that cannot be opened is among its problems, and raises nothing.
    """
    options = MeasuringOptions.from_keywords(
        {"device": device, "devices": devices, "ray": ray, "timer": timer}
    )
    device_names = options.device_names()
    examination = _Examination()
    try:
        with open_fleet(device_names, ray) as fleet:
            examination.examine(fleet, home, options.timer)
    except (DeviceError, MissingExtraError) as error:
        examination.add_problem(str(error))
    return examination.diagnosis()


class _Examination:
    """Gathers a diagnosis bit by bit, so that it keeps what was learnt before a device is lost."""

    def __init__(self) -> None:
        self._versions = installed_versions()
        self._facts = {
            "opperf-ml": __version__,
            "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
            "packages": software_text(self._versions),
        }
        self._findings: list[Finding] = []
        self._checks: list[Check] = []

    def examine(self, fleet: Fleet, home: PathOrName | None, timer: str | None) -> None:
        self._versions = fleet.info.software | self._versions
        hardware = identify(fleet.info, None, Home.find(home))
        self._describe_devices(fleet, hardware)
        self._check_ops(fleet, hardware, timer)

    def add_problem(self, text: str) -> None:
        self._findings.append(Finding(is_problem=True, text=text))

    def diagnosis(self) -> Diagnosis:
        all_findings = self._findings + findings(os.environ, self._versions)
        problems = [finding.text for finding in all_findings if finding.is_problem]
        return Diagnosis(
            facts=self._facts,
            ok=not problems and all(check.status != "failed" for check in self._checks),
            problems=problems,
            notes=[finding.text for finding in all_findings if not finding.is_problem],
            checks=[dataclasses.asdict(check) for check in self._checks],
        )

    def _describe_devices(self, fleet: Fleet, hardware: Hardware) -> None:
        info = fleet.info
        cache = f"{info.cache_bytes / MIB:.0f} MiB cache"
        memory = f"{info.memory_bytes / GIB:.0f} GiB"
        self._facts |= {
            "device": ", ".join(worker.label for worker in fleet.workers),
            "chip": f"{info.chip} ({info.cores} cores, {cache}, {memory})",
            "hardware": hardware.name,
            "software": software_text(info.software),
        }
        for worker in fleet.workers:
            for notice in worker.info.notices:
                self._add_note(notice)
        if info.kind != "cpu" and info.cores != hardware.cores:
            self._add_note(
                f"the profile of {hardware.name} has {hardware.cores} cores, the chip {info.cores}"
            )

    def _check_ops(self, fleet: Fleet, hardware: Hardware, timer: str | None) -> None:
        for family in FAMILIES.values():
            if not family.across_devices:
                log.info("checking %s", family.name)
                method = choose_method(fleet.info.kind, family, timer)
                self._checks.extend(check_family(fleet.workers[0], family, hardware, method))
            elif len(fleet.workers) > 1:
                method = choose_method(fleet.info.kind, family)  # `timer` may not suit a team.
                self._checks.extend(check_family(fleet.team(), family, hardware, method))
            else:
                self._add_note("collectives were not checked: they need `devices=` or `ray=`")

    def _add_note(self, text: str) -> None:
        self._findings.append(Finding(is_problem=False, text=text))
