import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from opperf_ml import Predictor, ShapeError, StepModel, UnmeasuredError, UsageError
from opperf_ml.step import kernel, tables
from tests.llm.configs import ARCHITECTURES, CONFIGS, DENSE, WINDOWED

new_tokens = st.one_of(st.integers(1, 10), st.integers(1, 200), st.integers(1, 9000))
requests = st.tuples(new_tokens, st.integers(0, 2000) | st.integers(0, 200_000))
batches = st.lists(requests, min_size=1, max_size=12)


def part(step, batch, name):
    return next(each for each in step.breakdown(batch) if each.name == name)


@pytest.mark.parametrize("hardware", ["ascend-910b2", "h100-sxm"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_step_is_the_sum_of_its_breakdown(make, name, hardware):
    step = make(name, hardware)

    @given(batches)
    @settings(max_examples=15)
    def check(batch):
        parts_us = sum(part.time_us for part in step.breakdown(batch))
        assert parts_us == pytest.approx(step.predict(batch), rel=1e-9)
        assert step.predict(batch[::-1]) == step.predict(batch)

    check()


def test_so_it_is_with_an_engine_other_ranks_and_a_correction(make):
    step = make("moe", "ascend-910-9392", ep=8, engine="vllm")
    step.observe([(1, 500)] * 4, 30_000)

    @given(batches, batches)
    @settings(max_examples=15)
    def check(batch, other):
        parts_us = sum(part.time_us for part in step.breakdown(batch, others=[other]))
        assert parts_us == pytest.approx(step.predict(batch, others=[other]), rel=1e-9)

    check()


def operators_us(step, batch):
    predictor = Predictor(timing="serving")
    return sum(
        part.calls * predictor.predict(part.op, *part.shapes) for part in step.breakdown(batch)
    )


def test_but_for_evening_out_a_uniform_batch_is_the_sum_of_its_operators(monkeypatch):
    monkeypatch.setattr(tables, "_evened_table", lambda table: table)
    monkeypatch.setattr(tables, "_evened_curves", lambda curves: curves)
    step = StepModel(WINDOWED, tp=2)
    # These lie on the grid of curves, and six of any take longer than one.
    for request in [(1, 4095), (1, 8191), (512, 0), (2048, 0)]:
        batch = [request] * 6
        # The attention time is rounded to a nanosecond, and some trees are summed in fp32.
        assert step.predict(batch) == pytest.approx(operators_us(step, batch), rel=1e-6)


@pytest.mark.parametrize("request_", [(1, 1535), (4, 700), (100, 0), (512, 3001)])
def test_evening_out_keeps_a_uniform_batch_near_that_sum(make, request_):
    step = make("windowed")
    batch = [request_] * 6
    new, cached = request_
    shape = part(step, batch, "attention").shapes[0]
    assert (shape["batch"], shape["q_len"], shape["kv_len"]) == (6, new, new + cached)
    assert part(step, batch, "window attention").shapes == ({**shape, "window": 1024},)
    assert part(step, batch, "LM head").shapes[0]["m"] == 6
    assert part(step, batch, "mlp down").shapes[0]["m"] == 6 * new
    # A dip in the operators' times is filled in, and attention is interpolated between curves.
    assert step.predict(batch) == pytest.approx(operators_us(step, batch), rel=0.05)


def test_a_mixed_batch_pays_one_attention_launch(make):
    step = make()
    decodes = [(1, 2000)] * 64
    prompt = [(2048, 0)]
    apart = [part(step, batch, "attention").time_us for batch in (decodes, prompt)]
    launch_us = part(step, [(1, 127)], "attention").time_us
    together_us = part(step, decodes + prompt, "attention").time_us
    assert max(apart) < together_us < sum(apart) - launch_us / 2


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize(("hardware", "engine"), [("ascend-910-9392", "vllm"), ("h100-sxm", None)])
def test_adding_a_request_never_makes_a_step_much_faster(make, name, hardware, engine):
    step = make(name, hardware, engine=engine)

    @given(batches, requests, st.integers(1, 40))
    @example([(64, 100_000)], (64, 0), 1)
    def check(batch, added, repeats):
        assert step.predict([*batch * repeats, added]) >= 0.95 * step.predict(batch * repeats)

    check()


@pytest.mark.parametrize("hardware", ["ascend-910b2", "h100-sxm"])
def test_mla_has_no_jump_but_the_engines_own(make, hardware):
    times = [make("latent", hardware).predict([(new, 30_000)] * 8) for new in range(2, 40)]
    assert np.max(np.divide(times[1:], times[:-1])) < 1.5


def test_mla_absorbs_for_decodes_and_expands_for_prefills(make):
    sizes = {
        each.name: each.shapes
        for each in make("latent", engine="vllm").breakdown([(1, 500)] * 3 + [(256, 1000)])
    }
    assert [sizes["q absorption"][0]["m"], sizes["kv expansion"][0]["m"]] == [3, 1256]
    assert [s["batch"] for s in sizes["latent attention"] + sizes["prefill attention"]] == [3, 1]


def test_every_token_count_has_an_anchor_just_above_it():
    for tokens in (*range(4090, 4200), 8191, 8192, 8193, 500_001, 2**20):
        assert tokens <= kernel.table_row(float(tokens))[1] <= tokens * (1 + 1 / 128)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_largest_batches_get_an_answer(make, name):
    step = make(name, "h100-sxm")
    for batch in (
        [(10_000_000, 0)] * 300,
        [(1, 9_999_999)] * 20_000,
        [(129, 9_999_871), (5_000_001, 4_999_999)],
    ):
        assert (
            step.predict([(1, 0)])
            < step.predict(batch)
            < step.predict(batch, quantile=0.99)
            < math.inf
        )


def test_quantiles_rise(make):
    times = [
        make().predict([(1, 900), (300, 0)], quantile=level)
        for level in np.linspace(0.0001, 0.9999, 97)
    ]
    assert times == sorted(times)
    assert times[0] < make().predict([(1, 900), (300, 0)]) < times[-1]


def test_a_batch_may_come_in_any_form(make):
    step = make()
    batch = [(1, 1535), (512, 0)]
    forms = (
        tuple(batch),
        iter(batch),
        np.array(batch),
        np.array(batch, float),
        [list(np.array(r)) for r in batch],
    )
    assert {step.predict(each) for each in forms} == {step.predict(batch)}
    assert (step.predict([]), step.breakdown([])) == (0, [])


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([(1, 5), (0, 5)], "request 1: new tokens is 0"),
        ([(1, -1)], "cached tokens is -1"),
        ([(1.5, 0)], "new tokens is 1.5"),
        ([(1, math.nan)], "cached tokens is nan"),
        ([(2**40, 0)], "from 1 to 10,000,000"),
        ([(9_000_000, 9_000_000)], "at most 10,000,000"),
        ([(1, 2, 3), (4,)], "request 0 .* a pair"),
        ((1, 1535), "request 0 is 1"),
        (["12"], "a pair"),
        (None, "the batch is None"),
    ],
)
def test_a_bad_request_is_named(make, batch, message):
    step = make()
    calls = (step.predict, step.breakdown, lambda b: step.observe(b, 1e4))
    for call in (*calls, lambda b: step.max_tokens_within(1e4, b, limit=5)):
        with pytest.raises(ShapeError, match=message):
            call(batch)


def test_a_bad_quantile_is_refused(make):
    with pytest.raises(UsageError, match="quantile is 90"):
        make().predict([(1, 1)], quantile=90)


def test_strict_refuses_at_load_rather_than_in_a_scheduler():
    with pytest.raises(UnmeasuredError, match="mi210"):
        StepModel(DENSE, "mi210", strict=True)
