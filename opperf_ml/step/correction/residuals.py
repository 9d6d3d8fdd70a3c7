"""What the errors of observed steps say about the next: its quantiles, and the machine's pace."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from opperf_ml.core.constants import assumed
from opperf_ml.step.correction.prior import margin

MOST_RESIDUALS = 256
_ENOUGH_RESIDUALS = assumed(20, "With fewer observed steps, quantiles follow a Laplace curve.")
_PRIOR_STEPS = assumed(1, "In that curve's scale, the prior counts as this many observed steps.")
_PACE_FOLLOWING = assumed(0.65, "The newest error's weight in the pace: slow spells are short.")
_PACE_MEMORY_STEPS = assumed(200, "Over this many steps, we judge whether the pace foretells.")
_PACE_DOUBT_STEPS = assumed(5, "The pace starts with this many steps' evidence against it.")


@dataclass(frozen=True)
class Residuals:
    """Measured over predicted times, for one kind of step."""

    ratios: tuple[float, ...] = ()  # The latest ones, oldest first.
    count: int = 0  # Of all that there have been.
    _ranked: list[float] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_ranked", sorted(self.ratios))

    @property
    def are_enough(self) -> bool:
        return len(self.ratios) >= _ENOUGH_RESIDUALS

    def after(self, ratio: float) -> "Residuals":
        """Only the later half is kept: the first are those of a correction that knew nothing."""
        kept = min(max(self.count // 2, _ENOUGH_RESIDUALS), MOST_RESIDUALS)
        return Residuals((*self.ratios, ratio)[-kept:], self.count + 1)

    def margin(self, quantile: float, prior_scale: float) -> float:
        """The factor that takes a prediction to a quantile."""
        ranked = self._ranked
        if not self.are_enough:
            total_size = sum(abs(math.log(ratio)) for ratio in ranked) + _PRIOR_STEPS * prior_scale
            return margin(quantile, total_size / (len(ranked) + _PRIOR_STEPS))
        # A new step falls below the k-th of n residuals with probability k / (n + 1).
        rank = min(max(quantile * (len(ranked) + 1) - 1, 0.0), len(ranked) - 1.0)
        below = min(int(rank), len(ranked) - 2)
        return ranked[below] + (rank - below) * (ranked[below + 1] - ranked[below])


class Pace(NamedTuple):
    """The machine's speed just now: a shared host is slow for several steps at a time.

    The last few log errors are followed, as far as they have been found to foretell the next.
    """

    recent: float = 0.0  # Their fading mean.
    agreement: float = 0.0  # The fading sum of `recent` times the error that came next.
    strength: float = 0.0  # The fading sum of `recent` squared.

    def factor(self, noise: float) -> float:
        slope = self.agreement / (self.strength + _PACE_DOUBT_STEPS * noise**2)
        return math.exp(self.recent * min(max(slope, 0.0), 1.0))

    def after(self, error: float) -> "Pace":
        fading = 1 - 1 / _PACE_MEMORY_STEPS
        return Pace(
            recent=self.recent + _PACE_FOLLOWING * (error - self.recent),
            agreement=fading * self.agreement + self.recent * error,
            strength=fading * self.strength + self.recent**2,
        )
