"""Products' names resolve to a chip, or list the chips that they may mean."""

import pytest

from opperf_ml import HardwareError, Predictor
from opperf_ml.hardware import find_profile, product_line


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        ("A3-752T", "ascend-910-9382"),
        ("ATLAS_800_A3_752T_128G_DIE", "ascend-910-9382"),
        ("Atlas 800 A3 560T", "ascend-910-9362"),
        ("Atlas 800T A2 313T", "ascend-910b3"),
        ("A2 280T 64GB", "ascend-910b4-1"),
        ("Atlas 800I A2 (32G x 8)", "ascend-910b4"),
        ("Atlas 350 425T 84G", "ascend-950pr-957c"),
        ("300I Duo", "ascend-310p3"),
    ],
)
def test_a_product_with_one_chip_resolves(name, chip):
    assert find_profile(name).name == chip


def test_a_duo_has_the_memory_of_its_card():
    names = ("Atlas 300I Duo", "300I Duo 48GB", "300I Pro")
    assert [find_profile(name).memory_gib for name in names] == [44.7, 22.4, 22.4]


@pytest.mark.parametrize(
    ("name", "chips"),
    [
        ("Atlas 800I A2", "910b1 910b2 910b2c 910b3 910b4 910b4-1"),
        ("910B 64G", "910b1 910b2 910b2c 910b3 910b4-1"),
        ("A2 280T", "910b4 910b4-1"),
        ("A2 999T", "910b1 910b2 910b2c 910b3 910b4 910b4-1"),
    ],
)
def test_any_other_lists_its_candidates(name, chips):
    assert find_profile(name) is None
    assert product_line(name).endswith(": " + ", ".join(f"ascend-{chip}" for chip in chips.split()))


@pytest.mark.parametrize("name", ["Atlas 800 A2 (64G x 8)", "Atlas 800 A2\uff0864G\u00d78\uff09"])
def test_a_name_as_tutorials_write_it_lists_its_candidates(name):
    with pytest.raises(HardwareError, match=r"no one chip.*910b3, ascend-910b4-1$"):
        Predictor(name)
