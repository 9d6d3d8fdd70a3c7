"""The types that need a matrix format which few chips have."""

import pytest

from opperf_ml import estimate
from opperf_ml.hardware import find_profile

NARROW = ("w4a4", "mxfp8", "mxfp4", "nvfp4")
LARGE = {"m": 8192, "n": 8192, "k": 8192}


@pytest.mark.parametrize(
    ("chip", "multiples_of_int8"),
    [
        ("ascend-910b2", {"w4a4": 2}),
        ("ascend-910-9392", {"w4a4": 2}),
        ("ascend-310p3", {}),
        ("ascend-950pr-9579", {"mxfp8": 1, "mxfp4": 2}),
        ("h100-sxm", {}),
        ("b200", {"mxfp8": 1, "mxfp4": 2, "nvfp4": 2}),
        ("mi300x", {}),
        ("mi355x", {"mxfp8": 1, "mxfp4": 2}),
    ],
)
def test_only_some_chips_have_a_peak(chip, multiples_of_int8):
    profile = find_profile(chip)
    int8_peak = profile.peak_flops_per_us("int8")
    peaks = {dtype: profile.peak_flops_per_us(dtype) for dtype in NARROW}
    assert {dtype: peak / int8_peak for dtype, peak in peaks.items() if peak} == multiples_of_int8


@pytest.mark.parametrize(
    ("chip", "dtype"), [("ascend-910b2", "w4a4"), ("ascend-950pr-9579", "mxfp8"), ("b200", "nvfp4")]
)
@pytest.mark.filterwarnings("ignore::opperf_ml.UnmeasuredWarning")
def test_an_answer_is_faster_than_in_16_bits_and_marked_as_unmeasured(chip, dtype):
    narrow = estimate("gemm", LARGE | {"dtype": dtype}, hardware=chip)
    assert narrow.source in ("transferred", "analytical")
    assert 0 < narrow.predicted_us < estimate("gemm", LARGE, hardware=chip).predicted_us
