"""What the errors of observed steps say about the next one: its quantiles, and the machine's speed just now."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from opperf_ml.step.correction.prior import margin

KEPT = 256
_ENOUGH = 20  # With fewer, quantiles come from a Laplace distribution...
_PRIOR_STEPS = 1  # ...in whose scale the prior counts as this many steps.
_FOLLOWING, _MEMORY, _DOUBT = 0.65, 200, 5


@dataclass(frozen=True)
class Residuals:
    """Measured over predicted, for one kind of step."""

    ratios: tuple[float, ...] = ()  # Oldest first.
    count: int = 0  # Of all that there have been.
    _ranked: list[float] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_ranked", sorted(self.ratios))

    @property
    def suffice(self) -> bool:
        return len(self.ratios) >= _ENOUGH

    def after(self, ratio: float) -> "Residuals":
        """Only the later half is kept, because the first are those of a correction that knew nothing."""
        kept = min(max(self.count // 2, _ENOUGH), KEPT)
        return Residuals((*self.ratios[1 - kept :], ratio), self.count + 1)

    def margin(self, quantile: float, prior_scale: float) -> float:
        ranked = self._ranked
        if not self.suffice:
            sizes = sum(abs(math.log(each)) for each in ranked)
            return margin(
                quantile, (sizes + _PRIOR_STEPS * prior_scale) / (len(ranked) + _PRIOR_STEPS)
            )
        # The conformal rank: a new step falls below the k-th of n residuals with probability k / (n + 1).
        place = min(max(quantile * (len(ranked) + 1) - 1, 0.0), len(ranked) - 1.0)
        below = min(int(place), len(ranked) - 2)
        return ranked[below] + (place - below) * (ranked[below + 1] - ranked[below])


class Pace(NamedTuple):
    """A shared host is slow for several steps at a time. The last few log errors are followed, as far as they have
    been found to foretell the next."""

    recent: float = 0.0
    agreement: float = 0.0  # The fading sum of `recent` times the next error...
    strength: float = 0.0  # ...and of its square.

    def factor(self, noise: float) -> float:
        return math.exp(
            self.recent * min(max(self.agreement / (self.strength + _DOUBT * noise**2), 0.0), 1.0)
        )

    def after(self, error: float) -> "Pace":
        fading = 1 - 1 / _MEMORY
        recent = self.recent + _FOLLOWING * (error - self.recent)
        return Pace(
            recent,
            fading * self.agreement + self.recent * error,
            fading * self.strength + self.recent**2,
        )
