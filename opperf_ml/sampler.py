"""Which shapes to measure next. Choosing (`ask`) is kept apart from measuring (`tell`)."""

from collections.abc import Sequence

import numpy as np

from opperf_ml.core.constants import assumed
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family, Shape
from opperf_ml.sampling.adaptive import AdaptiveStrategy
from opperf_ml.sampling.candidates import Candidates
from opperf_ml.sampling.contenders import ContendersStrategy
from opperf_ml.sampling.history import History
from opperf_ml.sampling.random import RandomStrategy
from opperf_ml.sampling.spread import SpreadStrategy
from opperf_ml.sampling.strategy import Strategy

_STRATEGY_CLASSES: dict[str, type[Strategy]] = {
    "adaptive": AdaptiveStrategy,
    "spread": SpreadStrategy,
    "contenders": ContendersStrategy,
    "random": RandomStrategy,
}
STRATEGIES = tuple(_STRATEGY_CLASSES)

_LEAST_FRESH_SHAPES = assumed(
    30, "A mean of fewer than 30 errors is too uncertain for a run to stop on."
)
_LEAST_SHAPES_BETWEEN_CHECKS = 10


class Sampler:
    """Picks among candidates, and never offers one twice. It knows only the times it is told.

    Args:
        family: The op.
        hardware: The chip.
        candidates: The complete shapes to pick from.
        budget: How many shapes the whole run is expected to measure.
        seed: The seed of every random choice.
        strategy: One of `STRATEGIES`.
        importance: For each candidate, how much its error matters. By default all are equal.
        cost_s: For each candidate, the seconds that it takes to measure. Give it when device time
            is what runs out, and not the count of shapes.
        last_resort: A mask of the candidates to offer only once the others are gone.
    """

    def __init__(
        self,
        family: Family,
        hardware: Hardware,
        candidates: Sequence[Shape],
        *,
        budget: int,
        seed: int = 0,
        strategy: str = "adaptive",
        importance: Sequence[float] | None = None,
        cost_s: Sequence[float] | None = None,
        last_resort: np.ndarray | None = None,
    ) -> None:
        self._candidates = Candidates(
            family,
            hardware,
            candidates,
            seed=seed,
            importance=importance,
            cost_s=cost_s,
            last_resort=last_resort,
        )
        self._history = History(family, hardware)
        strategy_class = _STRATEGY_CLASSES[strategy]
        self._strategy = strategy_class(self._candidates, self._history, budget=budget, seed=seed)
        self._fresh_error_pct: float | None = None
        self._measured_at_last_check = 0

    def ask(self, most: int) -> list[Shape]:
        """Up to `most` shapes to measure.

        There may be fewer, when the strategy wants to hear their results first. There are none
        only when no candidate is left.
        """
        if not self._candidates.open_count:
            self._candidates.open_last_resorts()
        if most <= 0:
            return []
        if self._candidates.open_count <= most:
            places = self._candidates.open_at_random(most)
        else:
            places = self._strategy.choose(most)
        shapes = [self._candidates.shapes[place] for place in places]
        for shape in shapes:
            self._candidates.close(shape)
            self._history.add_pending(shape)
        return shapes

    def tell(self, shape: Shape, latency_us: float | None) -> None:
        """Report a shape's time, or None for a failure.

        To resume a run, tell the stored rows in their order before asking.
        """
        self._candidates.close(shape)
        self._history.add_result(shape, latency_us)

    def fresh_error_pct(self) -> float | None:
        """The error on the latest fifth of the shapes, as predicted from the earlier ones alone.

        It is their MAPE plus one standard error, or None while there are too few. It takes a fit,
        so it is found anew only when a tenth of the shapes have come since the last time.
        """
        measured = len(self._history.measured)
        unchecked = measured - self._measured_at_last_check
        is_due = unchecked >= max(_LEAST_SHAPES_BETWEEN_CHECKS, measured // 10)
        if is_due and measured >= 2 * _LEAST_FRESH_SHAPES:
            fresh = max(_LEAST_FRESH_SHAPES, measured // 5)
            errors = self._history.errors_after(measured - fresh)
            standard_error = errors.std() / np.sqrt(len(errors))
            self._fresh_error_pct = float(100 * (errors.mean() + standard_error))
            self._measured_at_last_check = measured
        return self._fresh_error_pct
