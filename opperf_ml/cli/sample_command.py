"""`opperf-ml sample`: measure shapes on a device, or replay a table."""

import argparse
import logging
from pathlib import Path
from typing import Any

from opperf_ml.cli import measuring_options as sampling
from opperf_ml.cli.shared import columns, natural_int, report
from opperf_ml.core import extras
from opperf_ml.core.errors import DeviceError, UsageError
from opperf_ml.core.home import Home
from opperf_ml.data import formats
from opperf_ml.data.store import Store
from opperf_ml.hardware import profile_or_placeholder
from opperf_ml.hardware.profile import MIB
from opperf_ml.measure.run.replay import replay
from opperf_ml.measure.run.session import Collected
from opperf_ml.ops import Family, get_family

log = logging.getLogger(__name__)

_NEED_A_DEVICE = (
    *("device", "devices", "ray", "minutes", "timer", "cache", "model", "tp", "shapes"),
    *("max_latency_ms", "timeout_s", "retry_failed", "holdout_sweeps", "dry_run"),
)

Outcome = tuple[dict[str, Any], str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", required=True, help="an op family, or `all` for each that the device can run")
    add("--hardware", help="the name to store the rows under (default: the device's own)")
    add("--seed", type=natural_int, default=0, help="seed for the choice of shapes (default: 0)")
    add("--replay", metavar="FILE", help="let this table stand in for the device")
    add("--out", metavar="FILE", help="also write the sampled rows as a table (CSV or Parquet)")
    add("--holdout-sweeps", action="store_true", help="also measure the held-out sweeps, as `train` does")
    add("--dry-run", action="store_true", help="list the shapes, with their expected time and memory")
    sampling.add_sampling_arguments(parser)


def run(args: argparse.Namespace) -> None:
    home, every_op = Home.find(args.home), args.op.strip().lower() == "all"
    if every_op and (args.replay or args.out):
        raise UsageError("--replay and --out hold one op's table, so they need that op, not --op all")
    if args.out:
        _check_out(args)
    families = sampling.runnable_families(args, home) if every_op else [get_family(args.op)]
    action = _replay if args.replay else _preview if args.dry_run else _measure
    outcomes, stopped = [], []
    for family in families:
        try:
            outcomes.append(action(args, family, home))
        except DeviceError as error:
            if not every_op:
                raise
            log.warning("%s: %s", family.name, error)  # A run left alone goes on to the other ops.
            stopped.append(family.name)
    results = [result for result, _ in outcomes]
    report(args, results if every_op else results[0], "\n".join(text for _, text in outcomes))
    if stopped:
        raise DeviceError(f"{', '.join(stopped)} stopped early; the reasons are above")


def _check_out(args: argparse.Namespace) -> None:
    """Before any device time is spent."""
    out = Path(args.out)
    if args.dry_run:
        raise UsageError("--dry-run measures nothing for --out to hold; --json lists its shapes")
    if out.is_dir():
        raise UsageError(f"--out is {out}, which is a folder")
    if any(given and Path(given).resolve() == out.resolve() for given in (args.replay, args.shapes, args.model)):
        raise UsageError(f"--out is {out}, which this run reads; name another file")


def _measure(args: argparse.Namespace, family: Family, home: Home) -> Outcome:
    return _finish(args, family, sampling.collect(args, family, home, args.holdout_sweeps))


def _replay(args: argparse.Namespace, family: Family, home: Home) -> Outcome:
    if given := [f"--{name.replace('_', '-')}" for name in _NEED_A_DEVICE if getattr(args, name)]:
        raise UsageError(f"--replay stands in for the device, so it does not go with {', '.join(given)}")
    if not args.hardware:
        raise UsageError("--replay needs --hardware, the chip that the table was measured on")
    extras.require("measure", "sampling", "sklearn")
    options, hardware = sampling.sampling_options(args), profile_or_placeholder(args.hardware, home)
    reading = formats.read_measurements([args.replay], hardware, family.name)
    for note in reading.notes():
        log.info("%s", note)
    rows, new = replay(reading.rows, family, hardware, Store(home.store), options)
    return _finish(args, family, Collected(hardware, rows, [], new))


def _finish(args: argparse.Namespace, family: Family, got: Collected) -> Outcome:
    if args.out:
        formats.write_measurements(args.out, family, [*got.train, *got.holdout])
    result = {
        "op": family.name,
        "hardware": got.hardware.name,
        "measured": got.measured,
        "train_shapes": len(got.train),
        "holdout_shapes": len(got.holdout),
        "flagged": got.flagged,
        "failures": [{"shape": row.shape, "kind": row.kind, "reason": row.reason} for row in got.failures],
        "device_s": round(got.device_s, 3),
    }
    rest = {"held out": len(got.holdout), "flagged": got.flagged, "failed": len(got.failures)}
    text = f"{family.name} on {got.hardware.name}: {got.measured} new; {len(got.train)} training shapes in all"
    text += "".join(f", {count} {what}" for what, count in rest.items() if count)
    return result, text + (f". Written to {args.out}" if args.out else "")


def _preview(args: argparse.Namespace, family: Family, home: Home) -> Outcome:
    with sampling.session(args, family, home, args.holdout_sweeps) as session:
        planned, hardware, devices = session.preview(), session.ledger.hardware, len(session.stations)
    shapes = [
        {**job.shape, "role": job.role, "expected_us": round(us, 1), "memory_mib": round(job.memory_bytes / MIB, 1)}
        for job, us, _ in planned
    ]
    minutes = sum(seconds for _, _, seconds in planned) / devices / 60
    table = columns([list(shapes[0]), *(list(shape.values()) for shape in shapes)]) + "\n" if shapes else ""
    text = f"{table}{family.name} on {hardware.name}: {len(shapes)} shapes to measure, in about {minutes:.1f} minutes"
    return {"op": family.name, "hardware": hardware.name, "expected_minutes": minutes, "shapes": shapes}, text
