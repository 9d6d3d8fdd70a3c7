"""The candidates and the held-out sweeps that are drawn from an op's theory grid."""

import numpy as np
import pytest

from opperf_ml.core.errors import ShapeError
from opperf_ml.hardware import find_profile
from opperf_ml.ops import FAMILIES
from opperf_ml.sampling import grid

CHIP = find_profile("ascend-910b2")
GEMM = FAMILIES["gemm"]


def w8a8_candidates(seed):
    return grid.candidates(GEMM, CHIP, seed, {"dtype": "w8a8"}, draws=500)


def test_candidates_follow_the_seed_and_include_unaligned_sizes():
    shapes = w8a8_candidates(seed=1)
    assert w8a8_candidates(seed=1) == shapes
    assert w8a8_candidates(seed=2) != shapes
    assert {shape["weight_format"] for shape in shapes} == {"nz"}
    is_unaligned = [shape["m"] not in GEMM.sweep_values for shape in shapes]
    assert 0.05 < np.mean(is_unaligned) < 0.3


def test_a_bad_fixed_value_is_an_error_and_not_an_empty_grid():
    with pytest.raises(ShapeError, match="dtype"):
        grid.candidates(GEMM, CHIP, 0, {"dtype": "int3"})


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_held_out_sweeps_cover_every_regime_and_spare_the_grid(family):
    def is_small(shape):
        _, bytes_moved = family.work(family.as_record(shape))
        return bytes_moved < 2**26

    def allowed(shapes):
        return [is_small(shape) for shape in shapes]

    held_out = grid.holdout_sweeps(family, CHIP, allowed)
    offered = grid.candidates(family, CHIP, 0, draws=500)
    assert len(held_out) > 30
    assert all(allowed(held_out))
    assert set(map(family.regime, held_out)) == set(map(family.regime, offered))
    in_both = set(map(family.key, held_out)) & set(map(family.key, offered))
    assert len(in_both) < 0.1 * len(offered)
