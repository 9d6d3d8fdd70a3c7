"""The event loop, which owns the virtual clock."""

import heapq
import itertools
from collections.abc import Callable

Action = Callable[[], None]

# Among events of the same time, decisions come last, so that they see all that happened then.
_HAPPENING = 0
_DECISION = 1


class EventLoop:
    """Runs actions in the order of their times. Ties go in the order in which they were added."""

    def __init__(self) -> None:
        self.now_us = 0.0
        self._events: list[tuple[float, int, int, Action]] = []
        self._sequence = itertools.count()

    def call_at(self, time_us: float, action: Action) -> None:
        heapq.heappush(self._events, (time_us, _HAPPENING, next(self._sequence), action))

    def decide_now(self, action: Action) -> None:
        """Call `action` at the present time, after all else that happens at that time."""
        heapq.heappush(self._events, (self.now_us, _DECISION, next(self._sequence), action))

    def run(self) -> None:
        """Advance from event to event until none is left."""
        while self._events:
            self.now_us, _, _, action = heapq.heappop(self._events)
            action()
