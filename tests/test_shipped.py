"""What the shipped models must get right, beyond their errors."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from opperf_ml import Predictor, UnmeasuredError, workflows
from opperf_ml.core.home import Home
from opperf_ml.hardware import find_profile
from opperf_ml.ops import FAMILIES
from opperf_ml.query.catalogue import Catalogue

pytestmark = pytest.mark.filterwarnings("ignore::opperf_ml.UnmeasuredWarning")

A2 = "ascend-910b2"
A3 = "ascend-910-9392"
H100 = "h100-sxm"


@cache
def predictor(chip, timing="measured"):
    return Predictor(chip, timing=timing)


def width(answer):
    return answer.high_us / answer.low_us


def covered(answers, measured_us):
    return np.mean((answers.low_us <= measured_us) & (measured_us <= answers.high_us))


def test_weights_come_from_memory_in_serving_timing():
    """A real decode shows 24 us for this product, and a microbenchmark 15."""
    assert predictor(A2).predict("gemm", (12, 5120, 2048)) < 17
    answer = predictor(A2, "serving").estimate("gemm", (12, 5120, 2048))
    assert answer.low_us < 24 < answer.high_us
    assert answer.predicted_us == pytest.approx(24, rel=0.2)


def test_an_unmeasured_alignment_widens_the_interval():
    aligned = predictor(A2).estimate("gemm", (128, 4096, 4096))
    odd = predictor(A2).estimate("gemm", (128, 4096, 4097))
    assert aligned.source == "model"
    assert odd.source == "extrapolated"
    assert width(odd) > 1.1 * width(aligned)


def test_a_cached_prefix_gets_a_usable_interval():
    rng = np.random.default_rng(0)
    q_len = np.rint(2 ** rng.uniform(1, 13, 2000))
    cached = np.rint(2 ** rng.uniform(1, 16, 2000))
    shapes = {"batch": rng.choice([1, 4, 32], 2000), "q_len": q_len, "kv_len": q_len + cached}
    answers = predictor(A2).estimate_many(
        "attention", {**shapes, "heads": 32, "kv_heads": 8, "head_dim": 128}
    )
    # The launch floor differs several times over between teams, so intervals on it are wider.
    # Measured: 1.7% of all answers are wider than 10, and the widest is 19.
    on_the_launch_floor = answers.predicted_us < 100
    assert (width(answers)[~on_the_launch_floor] < 10).all()
    assert (width(answers) > 10).mean() < 0.02
    assert width(answers).max() < 25
    assert np.median(width(answers)) < 4


def valid_grid_shapes(family):
    frame = pd.DataFrame(family.grid(np.random.default_rng(0), 600))
    if "kv_heads" in frame:
        frame = frame[frame.heads % frame.kv_heads == 0]
    if "ep" in frame:
        frame = frame[frame.ep <= 8]
    return frame


def bytes_moved(family, shape, profile):
    _, moved = family.work(family.as_record(family.shape(shape, profile)))
    return moved


def most_bandwidth_share(chip, op):
    """Only a model whose own rows beat the profile's bandwidth may do so."""
    bundle = Catalogue(Home.find()).bundle(chip, op)
    shares = [1.0]
    if bundle:
        for preferred in bundle.regimes.values():
            shares += [model.bandwidth_share for model in preferred.by_timing]
    return max(shares)


@pytest.mark.parametrize("timing", ["measured", "serving"])
@pytest.mark.parametrize("chip", [A2, A3, "ascend-910b4", "ascend-950pr-9599", H100, "h200-sxm"])
@pytest.mark.parametrize("op", sorted(FAMILIES.keys() - {"collective"}))
def test_no_answer_beats_the_bandwidth_past_the_cache(op, chip, timing):
    family = FAMILIES[op]
    profile = find_profile(chip)
    shapes = valid_grid_shapes(family)
    moved = np.array([bytes_moved(family, shape, profile) for shape in shapes.to_dict("records")])
    is_past_the_cache = moved > 1.1 * profile.chip().l2_bytes
    shares = (
        moved
        / predictor(chip, timing).estimate_many(op, shapes).low_us
        / profile.chip().memory_rate
    )
    assert is_past_the_cache.any()
    assert shares[is_past_the_cache].max() <= most_bandwidth_share(chip, op) * (1 + 1e-9)


