"""`simulate` when it schedules for TTFT and TPOT targets."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opperf_ml import DataError, Pool, UsageError, simulate
from opperf_ml.simulation.scenario import Scenario
from opperf_ml.step.deadlines import policy

LENGTHS = {"input_tokens": 1000, "output_tokens": 50}


@pytest.fixture(scope="module")
def step(make):
    return make(tp=1)


@pytest.fixture(scope="module")
def tpot_ms(step):
    """A target that leaves prompts about half of the time."""
    return 2.5 * step.predict([(1, 1000)] * 8) / 1000


def work_ms(step, tokens):
    return step.predict([(tokens, 0)]) / 1000


def served(step, listeners=(), **keywords):
    """Each request's figures, without the further runs that `simulate` makes for intervals."""
    fleet, traffic = Scenario(step, **keywords).build()
    return fleet.serve(traffic, listeners=listeners).requests.columns()


def good(requests):
    is_late = requests["ttft_us"] > requests["ttft_target_us"]
    return ~(is_late | (requests["tpot_us"] > requests["tpot_target_us"]))


def mixed_load(step, tpot_ms, busy_share=0.35):
    """One prompt in ten is long, and has longer to start."""
    input_tokens = np.where(np.arange(200) % 10 == 3, 16_000, 500)
    long_ms = work_ms(step, 16_000)
    return {
        "arrivals": {
            "input_tokens": input_tokens,
            "output_tokens": np.random.default_rng(0).integers(20, 100, 200),
            "ttft_target_ms": np.where(input_tokens > 500, 6 * long_ms, long_ms / 2),
        },
        "rate": 1000 * busy_share / (0.1 * long_ms + 0.9 * work_ms(step, 500)),
        "tpot_ms": tpot_ms,
    }


def test_more_requests_meet_their_targets_than_under_any_token_budget(step, tpot_ms):
    load = mixed_load(step, tpot_ms)
    stock_shares = [
        good(served(step, **load, deadlines=False, max_batch_tokens=budget)).mean()
        for budget in (256, 1024, 8192)
    ]
    assert good(served(step, **load)).mean() > max(stock_shares) + 0.08


def test_skipping_idle_steps_changes_little(step, tpot_ms, monkeypatch):
    load = mixed_load(step, tpot_ms)
    skipping = served(step, **load)
    monkeypatch.setattr(policy, "_MOST_IDLE_STEPS", 1)
    stepping = served(step, **load)
    for figure in ("ttft_us", "tpot_us"):
        assert skipping[figure].mean() == pytest.approx(stepping[figure].mean(), rel=0.1)


def test_interactive_requests_keep_their_own_targets_beside_batch_work(step, tpot_ms):
    ttft_ms = work_ms(step, 8000)
    log = {
        "arrival_ms": [0] * 20 + [ttft_ms * number for number in range(1, 21)],
        "input_tokens": [8000] * 20 + [200] * 20,
        "output_tokens": 40,
        "ttft_target_ms": [None] * 20 + [ttft_ms] * 20,
        "tpot_target_ms": [None] * 20 + [tpot_ms] * 20,
    }
    assert good(served(step, arrivals=log, deadlines=True)).all()
    assert not good(served(step, arrivals=log))[20:30].any()


def test_a_requests_own_target_replaces_the_servers(step):
    log = {"arrival_ms": [0, 1], **LENGTHS, "ttft_target_ms": [0.001, None]}
    run = simulate(step, arrivals=log, ttft_ms=5000)
    assert run.per_request["ttft_target_us"].tolist() == [1, 5e6]
    assert np.isnan(run.per_request["tpot_target_us"]).all()
    assert run.good_share() == 0.5
    assert run.good_share(ttft_ms=5000) == 1


def test_counting_targets_alone_leaves_the_batches_as_they_were(step):
    load = {"rate": 20, "requests": 50, **LENGTHS}
    counted = served(step, **load, ttft_ms=100, deadlines=False)
    assert counted["ttft_us"].tolist() == served(step, **load)["ttft_us"].tolist()


@pytest.mark.parametrize("waits_in_works", [4, 8])
def test_a_long_prompt_is_served_within_the_longest_wait(step, tpot_ms, waits_in_works):
    long_ms = work_ms(step, 16_000)
    short_ms = work_ms(step, 1000)
    count = int(12 * long_ms / short_ms)
    log = {
        "arrival_ms": short_ms * np.arange(count),
        "input_tokens": np.where(np.arange(count) == 10, 16_000, 1000),
        "output_tokens": 30,
    }
    max_wait_ms = waits_in_works * long_ms
    targets = {"ttft_ms": long_ms / 2, "tpot_ms": 3 * tpot_ms, "max_wait_ms": max_wait_ms}
    waited_ms = served(step, arrivals=log, **targets)["ttft_us"][10] / 1000
    assert 0.6 * max_wait_ms < waited_ms <= max_wait_ms


