"""From a user's options to open devices and a session on them."""

import dataclasses
import gc
import importlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from opperf_ml.bundle.bundle import Bundle
from opperf_ml.core import extras
from opperf_ml.core.errors import UsageError
from opperf_ml.core.home import Home
from opperf_ml.data.store import Store
from opperf_ml.features import describe
from opperf_ml.hardware import Hardware
from opperf_ml.hardware.host import host_profile
from opperf_ml.measure.run.fleet import Fleet, identify, open_fleet
from opperf_ml.measure.run.jobs import screen
from opperf_ml.measure.run.options import Options
from opperf_ml.measure.run.session import Session
from opperf_ml.ops import FAMILIES, Family
from opperf_ml.sampling import grid

log = logging.getLogger(__name__)


@contextmanager
def open_session(
    family: Family, hardware: str | None, home: Home, options: Options, base: Bundle | None
) -> Iterator[Session]:
    with open_devices(family, options) as fleet:
        yield Session(
            fleet, family, identify(fleet.info, hardware, home), Store(home.store), options, base
        )


@contextmanager
def open_devices(family: Family, options: Options) -> Iterator[Fleet]:
    """`family` is the first to be measured."""
    devices = options.device_names()
    extras.require("measure", "sampling", "sklearn", *([] if options.ray else ["torch"]))
    with ExitStack() as stack:
        if (
            not gc.get_freeze_count()
        ):  # The process may be the user's own, so leave its collector as it was.
            stack.callback(gc.unfreeze)
        fleet = stack.enter_context(open_fleet(devices, options.ray, lambda: _load_early(family)))
        if family.name == "collective" and fleet.info.device == "cpu" and not options.ray:
            fleet.cleanup.close()  # A CPU can play two ranks.
            fleet = stack.enter_context(open_fleet(["cpu:0", "cpu:1"]))
        yield fleet


def runnable_families(
    hardware: str | None, home: Home, options: Options
) -> tuple[list[Family], Options]:
    """The families that the devices can run, and the options for each: they share the minutes equally."""
    if options.by_name:
        raise UsageError('`shapes=` holds one op\'s shapes, so it needs that op, not `op="all"`')
    families = []
    with open_fleet(options.device_names(), options.ray) as fleet:
        profile = identify(fleet.info, hardware, home)
        for family in FAMILIES.values():
            if cause := _objection(fleet, family, profile, options):
                log.info("leaving out %s: %s", family.name, cause)
            else:
                families.append(family)
    if not families:
        raise UsageError(f"no op can be measured in {options.dtype} on this device")
    return families, dataclasses.replace(
        options, minutes=options.minutes and options.minutes / len(families)
    )


def _objection(fleet: Fleet, family: Family, hardware: Hardware, options: Options) -> str:
    if family.name == "collective":
        if len(fleet.workers) < 2:
            return "it needs several devices"
        return "" if options.timer != "profiler" else "it cannot be timed by the profiler"
    shapes = grid.candidates(
        family, hardware, 0, {"dtype": options.dtype} if options.dtype else {}, draws=1000
    )
    objections = [job.objection for job in screen(fleet.workers[0], family, hardware, shapes)]
    return objections[0] if all(objections) else ""


def _load_early(family: Family) -> None:
    """What choosing shapes needs takes seconds to load, which a device should not wait for."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module("sklearn.cluster")
        describe(family, host_profile(), family.encode([]))
        gc.freeze()  # Or making thousands of shapes sets off scans of everything just loaded.
    finally:
        if was_enabled:
            gc.enable()
