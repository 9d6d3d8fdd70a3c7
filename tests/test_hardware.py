import json

import pytest

from opperf_ml import HardwareError, Predictor
from opperf_ml.hardware import find_profile, known_profiles, profile_or_placeholder


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("Ascend910B2", "ascend-910b2"),
        ("910B2C", "ascend-910b2c"),
        ("Ascend910B4-1", "ascend-910b4-1"),
        ("ASCEND-910B4", "ascend-910b4"),
        ("Ascend910_9382", "ascend-910-9382"),
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("h200_sxm", "h200-sxm"),
        ("AMD Instinct MI300X", "mi300x"),
        ("CPU", "cpu"),
    ],
)
def test_names_resolve(given, name):
    assert find_profile(given).name == name


@pytest.mark.parametrize("name", ["Ascend910B", "a100-pcie", "910C"])
def test_names_that_fix_no_chip_have_no_profile(name):
    assert find_profile(name) is None


@pytest.mark.parametrize(
    ("line", "chip", "other"),
    [
        ("A2", "ascend-910b3", "9392"),
        ("a3", "ascend-910-9392", "910b"),
        ("Atlas 800I A2", "ascend-910b4", "9392"),
        ("atlas-800t-a3", "ascend-910-9362", "910b"),
    ],
)
def test_a_product_line_lists_its_chips(run, line, chip, other):
    done = run("predict", "--op", "gemm", "--hardware", line, "m=1", "n=1", "k=1")
    assert done.status == 2 and chip in done.err and other not in done.err


def test_ascend_peaks_follow_the_cube_formula():
    chips = [each for each in known_profiles().values() if each.vendor == "ascend"]
    assert len(chips) > 20
    for chip in chips:
        assert chip.fp16_tflops == pytest.approx(chip.cores * chip.clock_mhz * 8192e-6, abs=0.06)


def test_every_built_in_profile_is_plausible():
    assert [
        each.implausibility() for each in known_profiles().values() if each.implausibility()
    ] == []


def test_a_name_without_a_profile_gets_a_notice_and_no_peak(caplog):
    placeholder = profile_or_placeholder("A100-PCIe")
    assert (placeholder.name, placeholder.peak_flops_per_us("bf16")) == ("a100-pcie", None)
    assert "a100-sxm" in caplog.text


def test_prediction_suggests_the_nearest_name():
    with pytest.raises(HardwareError, match="did you mean 'h100-sxm'"):
        Predictor("h100-sxn")


@pytest.mark.parametrize("name", ["../up", "a/b", "", "x" * 65])
def test_a_name_cannot_be_a_path(name):
    with pytest.raises(HardwareError):
        profile_or_placeholder(name)


def test_a_users_profile_by_path_and_from_the_home(home):
    path = home / "hardware" / "half.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"like": "910B2", "bandwidth_tb_s": 0.8}), encoding="utf-8-sig")
    full, by_path, by_name = (
        Predictor(each).estimate("gemm", (1, 16384, 16384)) for each in ("910b2", path, "HALF")
    )
    assert by_path == by_name
    assert by_path.source == "transferred"
    assert by_path.predicted_us > 1.4 * full.predicted_us


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"coers": 4}', "did you mean 'cores'"),
        ('{"cores": -1}', "cores is -1"),
        ('{"compute_efficiency": 70}', "a share of the peak"),
        ('{"memory_efficiency": 1.01}', "a share of the peak"),
        ('{"bandwidth_tb_s": 1600}', "in TB/s"),
        ('{"clock_mhz": 1.8}', "in MHz"),
        ('{"l2_mib": 196608}', "in MiB"),
        ('{"memory_gib": 65536}', "in GiB"),
        ('{"l1_kib": 524288}', "in KiB"),
        ('{"fp16_tflops": 353900}', "fp16_tflops is 353900"),
        ('{"link_gb_s": 196000}', "in GB/s"),
        ('{"launch_us": 0.005}', "in us"),
        ('{"cores": 1.5}', "whole number"),
        ('{"node_devices": 8.5}', "whole number"),
        ('{"cores": true}', "cores is True"),
        ('{"cores": 1' + "0" * 400 + "}", "cores is 1000"),
        pytest.param("[" * 100_000, "cannot read", id="nested"),
        pytest.param('{"cores": ' + "[" * 500 + "]" * 500 + "}", "cores is", id="nested figure"),
        ("[]", "one JSON object"),
        ("{", "cannot read"),
    ],
)
def test_a_bad_profile_names_its_fault(tmp_path, text, message):
    (tmp_path / "chip.json").write_text(text)
    with pytest.raises(HardwareError, match=message):
        find_profile(tmp_path / "chip.json")


def test_an_implausible_profile_in_the_home_stops_only_its_own_chip(home):
    (home / "hardware").mkdir(parents=True)
    (home / "hardware" / "mine.json").write_text('{"like": "910b3", "compute_efficiency": 70}')
    assert Predictor("910b4").estimate("gemm", (1, 64, 64)).predicted_us > 0
    with pytest.raises(HardwareError, match=r"mine\.json: compute_efficiency"):
        Predictor("mine")
