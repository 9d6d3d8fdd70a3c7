"""How far off an answer may be: a scale that depends on the shape, and conformal quantiles in units of it."""

from dataclasses import dataclass, replace

import numpy as np

LEVELS = np.linspace(0, 1, 201)
LOW_LEVEL, HIGH_LEVEL = 0.05, 0.95
LEAST_TAIL = 0.0005
NEAR = 0.004  # Added to the distance to the nearest centre, so that measured shapes do not get zero width.
MOST_GRID_VALUES = 24  # A size with more distinct values than this counts as densely measured.


def laplace_quantiles() -> np.ndarray:
    levels = np.clip(LEVELS, LEAST_TAIL, 1 - LEAST_TAIL)
    return -np.sign(levels - 0.5) * np.log(1 - 2 * np.abs(levels - 0.5))


@dataclass(frozen=True)
class Calibration:
    """log scale = clip(level + slopes . inputs, least, most) + thinness * log(NEAR + distance to the nearest centre)"""

    slopes: np.ndarray  # [inputs]
    level: float
    least: float
    most: float
    thinness: float
    quantiles: np.ndarray  # Of log(measured / predicted) / scale, at LEVELS.
    least_distance: float = (
        0.0  # No error was seen nearer to a centre than this, so no scale is narrower.
    )

    @classmethod
    def assumed(cls, inputs: int, scale: float) -> "Calibration":
        """For answers with no errors to learn from."""
        level = float(np.log(scale))
        return cls(np.zeros(inputs), level, level, level, 0.0, laplace_quantiles())

    def widened(self, factor: float) -> "Calibration":
        shift = float(np.log(factor))
        return replace(
            self, level=self.level + shift, least=self.least + shift, most=self.most + shift
        )
