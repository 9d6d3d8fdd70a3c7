"""One model from several timing methods, and answers in serving timing."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from opperf_ml import Predictor, UsageError, predict, workflows
from opperf_ml.bundle.directory import BundleDirectory
from opperf_ml.bundle.file import read_bundle, write_bundle
from opperf_ml.bundle.timing import Timing
from opperf_ml.hardware import find_profile
from tests.made_up import CHIP, gemm_shapes, gemm_us

HOST_FLOOR_US = 45


def table(count, seed, method, time_us):
    rng = np.random.default_rng(seed)
    rows = [
        {**shape, "method": method, "latency_us": time_us(shape) * rng.lognormal(0, 0.02)}
        for shape in gemm_shapes(count, seed)
    ]
    return pd.DataFrame(rows)


def eager_us(shape):
    return max(gemm_us(shape), HOST_FLOOR_US)


def in_model_us(shape):
    return 1.2 * gemm_us(shape)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Models of a colleague's eager table and a smaller profile, kept apart and mixed blindly."""
    data = pd.concat([table(200, 0, "eager", eager_us), table(60, 1, "profiler", in_model_us)])
    home = tmp_path_factory.mktemp("apart")
    other_home = tmp_path_factory.mktemp("mixed")
    options = {"hardware": CHIP.name, "data": data, "trials": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("opperf_ml.tracking.runs.record", lambda *_: None)
        apart = workflows.train("gemm", home=home, **options)
        mixed = workflows.train("gemm", home=other_home, mix=True, **options)
    return SimpleNamespace(home=home, apart=apart, mixed=mixed)


def mean_error(predictor, true_us):
    shapes = gemm_shapes(200, seed=9)
    return np.mean([abs(predictor.predict("gemm", shape) / true_us(shape) - 1) for shape in shapes])


def test_each_timing_keeps_its_own_floor_and_level(trained):
    assert trained.apart.error["by_timing"].keys() == {"eager", "profiler"}
    assert trained.apart.mape_pct < 0.5 * trained.mixed.mape_pct
    assert mean_error(Predictor(CHIP.name, home=trained.home), eager_us) < 0.06
    assert mean_error(Predictor(CHIP.name, home=trained.home, timing="serving"), in_model_us) < 0.12


def test_a_profile_is_scored_in_serving_timing(trained, untracked):
    profile = table(100, 5, "profiler", in_model_us)
    scored = workflows.evaluate("gemm", hardware=CHIP.name, data=profile, home=trained.home)
    assert scored.mape_pct < 12


def test_a_stored_model_keeps_the_reading_that_it_was_trained_with(trained, home, untracked):
    """An earlier release took "eager, no graph" for device-only. Such rows still find its model."""
    bundle = BundleDirectory(trained.home / "models").load(CHIP.name, "gemm")
    eager, profiler = bundle.regimes["bf16"].by_timing
    misread = dataclasses.replace(
        eager, timing=Timing("eager, no graph", host=False), alternatives=()
    )
    regimes = {"bf16": dataclasses.replace(profiler, alternatives=(misread,))}
    path = BundleDirectory(home / "models").path(CHIP.name, "gemm")
    write_bundle(dataclasses.replace(bundle, regimes=regimes), path)

    assert read_bundle(path).regimes["bf16"].alternatives[0].timing == misread.timing
    rows = table(100, 5, "eager, no graph", eager_us)
    assert workflows.evaluate("gemm", hardware=CHIP.name, data=rows).mape_pct < 8


def test_serving_leaves_out_a_host_floor_that_no_profile_shows(home, untracked):
    workflows.train("gemm", hardware=CHIP.name, data=table(150, 0, "eager", eager_us), trials=1)
    measured = Predictor(CHIP.name, timing="measured")
    serving = Predictor(CHIP.name, timing="serving")
    small = (1, 512, 512)
    large = (8192, 8192, 8192)
    assert measured.predict("gemm", small) == pytest.approx(HOST_FLOOR_US, rel=0.1)
    assert serving.predict("gemm", small) < HOST_FLOOR_US / 2
    assert serving.predict("gemm", large) == pytest.approx(measured.predict("gemm", large), rel=0.1)


def reading(name, hardware="910b2"):
    """Put into words what is read from a method."""
    timing = Timing.named(name, find_profile(hardware))
    assert timing.name == name
    words = ["host" if timing.host else "device", "cold" if timing.cold else "warm"]
    if timing.in_model:
        words.append("in-model")
    return " ".join(words)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("eager-warm", "host warm"),
        ("eager-cold torch=2.9", "host cold"),
        ("graph-warm cann=cold", "device warm"),
        ("graph-cold label=no graph or not cold", "device cold"),
        ("profiler-warm", "device warm"),
        ("profiler-cold", "device cold"),
        ("Profiler", "device cold in-model"),
        ("profile", "device cold in-model"),
        ("msmodeling", "device warm"),
        ("aiconfigurator", "device warm"),
        ("aiconfigurator-eager", "host warm"),
        ("aiconfigurator-npu", "host warm"),
        ("hccl_test", "host warm"),
        ("nccl-tests", "host warm"),
        ("table", "host warm"),
        ("mixed of=graph-cold; profiler", "host warm"),
    ],
)
def test_the_methods_that_we_write_say_what_they_include(name, expected):
    assert reading(name) == expected


