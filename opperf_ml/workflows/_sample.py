"""Measuring shapes on a device, or replaying a table in its place."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opperf_ml import importers as formats
from opperf_ml.bundle.bundle import Bundle
from opperf_ml.core import extras
from opperf_ml.core.errors import DeviceError, UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.store import Store
from opperf_ml.data.tables.sheet import Table
from opperf_ml.data.tables.write import check_out, write_columns
from opperf_ml.hardware import profile_or_placeholder
from opperf_ml.hardware.profile import MIB
from opperf_ml.measure.run.open import open_session, runnable_families
from opperf_ml.measure.run.options import Options, those_given
from opperf_ml.measure.run.replay import replay as replay_rows
from opperf_ml.measure.run.session import Collected, Session
from opperf_ml.ops import Family
from opperf_ml.workflows._arguments import base_bundle, family_or_all, read_rows

log = logging.getLogger(__name__)

_NEED_NO_DEVICE = ("budget", "target_error", "strategy", "dtype")


@dataclass(frozen=True)
class Sampled:
    op: str
    hardware: str
    measured: int  # In this run. The other counts include earlier runs.
    train_shapes: int
    holdout_shapes: int
    flagged: int
    failures: list[dict[str, Any]]
    device_s: float
    table: dict[str, Any] = field(repr=False)  # The usable rows, by column.


@dataclass(frozen=True)
class DryRun:
    op: str
    hardware: str
    expected_minutes: float
    shapes: list[dict[str, Any]] = field(repr=False)


class StoppedEarly(DeviceError):
    """Of all ops, some could not be measured. `finished` holds the results of the others."""

    finished: list[Sampled | DryRun]


def sample(
    op: str,
    *,
    hardware: PathOrName | None = None,
    base: PathOrName | None = None,
    seed: int = 0,
    replay: Table | None = None,
    out: PathOrName | None = None,
    holdout_sweeps: bool = False,
    dry_run: bool = False,
    home: PathOrName | None = None,
    **measuring: Any,
) -> Any:
    """Measure what the store lacks. Returns a `Sampled`, or a `DryRun`; for the op "all", a list of them.

    `measuring` takes device, devices, ray, budget, minutes, target_error, strategy, dtype, timer, cache, model, tp,
    ep, kv_dtype, speculative_tokens, draft, approximate, shapes, max_latency_ms, timeout_s and retry_failed.
    """
    family, folder, name = family_or_all(op), Home.find(home), str(hardware) if hardware else None
    if not family and (replay is not None or out):
        raise UsageError(
            '`replay=` and `out=` hold one op\'s table, so they need that op, not `op="all"`'
        )
    if replay is not None:
        _check_no_device(
            {**those_given(measuring), "holdout_sweeps": holdout_sweeps, "dry_run": dry_run}
        )
    options = Options.of(measuring, seed, holdout_sweeps)
    if out:
        _check_out(out, dry_run, [replay, options.shapes, options.model, folder.store])

    def one(each: Family, own: Options) -> Sampled | DryRun:
        start = base_bundle(base, folder, each, needed=bool(family))
        if replay is not None:
            return _result(each, _replay(replay, each, name, folder, own, start), out)
        with open_session(each, name, folder, own, start) as session:
            return _preview(session) if dry_run else _result(each, session.run(), out)

    if family:
        return one(family, options)
    families, options = runnable_families(name, folder, options)
    finished, stopped = [], []
    for each in families:
        try:
            finished.append(one(each, options))
        except DeviceError as error:
            log.warning("%s: %s", each.name, error)  # A run left alone goes on to the other ops.
            stopped.append(each.name)
    if stopped:
        early = StoppedEarly(f"{', '.join(stopped)} stopped early; the log has the reasons")
        early.finished = finished
        raise early
    return finished


def _check_no_device(given: dict[str, Any]) -> None:
    if names := [
        f"`{name}=`"
        for name, value in given.items()
        if name not in _NEED_NO_DEVICE and value is not False
    ]:
        raise UsageError(
            f"`replay=` stands in for the device, so it does not go with {', '.join(names)}"
        )


def _check_out(out: PathOrName, dry_run: bool, inputs: list[Any]) -> None:
    if dry_run:
        raise UsageError(
            "`dry_run=True` measures nothing for `out=` to hold; its result lists the shapes"
        )
    check_out(out)
    if Path(out).resolve() in [
        Path(each).resolve() for each in inputs if isinstance(each, str | os.PathLike)
    ]:
        raise UsageError(f"`out=` is {out}, which this run reads; name another file")


def _replay(
    table: Table,
    family: Family,
    name: str | None,
    home: Home,
    options: Options,
    base: Bundle | None,
) -> Collected:
    if not name:
        raise UsageError("`replay=` needs `hardware=`, the chip that the table was measured on")
    extras.require("measure", "sampling", "sklearn")
    hardware = profile_or_placeholder(name, home)
    rows, new = replay_rows(
        read_rows(table, hardware, family.name), family, hardware, Store(home.store), options, base
    )
    return Collected(hardware, rows, [], new)


def _result(family: Family, got: Collected, out: PathOrName | None) -> Sampled:
    columns = formats.measurement_columns(family, [*got.train, *got.holdout])
    if out:
        write_columns(out, columns)
    return Sampled(
        op=family.name,
        hardware=got.hardware.name,
        measured=got.measured,
        train_shapes=len(got.train),
        holdout_shapes=len(got.holdout),
        flagged=got.flagged,
        failures=[
            {"shape": row.shape, "kind": row.kind, "reason": row.reason} for row in got.failures
        ],
        device_s=round(got.device_s, 3),
        table=dict(columns),
    )


def _preview(session: Session) -> DryRun:
    planned = session.preview()
    shapes = [
        {
            **job.shape,
            "role": job.role,
            "expected_us": round(us, 1),
            "memory_mib": round(job.memory_bytes / MIB, 1),
        }
        for job, us, _ in planned
    ]
    minutes = sum(seconds for _, _, seconds in planned) / len(session.stations) / 60
    return DryRun(session.family.name, session.ledger.hardware.name, minutes, shapes)
