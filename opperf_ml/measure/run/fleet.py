"""The fleet: the workers of one run, which must all have the same chip and the same software."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from opperf_ml.core import extras
from opperf_ml.core.errors import DeviceError, UsageError
from opperf_ml.hardware.host import host_profile
from opperf_ml.measure.device.protocol import DeviceInfo
from opperf_ml.measure.run.cluster import RemoteWorker, cluster_workers
from opperf_ml.measure.run.team import Team
from opperf_ml.measure.run.worker import Measurer, Worker, WorkerLost

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fleet:
    """Open workers, one for each device. Closing `cleanup` ends them."""

    workers: Sequence[Measurer]
    cleanup: ExitStack

    @property
    def info(self) -> DeviceInfo:
        """What the first device reports of itself. The others are alike."""
        return self.workers[0].info

    def team(self) -> Team:
        """All the workers as one team, for measuring collectives."""
        if len(self.workers) < 2:
            raise UsageError(
                "a collective needs two or more devices: pass `devices=`, as in npu:0-7, or `ray=`"
            )
        scratch = TemporaryDirectory(prefix="opperf-ml-", ignore_cleanup_errors=True)
        return Team(
            self.workers,
            nodes=[_node_of(worker) for worker in self.workers],
            address=_address_of(self.workers[0]),
            folder=self.cleanup.enter_context(scratch),
        )


@contextmanager
def open_fleet(
    devices: Sequence[str],
    ray_address: str | None = None,
    meanwhile: Callable[[], object] | None = None,
) -> Iterator[Fleet]:
    """Open a worker on each device, all at once, and close them afterwards.

    Args:
        devices: The devices' names. If there are none, the best device of this host is used, or
            every device of the best kind on the cluster.
        ray_address: The address of a Ray cluster. With it, `devices` gives only their kind.
        meanwhile: Work to do while the workers load torch.
    """
    with ExitStack() as stack:
        workers: Sequence[Measurer]
        if ray_address:
            kind = devices[0].partition(":")[0] if devices else None
            workers = stack.enter_context(cluster_workers(ray_address, kind))
        else:
            workers = _local_workers(devices)

        threads = stack.enter_context(ThreadPoolExecutor(len(workers)))
        for worker in workers:
            stack.callback(worker.close)
        openings = [threads.submit(worker.open) for worker in workers]
        if meanwhile:
            meanwhile()
        workers = _those_opened(workers, openings, on_cluster=bool(ray_address))

        _check_alike(workers)
        _check_apart(workers)
        _log_notices(workers)
        yield Fleet(workers, stack)


def software_text(software: Mapping[str, str]) -> str:
    """Packages and their versions, on one line."""
    return ", ".join(f"{name} {version}" for name, version in software.items())


def _local_workers(devices: Sequence[str]) -> list[Worker]:
    extras.require("measure", "measuring", "torch")
    environment = {}
    share_one_cpu = len(devices) > 1 and devices[0].startswith("cpu")
    if share_one_cpu:
        environment["OMP_NUM_THREADS"] = str(max(host_profile().cores // len(devices), 1))
    return [Worker(device, environment) for device in devices or ["auto"]]


def _those_opened(
    workers: Sequence[Measurer], openings: Sequence[Future[None]], on_cluster: bool
) -> list[Measurer]:
    """Wait for the workers to open.

    Devices that the user named must all work, while a cluster is used as far as it can be.
    """
    errors = [opening.exception() for opening in openings]
    opened = [worker for worker, error in zip(workers, errors, strict=True) if error is None]
    for error in filter(None, errors):
        can_go_on = on_cluster and opened and isinstance(error, WorkerLost)
        if not can_go_on:
            raise error
        log.warning("going on without a device: %s", error)
    return opened


def _check_alike(workers: Sequence[Measurer]) -> None:
    first, *others = workers
    for other in others:
        pairs = {
            "chips": (first.info.chip, other.info.chip),
            "software": (software_text(first.info.software), software_text(other.info.software)),
        }
        for what, (first_has, other_has) in pairs.items():
            if first_has != other_has:
                raise DeviceError(
                    f"one run cannot mix {what}: {first.label} has {first_has}, and"
                    f" {other.label} has {other_has}. Measure them in separate runs"
                )


def _check_apart(workers: Sequence[Measurer]) -> None:
    """Refuse two workers that have, under different names, the same device."""
    holders: dict[tuple[str | None, str], Measurer] = {}
    for worker in workers:
        identity = worker.info.identity
        if not identity:
            continue
        holder = holders.setdefault((_address_of(worker), identity), worker)
        if holder is not worker:
            raise DeviceError(
                f"{holder.label} and {worker.label} are both their host's device {identity},"
                " and would spoil each other's times"
            )


def _log_notices(workers: Sequence[Measurer]) -> None:
    notices = [notice for worker in workers for notice in worker.info.notices]
    for notice in dict.fromkeys(notices):
        log.warning("warning: %s", notice)


def _node_of(worker: Measurer) -> str:
    return worker.node if isinstance(worker, RemoteWorker) else ""


def _address_of(worker: Measurer) -> str | None:
    return worker.address if isinstance(worker, RemoteWorker) else None
