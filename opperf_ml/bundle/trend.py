"""The smooth part of the roofline's log residual: a Gaussian process's mean, as a weighted sum of kernels."""

from dataclasses import dataclass, replace

import numpy as np

from opperf_ml.bundle.roofline import fixed_share_of
from opperf_ml.compiled.vectors import DIMENSIONS

MOST_CENTRES = (
    384  # This bounds the time of one prediction: the centres then fit a first-level cache.
)
DECAY_POWER = 8  # The kernel is (1 + 8 d) / (1 + d)^8 at distance d.


def similarity(distance: np.ndarray) -> np.ndarray:
    """A scale mixture of Matern 3/2 kernels. It needs no exponential, so it vectorises when served."""
    return (1 + DECAY_POWER * distance) * eighth_power(1 / (1 + distance))


def eighth_power(value: np.ndarray) -> np.ndarray:
    return np.square(np.square(np.square(value)))


def distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    squares = points @ (-2 * others.T)
    squares += np.square(points).sum(axis=1)[:, None]
    squares += np.square(others).sum(axis=1)
    return np.sqrt(np.maximum(squares, 0, out=squares), out=squares)


@dataclass(frozen=True)
class Trend:
    origin: np.ndarray  # [inputs]
    projection: np.ndarray  # [inputs, DIMENSIONS]
    centres: np.ndarray  # [centres, DIMENSIONS], already projected
    weights: np.ndarray  # [centres]
    envelope_slope: float = (
        0.0  # Residuals are larger, by exp of this, where fixed costs are the whole time.
    )

    @classmethod
    def none(cls) -> "Trend":
        empty = np.zeros((0, DIMENSIONS), np.float32)
        return cls(empty[:, 0], empty, empty, empty[:, 0])

    def with_first_input_zero(self) -> "Trend":
        """The trend over the other inputs."""
        if not len(self.origin):
            return self
        centres = self.centres + self.origin[0] * self.projection[0]
        return replace(
            self, origin=self.origin[1:], projection=self.projection[1:], centres=centres
        )

    def points(self, inputs: np.ndarray) -> np.ndarray:
        if not len(self.origin):
            return np.zeros((len(inputs), DIMENSIONS))
        return (inputs.astype(np.float64) - self.origin) @ self.projection

    def envelope(self, inputs: np.ndarray) -> np.ndarray:
        return np.exp(self.envelope_slope * fixed_share_of(inputs))

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        basis = similarity(distances(self.points(inputs), self.centres.astype(np.float64)))
        return self.envelope(inputs) * (basis @ self.weights)
