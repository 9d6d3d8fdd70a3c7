"""From a user's options to open devices, and to the ops that those can run."""

import dataclasses
import gc
import importlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from opperf_ml.core import extras
from opperf_ml.core.errors import UsageError
from opperf_ml.core.home import Home
from opperf_ml.data.store import Store
from opperf_ml.features import describe
from opperf_ml.hardware import Hardware
from opperf_ml.hardware.host import host_profile
from opperf_ml.measure.run.fleet import Fleet, open_fleet
from opperf_ml.measure.run.identify import identify
from opperf_ml.measure.run.jobs import screen
from opperf_ml.measure.run.options import MeasuringOptions
from opperf_ml.measure.run.own_kernel import KernelMeasurer, check_kernel_suits
from opperf_ml.measure.run.session import Setup
from opperf_ml.ops import FAMILIES, Family
from opperf_ml.ops.defined.family import DefinedFamily
from opperf_ml.sampling import grid

log = logging.getLogger(__name__)

_TRIAL_DRAWS = 1000  # From the grid, to see whether a device can run any shape of an op.


@contextmanager
def open_setup(
    first_family: Family, hardware_name: str | None, home: Home, options: MeasuringOptions
) -> Iterator[Setup]:
    """Open the devices and the store for measuring, and close the devices afterwards.

    Args:
        first_family: The op that will be measured first.
        hardware_name: The name to file the rows under. By default, the device's own.
        home: The folder that holds the store.
        options: What the user asked for.
    """
    check_kernel_suits(first_family, options)
    devices = options.device_names()
    needed_here = ["sklearn"] if options.ray else ["sklearn", "torch"]
    extras.require("measure", "sampling", *needed_here)
    with ExitStack() as stack:
        # The process may be the user's own, so its garbage collector is left as it was.
        if not gc.get_freeze_count():
            stack.callback(gc.unfreeze)
        preload = partial(_preload, first_family)
        fleet = stack.enter_context(open_fleet(devices, options.ray, meanwhile=preload))
        if first_family.across_devices and fleet.info.device == "cpu" and not options.ray:
            fleet.cleanup.close()
            fleet = stack.enter_context(open_fleet(["cpu:0", "cpu:1"]))  # A CPU can be two ranks.
        if options.kernel and isinstance(first_family, DefinedFamily):
            workers = [
                KernelMeasurer(worker, first_family, options.kernel, options.timeout_s)
                for worker in fleet.workers
            ]
            fleet = dataclasses.replace(fleet, workers=workers)
        store = Store(home.store, [first_family])
        yield Setup(fleet, identify(fleet.info, hardware_name, home), store, options)


def runnable_families(
    hardware_name: str | None, home: Home, options: MeasuringOptions
) -> tuple[list[Family], MeasuringOptions]:
    """The ops that the devices can run, and the options for each, with an equal share of time."""
    if options.lists_shapes:
        raise UsageError('`shapes=` holds one op\'s shapes, so it needs that op, not `op="all"`')
    if options.kernel:
        raise UsageError('`kernel=` times one op, so it needs that op, not `op="all"`')
    families = []
    with open_fleet(options.device_names(), options.ray) as fleet:
        hardware = identify(fleet.info, hardware_name, home)
        for family in FAMILIES.values():
            objection = _objection(fleet, family, hardware, options)
            if objection:
                log.info("leaving out %s: %s", family.name, objection)
            else:
                families.append(family)
    if not families:
        raise UsageError(f"no op can be measured in {options.dtype} on this device")
    if options.minutes:
        options = dataclasses.replace(options, minutes=options.minutes / len(families))
    return families, options


def _objection(fleet: Fleet, family: Family, hardware: Hardware, options: MeasuringOptions) -> str:
    """Why the fleet can run no shape of an op. Empty if it can run some."""
    if family.across_devices:
        if len(fleet.workers) < 2:
            return "it needs several devices"
        return "it cannot be timed by the profiler" if options.timer == "profiler" else ""
    fixed_fields = {"dtype": options.dtype} if options.dtype else {}
    shapes = grid.candidates(family, hardware, seed=0, fixed=fixed_fields, draws=_TRIAL_DRAWS)
    objections = [job.objection for job in screen(fleet.workers[0], family, hardware, shapes)]
    return objections[0] if all(objections) else ""


def _preload(family: Family) -> None:
    """Load what choosing shapes needs. It takes seconds, for which no device should wait."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module("sklearn.cluster")
        describe(family, host_profile(), family.encode([]))
        gc.freeze()  # Or making thousands of shapes sets off scans of everything just loaded.
    finally:
        if was_enabled:
            gc.enable()
