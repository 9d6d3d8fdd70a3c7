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
from opperf_ml.hardware.profile import GIB, MIB
from opperf_ml.measure.device.settings import Finding, findings, installed_versions
from opperf_ml.measure.run.fleet import Fleet, identify, open_fleet, software_text
from opperf_ml.measure.run.jobs import choose_method
from opperf_ml.measure.run.options import Options
from opperf_ml.measure.run.self_test import Check, check_family
from opperf_ml.ops import FAMILIES
from opperf_ml.version import __version__

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Diagnosis:
    facts: dict[str, str]  # Versions, and the device.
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
    """Run a tiny shape down each path of each workload, and compare its result with the CPU's."""
    options = Options.of({"device": device, "devices": devices, "ray": ray, "timer": timer})
    names, versions = options.device_names(), installed_versions()
    system = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    facts = {"opperf-ml": __version__, "python": system, "packages": software_text(versions)}
    found: list[Finding] = []
    checks: list[Check] = []
    try:
        with open_fleet(names, ray) as fleet:
            versions = {**fleet.info.software, **versions}
            _examine(fleet, Home.find(home), options.timer, facts, found, checks)
    except (DeviceError, MissingExtraError) as error:
        found.append(Finding(True, str(error)))
    found += findings(os.environ, versions)
    problems = [finding.text for finding in found if finding.is_problem]
    notes = [finding.text for finding in found if not finding.is_problem]
    ok = not problems and all(check.status != "failed" for check in checks)
    return Diagnosis(facts, ok, problems, notes, [dataclasses.asdict(check) for check in checks])


def _examine(
    fleet: Fleet,
    home: Home,
    timer: str | None,
    facts: dict[str, Any],
    found: list[Finding],
    checks: list[Check],
) -> None:
    """Adds to its arguments as it goes, so that the report keeps what was learnt before a device is lost."""
    info, hardware = fleet.info, identify(fleet.info, None, home)
    sizes = f"{info.cores} cores, {info.cache_bytes / MIB:.0f} MiB cache, {info.memory_bytes / GIB:.0f} GiB"
    facts |= {
        "device": ", ".join(worker.label for worker in fleet.workers),
        "chip": f"{info.chip} ({sizes})",
        "hardware": hardware.name,
        "software": software_text(info.software),
    }
    found += [Finding(False, notice) for worker in fleet.workers for notice in worker.info.notices]
    if info.kind != "cpu" and info.cores != hardware.cores:
        found.append(
            Finding(
                False,
                f"the profile of {hardware.name} has {hardware.cores} cores, the chip {info.cores}",
            )
        )
    for family in FAMILIES.values():
        if family.name != "collective":
            log.info("checking %s", family.name)
            checks.extend(
                check_family(
                    fleet.workers[0],
                    family,
                    hardware,
                    choose_method(info.kind, timer, None, family),
                )
            )
        elif len(fleet.workers) > 1:
            checks.extend(
                check_family(
                    fleet.team(), family, hardware, choose_method(info.kind, None, None, family)
                )
            )
        else:
            found.append(
                Finding(False, "collectives were not checked: they need `devices=` or `ray=`")
            )
