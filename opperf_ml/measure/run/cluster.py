"""Workers on a Ray cluster. An actor holds each device through Ray's resources, and runs the usual worker on it."""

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

log = logging.getLogger(__name__)

_RESOURCES = {"npu": "NPU", "cuda": "GPU", "cpu": "CPU"}
_SCHEDULING_LIMIT_S = 60


def _assigned_device(kind: str) -> str:
    """Ray may be told to hide no device from an actor, as vLLM-Ascend's guide does, so the first may be another's."""
    import ray

    if kind == "cpu":
        return kind
    (assigned,) = ray.get_runtime_context().get_accelerator_ids()[_RESOURCES[kind]]
    return torch_device(kind, assigned, os.environ)


class Holder:
    """The actor. A fault ends the worker, not the actor, so the device stays held."""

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
    info: DeviceInfo

    def __init__(self, actor: Any, label: str, node: str, address: str) -> None:
        self.label, self.node, self.address, self._actor = label, node, address, actor

    def open(self) -> None:
        version = self._wait(self._actor.version.remote(), _SCHEDULING_LIMIT_S)
        if version != __version__:
            raise WorkerLost(f"{self.label} has opperf-ml {version}, and this host {__version__}")
        self.info = self._wait(self._actor.open.remote(), START_LIMIT_S + 60)

    def request(self, message: Message, timeout_s: float) -> Message:
        reply: Message = self._wait(
            self._actor.request.remote(message, timeout_s), timeout_s + START_LIMIT_S + 60
        )
        return reply

    def restart(self) -> None:
        with suppress(WorkerLost):
            self._wait(self._actor.restart.remote(), 60)

    def close(self) -> None:
        import ray

        if ray.is_initialized():  # Or the call would start a cluster.
            ray.kill(self._actor)

    def _wait(self, promise: Any, timeout_s: float) -> Any:
        import ray

        try:
            return ray.get(promise, timeout=timeout_s)
        except ray.exceptions.GetTimeoutError as error:
            raise WorkerLost(
                f"{self.label} gave no answer in {timeout_s:g} s; another job may hold it"
            ) from error
        except ray.exceptions.RayError as error:
            cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
            raise WorkerLost(f"{self.label}: {' '.join(str(cause).split()):.400}") from error


@contextmanager
def cluster_workers(address: str, kind: str | None) -> Iterator[list[RemoteWorker]]:
    """A worker for each device of `kind`, by default the best kind there. A host's CPUs are one device."""
    if address == "local":  # Ray would start a cluster that listens on every interface.
        raise DeviceError(
            "`ray=` takes the address of a running cluster, or auto. On one host, use `devices=`"
        )
    extras.require("cluster", "`ray=`")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise DeviceError(
            f"cannot join Ray at {address} (`ray start --head` starts it): {error}"
        ) from error
    with ExitStack() as stack:
        stack.enter_context(
            redirect_stdout(sys.stderr)
        )  # Ray prints its warnings among our results.
        stack.callback(ray.shutdown)
        totals = ray.cluster_resources()
        kind = kind or next(
            (each for each, resource in _RESOURCES.items() if totals.get(resource)), "npu"
        )
        workers: list[RemoteWorker] = []
        for node in ray.nodes():
            count = int(node["Resources"].get(_RESOURCES[kind], 0)) if node["Alive"] else 0
            ip = node["NodeManagerAddress"]
            needs: dict[str, Any] = {
                "npu": {"resources": {"NPU": 1}, "num_cpus": 0},
                "cuda": {"num_gpus": 1, "num_cpus": 0},
                "cpu": {"num_cpus": count},
            }
            place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            for _ in range(min(count, 1) if kind == "cpu" else count):
                # A second thread lets `restart` through while a request waits on a failed rank.
                actor = ray.remote(Holder).options(
                    scheduling_strategy=place, max_concurrency=2, **needs[kind]
                )
                workers.append(
                    RemoteWorker(
                        actor.remote(kind), f"{kind} {len(workers)} at {ip}", node["NodeID"], ip
                    )
                )
        if not workers:
            raise DeviceError(f"the Ray cluster at {address} has no {_RESOURCES[kind]} resources")
        yield workers
