"""Measuring shapes on a device, or replaying a table in its place."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, overload

from opperf_ml import importers
from opperf_ml.bundle.bundle import Bundle
from opperf_ml.core import arguments, extras
from opperf_ml.core.errors import DeviceError, UsageError
from opperf_ml.core.files import PathOrName
from opperf_ml.core.home import Home
from opperf_ml.data.store import Store
from opperf_ml.data.tables.sheet import Table
from opperf_ml.data.tables.write import check_out, write_columns
from opperf_ml.hardware import profile_or_placeholder
from opperf_ml.hardware.profile import MIB
from opperf_ml.measure.run.opening import open_setup, runnable_families
from opperf_ml.measure.run.options import KEYWORDS, MeasuringOptions, given_keywords
from opperf_ml.measure.run.replay import Replayer
from opperf_ml.measure.run.session import Collected, Session
from opperf_ml.ops import Family
from opperf_ml.workflows._arguments import base_bundle, family_or_all, read_rows

log = logging.getLogger(__name__)

_REPLAY_KEYWORDS = ("budget", "target_error", "strategy", "dtype")  # The others need a device.


@dataclass(frozen=True)
class Sampled:
    """What `sample` measured of one op. Apart from `measured`, the counts include earlier runs.

    Attributes:
        op: The op's name.
        hardware: The name that the rows are stored under.
        measured: How many shapes this run measured.
        train_shapes: How many usable shapes there are to train on.
        holdout_shapes: How many usable shapes are held out, to score a model on.
        flagged: How many rows are left out for being faster than the chip's peak allows.
        failures: For each shape that failed, its `shape`, the `kind` of failure and the `reason`.
        device_s: The seconds that this run spent measuring, summed over the devices.
        table: The usable rows by column, as `pandas.DataFrame` takes them.
    """

    op: str
    hardware: str
    measured: int
    train_shapes: int
    holdout_shapes: int
    flagged: int
    failures: list[dict[str, Any]]
    device_s: float
    table: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class DryRun:
    """What `sample` would measure of one op.

    Attributes:
        op: The op's name.
        hardware: The name that the rows would be stored under.
        expected_minutes: About how long the run would take.
        shapes: Each shape's fields, with its `role` ("train" or "holdout"), its `expected_us` and
            the `memory_mib` that measuring it takes.
    """

    op: str
    hardware: str
    expected_minutes: float
    shapes: list[dict[str, Any]] = field(repr=False)


class StoppedEarly(DeviceError):
    """`sample("all")` could not finish some of the ops.

    Attributes:
        finished: The results of the ops that it did finish.
    """

    finished: list[Sampled | DryRun]


@overload
def sample(op: Literal["all"], **keywords: Any) -> list[Sampled | DryRun]: ...  # type: ignore[overload-overlap]
@overload
def sample(op: str, *, dry_run: Literal[True], **keywords: Any) -> DryRun: ...
@overload
def sample(op: str, *, dry_run: Literal[False] = False, **keywords: Any) -> Sampled: ...
@overload
def sample(op: str, *, dry_run: bool, **keywords: Any) -> Sampled | DryRun: ...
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
) -> Sampled | DryRun | list[Sampled | DryRun]:
    """Choose shapes of an op, time them on a device, and store the results in the home.

    Rows that are stored already count toward the budget, so the same call goes on where an
    interrupted one stopped.

    Args:
        op: An op's name, or "all" for each op that the device can run.
        hardware: The name to store the rows under. By default, the device's own.
        base: A chip whose model will be adapted. Shapes that it was trained on are chosen last.
        seed: The seed for the choice of shapes.
        replay: A table of measurements that stands in for the device. It needs `hardware`.
        out: A CSV or Parquet file to write the usable rows to as well.
        holdout_sweeps: Whether to measure the held-out sweeps too, as `train` does.
        dry_run: Whether only to list the shapes. A few are timed, and nothing is stored.
        home: The folder that holds the measurements and models. By default, the usual home.
        **measuring: The keywords below.

    Keyword Args:
        device: One device, such as "npu:0", "cuda:0" or "cpu". By default, the best that is here.
        devices: Several devices of this host, as in "npu:0-7".
        ray: The address of a Ray cluster, to use all its devices. `device` may name their kind.
        budget: How many training shapes are wanted in all. By default 300.
        minutes: Stop after this long on the devices.
        target_error: Stop once fresh shapes are predicted with this mean error, in percent.
        strategy: How shapes are chosen: "spread", "adaptive", "contenders" or "random". By default
            "spread", "adaptive" with `minutes` or `target_error`, and "contenders" for an op
            that has variants.
        kernel: For an op that you defined, "FILE:FUNCTION". `FUNCTION(device, **shape)` returns
            the call to time.
        dtype: The element type to measure, or with `model` the weights' type. By default bf16, or
            fp32 on a CPU.
        timer: "graph", "eager" or "profiler". By default "graph", or "eager" on a CPU.
        cache: Whether inputs are "cold" or "warm" in the cache. By default, as in a real step.
        shapes: A table of the shapes to measure, in place of the sampler's choice.
        max_latency_ms: Skip shapes that are expected to be slower. By default 1000, or 10 on a CPU.
        timeout_s: How long one shape may take before it counts as hung. By default 120.
        retry_failed: Whether to try only the shapes that failed before.
        model: A Hugging Face config.json, its folder or its contents. The shapes that this model
            runs are favoured. The keywords below say how it is deployed, as for `StepModel`.
        command: A `vllm serve` line, which gives `model` and the keywords below.
        tp: Devices in tensor parallel: one degree, or a list of them.
        ep: Devices that share out the experts.
        dp: Data-parallel ranks.
        dcp: Devices among the tp that share out each request's cache.
        pcp: Groups of tp devices that share out each prompt.
        kv_dtype: The KV cache's type.
        speculative_tokens: Draft tokens verified in each decode.
        draft: What drafts them: "mtp", "eagle3" or "none".
        approximate: Whether to treat an architecture that is not covered as the nearest one.

    Returns:
        A `Sampled`, or a `DryRun` if `dry_run` is set. For the op "all", a list of them.

    Raises:
        UsageError: A keyword is misspelt or out of range, or two do not go together.
        DeviceError: The device cannot be opened, or cannot run the shapes.
        StoppedEarly: With the op "all", some ops could not be finished.

    Example:
        >>> from opperf_ml import workflows
        >>> sampled = workflows.sample(
        ...     "gemm", hardware="cpu", replay="examples/cpu-gemm.csv", budget=20
        ... )
        >>> sampled.train_shapes
        20
    """
    arguments.known_keywords(measuring, KEYWORDS, sample)
    home_folder = Home.find(home)
    family = family_or_all(op, home_folder)
    if not family and (replay is not None or out):
        raise UsageError(
            '`replay=` and `out=` hold one op\'s table, so they need that op, not `op="all"`'
        )
    if replay is not None:
        _check_needs_no_device(measuring, holdout_sweeps=holdout_sweeps, dry_run=dry_run)
    options = MeasuringOptions.from_keywords(measuring, seed, holdout_sweeps)
    if out:
        _check_out(out, dry_run, inputs=[replay, options.shapes, options.model, home_folder.store])

    request = _Request(str(hardware) if hardware else None, home_folder, options, dry_run, out)
    if not family:
        return _measure_all(request, base)
    base_model = base_bundle(base, home_folder, family, needed=True)
    if replay is not None:
        return request.replay(family, base_model, replay)
    return request.measure(family, base_model)


@dataclass(frozen=True)
class _Request:
    """The checked arguments of `sample` that are the same for every op."""

    hardware_name: str | None
    home: Home
    options: MeasuringOptions
    dry_run: bool
    out: PathOrName | None

    def measure(self, family: Family, base: Bundle | None) -> Sampled | DryRun:
        with open_setup(family, self.hardware_name, self.home, self.options) as setup:
            session = Session(setup, family, base)
            if self.dry_run:
                return _dry_run(session)
            return self._hand_over(family, session.run())

    def replay(self, family: Family, base: Bundle | None, table: Table) -> Sampled:
        if not self.hardware_name:
            raise UsageError("`replay=` needs `hardware=`, the chip that the table was measured on")
        extras.require("measure", "sampling", "sklearn")
        hardware = profile_or_placeholder(self.hardware_name, self.home)
        rows = read_rows(table, hardware, family)
        store = Store(self.home.store, [family])
        replayer = Replayer(family, hardware, store, self.options, base)
        return self._hand_over(family, replayer.replay(rows))

    def _hand_over(self, family: Family, collected: Collected) -> Sampled:
        """Make the result, and write its table if the caller named a file."""
        columns = importers.measurement_columns(family, [*collected.train, *collected.holdout])
        if self.out:
            write_columns(self.out, columns)
        return Sampled(
            op=family.name,
            hardware=collected.hardware.name,
            measured=collected.measured,
            train_shapes=len(collected.train),
            holdout_shapes=len(collected.holdout),
            flagged=collected.flagged,
            failures=[
                {"shape": failure.shape, "kind": failure.kind, "reason": failure.reason}
                for failure in collected.failures
            ],
            device_s=round(collected.device_s, 3),
            table=dict(columns),
        )


def _measure_all(request: _Request, base: PathOrName | None) -> list[Sampled | DryRun]:
    """Measure each op that the device can run.

    The run may be unattended, so it goes on to the other ops when one fails.
    """
    families, options = runnable_families(request.hardware_name, request.home, request.options)
    request = replace(request, options=options)
    finished = []
    stopped = []
    for family in families:
        base_model = base_bundle(base, request.home, family, needed=False)
        try:
            finished.append(request.measure(family, base_model))
        except DeviceError as error:
            log.warning("%s: %s", family.name, error)
            stopped.append(family.name)
    if stopped:
        stopped_early = StoppedEarly(f"{', '.join(stopped)} stopped early; the log has the reasons")
        stopped_early.finished = finished
        raise stopped_early
    return finished


def _dry_run(session: Session) -> DryRun:
    expected_jobs = session.preview()
    shapes = [
        {
            **expected.job.shape,
            "role": expected.job.role,
            "expected_us": round(expected.latency_us, 1),
            "memory_mib": round(expected.job.memory_bytes / MIB, 1),
        }
        for expected in expected_jobs
    ]
    device_s = sum(expected.seconds for expected in expected_jobs)
    return DryRun(
        op=session.family.name,
        hardware=session.hardware.name,
        expected_minutes=device_s / len(session.measurers) / 60,
        shapes=shapes,
    )


def _check_needs_no_device(measuring: Mapping[str, Any], **switches: bool) -> None:
    names = [name for name in given_keywords(measuring) if name not in _REPLAY_KEYWORDS]
    names += [name for name, is_on in switches.items() if is_on]
    if names:
        listing = ", ".join(f"`{name}=`" for name in names)
        raise UsageError(f"`replay=` stands in for the device, so it does not go with {listing}")


def _check_out(out: PathOrName, dry_run: bool, inputs: list[object]) -> None:
    """Refuse, before any work is done, a file that cannot be written or that the run reads."""
    if dry_run:
        raise UsageError(
            "`dry_run=True` measures nothing for `out=` to hold; its result lists the shapes"
        )
    check_out(out)
    input_paths = [Path(path).resolve() for path in inputs if isinstance(path, str | os.PathLike)]
    if Path(out).resolve() in input_paths:
        raise UsageError(f"`out=` is {out}, which this run reads; name another file")
