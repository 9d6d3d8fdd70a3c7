"""Several workers acting as one station, for collectives."""

import os
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from opperf_ml.core.fields import Shape
from opperf_ml.measure.device.protocol import Message
from opperf_ml.measure.run.worker import START_LIMIT_S, Station


class Team:
    """If one rank fails the others would wait for it for ever, so all are restarted."""

    def __init__(
        self, workers: Sequence[Station], nodes: Sequence[str], address: str | None, folder: str
    ) -> None:
        """`nodes` names each worker's host, and `address` is the first worker's. Without one, they meet in `folder`."""
        self._folder = folder
        self.label, self.info = f"{len(workers)} x {workers[0].info.kind}", workers[0].info
        self._workers, self._address, self._joined = workers, address, False
        self._ranks_by_node = [
            [r for r, own in enumerate(nodes) if own == node] for node in dict.fromkeys(nodes)
        ]

    def members(self, shape: Shape) -> list[int]:
        """The same number of ranks from each of the shape's nodes; none if the team has too few."""
        each, left_over = divmod(shape["ranks"], shape["nodes"])
        nodes = [ranks for ranks in self._ranks_by_node if len(ranks) >= each][: shape["nodes"]]
        possible = shape["ranks"] > 1 and not left_over and len(nodes) == shape["nodes"]
        return sorted(rank for ranks in nodes for rank in ranks[:each]) if possible else []

    def layouts(self) -> list[Shape]:
        """Groups that span hosts, which the theory grid leaves out: every host in use is full."""
        each = min(map(len, self._ranks_by_node))
        counts = {2, 4, 8, len(self._ranks_by_node)} & set(range(2, len(self._ranks_by_node) + 1))
        return [{"ranks": each * nodes, "nodes": nodes} for nodes in sorted(counts)]

    def open(self) -> None:
        """The workers are open already, and join when first needed."""

    def request(self, message: Message, timeout_s: float) -> Message:
        if "jobs" not in message:
            reply = self._workers[0].request(message, timeout_s)
            if "objections" in reply:
                lacking = f"ranks and nodes must fit the {len(self._workers)} devices at hand"
                pairs = zip(message["shapes"], reply["objections"], strict=True)
                reply["objections"] = [
                    objection if self.members(shape) else lacking for shape, objection in pairs
                ]
            return reply
        if not self._joined and "failure" in (joining := self._join()):
            return joining
        jobs = [{**job, "members": self.members(job["shape"])} for job in message["jobs"]]
        return self._ask_all(
            [{**message, "jobs": jobs}] * len(self._workers), timeout_s, jobs[0]["members"][0]
        )

    def restart(self) -> None:
        self._joined = False
        for worker in self._workers:
            worker.restart()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _join(self) -> Message:
        if self._address is None:
            place = {"file": os.path.join(self._folder, uuid.uuid4().hex)}
        else:
            reply = self._workers[0].request(
                {"do": "listen", "address": self._address}, START_LIMIT_S
            )
            if "failure" in reply:
                return reply
            place = {"address": self._address, **reply}
        self._joined, ranks = True, len(self._workers)
        orders = [
            {"do": "join", "place": place, "rank": rank, "ranks": ranks} for rank in range(ranks)
        ]
        return self._ask_all(orders, START_LIMIT_S, 0)

    def _ask_all(self, messages: Sequence[Message], timeout_s: float, speaker: int) -> Message:
        with ThreadPoolExecutor(len(self._workers)) as threads:
            asked = zip(self._workers, messages, strict=True)
            replies = [
                threads.submit(worker.request, message, timeout_s) for worker, message in asked
            ]
            try:
                for reply in as_completed(replies):
                    if "failure" in reply.result():
                        self.restart()
                        return reply.result()
            except BaseException:
                self.close()
                raise
        return replies[speaker].result()
