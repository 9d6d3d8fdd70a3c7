"""Boosted trees as flat arrays. They correct what the roofline and the trend leave."""

from dataclasses import dataclass

import numpy as np

from opperf_ml.compiled.vectors import DEPTH, LEAVES, SPLITS


@dataclass(frozen=True)
class Trees:
    """Complete binary trees, whose leaves add up to a correction of the logarithm of a time.

    From node i, a shape goes to node 2i + 1 if its input is below the threshold, or else to 2i + 2.

    Attributes:
        columns: The input that each node tests, as int32 [trees, SPLITS].
        thresholds: What it is tested against, as float32 [trees, SPLITS].
        leaves: The values, as float32 [trees, LEAVES].
    """

    columns: np.ndarray
    thresholds: np.ndarray
    leaves: np.ndarray

    @classmethod
    def blank(cls, count: int = 0) -> "Trees":
        """Make `count` trees that correct nothing."""
        return cls(
            columns=np.zeros((count, SPLITS), np.int32),
            thresholds=np.zeros((count, SPLITS), np.float32),
            leaves=np.zeros((count, LEAVES), np.float32),
        )

    def with_first_input_zero(self) -> "Trees":
        """Fix the first input at zero, and return trees that read only the others."""
        # A node that tested it gets an extreme threshold, which sends every shape the way of zero.
        extremes = np.where(self.thresholds > 0, 1, -1) * np.finfo(np.float32).max
        return Trees(
            columns=np.maximum(self.columns - 1, 0),
            thresholds=np.where(self.columns == 0, extremes, self.thresholds).astype(np.float32),
            leaves=self.leaves,
        )

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """Return the sum of the trees for each row of `inputs`."""
        total = np.zeros(len(inputs))
        rows = np.arange(len(inputs))
        trees = zip(self.columns, self.thresholds, self.leaves, strict=True)
        for columns, thresholds, leaves in trees:
            nodes = np.zeros(len(inputs), np.intp)
            for _ in range(DEPTH):
                goes_right = inputs[rows, columns[nodes]] >= thresholds[nodes]
                nodes = 2 * nodes + 1 + goes_right
            total += leaves[nodes - SPLITS]
        return total
