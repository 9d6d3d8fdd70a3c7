"""Measuring from the command line: the arguments and the run that `sample` and `train` share."""

import argparse
import dataclasses
import gc
import importlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from opperf_ml.cli.shared import positive_float, positive_int
from opperf_ml.core import extras
from opperf_ml.core.errors import UsageError
from opperf_ml.core.fields import DTYPE
from opperf_ml.core.home import Home
from opperf_ml.data.store import Store
from opperf_ml.features import describe
from opperf_ml.hardware.host import host_profile
from opperf_ml.measure import grid
from opperf_ml.measure.run.fleet import device_names, identify, open_fleet
from opperf_ml.measure.run.jobs import screen
from opperf_ml.measure.run.options import CACHE_MODES, DEFAULT_BUDGET, DEFAULT_TIMEOUT_S, TIMERS, Options
from opperf_ml.measure.run.session import Collected, Session
from opperf_ml.ops import FAMILIES, Family
from opperf_ml.sampler import STRATEGIES

__all__ = ["Collected", "add_sampling_arguments", "collect", "runnable_families"]

log = logging.getLogger(__name__)

_LONGEST_TIMEOUT_S = 86_400


def add_device_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add("--device", help="npu:0, cuda:0 or cpu (default: the first of these that is installed)")
    add("--devices", metavar="LIST", help="several devices of this host, as in npu:0-7")
    add("--ray", metavar="ADDRESS", help="use every device of a Ray cluster; --device may name their kind")


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("measuring")
    add_device_arguments(group)
    add = group.add_argument
    add("--budget", type=positive_int, metavar="N", help=f"training shapes wanted in all (default: {DEFAULT_BUDGET})")
    add("--minutes", type=positive_float, metavar="M", help="stop after this long on the devices")
    add("--target-error", type=positive_float, metavar="PCT", help="stop when fresh shapes are predicted this well")
    add("--strategy", type=str.lower, choices=STRATEGIES, help=f"how shapes are chosen (default: {STRATEGIES[0]})")
    add("--dtype", help="the element type to measure (default: bf16, or fp32 on the CPU)")
    add("--timer", type=str.lower, choices=TIMERS, help="default: graph, or eager on the CPU and for collectives")
    add("--cache", type=str.lower, choices=CACHE_MODES, help="cold (the default) rotates weights through the cache")
    add("--model", metavar="CONFIG", help="favour the shapes that this config.json runs")
    add("--tp", type=_degrees, metavar="LIST", help="tensor-parallel sizes for --model, as in 1,2,4,8 (default: 1)")
    add("--shapes", metavar="FILE", help="measure the shapes of this table, not the grid's")
    add("--max-latency-ms", type=positive_float, metavar="MS", help="skip slower shapes (default: 1000; CPU: 10)")
    add("--timeout-s", type=positive_float, metavar="S", help=f"limit for one shape (default: {DEFAULT_TIMEOUT_S:g})")
    add("--retry-failed", action="store_true", default=None, help="try only the shapes that failed before")


def collect(args: argparse.Namespace, family: Family, home: Home, holdout: bool) -> Collected:
    """Measure what the store still lacks. With `holdout`, that includes the held-out sweeps."""
    with session(args, family, home, holdout) as opened:
        return opened.run()


def runnable_families(args: argparse.Namespace, home: Home) -> list[Family]:
    """The families for `--op all`. This shares `args.minutes` out among them."""
    options, devices = sampling_options(args), chosen_devices(args)
    if options.shapes:
        raise UsageError("--shapes holds one op's shapes, so it needs that op, not --op all")
    fixed, families = {"dtype": options.dtype} if options.dtype else {}, []
    with open_fleet(devices, args.ray) as fleet:
        hardware = identify(fleet.info, args.hardware, home)
        for family in FAMILIES.values():
            if family.name == "collective":
                cause = "it needs several devices" * (len(fleet.workers) < 2) or "it is timed eagerly" * (
                    options.timer not in (None, "eager")
                )
            else:
                shapes = grid.candidates(family, hardware, 0, fixed, draws=1000)
                objections = [job.objection for job in screen(fleet.workers[0], family, hardware, shapes)]
                cause = objections[0] * all(objections)
            if cause:
                log.info("leaving out %s: %s", family.name, cause)
            else:
                families.append(family)
    if not families:
        raise UsageError(f"no op can be measured in {options.dtype} on this device")
    if args.minutes:
        args.minutes /= len(families)
    return families


@contextmanager
def session(args: argparse.Namespace, family: Family, home: Home, holdout: bool) -> Iterator[Session]:
    options, devices = sampling_options(args, holdout), chosen_devices(args)
    extras.require("measure", "sampling", "sklearn", *([] if args.ray else ["torch"]))
    with ExitStack() as stack:
        fleet = stack.enter_context(open_fleet(devices, args.ray, lambda: _load_early(family)))
        if family.name == "collective" and fleet.info.device == "cpu" and not args.ray:
            stack.close()  # A CPU can play two ranks.
            fleet = stack.enter_context(open_fleet(["cpu:0", "cpu:1"]))
        yield Session(fleet, family, identify(fleet.info, args.hardware, home), Store(home.store), options)


def sampling_options(args: argparse.Namespace, holdout: bool = False) -> Options:
    if args.tp and not args.model:
        raise UsageError("--tp goes with --model")
    if args.shapes and (args.model or args.retry_failed or args.dtype):
        raise UsageError("--shapes gives whole shapes, so it goes with none of --model, --retry-failed and --dtype")
    if (args.timeout_s or 0) > _LONGEST_TIMEOUT_S:
        raise UsageError(f"--timeout-s is {args.timeout_s:g}; it must be at most {_LONGEST_TIMEOUT_S}")
    names = [field.name for field in dataclasses.fields(Options) if field.name != "holdout"]
    given = {name: value for name in names if (value := getattr(args, name)) is not None}
    if args.dtype is not None:
        given["dtype"] = DTYPE.decode(DTYPE.encode(args.dtype))
    return Options(**given, holdout=holdout)


def chosen_devices(args: argparse.Namespace) -> list[str]:
    if args.devices is not None and (args.device is not None or args.ray):
        raise UsageError("--devices goes with neither --device nor --ray")
    if args.ray and ":" in (args.device or ""):
        raise UsageError("with --ray, --device names only a kind (npu, cuda or cpu): Ray hands out the devices")
    text = args.device if args.devices is None else args.devices
    return [] if text is None else device_names(text)


def _load_early(family: Family) -> None:
    """What choosing shapes needs takes seconds to load, which a device should not wait for."""
    gc.disable()
    try:
        importlib.import_module("sklearn.cluster")
        describe(family, host_profile(), family.encode([]))
        gc.freeze()  # Or making thousands of shapes sets off scans of everything just loaded.
    finally:
        gc.enable()


def _degrees(text: str) -> tuple[int, ...]:
    return tuple(dict.fromkeys(positive_int(word.strip()) for word in text.split(",")))
