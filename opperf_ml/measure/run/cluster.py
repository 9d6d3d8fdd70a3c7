"""Workers on a Ray cluster.

A Ray actor holds each device through Ray's resources, and runs the usual worker process on it.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import Any

from opperf_ml.core import extras
from opperf_ml.core.errors import DeviceError
from opperf_ml.measure.device.protocol import DeviceInfo, Message
from opperf_ml.measure.device.visibility import torch_device
from opperf_ml.measure.run.worker import START_LIMIT_S, Worker, WorkerLost
from opperf_ml.version import __version__

_RESOURCES = {"npu": "NPU", "cuda": "GPU", "cpu": "CPU"}  # Ray's names, the best kind first.
_SCHEDULING_LIMIT_S = 60
_ROUND_TRIP_LIMIT_S = 60  # What a remote call may take beyond the worker's own limit.


class DeviceActor:
    """The Ray actor. A fault ends its worker and not the actor, so the device stays held."""

    def __init__(self, kind: str) -> None:
        self._worker = Worker(_assigned_device(kind))

    def version(self) -> str:
        return __version__

    def open(self) -> DeviceInfo:
        self._worker.open()
        return self._worker.info

    def request(self, message: Message, timeout_s: float) -> Message:
        return self._worker.request(message, timeout_s)

    def restart(self) -> None:
        self._worker.restart()


class RemoteWorker:
    """A `Measurer` that passes each call on to a `DeviceActor`."""

    info: DeviceInfo

    def __init__(self, actor: Any, label: str, node: str, address: str) -> None:
        self.label = label
        self.node = node
        self.address = address
        self._actor = actor

    def open(self) -> None:
        version = self._wait(self._actor.version.remote(), _SCHEDULING_LIMIT_S)
        if version != __version__:
            raise WorkerLost(f"{self.label} has opperf-ml {version}, and this host {__version__}")
        self.info = self._wait(self._actor.open.remote(), START_LIMIT_S + _ROUND_TRIP_LIMIT_S)

    def request(self, message: Message, timeout_s: float) -> Message:
        limit_s = timeout_s + START_LIMIT_S + _ROUND_TRIP_LIMIT_S  # The worker may have to start.
        reply: Message = self._wait(self._actor.request.remote(message, timeout_s), limit_s)
        return reply

    def restart(self) -> None:
        with suppress(WorkerLost):
            self._wait(self._actor.restart.remote(), _ROUND_TRIP_LIMIT_S)

    def close(self) -> None:
        import ray

        if ray.is_initialized():  # Or the call would start a cluster.
            ray.kill(self._actor)

    def _wait(self, promise: Any, timeout_s: float) -> Any:
        """Return the result of a remote call. Any error of Ray's means that the worker is lost."""
        import ray

        try:
            return ray.get(promise, timeout=timeout_s)
        except ray.exceptions.GetTimeoutError as error:
            raise WorkerLost(
                f"{self.label} gave no answer in {timeout_s:g} s; another job may hold it"
            ) from error
        except ray.exceptions.RayError as error:
            cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
            one_line = " ".join(str(cause).split())
            raise WorkerLost(f"{self.label}: {one_line:.400}") from error


@contextmanager
def cluster_workers(address: str, kind: str | None) -> Iterator[list[RemoteWorker]]:
    """Join a cluster, and make a worker for each of its devices of `kind`.

    By default the kind is the best that the cluster has. A host's CPUs count as one device.
    """
    _connect(address)
    import ray

    with ExitStack() as stack:
        # Ray would print its warnings among our results.
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.callback(ray.shutdown)
        kind = kind or _best_kind(ray.cluster_resources())
        workers: list[RemoteWorker] = []
        for node in ray.nodes():
            ip = node["NodeManagerAddress"]
            for actor in _start_actors(node, kind):
                label = f"{kind} {len(workers)} at {ip}"
                workers.append(RemoteWorker(actor, label, node=node["NodeID"], address=ip))
        if not workers:
            raise DeviceError(f"the Ray cluster at {address} has no {_RESOURCES[kind]} resources")
        yield workers


def _connect(address: str) -> None:
    if address == "local":  # Ray would start a cluster that listens on every interface.
        raise DeviceError(
            "`ray=` takes the address of a running cluster, or auto. On one host, use `devices=`"
        )
    extras.require("cluster", "`ray=`")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise DeviceError(
            f"cannot join Ray at {address} (`ray start --head` starts it): {error}"
        ) from error


def _best_kind(cluster_resources: dict[str, float]) -> str:
    for kind, resource in _RESOURCES.items():
        if cluster_resources.get(resource):
            return kind
    return "npu"


def _start_actors(node: dict[str, Any], kind: str) -> list[Any]:
    """Start a `DeviceActor` for each device of `kind` on one node of the cluster."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if not node["Alive"]:
        return []
    units = int(node["Resources"].get(_RESOURCES[kind], 0))
    claims: dict[str, dict[str, Any]] = {
        "npu": {"resources": {"NPU": 1}, "num_cpus": 0},
        "cuda": {"num_gpus": 1, "num_cpus": 0},
        "cpu": {"num_cpus": units},
    }
    actor_class = ray.remote(DeviceActor).options(
        scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        max_concurrency=2,  # Lets `restart` through while a request waits on a failed rank.
        **claims[kind],
    )
    devices = min(units, 1) if kind == "cpu" else units
    return [actor_class.remote(kind) for _ in range(devices)]


def _assigned_device(kind: str) -> str:
    """Torch's name for the device that Ray gave to this actor.

    It need not be the first: Ray may be told to hide no device from an actor, as vLLM-Ascend's
    guide does.
    """
    import ray

    if kind == "cpu":
        return kind
    (assigned,) = ray.get_runtime_context().get_accelerator_ids()[_RESOURCES[kind]]
    return torch_device(kind, assigned, os.environ)
