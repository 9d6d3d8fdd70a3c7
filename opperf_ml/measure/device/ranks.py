"""A worker's side of a team: joining the process group, and keeping in step with the other ranks."""

import ipaddress
import os
import socket
import sys
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from opperf_ml.measure.device.backends import Backend
from opperf_ml.measure.device.protocol import Message

_LIBRARIES = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}
_PATIENCE = timedelta(minutes=30)  # The sampler's own limit on a request comes first.


class Rank:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._listener: socket.socket | None = None
        self._groups: dict[tuple[tuple[int, ...], str], Any] = {}

    def listen(self, address: str) -> int:
        """On the first rank. Left to itself, torch would listen on every interface."""
        self._listener = socket.create_server(
            (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        )
        return int(self._listener.getsockname()[1])

    def join(self, place: Message, rank: int, ranks: int) -> None:
        """Ranks of one host meet in a `file`, and those of a cluster at an `address` and `port`."""
        if sys.platform == "linux" and (
            "file" in place or ipaddress.ip_address(place["address"]).is_loopback
        ):
            for library in ("GLOO", "NCCL"):
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        store: distributed.Store
        if "file" in place:
            store = distributed.FileStore(place["file"], ranks)
        else:
            descriptor = self._listener.detach() if self._listener else None
            store = distributed.TCPStore(
                place["address"],
                place["port"],
                ranks,
                rank == 0,
                _PATIENCE,
                master_listen_fd=descriptor,
                use_libuv=False,
            )
        library = _LIBRARIES[self._backend.info.kind]
        distributed.init_process_group(
            library, store=store, rank=rank, world_size=ranks, timeout=_PATIENCE
        )

    def group(self, members: tuple[int, ...], use: str = "") -> Any:
        """Every rank must ask, member or not. The others get None."""
        if (members, use) not in self._groups:
            self._groups[members, use] = distributed.new_group(list(members))
        return self._groups[members, use] if distributed.get_rank() in members else None

    def communicator(self, members: tuple[int, ...]) -> tuple[str, int]:
        """For MC2, which may share its communicator with no other op: HCCL's name for it, and our rank in it."""
        if (group := self.group(members, "mc2")) is None:
            return "", 0
        rank = distributed.get_rank(group)
        return group._get_backend(torch.device("npu")).get_hccl_comm_name(rank), rank

    def slowest(self, group: Any, time_us: float) -> float:
        """A collective lasts until its last rank is done. This is also the barrier before the next sample."""
        times = torch.tensor([time_us], dtype=torch.float32, device=self._backend.bench.device)
        distributed.all_reduce(times, distributed.ReduceOp.MAX, group=group)
        return float(times.item())
