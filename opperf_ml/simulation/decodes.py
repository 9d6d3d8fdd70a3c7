"""Requests that decode together, kept so that a step costs the same however many they are."""

import heapq
from collections.abc import Iterator

from opperf_ml.simulation.request import Request


class Decodes:
    """Some decoding requests, which all gain `accept_length` tokens in every step.

    Only the count of steps moves. A request's own fields are brought up to date when it leaves.
    """

    __slots__ = ("_context_at_step_0", "_endings", "_steps", "_tokens_at_step_0", "accept_length")

    def __init__(self, accept_length: float) -> None:
        self.accept_length = accept_length
        self._steps = 0
        self._context_at_step_0: dict[Request, float] = {}
        self._tokens_at_step_0 = 0.0
        self._endings: list[tuple[int, int, Request]] = []  # A heap, by each request's last step.

    def __len__(self) -> int:
        return len(self._endings)

    def __iter__(self) -> Iterator[Request]:
        """In the order of `contexts`."""
        return iter(self._context_at_step_0)

    def __contains__(self, request: Request) -> bool:
        return request in self._context_at_step_0

    @property
    def cached_tokens(self) -> float:
        """The sum of their contexts."""
        return self._tokens_at_step_0 + len(self._endings) * self._steps * self.accept_length

    @property
    def steps_until_one_ends(self) -> int:
        last_step, _, _ = self._endings[0]
        return last_step - self._steps

    def contexts(self, after_steps: float = 0) -> list[int]:
        """Each request's cached tokens, now or some steps later."""
        gained = (self._steps + after_steps) * self.accept_length + 1e-6  # Sums fall just short.
        return [int(context + gained) for context in self._context_at_step_0.values()]

    def add(self, request: Request) -> None:
        context = request.cached_tokens - self._steps * self.accept_length
        self._context_at_step_0[request] = context
        self._tokens_at_step_0 += context
        heapq.heappush(self._endings, (self._steps + request.decode_steps, request.number, request))

    def remove(self, request: Request) -> None:
        ending = next(ending for ending in self._endings if request in ending)
        self._endings.remove(ending)
        heapq.heapify(self._endings)
        last_step, _, _ = ending
        self._let_go(request, last_step)

    def take_all(self) -> Iterator[Request]:
        while self._endings:
            last_step, _, request = self._endings.pop()
            self._let_go(request, last_step)
            yield request

    def advance(self, steps: int) -> list[Request]:
        """Take some steps, and give up the requests that have then had their last."""
        self._steps += steps
        finished = []
        while self._endings and self.steps_until_one_ends <= 0:
            last_step, _, request = heapq.heappop(self._endings)
            self._let_go(request, last_step)
            finished.append(request)
        return finished

    def _let_go(self, request: Request, last_step: int) -> None:
        context = self._context_at_step_0.pop(request)
        self._tokens_at_step_0 -= context
        request.cached_tokens = context + self._steps * self.accept_length
        request.decode_steps = last_step - self._steps
