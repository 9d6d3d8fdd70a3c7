"""One model from several timing methods, and answers in serving timing."""

import numpy as np
import pandas as pd
import pytest

from opperf_ml import Predictor, UsageError, predict, workflows
from opperf_ml.bundle.timing import Timing
from opperf_ml.hardware import find_profile
from tests.made_up import CHIP, gemm_shapes, gemm_us

HOST_FLOOR_US = 45


def table(count, seed, method, time_us):
    rng = np.random.default_rng(seed)
    shapes = gemm_shapes(count, seed)
    return pd.DataFrame(
        [{**s, "method": method, "latency_us": time_us(s) * rng.lognormal(0, 0.02)} for s in shapes]
    )


def eager_us(shape):
    return max(gemm_us(shape), HOST_FLOOR_US)


def in_model_us(shape):
    return 1.2 * gemm_us(shape)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A home with a model of a colleague's eager table and a smaller profile, and one of the two mixed blindly."""
    data = pd.concat([table(200, 0, "eager", eager_us), table(60, 1, "profiler", in_model_us)])
    homes = {mix: tmp_path_factory.mktemp("home") for mix in (False, True)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("opperf_ml.tracking.runs.record", lambda *_: None)
        done = {
            mix: workflows.train(
                "gemm", hardware=CHIP.name, data=data, mix=mix, trials=1, home=home
            )
            for mix, home in homes.items()
        }
    return homes[False], done[False], done[True]


def error(predictor, truth):
    return np.mean(
        [abs(predictor.predict("gemm", s) / truth(s) - 1) for s in gemm_shapes(200, seed=9)]
    )


def test_each_timing_keeps_its_own_floor_and_level(trained):
    home, apart, mixed = trained
    assert apart.error["by_timing"].keys() == {"eager", "profiler"}
    assert apart.mape_pct < 0.5 * mixed.mape_pct
    assert error(Predictor(CHIP.name, home=home), eager_us) < 0.06
    assert error(Predictor(CHIP.name, home=home, timing="serving"), in_model_us) < 0.12


def test_a_profile_is_scored_in_serving_timing(trained, untracked):
    profile = table(100, 5, "profiler", in_model_us)
    assert (
        workflows.evaluate("gemm", hardware=CHIP.name, data=profile, home=trained[0]).mape_pct < 12
    )


def test_serving_leaves_out_a_host_floor_that_no_profile_shows(home, untracked):
    workflows.train("gemm", hardware=CHIP.name, data=table(150, 0, "eager", eager_us), trials=1)
    measured, serving = (Predictor(CHIP.name, timing=each) for each in ("measured", "serving"))
    small, large = (1, 512, 512), (8192, 8192, 8192)
    assert measured.predict("gemm", small) == pytest.approx(HOST_FLOOR_US, rel=0.1)
    assert serving.predict("gemm", small) < HOST_FLOOR_US / 2
    assert serving.predict("gemm", large) == pytest.approx(measured.predict("gemm", large), rel=0.1)


@pytest.mark.parametrize(
    ("name", "host", "cold", "in_model"),
    [
        ("table", True, False, False),
        ("eager-cold torch=2.9", True, True, False),
        ("graph-warm cann=cold", False, False, False),
        ("profiler-cold", False, True, False),
        ("Profiler", False, True, True),
    ],
)
def test_a_methods_words_say_what_it_includes(name, host, cold, in_model):
    assert Timing.named(name, find_profile("910b2")) == Timing(name, host, cold, in_model)


def test_the_timing_is_named_alike_everywhere(run):
    shape, words = (12, 5120, 2048), ("--op", "gemm", "m=12", "n=5120", "k=2048", "--json")
    serving_us = predict("gemm", shape, timing="serving")
    assert (
        serving_us
        == Predictor(timing="serving").bind("gemm", n=5120, k=2048)(12)
        != predict("gemm", shape)
    )
    for command in ("predict", "explain"):
        assert run(command, *words, "--timing", "serving").json["predicted_us"] == pytest.approx(
            serving_us
        )
    with pytest.raises(UsageError, match="measured, serving"):
        Predictor(timing="cold")