def test_each_shipped_method_is_read_as_it_was_when_trained():
    paths = list(BundleDirectory.shipped().folder.glob("*/*.npz"))
    assert paths
    for bundle in map(read_bundle, paths):
        for preferred in bundle.regimes.values():
            for model in preferred.by_timing:
                assert Timing.named(model.timing.name, bundle.hardware) == model.timing


@pytest.mark.parametrize(
    "method",
    [
        "eager, no graph",
        "no graph",
        "no_graph",
        "Non-Graph",
        "without a CUDA graph",
        "w/o graph",
        "not profiler",
        "neither graph nor cold",
        "without graph and cold cache",
        "graph off",
        "graph: no",
        "graph=false",
        "graph (disabled)",
        "graph, disabled",
        "graph not used",
        "graph wasn't captured",
        "events instead of graph",
        "graph or eager",
        "graph or events",
        "graph/eager",
        "graph, eager without a flush",
        "graph with host time",
        "graph?",
        "graph, if possible",
        "graph; no graph for large shapes",
        "not cold",
        "non-cold",
        "never cold",
        "isn\N{RIGHT SINGLE QUOTATION MARK}t cold",
        "warm and cold",
        "cold, hot",
        "sometimes cold",
        "",
    ],
)
def test_a_negated_doubted_or_contradicted_word_gets_the_cautious_reading(method):
    assert reading(method) == "host warm"


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("CUDA graph replay, cold L2", "device cold"),
        ("graph, not eager", "device warm"),
        ("graph, not cold", "device warm"),
        ("graph-not-cold", "device warm"),
        ("graph, warm and cold", "device warm"),
        ("cold, not warm", "host cold"),
        ("cold, 3 warm-up runs", "host cold"),
        ("eager, no graph, cold", "host cold"),
        ("cold, without a CUDA graph", "host cold"),
        ("graph or eager; cold", "host cold"),
    ],
)
def test_what_a_method_says_clearly_still_counts(method, expected):
    assert reading(method) == expected


def test_a_cpu_has_no_launch_cost():
    assert reading("eager, no graph", "cpu") == "device warm"


def test_the_timing_is_named_alike_everywhere(run):
    shape = (12, 5120, 2048)
    serving_us = predict("gemm", shape, timing="serving")
    assert serving_us != predict("gemm", shape)
    assert serving_us == Predictor(timing="serving").bind("gemm", n=5120, k=2048)(12)
    words = ("--op", "gemm", "m=12", "n=5120", "k=2048", "--timing", "serving", "--json")
    for command in ("predict", "explain"):
        assert run(command, *words).json["predicted_us"] == pytest.approx(serving_us)
    with pytest.raises(UsageError, match="measured, serving"):
        Predictor(timing="cold")
