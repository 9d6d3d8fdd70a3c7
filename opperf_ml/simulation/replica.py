"""A replica: one copy of a model, which runs its scheduler's batches one after another."""

from collections.abc import Callable, Iterable
from functools import partial

from opperf_ml.simulation.batch import Request, Stretch
from opperf_ml.simulation.events import EventLoop
from opperf_ml.simulation.pricing import StepPricer
from opperf_ml.simulation.schedulers.base import Scheduler

StretchListener = Callable[[Stretch], None]
RequestListener = Callable[[Request], None]


class Replica:
    """A scheduler and the pricing of its steps, on an event loop.

    Attributes:
        stretch_listeners: Each is called with every stretch of steps, as the stretch begins.
        finish_listeners: Each is called with every request, as it gets its last token.
    """

    def __init__(self, loop: EventLoop, scheduler: Scheduler, pricer: StepPricer) -> None:
        self.stretch_listeners: list[StretchListener] = []
        self.finish_listeners: list[RequestListener] = []
        self._loop = loop
        self._scheduler = scheduler
        self._pricer = pricer
        self._is_idle = True

    def receive(self, request: Request) -> None:
        self._scheduler.add(request)
        if self._is_idle:
            self._is_idle = False
            self._loop.decide_now(self._begin_stretch)

    def _begin_stretch(self) -> None:
        loop = self._loop
        batch = self._scheduler.next_batch(loop.now_us)
        if batch is None:
            self._is_idle = True
            return
        if batch.already_finished:
            self._announce(batch.already_finished)
        if not batch.has_work:
            loop.decide_now(self._begin_stretch)
            return
        # Equal steps are skipped over only as far as the next event, which may change the batch.
        stretch = self._pricer.price(batch, horizon_us=loop.next_event_us - loop.now_us)
        for listener in self.stretch_listeners:
            listener(stretch)
        loop.call_at(loop.now_us + stretch.time_us, partial(self._end_stretch, stretch))

    def _end_stretch(self, stretch: Stretch) -> None:
        loop = self._loop
        self._announce(self._scheduler.finish(stretch.batch, loop.now_us, stretch.steps))
        if loop.next_event_us > loop.now_us:  # Nothing else happens now, which saves an event.
            self._begin_stretch()
        else:
            loop.decide_now(self._begin_stretch)

    def _announce(self, finished: Iterable[Request]) -> None:
        for request in finished:
            for listener in self.finish_listeners:
                listener(request)
