"""Several workers that time a collective together, each as one of its ranks."""

import os
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from opperf_ml.core.fields import Shape
from opperf_ml.measure.device.protocol import Message
from opperf_ml.measure.run.worker import START_LIMIT_S, Measurer

_USUAL_NODE_COUNTS = (2, 4, 8)


class Team:
    """A `Measurer` made of several workers. A worker's rank is its place in the list.

    If one rank fails the others would wait for it for ever, so all are restarted.
    """

    def __init__(
        self, workers: Sequence[Measurer], nodes: Sequence[str], address: str | None, folder: str
    ) -> None:
        """Form a team, whose workers find each other when they are first needed.

        Args:
            workers: Workers that are open already.
            nodes: The name of each worker's host.
            address: The first worker's address on a cluster, or None on one host.
            folder: Where the workers meet, through a file, if there is no address.
        """
        self.info = workers[0].info
        self.label = f"{len(workers)} x {self.info.kind}"
        self._workers = workers
        self._address = address
        self._folder = folder
        self._has_joined = False
        ranks_by_node: dict[str, list[int]] = {}
        for rank, node in enumerate(nodes):
            ranks_by_node.setdefault(node, []).append(rank)
        self._node_ranks = list(ranks_by_node.values())

    def members(self, shape: Shape) -> list[int]:
        """The ranks that run a shape, as many from each of its nodes. Empty if it does not fit."""
        per_node, left_over = divmod(shape["ranks"], shape["nodes"])
        large_enough = [ranks for ranks in self._node_ranks if len(ranks) >= per_node]
        if shape["ranks"] < 2 or left_over or len(large_enough) < shape["nodes"]:
            return []
        members: list[int] = []
        for ranks in large_enough[: shape["nodes"]]:
            members += ranks[:per_node]
        return sorted(members)

    def layouts(self) -> list[Shape]:
        """The groups that span several full hosts, which the theory grid leaves out."""
        per_node = min(map(len, self._node_ranks))
        all_nodes = len(self._node_ranks)
        return [
            {"ranks": per_node * nodes, "nodes": nodes}
            for nodes in sorted({*_USUAL_NODE_COUNTS, all_nodes})
            if 2 <= nodes <= all_nodes
        ]

    def open(self) -> None:
        """Do nothing, since the workers are open already."""

    def request(self, message: Message, timeout_s: float) -> Message:
        if "jobs" in message:
            return self._run_jobs(message, timeout_s)
        reply = self._workers[0].request(message, timeout_s)
        if "objections" in reply:
            misfit = f"ranks and nodes must fit the {len(self._workers)} devices at hand"
            reply["objections"] = [
                objection if self.members(shape) else misfit
                for shape, objection in zip(message["shapes"], reply["objections"], strict=True)
            ]
        return reply

    def restart(self) -> None:
        self._has_joined = False
        for worker in self._workers:
            worker.restart()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _run_jobs(self, message: Message, timeout_s: float) -> Message:
        if not self._has_joined:
            reply = self._join()
            if "failure" in reply:
                return reply
        jobs = [{**job, "members": self.members(job["shape"])} for job in message["jobs"]]
        messages = [{**message, "jobs": jobs}] * len(self._workers)
        return self._ask_all(messages, timeout_s, replying_rank=jobs[0]["members"][0])

    def _join(self) -> Message:
        """Have the workers form one process group."""
        if self._address is None:
            meeting_place = {"file": os.path.join(self._folder, uuid.uuid4().hex)}
        else:
            listen = {"do": "listen", "address": self._address}
            reply = self._workers[0].request(listen, START_LIMIT_S)
            if "failure" in reply:
                return reply
            meeting_place = {"address": self._address, **reply}
        self._has_joined = True
        ranks = len(self._workers)
        messages = [
            {"do": "join", "place": meeting_place, "rank": rank, "ranks": ranks}
            for rank in range(ranks)
        ]
        return self._ask_all(messages, START_LIMIT_S, replying_rank=0)

    def _ask_all(
        self, messages: Sequence[Message], timeout_s: float, replying_rank: int
    ) -> Message:
        """Send each rank its message. Return the first failure, or else one rank's reply."""
        with ThreadPoolExecutor(len(self._workers)) as threads:
            replies = [
                threads.submit(worker.request, message, timeout_s)
                for worker, message in zip(self._workers, messages, strict=True)
            ]
            try:
                for reply in as_completed(replies):
                    if "failure" in reply.result():
                        self.restart()
                        return reply.result()
            except BaseException:
                self.close()
                raise
        return replies[replying_rank].result()
