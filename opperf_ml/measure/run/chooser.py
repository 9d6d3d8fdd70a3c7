"""Drawing shapes from the sampler until a budget or a target error is met."""

from collections import deque
from collections.abc import Iterable, Sequence

from opperf_ml.ops import Shape
from opperf_ml.sampler import Sampler


class Chooser:
    """Counts shapes that are out being measured, so that several devices never overrun the budget."""

    def __init__(
        self,
        sampler: Sampler,
        budget: int,
        target_error: float | None,
        known: Iterable[tuple[Shape, float | None]],
        expected: int | None = None,
    ) -> None:
        """`known` are the stored results, in order, with None for a shape that gave no usable time.

        `expected` is the likely total, where time or the target will end the run before the budget does.
        """
        self.expected, self.is_spent = expected or budget, False
        self._sampler, self._budget, self._target_error = sampler, budget, target_error
        self._asked: deque[Shape] = deque()
        self._out = self.measured = 0
        for shape, latency_us in known:
            self._out += 1
            self.tell(shape, latency_us)

    @property
    def error_pct(self) -> float | None:
        return self._sampler.fresh_error_pct()

    @property
    def on_target(self) -> bool:
        return (
            self._target_error is not None
            and (error := self.error_pct) is not None
            and error <= self._target_error
        )

    def take(self, most: int) -> Sequence[Shape]:
        wanted = self._budget - self.measured - self._out
        self.is_spent = True
        if wanted <= 0 or self.on_target:
            return []
        if not self._asked:
            self._asked.extend(self._sampler.ask(min(wanted, self.expected)))
        shapes = [self._asked.popleft() for _ in range(min(most, wanted, len(self._asked)))]
        self._out, self.is_spent = self._out + len(shapes), not shapes
        return shapes

    def tell(self, shape: Shape, latency_us: float | None) -> None:
        self._out -= 1
        self.measured += latency_us is not None
        self._sampler.tell(shape, latency_us)
