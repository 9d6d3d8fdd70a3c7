"""A replica: one data-parallel rank, with its own scheduler and cache."""

from collections import deque
from collections.abc import Callable

from opperf_ml.simulation.batch import Batch
from opperf_ml.simulation.request import Request
from opperf_ml.simulation.schedulers.base import Scheduler

RequestListener = Callable[[Request], None]


class Replica:
    """Holds each request that arrives until a batch is chosen that could have seen it."""

    def __init__(self, number: int, scheduler: Scheduler) -> None:
        self.number = number
        self.scheduler = scheduler
        self.outstanding = 0  # The requests that were routed here, and have not left.
        self._unseen: deque[tuple[float, Request]] = deque()

    @property
    def has_unseen_requests(self) -> bool:
        return bool(self._unseen)

    def receive(self, request: Request, now_us: float) -> None:
        self._unseen.append((now_us, request))

    def next_batch(self, now_us: float, chosen_us: float) -> Batch | None:
        """The batch that starts now, as it would have been chosen at `chosen_us`."""
        while self._unseen:
            arrival_us, request = self._unseen[0]
            if arrival_us > chosen_us:
                break
            self._unseen.popleft()
            self.scheduler.add(request)
        return self.scheduler.next_batch(now_us)

    def finish(self, batch: Batch, now_us: float, steps: int) -> list[Request]:
        finished = self.scheduler.finish(batch, now_us, steps)
        self.outstanding -= len(finished)
        return finished
