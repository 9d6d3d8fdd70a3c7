"""How far off a model's answers may be, as learned from its errors in cross-validation.

Each shape has a *scale*, which is the expected size of log(measured / predicted). Quantiles of
that error, in units of the scale, then give the interval.
"""

from dataclasses import dataclass, replace

import numpy as np

from opperf_ml.core.constants import assumed

LEVELS = np.linspace(0, 1, 201)  # The probabilities at which a model stores its quantiles.
LOW_LEVEL = 0.05  # The ends of the 90% interval.
HIGH_LEVEL = 0.95

LEAST_TAIL = assumed(
    0.0005,
    "Quantiles stop at one in 2,000 on each side, which keeps the most extreme ones finite.",
)
NEAR = assumed(
    0.004,
    "This is added to a shape's distance from the trend's nearest centre, so that a measured shape "
    "does not get an interval of zero width.",
)
MOST_GRID_VALUES = assumed(
    24,
    "A size with more distinct measured values than this counts as densely measured, so intervals "
    "do not widen between its values.",
)


def laplace_quantiles() -> np.ndarray:
    """Return the quantiles, at `LEVELS`, of a Laplace distribution whose mean size is 1."""
    from_median = np.clip(LEVELS, LEAST_TAIL, 1 - LEAST_TAIL) - 0.5
    return -np.sign(from_median) * np.log(1 - 2 * np.abs(from_median))


@dataclass(frozen=True)
class Calibration:
    """A model's scale as a function of the shape, and the quantiles of its errors.

        log(scale) = clip(level + slopes . inputs, least, most) + thinness * log(NEAR + distance)

    The distance is from the shape to the trend's nearest centre.

    Attributes:
        slopes: A coefficient for each of the model's inputs.
        level: The intercept.
        least: The lower limit of the part that is linear in the inputs.
        most: Its upper limit.
        thinness: How quickly the scale grows where the measurements are thin.
        quantiles: Those of log(measured / predicted) / scale, at `LEVELS`.
        least_distance: No error was seen nearer to a centre than this, so a shorter distance
            counts as this one.
    """

    slopes: np.ndarray
    level: float
    least: float
    most: float
    thinness: float
    quantiles: np.ndarray
    least_distance: float = 0.0

    @classmethod
    def assumed(cls, inputs: int, scale: float) -> "Calibration":
        """Give every shape the same scale, for a model that has no errors to learn from."""
        level = float(np.log(scale))
        return cls(
            slopes=np.zeros(inputs),
            level=level,
            least=level,
            most=level,
            thinness=0.0,
            quantiles=laplace_quantiles(),
        )

    def widened(self, factor: float) -> "Calibration":
        """Return a copy in which every shape's scale is `factor` times as large."""
        shift = float(np.log(factor))
        return replace(
            self, level=self.level + shift, least=self.least + shift, most=self.most + shift
        )
