import pytest

from opperf_ml.core.errors import ShapeError
from opperf_ml.hardware import find_profile
from opperf_ml.ops import FAMILIES
from opperf_ml.sampling import grid

CHIP = find_profile("ascend-910b2")
GEMM = FAMILIES["gemm"]


def test_candidates_follow_the_seed_and_include_unaligned_sizes():
    shapes = grid.candidates(GEMM, CHIP, 1, {"dtype": "w8a8"}, draws=500)
    assert (
        shapes
        == grid.candidates(GEMM, CHIP, 1, {"dtype": "w8a8"}, draws=500)
        != grid.candidates(GEMM, CHIP, 2, draws=500)
    )
    assert {shape["weight_format"] for shape in shapes} == {"nz"}
    assert 0.05 < sum(shape["m"] not in GEMM.sweep_values for shape in shapes) / len(shapes) < 0.3
    with pytest.raises(ShapeError, match="dtype"):
        grid.candidates(GEMM, CHIP, 0, {"dtype": "int3"})


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_held_out_sweeps_cover_every_regime_and_spare_the_grid(family):
    def allowed(shapes):
        return [family.work(family.as_record(shape))[1] < 2**26 for shape in shapes]

    held, offered = (
        grid.holdout_sweeps(family, CHIP, allowed),
        grid.candidates(family, CHIP, 0, draws=500),
    )
    assert len(held) > 30 and all(allowed(held))
    assert set(map(family.regime, held)) == set(map(family.regime, offered))
    assert len(set(map(family.key, held)) & set(map(family.key, offered))) < 0.1 * len(offered)
