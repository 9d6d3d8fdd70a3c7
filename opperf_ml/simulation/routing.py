"""Routers, which choose the replica of a pool that gets each request."""

from collections import deque
from collections.abc import Hashable
from operator import attrgetter
from typing import Protocol

from opperf_ml.core.constants import assumed
from opperf_ml.simulation.forecasts.replay import USUAL_ANSWER_TOKENS, Forecaster, Prompt
from opperf_ml.simulation.harm import SentRequests
from opperf_ml.simulation.replica import Replica, RequestListener
from opperf_ml.simulation.request import Request

_MOST_EXTRA_REQUESTS = assumed(
    4, "A prefix is worth following to a replica with this many more requests than the least busy."
)
_REMEMBERED_SEGMENTS = 2**18
# A forecast takes time for each prompt in the queue, and an overload's queue has no end.
_LONGEST_FORECAST_QUEUE = 64

_outstanding = attrgetter("outstanding")


class RoutedPool(Protocol):
    """What a router can see of its pool."""

    replicas: list[Replica]
    forecaster: Forecaster
    slowdown: float  # Steps take this many times what the forecaster says.

    @property
    def now_us(self) -> float: ...

    def contexts(self, replica: Replica) -> dict[Request, int]:
        """The cached tokens of each request that decodes, as its streamed tokens show them."""

    def listen_to_requests(self, listener: RequestListener) -> None:
        """Hear of each request as it leaves."""


class Router(Protocol):
    def __init__(self, pool: RoutedPool) -> None: ...

    def choose(self, request: Request) -> Replica: ...


class RoundRobin:
    """Each replica in turn."""

    def __init__(self, pool: RoutedPool) -> None:
        self._turns = deque(pool.replicas)

    def choose(self, request: Request) -> Replica:
        self._turns.rotate(-1)
        return self._turns[-1]


class FewestRequests:
    """The replica with the fewest requests. Among equals, the one that has waited longest."""

    def __init__(self, pool: RoutedPool) -> None:
        self._turns = deque(pool.replicas)

    def choose(self, request: Request) -> Replica:
        replica = min(self._turns, key=_outstanding)
        self._turns.remove(replica)
        self._turns.append(replica)
        return replica


class LongestPrefix:
    """The replica that was last sent the most of the prompt's prefix, unless it is much busier."""

    def __init__(self, pool: RoutedPool) -> None:
        self._fewest_requests = FewestRequests(pool)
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


class LeastHarm:
    """The replica on which the request is forecast to do and to suffer the least harm."""

    def __init__(self, pool: RoutedPool) -> None:
        self._pool = pool
        self._fewest_requests = FewestRequests(pool)
        self._sent = [SentRequests(pool.forecaster, pool.slowdown) for _ in pool.replicas]
        self._answers = 1  # The usual length counts as the first.
        self._answer_tokens: float = USUAL_ANSWER_TOKENS  # Their mean.
        pool.listen_to_requests(self._note_end)

    def choose(self, request: Request) -> Replica:
        now_us = self._pool.now_us
        answer_tokens = self._answer_tokens
        harms = {}
        for replica, sent in zip(self._pool.replicas, self._sent, strict=True):
            contexts = self._pool.contexts(replica)
            if replica.outstanding - len(contexts) <= _LONGEST_FORECAST_QUEUE:
                prompt = _prompt_on(replica, request)
                harms[replica] = sent.harm_of(request, prompt, contexts, now_us, answer_tokens)
        best = min(harms, key=harms.__getitem__) if harms else self._fewest_requests.choose(request)
        self._sent[best.number].add(request, _prompt_on(best, request), now_us)
        return best

    def _note_end(self, request: Request) -> None:
        tokens = self._sent[request.replica].remove(request, self._pool.now_us)
        self._answers += 1
        self._answer_tokens += (tokens - self._answer_tokens) / self._answers


def _prompt_on(replica: Replica, request: Request) -> Prompt:
    hit_tokens = replica.scheduler.hit_tokens(request)
    return request.prompt_tokens - hit_tokens, hit_tokens


HARM_ROUTER = "harm"
ROUTERS: dict[str, type[Router]] = {
    "fewest_requests": FewestRequests,
    "round_robin": RoundRobin,
    "prefix": LongestPrefix,
    HARM_ROUTER: LeastHarm,
}
DEFAULT_ROUTER = "fewest_requests"