@pytest.mark.parametrize("chip", [A2, H100])
@pytest.mark.parametrize(
    ("op", "sizes"), [("attention", (32, 8, 128)), ("attention", (8, 1, 128)), ("mla", (16,))]
)
def test_no_jump_between_draft_tokens_and_a_short_prompt(chip, op, sizes):
    # In the H100's MLA, the ninth token starts a third block of 64 rows (measured: 1.74).
    most = 1.8 if (chip, op) == (H100, "mla") else 1.6
    for batch in (1, 32):
        for kv_len in (1024, 32_768):
            drafts_us = predictor(chip).predict(op, (batch, 8, kv_len, *sizes))
            prompt_us = predictor(chip).predict(op, (batch, 9, kv_len, *sizes))
            assert 0.9 < prompt_us / drafts_us < most, (batch, kv_len)


def test_a_donor_is_of_the_same_generation_and_does_the_same_work():
    catalogue = Catalogue(Home.find())

    def origin(chip, op, regime):
        family = FAMILIES[op]
        return catalogue.resolve(family, find_profile(chip))[family.regimes.index(regime)].origin

    assert origin("910-9362", "collective", "all_reduce") == f"{A3} all_reduce"
    assert origin("910b4", "collective", "all_reduce") == f"{A2} all_reduce"
    assert origin("950dt-9591", "attention", "decode-bf16").startswith("ascend-950pr")
    assert origin(H100, "elementwise", "softmax-fp16") == f"{H100} rms_norm-fp16"
    with pytest.raises(UnmeasuredError):
        Predictor(H100, strict=True).predict("elementwise", ("softmax", 64, 4096))


def test_narrower_weights_make_a_decode_faster():
    def time_us(op, sizes, dtype):
        shape = dict(zip(FAMILIES[op].required, sizes, strict=True))
        return predictor(A2, "serving").predict(op, {**shape, "dtype": dtype})

    for op, sizes in (("gemm", (4, 16_384, 8192)), ("moe", (64, 4096, 2048, 64, 8))):
        assert (
            time_us(op, sizes, "w4a16") < time_us(op, sizes, "w8a16") < time_us(op, sizes, "bf16")
        )
        assert time_us(op, sizes, "w4a8") < time_us(op, sizes, "w8a8")


def test_an_fp8_cache_speeds_latent_attention_only_where_memory_limits_it():
    def fp8_over_bf16(heads):
        shape = {"batch": 64, "q_len": 1, "kv_len": 8192, "heads": heads}
        fp8_us = predictor(H100).predict("mla", {**shape, "dtype": "fp8"})
        return fp8_us / predictor(H100).predict("mla", {**shape, "dtype": "bf16"})

    assert fp8_over_bf16(heads=16) < 0.65
    assert fp8_over_bf16(heads=128) > 0.8


def test_the_expert_intervals_hold_their_own_rows(shared):
    rows = pd.read_csv(shared / f"data/tables/{A2}/moe.csv").query("dtype == 'w8a8'")
    assert covered(predictor(A2).estimate_many("moe", rows), rows.latency_us) > 0.85


def test_a_model_of_one_head_size_is_unsure_of_another(shared, home, untracked):
    rows = pd.read_csv(shared / f"data/tables/{H100}/attention.csv").query("q_len == 1")
    workflows.train(
        "attention",
        hardware=H100,
        data=rows.query("head_dim == 128").sample(300, random_state=0),
        trials=1,
    )
    other = rows.query("head_dim == 64")
    assert covered(Predictor(H100).estimate_many("attention", other), other.latency_us) > 0.85


def test_a_cold_cache_costs_a_long_prompt_only_one_read():
    shape = (1, 8192, 8192, 32, 8, 128)
    assert predictor(A2, "serving").predict("attention", shape) < 1.05 * predictor(A2).predict(
        "attention", shape
    )


def test_a_time_that_is_mostly_the_hosts_leaves_an_extrapolated_rest():
    shape = {"m": 1, "n": 256, "k": 256, "dtype": "fp8_block"}
    assert predictor(H100, "measured").estimate("gemm", shape).source == "model"
    serving = predictor(H100, "serving").estimate("gemm", shape)
    assert serving.source == "extrapolated"
    assert serving.predicted_us < 15
