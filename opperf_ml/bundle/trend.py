"""The trend, which is the smooth part of what the roofline misses, in logarithms.

It is the mean of a Gaussian process. A shape's inputs are projected to a point, and the trend is a
weighted sum of that point's similarity to the *centres*, which are the points of measured shapes.
"""

from dataclasses import dataclass, replace

import numpy as np

from opperf_ml.bundle.roofline import fixed_share_of
from opperf_ml.compiled.vectors import DIMENSIONS
from opperf_ml.core.constants import assumed

MOST_CENTRES = assumed(
    384,
    "A trend keeps no more centres than fit a first-level cache, which bounds the time of one "
    "prediction.",
)
DECAY_POWER = assumed(
    8,
    "The trend's similarity at distance d is (1 + 8 d) / (1 + d)^8, whose power takes only three "
    "squarings.",
)


def similarity(distance: np.ndarray) -> np.ndarray:
    """Return the Gaussian process's covariance at a distance.

    It is a scale mixture of Matern 3/2 kernels. It needs no exponential, so it vectorises well.
    """
    return (1 + DECAY_POWER * distance) * eighth_power(1 / (1 + distance))


def eighth_power(value: np.ndarray) -> np.ndarray:
    """Square three times, which is quicker than `value**8`."""
    return np.square(np.square(np.square(value)))


def distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the Euclidean distance from each point to each of the others, as [points, others]."""
    squares = points @ (-2 * others.T)
    squares += np.square(points).sum(axis=1)[:, None]
    squares += np.square(others).sum(axis=1)
    np.maximum(squares, 0, out=squares)  # Rounding can leave a square just below zero.
    return np.sqrt(squares, out=squares)


@dataclass(frozen=True)
class Trend:
    """A fitted trend.

    Attributes:
        origin: What is subtracted from the inputs before they are projected, as [inputs].
        projection: The map from inputs to points, as [inputs, DIMENSIONS].
        centres: The centres, already projected, as [centres, DIMENSIONS].
        weights: The weight of each centre.
        envelope_slope: Where fixed costs are the whole time, the trend is larger by exp of this.
    """

    origin: np.ndarray
    projection: np.ndarray
    centres: np.ndarray
    weights: np.ndarray
    envelope_slope: float = 0.0

    @classmethod
    def none(cls) -> "Trend":
        """Make a trend that has no centres, and so corrects nothing."""
        vector = np.zeros(0, np.float32)
        matrix = np.zeros((0, DIMENSIONS), np.float32)
        return cls(origin=vector, projection=matrix, centres=matrix, weights=vector)

    def with_first_input_zero(self) -> "Trend":
        """Fix the first input at zero, and return a trend that reads only the others."""
        if not len(self.origin):
            return self
        return replace(
            self,
            origin=self.origin[1:],
            projection=self.projection[1:],
            centres=self.centres + self.origin[0] * self.projection[0],
        )

    def points(self, inputs: np.ndarray) -> np.ndarray:
        """Project each row of `inputs` into the space of the centres."""
        if not len(self.origin):
            return np.zeros((len(inputs), DIMENSIONS))
        return (inputs.astype(np.float64) - self.origin) @ self.projection

    def envelope(self, inputs: np.ndarray) -> np.ndarray:
        """Return the factor on each row's trend, which follows its share of fixed cost."""
        return np.exp(self.envelope_slope * fixed_share_of(inputs))

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """Return the trend at each row of `inputs`."""
        similarities = similarity(distances(self.points(inputs), self.centres.astype(np.float64)))
        return self.envelope(inputs) * (similarities @ self.weights)
