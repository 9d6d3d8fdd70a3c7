"""Routers, which choose the replica of a pool that gets each request."""

from collections import deque
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Protocol

from opperf_ml.core.constants import assumed
from opperf_ml.simulation.replica import Replica
from opperf_ml.simulation.request import Request

_MOST_EXTRA_REQUESTS = assumed(
    4, "A prefix is worth following to a replica with this many more requests than the least busy."
)
_REMEMBERED_SEGMENTS = 2**18

_outstanding = attrgetter("outstanding")


class Router(Protocol):
    def __init__(self, replicas: Sequence[Replica]) -> None: ...

    def choose(self, request: Request) -> Replica: ...


class RoundRobin:
    """Each replica in turn."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._turns = deque(replicas)

    def choose(self, request: Request) -> Replica:
        self._turns.rotate(-1)
        return self._turns[-1]


class FewestRequests:
    """The replica with the fewest requests. Among equals, the one that has waited longest."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._turns = deque(replicas)

    def choose(self, request: Request) -> Replica:
        replica = min(self._turns, key=_outstanding)
        self._turns.remove(replica)
        self._turns.append(replica)
        return replica


class LongestPrefix:
    """The replica that was last sent the most of the prompt's prefix, unless it is much busier."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._fewest_requests = FewestRequests(replicas)
        self._last_sent_to: dict[Hashable, Replica] = {}

    def choose(self, request: Request) -> Replica:
        keys = [key for key, _ in request.prefix]
        replica = self._fewest_requests.choose(request)
        holders = [self._last_sent_to[key] for key in keys if key in self._last_sent_to]
        if holders and holders[-1].outstanding <= replica.outstanding + _MOST_EXTRA_REQUESTS:
            replica = holders[-1]
        if len(self._last_sent_to) > _REMEMBERED_SEGMENTS:
            self._last_sent_to.clear()
        self._last_sent_to.update(dict.fromkeys(keys, replica))
        return replica


ROUTERS: dict[str, type[Router]] = {
    "fewest_requests": FewestRequests,
    "round_robin": RoundRobin,
    "prefix": LongestPrefix,
}
DEFAULT_ROUTER = "fewest_requests"
