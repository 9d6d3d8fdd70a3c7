"""The formula behind a released name never changes.

`scripts/pin_formulas.py` records the values of new names.
"""

import itertools

import pytest

from opperf_ml.bundle.file import read_bundle
from opperf_ml.hardware.profile import VENDORS
from opperf_ml.ops import FAMILIES
from tests.compatibility import pins

# How many constants of a module no recorded case depends on: starting values of a search, bounds
# that only prune it, limits that another limit hides, and what `explain` alone shows.
INERT = {
    "opperf_ml.ops.gemm": 1,
    "opperf_ml.tiling.attention": 3,
    "opperf_ml.tiling.cann": 11,
    "opperf_ml.tiling.gpu": 5,
    "opperf_ml.tiling.ppmatmul": 10,
}
RELEASED_OPTIONS = {
    "dtype": "bf16 fp16 fp32 int8 w8a8 fp8 fp8_block",
    "gemm weight_format": "nd nz",
    "elementwise kind": "add mul rms_norm add_rms_norm swiglu rope softmax quant pad",
    "collective kind": "all_reduce all_gather reduce_scatter all_to_all",
    "sparse_attention kind": "dsa nsa",
}
every_family = pytest.mark.parametrize("op", FAMILIES)


def cases_of(op):
    return [case for case in pins.recorded() if case["op"] == op]


@every_family
def test_terms_and_features_keep_their_recorded_values(op):
    for case in cases_of(op):
        assert pins.differences(FAMILIES[op], case) == {}, (case["chip"].name, case["shape"])


@every_family
def test_every_name_is_recorded_for_every_regime_and_vendor(op):
    family = FAMILIES[op]
    names = {*family.all_terms, *family.all_features}
    complete = [case for case in cases_of(op) if case["values"].keys() >= names]
    recorded = {(case["values"]["regime"], case["chip"].vendor) for case in complete}
    assert recorded == set(itertools.product(family.regimes, VENDORS))


@every_family
def test_fields_and_options_keep_the_places_that_bundles_hold_them_by(op):
    for field in FAMILIES[op].fields:
        options = RELEASED_OPTIONS.get(field.name) or RELEASED_OPTIONS.get(f"{op} {field.name}", "")
        released = options.split()
        assert [field.decode(code) for code in range(len(released))] == released
    path = pins.FIXTURES / "home-v1" / "models" / "l40s" / f"{op}.npz"
    if path.exists():
        # The bundle would not fit a family that gained a field without `added`.
        assert read_bundle(path).regimes


@pytest.mark.parametrize("module", [module for module in pins.SOURCES if pins.constants(module)])
def test_changing_any_one_constant_is_noticed(module):
    constants = pins.constants(module)
    unnoticed = [
        str(constant)
        for constant in constants
        if not pins.first_difference(pins.mutated_families(module, constant), pins.recorded())
    ]
    assert len(unnoticed) == INERT.get(module, 0) < len(constants), unnoticed
