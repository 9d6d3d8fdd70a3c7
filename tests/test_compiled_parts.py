"""The parts of compiled code that are written as LLVM instructions, beside plain Python."""

import math
import sys

import numba
import numpy as np
import pytest

from opperf_ml.bundle.trees import Trees
from opperf_ml.compiled.counting import count_up_to
from opperf_ml.compiled.pointers import doubles, floats
from opperf_ml.compiled.tree_walk import GROUP_TREES, walk_trees, walkable
from opperf_ml.compiled.vectors import LANES, LEAVES, SPLITS
from opperf_ml.step.batch import packed_batch

LIMITS = np.finfo(np.float32)
MAGNITUDES = [0, LIMITS.smallest_subnormal, 1, 1 + LIMITS.eps, 3.5, LIMITS.max, math.inf]
# There are so few that inputs often equal thresholds. Zero comes with both signs.
EDGES = np.concatenate([MAGNITUDES, -np.array(MAGNITUDES, float)]).astype(np.float32)
SEARCHED = 18


@numba.njit
def walked_sum(inputs, trees_at, count):
    return walk_trees(floats(inputs, 0), trees_at, count)


@numba.njit
def counted(values, limit):
    return count_up_to(doubles(values, 0), SEARCHED, limit)


def single_precision_sums(trees, inputs):
    total = np.zeros(len(inputs), np.float32)
    for tree in zip(trees.columns, trees.thresholds, trees.leaves, strict=True):
        alone = Trees(*(part[np.newaxis] for part in tree))
        total += alone.predict(inputs).astype(np.float32)
    return total


@pytest.mark.parametrize("count", [0, 1, GROUP_TREES, 3 * GROUP_TREES + 5])
def test_the_walk_has_the_bits_of_a_plain_sum_at_ties_zeros_and_extremes(count):
    rng = np.random.default_rng(count)
    trees = Trees(
        columns=rng.integers(LANES, size=(count, SPLITS), dtype=np.int32),
        thresholds=rng.choice(EDGES, (count, SPLITS)),
        leaves=rng.normal(size=(count, LEAVES)).astype(np.float32),
    )
    inputs = rng.choice(EDGES, (300, LANES))
    laid_out = walkable(trees.columns, trees.thresholds, trees.leaves)
    found = [walked_sum(row, laid_out.ctypes.data, count) for row in inputs]
    assert found == single_precision_sums(trees, inputs).tolist()


def test_counting_includes_ties_and_stops_at_its_length():
    values = np.arange(2.0 * SEARCHED)
    limits = np.arange(-1, 2 * SEARCHED, 0.5)
    expected = np.searchsorted(values[:SEARCHED], limits, side="right")
    assert [counted(values, limit) for limit in limits] == expected.tolist()


@pytest.mark.parametrize("odd_one", [(7, 9), [7, 9], (np.int64(7), 9), (7, 9.0), ("7", "9")])
def test_a_batch_packs_alike_whichever_way_one_request_is_written(odd_one):
    packed = packed_batch([(1, 0), odd_one, (10**7, 0)])
    assert packed.tolist() == [1, 0, 7, 9, 10**7, 0]


def test_packing_neither_keeps_nor_drops_a_reference():
    cached = int("123456")
    request = (1, cached)
    batch = [request] * 3
    counts = [sys.getrefcount(value) for value in (cached, request, batch)]
    for _ in range(10):
        packed_batch(batch)
    assert [sys.getrefcount(value) for value in (cached, request, batch)] == counts
