"""Boosted trees as flat arrays."""

from dataclasses import dataclass

import numpy as np

from opperf_ml.compiled.vectors import DEPTH, LEAVES, SPLITS


@dataclass(frozen=True)
class Trees:
    """Complete binary trees: node i has children 2i + 1 (input < threshold) and 2i + 2."""

    columns: np.ndarray  # [trees, SPLITS], int32
    thresholds: np.ndarray  # [trees, SPLITS], float32
    leaves: np.ndarray  # [trees, LEAVES], float32

    @classmethod
    def blank(cls, count: int = 0) -> "Trees":
        splits = (count, SPLITS)
        return cls(
            np.zeros(splits, np.int32),
            np.zeros(splits, np.float32),
            np.zeros((count, LEAVES), np.float32),
        )

    def with_first_input_zero(self) -> "Trees":
        """The trees over the other inputs."""
        settled = np.where(self.thresholds > 0, 1, -1) * np.finfo(np.float32).max
        thresholds = np.where(self.columns == 0, settled, self.thresholds).astype(np.float32)
        return Trees(np.maximum(self.columns - 1, 0), thresholds, self.leaves)

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        total, rows = np.zeros(len(inputs)), np.arange(len(inputs))
        for columns, thresholds, leaves in zip(
            self.columns, self.thresholds, self.leaves, strict=True
        ):
            node = np.zeros(len(inputs), np.intp)
            for _ in range(DEPTH):
                node = 2 * node + 1 + (inputs[rows, columns[node]] >= thresholds[node])
            total += leaves[node - SPLITS]
        return total
