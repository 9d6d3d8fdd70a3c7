"""The devices of one run: opened together, and checked to be the same chip with the same software."""

import dataclasses
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from opperf_ml.core import extras
from opperf_ml.core.errors import DeviceError, UsageError
from opperf_ml.core.home import Home
from opperf_ml.hardware import Hardware, find_profile, profile_or_placeholder
from opperf_ml.hardware.host import host_profile
from opperf_ml.hardware.profile import GIB, MIB
from opperf_ml.measure.device.protocol import DeviceInfo
from opperf_ml.measure.run.cluster import cluster_workers
from opperf_ml.measure.run.team import Team
from opperf_ml.measure.run.worker import Station, Worker, WorkerLost

log = logging.getLogger(__name__)

_MOST_DEVICES = 64
_VENDORS = {"npu": ("ascend",), "cuda": ("nvidia", "amd"), "cpu": ("cpu",)}


@dataclass(frozen=True)
class Fleet:
    workers: Sequence[Station]
    nodes: Sequence[str]  # Each worker's host.
    address: str | None  # The first worker's, on a cluster.
    cleanup: ExitStack

    @property
    def info(self) -> DeviceInfo:
        return self.workers[0].info

    def team(self) -> Team:
        if len(self.workers) < 2:
            raise UsageError(
                "a collective needs two or more devices: pass `devices=`, as in npu:0-7, or `ray=`"
            )
        folder = self.cleanup.enter_context(
            TemporaryDirectory(prefix="opperf-ml-", ignore_cleanup_errors=True)
        )
        return Team(self.workers, self.nodes, self.address, folder)


def device_names(text: str) -> list[str]:
    """`npu:0-2,5` as npu:0, npu:1, npu:2 and npu:5."""
    plain = re.sub(r"\s", "", text.lower())
    kind = plain.partition(":")[0]
    if plain in _VENDORS:
        return [plain if plain == "cpu" else f"{plain}:0"]
    span = r"\d{1,3}(?:-\d{1,3})?"
    if kind not in _VENDORS or not re.fullmatch(rf"{kind}:{span}(?:,(?:{kind}:)?{span})*", plain):
        raise UsageError(
            f"device is {text!r:.60}; it must be npu, cuda or cpu, with numbers as in npu:0 or npu:0-3,6"
        )
    spans = [[int(end) for end in part.split("-")] for part in re.findall(span, plain)]
    numbers = [number for ends in spans for number in range(ends[0], ends[-1] + 1)]
    if (
        any(ends[0] > ends[-1] for ends in spans)
        or len(set(numbers)) < len(numbers)
        or len(numbers) > _MOST_DEVICES
    ):
        raise UsageError(
            f"device is {text!r:.60}; name up to {_MOST_DEVICES} devices once each, with rising ranges"
        )
    return [f"{kind}:{number}" for number in numbers]


@contextmanager
def open_fleet(
    devices: Sequence[str], ray_address: str | None = None, meanwhile: Callable[[], object] = object
) -> Iterator[Fleet]:
    """With no devices named, the best one here, or all of the best kind on the cluster.

    `meanwhile` runs while the workers load torch.
    """
    with ExitStack() as stack:
        workers: Sequence[Station]
        if ray_address:
            kind = devices[0].partition(":")[0] if devices else None
            workers = [*stack.enter_context(cluster_workers(ray_address, kind))]
        else:
            extras.require("measure", "measuring", "torch")
            shared_cpu = len(devices) > 1 and devices[0].startswith("cpu")
            threads = (
                {"OMP_NUM_THREADS": str(max(host_profile().cores // len(devices), 1))}
                if shared_cpu
                else {}
            )
            workers = [Worker(device, threads) for device in devices or ["auto"]]
        threads_pool = stack.enter_context(ThreadPoolExecutor(len(workers)))
        for worker in workers:
            stack.callback(worker.close)
        openings = [threads_pool.submit(worker.open) for worker in workers]
        meanwhile()
        errors = [opening.exception() for opening in openings]
        for error in filter(None, errors):
            # Devices that were named must all work. A cluster is used as far as it can be.
            if not (ray_address and isinstance(error, WorkerLost) and None in errors):
                raise error
            log.warning("going on without a device: %s", error)
        workers = [workers[place] for place, error in enumerate(errors) if error is None]
        _check_alike(workers)
        _check_apart(workers)
        for notice in dict.fromkeys(notice for worker in workers for notice in worker.info.notices):
            log.warning("warning: %s", notice)
        nodes = [getattr(worker, "node", "") for worker in workers]
        yield Fleet(workers, nodes, getattr(workers[0], "address", None), stack)


def _check_alike(workers: Sequence[Station]) -> None:
    first = workers[0]
    for other in workers[1:]:
        for what, own, others in (
            ("chips", first.info.chip, other.info.chip),
            ("software", software_text(first.info.software), software_text(other.info.software)),
        ):
            if own != others:
                raise DeviceError(
                    f"one run cannot mix {what}: {first.label} has {own}, and {other.label} has {others}."
                    " Measure them in separate runs"
                )


def _check_apart(workers: Sequence[Station]) -> None:
    holders: dict[tuple[str, str], Station] = {}
    for worker in (each for each in workers if each.info.identity):
        holder = holders.setdefault((getattr(worker, "address", ""), worker.info.identity), worker)
        if holder is not worker:
            raise DeviceError(
                f"{holder.label} and {worker.label} are both their host's device {worker.info.identity},"
                " and would spoil each other's times"
            )


def software_text(software: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in software.items())


def identify(info: DeviceInfo, name: str | None, home: Home) -> Hardware:
    """The hardware to file a device's rows under: its own name, or `name` if that does not belie it."""
    own = find_profile("cpu" if info.kind == "cpu" else info.chip, home)
    if name is None and own:
        return own
    hardware = profile_or_placeholder(
        name or re.sub(r"[^A-Za-z0-9.]+", "-", info.chip).strip("-")[:64], home
    )
    another_chip = own and find_profile(hardware.name) and hardware.name != own.name
    if another_chip or (
        hardware.profiled and hardware.vendor not in (*_VENDORS[info.kind], "other")
    ):
        raise UsageError(
            f"`hardware=` is {hardware.name}, but {info.device} is {own.name if own else info.chip}."
            " Drop `hardware=`, or run this on that chip"
        )
    if hardware.profiled:
        return hardware
    if own:
        return dataclasses.replace(own, name=hardware.name, aliases=())
    vendor = "amd" if "rocm" in info.software else _VENDORS[info.kind][0]
    sizes = {
        "cores": info.cores,
        "l2_mib": info.cache_bytes / MIB,
        "memory_gib": info.memory_bytes / GIB,
    }
    return dataclasses.replace(hardware, vendor=vendor, **sizes)  # type: ignore[arg-type]
