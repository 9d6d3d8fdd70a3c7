"""Which shapes to measure next. Choosing (`ask`) is kept apart from measuring (`tell`)."""

from collections.abc import Sequence

import numpy as np

from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family, Shape

STRATEGIES = ("adaptive", "spread", "random")


class Sampler:
    """Picks among `candidates`, and never offers one twice."""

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
    ) -> None:
        """`budget` is the expected total of shapes. `importance` and `cost_s` have one value per candidate;
        give `cost_s` when device time, not the count of shapes, is what runs out."""
        self._family = family
        order = np.random.default_rng(seed).permutation(len(candidates))
        self._open = {family.key(candidates[index]): candidates[index] for index in order}

    def ask(self, most: int) -> list[Shape]:
        """Up to `most` shapes. It may give fewer, to hear their results first; none means no candidate is left."""
        return [self._open.pop(key) for key in list(self._open)[:most]]

    def tell(self, shape: Shape, latency_us: float | None) -> None:
        """Report a result, None for a failure. On resuming, tell the stored rows, in order, before asking."""
        self._open.pop(self._family.key(shape), None)

    def fresh_error_pct(self) -> float | None:
        """A cautious MAPE on recent shapes that were predicted before they were measured; None until known."""
        return None