def test_target_ms_bounds_the_gap_between_tokens(step, tpot_ms):
    def longest_step_ms(**bound):
        times_us = []
        listeners = [lambda stretch, _: times_us.append(stretch.first_step_us)]
        served(step, listeners, **mixed_load(step, tpot_ms), **bound)
        return max(times_us) / 1000

    assert longest_step_ms(target_ms=2 * tpot_ms) <= 2 * tpot_ms < longest_step_ms()


logs = st.lists(
    st.fixed_dictionaries(
        {
            "arrival_ms": st.integers(0, 300),
            "input_tokens": st.integers(1, 3000),
            "output_tokens": st.integers(1, 300),
            "prefix_id": st.integers(0, 2),
            "ttft_target_ms": st.sampled_from([None, 0.01, 50, 1e9]),
            "tpot_target_ms": st.sampled_from([None, 0.01, 2, 4, 1e9]),
        }
    ),
    min_size=1,
    max_size=20,
)


@settings(max_examples=40)
@given(
    rows=logs,
    options=st.sampled_from([{"tp": 1}, {"pp": 2}, {"speculative_tokens": 2}]),
    cache_tokens=st.sampled_from([4000, 100_000]),
    limits=st.fixed_dictionaries(
        {
            "max_requests": st.sampled_from([1, 3, 64]),
            "max_batch_tokens": st.sampled_from([256, 8192]),
            "max_wait_ms": st.sampled_from([1, 500, None]),
            "target_ms": st.sampled_from([None, 0.01, 10]),
        }
    ),
)
def test_every_request_is_served_whole_whatever_its_targets(
    make, rows, options, cache_tokens, limits
):
    step = make(**options)
    log = {name: [row[name] for row in rows] for name in rows[0]}
    log["prefix_tokens"] = [tokens // 2 for tokens in log["input_tokens"]]
    memory = step.memory()
    memory = replace(memory, kv_bytes=cache_tokens * memory.kv_bytes_per_token)
    computed = []

    def listen(stretch, _):
        for batch in filter(None, stretch.batches):
            assert batch.new_tokens <= limits["max_batch_tokens"]
            assert len(batch.decodes) + len(batch.chunks) <= limits["max_requests"]
            computed.extend(chunk.tokens for chunk in batch.chunks)

    requests = served(step, [listen], arrivals=log, deadlines=True, memory=memory, **limits)
    assert ((requests["ttft_us"] > 0) & (requests["latency_us"] < math.inf)).all()
    if not requests["preemptions"].any():
        assert sum(computed) == (requests["input_tokens"] - requests["cached_tokens"]).sum()


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"ttft_ms": 0}, "ttft_ms"),
        ({"tpot_ms": math.nan}, "tpot_ms"),
        ({"ttft_ms": 100, "max_wait_ms": -1}, "max_wait_ms"),
        ({"max_wait_ms": 1000}, "turns on"),
        ({"deadlines": True}, "needs targets"),
        ({"deadlines": "yes"}, "true or false"),
        ({"ttft_ms": 100, "chunked_prefill": False}, "only counted"),
        ({"ttft_ms": 100, "decode_only": True}, "only counted"),
    ],
)
def test_settings_that_make_no_sense_are_refused(step, keywords, words):
    with pytest.raises(UsageError, match=words):
        simulate(step, rate=1, **LENGTHS, **keywords)


def test_deadlines_are_refused_beside_a_prefill_pool(step):
    with pytest.raises(UsageError, match="only counted"):
        simulate(step, rate=1, **LENGTHS, ttft_ms=100, prefill=Pool(step))


@pytest.mark.parametrize("target", [0, -5, "soon"])
def test_a_bad_target_in_a_log_is_named(step, target):
    log = {"arrival_ms": [0, 1], **LENGTHS, "tpot_target_ms": [50, target]}
    with pytest.raises(DataError, match="tpot_target_ms"):
        simulate(step, arrivals=log)


def test_the_command_gives_the_share_within_targets_and_the_longest_wait(run, config_file):
    words = ["simulate", "--model", config_file, "--hardware", "ascend-910b2", "--rate", 5]
    words += ["--input-tokens", 500, "--output-tokens", 20, "--requests", 20]
    outcome = run(*words, "--ttft-ms", 5000, "--tpot-ms", 500)
    assert "100.0% of the requests meet their targets" in outcome.out
    assert "Longest wait" in outcome.out
