"""A worker's side of a team: joining the process group, and keeping in step with the other ranks.

A team is the workers that measure a collective together.
"""

import ipaddress
import os
import socket
import sys
from datetime import timedelta

import torch
from torch import distributed
from torch.distributed import ProcessGroup

from opperf_ml.measure.device.protocol import Message
from opperf_ml.measure.device.torch_devices import TorchDevice
from opperf_ml.measure.workloads.bench import Communicator

_LIBRARIES = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}
_TIMEOUT = timedelta(minutes=30)  # The sampler's own limit on a request comes first.


class Rank:
    """This worker as one rank of a team."""

    def __init__(self, device: TorchDevice) -> None:
        self._device = device
        self._listener: socket.socket | None = None
        self._groups: dict[tuple[tuple[int, ...], str], ProcessGroup] = {}

    def listen(self, address: str) -> int:
        """Open a free port at `address` for the other ranks to meet the first at, and return it.

        Left to itself, torch would listen on every interface.
        """
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        _, port, *_ = self._listener.getsockname()
        return int(port)

    def join(self, place: Message, rank: int, ranks: int) -> None:
        """Join the process group.

        The `place` where ranks meet is a `file` on one host, and an `address` and `port` on a
        cluster.
        """
        if sys.platform == "linux" and _is_on_this_host(place):
            for library in ("GLOO", "NCCL"):
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        distributed.init_process_group(
            _LIBRARIES[self._device.info.kind],
            store=self._store(place, rank, ranks),
            rank=rank,
            world_size=ranks,
            timeout=_TIMEOUT,
        )

    def group(self, members: tuple[int, ...], purpose: str = "") -> ProcessGroup | None:
        """The group of these ranks, or None if this is not one of them. Every rank must ask."""
        if (members, purpose) not in self._groups:
            self._groups[members, purpose] = distributed.new_group(list(members))
        return self._groups[members, purpose] if distributed.get_rank() in members else None

    def communicator(self, members: tuple[int, ...]) -> Communicator | None:
        """Like `group`, but for MC2, which may share its communicator with no other op."""
        group = self.group(members, purpose="mc2")
        if group is None:
            return None
        rank = distributed.get_rank(group)
        hccl = group._get_backend(torch.device("npu"))
        return Communicator(hccl.get_hccl_comm_name(rank), rank)  # type: ignore[attr-defined]

    def slowest_us(self, group: ProcessGroup, time_us: float) -> float:
        """The greatest of the ranks' times, since a collective lasts until its last rank is done.

        Exchanging the times is also the barrier before the next sample.
        """
        times = torch.tensor([time_us], dtype=torch.float32, device=self._device.bench.device)
        distributed.all_reduce(times, distributed.ReduceOp.MAX, group=group)
        return float(times.item())

    def _store(self, place: Message, rank: int, ranks: int) -> distributed.Store:
        if "file" in place:
            return distributed.FileStore(place["file"], ranks)
        is_master = rank == 0
        return distributed.TCPStore(
            place["address"],
            place["port"],
            ranks,
            is_master,
            _TIMEOUT,
            master_listen_fd=self._listener.detach() if self._listener else None,
            use_libuv=False,
        )


def _is_on_this_host(place: Message) -> bool:
    return "file" in place or ipaddress.ip_address(place["address"]).is_loopback
