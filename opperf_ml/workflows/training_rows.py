"""Where `train` gets its rows: files, the store or a device."""

import argparse
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass

from opperf_ml.cli import measuring_options as sampling
from opperf_ml.cli.scoring import read_files
from opperf_ml.core.errors import DataError, DeviceError, MissingExtraError, UsageError
from opperf_ml.core.home import Home
from opperf_ml.data.rows import Rows, one_timing
from opperf_ml.data.store import Measurement, Store
from opperf_ml.hardware import Hardware, profile_or_placeholder
from opperf_ml.measure.run.options import DEFAULT_BUDGET
from opperf_ml.ops import FAMILIES, Family

log = logging.getLogger(__name__)

_ADAPTING_BUDGET = 40


@dataclass(frozen=True)
class Material:
    family: Family
    hardware: Hardware
    measurements: list[Measurement]  # Training and held-out rows, by their role.
    origin: str


def materials(args: argparse.Namespace, home: Home, family: Family | None) -> Iterator[Material]:
    """One for `family`, or for each op if it is None. Lazy, so that each model is saved as soon as it can be."""
    measuring = [name for name in _measuring_options(args) if name != "dtype"]
    if args.data:
        if measuring:
            raise UsageError(f"--data trains on files, so --{measuring[0].replace('_', '-')} has no effect; drop one")
        yield from _from_files(args, home, family)
        return
    stored = _from_store(args, home, family) if args.hardware and not measuring else []
    if args.base and not {"budget", "minutes", "target_error", "shapes"} & set(measuring):
        args.budget = _ADAPTING_BUDGET
    if not stored:
        yield from _from_device(args, home, family)
        return
    if any(_unfinished(each.measurements, args.budget or DEFAULT_BUDGET) for each in stored):
        try:
            yield from _from_device(args, home, family)
            return
        except (DeviceError, MissingExtraError, UsageError) as error:  # The home may be shared with another host.
            log.warning("warning: measuring cannot go on here (%s)", error)
    log.info("using the stored measurements; pass --budget to measure more")
    yield from stored


def _unfinished(rows: list[Measurement], budget: int) -> bool:
    """Whether a training was measuring these when it stopped. It measures its held-out sweeps first."""
    roles = [row.role for row in rows if not row.origin]
    return "holdout" in roles and roles.count("train") < budget


def _from_files(args: argparse.Namespace, home: Home, family: Family | None) -> Iterator[Material]:
    if not (name := args.hardware or os.environ.get("OPPERF_ML_HARDWARE")):
        raise UsageError("--data needs --hardware: the chip that the rows were measured on")
    hardware = profile_or_placeholder(name, home)
    rows = read_files(args.data, hardware, family.name if family else None)
    for op in dict.fromkeys(row.op for row in rows):
        yield Material(FAMILIES[op], hardware, [row for row in rows if row.op == op], " ".join(args.data))


def _from_store(args: argparse.Namespace, home: Home, family: Family | None) -> list[Material]:
    hardware, store = profile_or_placeholder(args.hardware, home), Store(home.store)
    return [
        Material(each, hardware, rows, "store")
        for each in ([family] if family else FAMILIES.values())
        if (rows := _of_dtype(store.measurements(hardware.name, each.name), each, args.dtype))
    ]


def _from_device(args: argparse.Namespace, home: Home, family: Family | None) -> Iterator[Material]:
    for each in [family] if family else sampling.runnable_families(args, home):
        try:
            found = sampling.collect(args, each, home, holdout=not args.holdout)
        except DeviceError as error:
            if family:
                raise
            log.warning("warning: no %s model: %s", each.name, error)  # A run left alone goes on to the other ops.
            continue
        yield Material(each, found.hardware, found.train + found.holdout, "device")


def _measuring_options(args: argparse.Namespace) -> list[str]:
    sampling.add_sampling_arguments(probe := argparse.ArgumentParser())
    return [name for name, default in vars(probe.parse_args([])).items() if getattr(args, name) != default]


def _of_dtype(rows: list[Measurement], family: Family, dtype: str | None) -> list[Measurement]:
    if dtype is None or "dtype" not in family.names:
        return rows
    wanted = family.canonical({"dtype": dtype}).get("dtype")
    return [row for row in rows if row.shape["dtype"] == wanted]


def split(args: argparse.Namespace, material: Material) -> tuple[Rows, Rows | None]:
    family = material.family
    measurements = one_timing(_of_dtype(material.measurements, family, args.dtype), args.only, args.mix)
    rows = Rows.of(family, [row for row in measurements if row.role == "train"])
    held_rows = [row for row in measurements if row.role != "train"]
    if args.holdout:
        held_rows = _of_dtype(read_files(args.holdout, material.hardware, family.name), family, args.dtype)
    held = Rows.of(family, held_rows)
    if (seen := held.among(rows)).any():
        if seen.all() and args.holdout:
            raise DataError("every shape of --holdout is also a training shape, so nothing is held out")
        log.warning("warning: %d held-out shapes are also training shapes, and are not scored", seen.sum())
    return rows, held[~seen] if not seen.all() else None
