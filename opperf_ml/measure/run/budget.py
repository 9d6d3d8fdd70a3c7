"""Drawing shapes from the sampler until the budget is spent or a target error is met.

The budget is the count of training shapes with a usable time, those of earlier runs included.
"""

from collections import deque

from opperf_ml.ops import Shape
from opperf_ml.sampler import Sampler


class BudgetedSampler:
    """A sampler that also counts the shapes in flight, so that several devices never overrun.

    Attributes:
        budget: The most shapes to measure in all.
        expected: The likely total, which is lower where time or the target ends the run first.
        measured: How many shapes have a usable time so far.
        is_exhausted: Whether the last `take` found nothing more to measure.
    """

    def __init__(
        self, sampler: Sampler, budget: int, target_error: float | None, expected: int | None = None
    ) -> None:
        self.budget = budget
        self.expected = expected or budget
        self.measured = 0
        self.is_exhausted = False
        self._sampler = sampler
        self._target_error = target_error
        self._chosen: deque[Shape] = deque()  # By the sampler, but not yet taken.
        self._in_flight = 0

    @property
    def error_pct(self) -> float | None:
        """The error on the latest shapes, as predicted from the earlier ones. None at first."""
        return self._sampler.fresh_error_pct()

    @property
    def is_on_target(self) -> bool:
        if self._target_error is None:
            return False
        error_pct = self.error_pct
        return error_pct is not None and error_pct <= self._target_error

    def take(self, most: int) -> list[Shape]:
        """Hand out up to `most` shapes. The result of each must come back through `tell`."""
        wanted = self.budget - self.measured - self._in_flight
        shapes = []
        if wanted > 0 and not self.is_on_target:
            if not self._chosen:
                self._chosen.extend(self._sampler.ask(min(wanted, self.expected)))
            count = min(most, wanted, len(self._chosen))
            shapes = [self._chosen.popleft() for _ in range(count)]
        self._in_flight += len(shapes)
        self.is_exhausted = not shapes
        return shapes

    def tell(self, shape: Shape, latency_us: float | None) -> None:
        """Report on a shape that was taken, with None if it gave no usable time."""
        self._in_flight -= 1
        self.tell_stored(shape, latency_us)

    def tell_stored(self, shape: Shape, latency_us: float | None) -> None:
        """Report a result of an earlier run. These go in their stored order, before any `take`."""
        if latency_us is not None:
            self.measured += 1
        self._sampler.tell(shape, latency_us)
