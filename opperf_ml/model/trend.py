"""The smooth part of the roofline's log residual: a Gaussian process's mean, as a weighted sum of kernels."""

from dataclasses import dataclass

import numpy as np

MOST_CENTRES = 512  # Bounds the time of one prediction.


def similarity(distance: np.ndarray) -> np.ndarray:
    """A scale mixture of Matern 3/2 kernels. It needs no exponential, so it vectorises when served."""
    return (1 + 8 * distance) * eighth_power(1 / (1 + distance))


def eighth_power(value: np.ndarray) -> np.ndarray:
    return np.square(np.square(np.square(value)))


def distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    squares = points @ (-2 * others.T)
    squares += np.square(points).sum(axis=1)[:, None]
    squares += np.square(others).sum(axis=1)
    return np.sqrt(np.maximum(squares, 0, out=squares), out=squares)


@dataclass(frozen=True)
class Trend:
    columns: np.ndarray  # [dimensions], the inputs it uses
    origin: np.ndarray  # [dimensions]
    scales: np.ndarray  # [dimensions]
    centres: np.ndarray  # [centres, dimensions], already shifted and scaled
    weights: np.ndarray  # [centres]

    @classmethod
    def none(cls) -> "Trend":
        empty = np.zeros(0, np.float32)
        return cls(np.zeros(0, np.int32), empty, empty, empty.reshape(0, 0), empty)

    def points(self, inputs: np.ndarray) -> np.ndarray:
        return (inputs[:, self.columns].astype(np.float64) - self.origin) * self.scales

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return similarity(distances(self.points(inputs), self.centres.astype(np.float64))) @ self.weights
