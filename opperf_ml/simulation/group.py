"""A group: the replicas that share experts, and so take every step together.

A dense model's group is one replica. Under pipeline parallelism a step passes through the stages
in turn, and the group has as many steps in flight as it has stages.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from opperf_ml.simulation.events import EventLoop
from opperf_ml.simulation.pricing import Batches, Stretch, StretchPricer
from opperf_ml.simulation.replica import Replica, RequestListener
from opperf_ml.simulation.request import Request

StretchListener = Callable[[Stretch, Sequence[Replica]], None]


class Group:
    """Runs its replicas' batches on an event loop.

    Equal steps are skipped over as one stretch, which a request that arrives cuts short.

    Attributes:
        stretch_listeners: Each hears of every stretch as it ends, before its requests move on.
        finish_listeners: Each hears of every request as it leaves.
    """

    def __init__(
        self,
        loop: EventLoop,
        replicas: Sequence[Replica],
        pricer: StretchPricer,
        stages: int = 1,
        chooses_ahead: bool = False,
    ) -> None:
        """With `chooses_ahead`, each batch is chosen as the step before it begins."""
        self.stretch_listeners: list[StretchListener] = []
        self.finish_listeners: list[RequestListener] = []
        self._loop = loop
        self._replicas = replicas
        self._pricer = pricer
        self._stage_free_us = [0.0] * stages
        self._steps_chosen_ahead = 1 if chooses_ahead and stages == 1 else 0
        self._in_flight: list[Stretch] = []
        self._is_deciding = False

    def receive(self, replica: Replica, request: Request) -> None:
        now_us = self._loop.now_us
        replica.receive(request, now_us)
        for stretch in self._in_flight:
            self._cut(stretch, stretch.steps_begun_before(now_us) + self._steps_chosen_ahead)
        self._decide_soon(chosen_us=now_us)

    def steps_ended(self) -> int:
        """Count the steps of the stretch in flight that have ended. No scheduler knows of them."""
        if not self._in_flight:
            return 0
        return self._in_flight[0].steps_begun_before(self._loop.now_us) - 1

    def _decide_soon(self, chosen_us: float) -> None:
        """Decide once all else that happens at this moment is known."""
        if not self._is_deciding and len(self._in_flight) < len(self._stage_free_us):
            self._is_deciding = True
            self._loop.decide_now(partial(self._begin_stretches, chosen_us))

    def _begin_stretches(self, chosen_us: float) -> None:
        self._is_deciding = False
        now_us = self._loop.now_us
        while len(self._in_flight) < len(self._stage_free_us):
            batches = self._next_batches(chosen_us)
            if not any(batches) and chosen_us < now_us:  # An idle engine keeps nobody waiting.
                batches = self._next_batches(now_us)
            if not any(batches):
                return
            may_repeat = not self._in_flight and not self._has_unseen_requests()
            stretch = self._pricer.stretch(batches, now_us, math.inf if may_repeat else 1)
            self._in_flight.append(stretch)
            self._schedule_end(stretch)

    def _next_batches(self, chosen_us: float) -> Batches:
        now_us = self._loop.now_us
        return [replica.next_batch(now_us, chosen_us) for replica in self._replicas]

    def _has_unseen_requests(self) -> bool:
        return any(replica.has_unseen_requests for replica in self._replicas)

    def _cut(self, stretch: Stretch, steps: int) -> None:
        if steps < stretch.steps:
            stretch.steps = steps
            # A stretch of several steps has the pipeline to itself.
            self._stage_free_us = [0.0] * len(self._stage_free_us)
            self._schedule_end(stretch)

    def _schedule_end(self, stretch: Stretch) -> None:
        if len(self._stage_free_us) == 1:
            end_us = stretch.start_us + stretch.time_us
        else:
            end_us = self._through_the_stages(stretch)
        end_us = max(end_us, self._loop.now_us)  # After a cut, rounding may put it just before.
        self._loop.call_at(end_us, partial(self._end_stretch, stretch, stretch.steps))

    def _through_the_stages(self, stretch: Stretch) -> float:
        """Book each stage for the stretch's last step, and return when that leaves the last."""
        earlier_steps_us = stretch.time_of(stretch.steps - 1)
        step_us = stretch.time_us - earlier_steps_us
        time_us = stretch.start_us + earlier_steps_us
        for stage, share in enumerate(self._pricer.stage_shares(stretch)):
            time_us = max(time_us, self._stage_free_us[stage]) + share * step_us
            self._stage_free_us[stage] = time_us
        return time_us

    def _end_stretch(self, stretch: Stretch, steps: int) -> None:
        if steps != stretch.steps:  # It was cut short, and has ended already.
            return
        now_us = self._loop.now_us
        self._in_flight.remove(stretch)
        for listener in self.stretch_listeners:
            listener(stretch, self._replicas)
        last_step_began_us = stretch.start_us + stretch.time_of(steps - 1)
        self._decide_soon(last_step_began_us if self._steps_chosen_ahead else now_us)
        for replica, batch in zip(self._replicas, stretch.batches, strict=True):
            if batch:
                self._announce(replica.finish(batch, now_us, steps))

    def _announce(self, finished: list[Request]) -> None:
        for request in finished:
            for listener in self.finish_listeners:
                listener(request)
