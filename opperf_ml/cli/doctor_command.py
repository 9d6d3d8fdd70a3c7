"""`opperf-ml doctor`: check this machine's device and software, and print a report to paste into a bug."""

import argparse
import dataclasses
import logging
import os
import platform
from typing import Any

from opperf_ml.cli.measuring_options import add_device_arguments, chosen_devices
from opperf_ml.cli.shared import columns, report
from opperf_ml.core.errors import DeviceError, MissingExtraError
from opperf_ml.core.home import Home
from opperf_ml.hardware.profile import GIB, MIB
from opperf_ml.measure.device.settings import Finding, findings, installed_versions
from opperf_ml.measure.run.checkup import Check, check_family
from opperf_ml.measure.run.fleet import Fleet, identify, open_fleet, software_text
from opperf_ml.measure.run.jobs import choose_method, shape_text
from opperf_ml.measure.run.options import TIMERS
from opperf_ml.ops import FAMILIES
from opperf_ml.version import __version__

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_arguments(parser)
    parser.add_argument("--timer", type=str.lower, choices=TIMERS, help="the timer to try (default: as for sampling)")


def run(args: argparse.Namespace) -> int:
    """Exits with 1 if anything is wrong."""
    devices, versions = chosen_devices(args), installed_versions()
    system = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    facts: dict[str, Any] = {"opperf-ml": __version__, "python": system, "packages": software_text(versions)}
    found: list[Finding] = []
    checks: list[Check] = []
    try:
        with open_fleet(devices, args.ray) as fleet:
            versions = {**fleet.info.software, **versions}
            _examine(fleet, args, facts, found, checks)
    except (DeviceError, MissingExtraError) as error:
        found.append(Finding(True, str(error)))
    found += findings(os.environ, versions)

    faults = sum(finding.is_problem for finding in found) + sum(check.status == "failed" for check in checks)
    result = {
        **facts,
        "ok": not faults,
        "problems": [finding.text for finding in found if finding.is_problem],
        "notes": [finding.text for finding in found if not finding.is_problem],
        "checks": [dataclasses.asdict(check) for check in checks],
    }
    rows = [(c.status, c.op, f"{shape_text(FAMILIES[c.op], c.shape)}: {c.detail}") for c in checks]
    parts = [
        columns(list(facts.items())),
        columns(rows),
        "\n".join(f"{'problem' if finding.is_problem else 'note'}: {finding.text}" for finding in found),
        f"{faults} problem{'s' * (faults != 1)} found" if faults else "No problem found",
    ]
    report(args, result, "\n\n".join(filter(None, parts)))
    return int(faults > 0)


def _examine(
    fleet: Fleet, args: argparse.Namespace, facts: dict[str, Any], found: list[Finding], checks: list[Check]
) -> None:
    """Adds to its arguments as it goes, so that the report keeps what was learnt before a device is lost."""
    info, hardware = fleet.info, identify(fleet.info, None, Home.find(args.home))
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
            Finding(False, f"the profile of {hardware.name} has {hardware.cores} cores, the chip {info.cores}")
        )
    method = choose_method(info.kind, args.timer, "cold")
    for family in FAMILIES.values():
        if family.name != "collective":
            log.info("checking %s", family.name)
            checks.extend(check_family(fleet.workers[0], family, hardware, method))
        elif len(fleet.workers) > 1:
            checks.extend(check_family(fleet.team(), family, hardware, choose_method(info.kind, None, "", True)))
        else:
            found.append(Finding(False, "collectives were not checked: they need --devices or --ray"))
