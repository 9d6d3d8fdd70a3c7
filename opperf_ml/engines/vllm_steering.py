"""How we steer vLLM's own `schedule`: a plan for one step, and the base of what makes plans."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import FCFSRequestQueue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

# For so many steps a plan may serve no prompt, as when an image cannot be split.
MOST_FRUITLESS_STEPS = 50


class StepPlan(NamedTuple):
    """Limits on one call of vLLM's `schedule`. vLLM still allocates, preempts and encodes."""

    tokens: int  # The step's budget.
    chunks: dict[Request, int] | None = None  # The most tokens for each of these requests.
    newcomer_tokens: int = 0  # With `chunks`, the most for any other request that is to start.
    offered: Sequence[Request] | None = None  # Those of the waiting queue that may start, in order.


class Steering:
    """Plans steps, and is told what becomes of requests. This base leaves everything to vLLM."""

    def plan(self, now_us: float) -> StepPlan | None:
        """Return the limits on the next step, if any."""
        return None

    def scheduled(self, output: SchedulerOutput) -> None:
        """Note what vLLM made of the plan."""

    def queued(self, request: Request, now_us: float) -> None:
        """Note that a request has arrived, or has been preempted."""

    def updated(self, now_us: float) -> None:
        """Note that a step's tokens have been handed to their requests."""

    def finished(self, request: Request, now_us: float) -> None:
        """Note that a request has ended, or has been aborted."""


@contextmanager
def offering(scheduler: Scheduler, offered: Sequence[Request] | None) -> Iterator[None]:
    """Show the scheduler only these of its waiting requests.

    The real queue is left whole meanwhile, so that no fault can lose a request. Afterwards it gives
    up those that were taken, and gains those that were preempted.
    """
    if offered is None:
        yield
        return
    real_queue = scheduler.waiting
    shown_queue = FCFSRequestQueue(offered)
    scheduler.waiting = shown_queue
    try:
        yield
    finally:
        scheduler.waiting = real_queue
        were_waiting = set(offered)
        for request in were_waiting.difference(shown_queue):
            real_queue.remove_request(request)
        for request in reversed(shown_queue):
            if request not in were_waiting:
                real_queue.prepend_request(request)
