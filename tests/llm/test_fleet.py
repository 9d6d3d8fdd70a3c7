"""`simulate` with many replicas, pools, pipelines, prefixes and each engine's batching."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opperf_ml import Pool, StepModel, UsageError, simulate
from opperf_ml.simulation import capacity, pricing, scenario
from opperf_ml.simulation.delays import NO_DELAY, front_end_delay, hand_over_delay
from opperf_ml.simulation.prefix_cache import PrefixCache
from opperf_ml.simulation.scenario import Scenario

A3 = "ascend-910-9392"
LENGTHS = {"input_tokens": 1000, "output_tokens": 50}


def with_cache_of(step, tokens):
    memory = step.memory()
    return replace(memory, kv_bytes=tokens * memory.kv_bytes_per_token)


def steps_of(step, **keywords):
    """The batches of the pool that decodes, as (steps, token counts), and what was served."""
    fleet, traffic = Scenario(step, **keywords).build()
    heard = []

    def listen(stretch, replicas):
        heard.extend((stretch.steps, batch.token_counts()) for batch in stretch.batches if batch)

    return heard, fleet.serve(traffic, listeners=[listen])


logs = st.lists(
    st.fixed_dictionaries(
        {
            "arrival_ms": st.integers(0, 300),
            "input_tokens": st.integers(1, 3000),
            "output_tokens": st.integers(1, 400),
            "prefix_id": st.integers(0, 2),
        }
    ),
    min_size=1,
    max_size=25,
).map(
    lambda rows: (
        {name: [row[name] for row in rows] for name in rows[0]}
        | {"prefix_tokens": [min(row["input_tokens"], 700) for row in rows]}
    )
)
FLEETS = {
    "dense": ({"engine": "vllm"}, {"replicas": 3, "router": "prefix"}),
    "in step": ({"name": "moe", "hardware": A3, "ep": 8, "engine": "sglang"}, {"replicas": 8}),
    "pipeline": ({"pp": 3, "engine": "vllm"}, {"replicas": 2, "router": "round_robin"}),
    "whole prompts": ({"hardware": "h100-sxm", "engine": "trtllm"}, {"chunked_prefill": False}),
}


@pytest.mark.parametrize("is_split", [False, True], ids=["one pool", "two pools"])
@pytest.mark.parametrize("fleet", FLEETS)
def test_requests_and_tokens_are_conserved(make, fleet, is_split):
    deployment, keywords = FLEETS[fleet]
    step = make(**deployment)
    prefill = Pool(step, max_batch_tokens=1024) if is_split else None

    @given(logs, st.sampled_from([None, 1, 5]))
    @settings(max_examples=20)
    def check(log, concurrency):
        load = {"arrivals": log, "concurrency": concurrency, "max_batch_tokens": 512}
        heard, served = steps_of(step, **load, **keywords, prefill=prefill)
        requests = served.requests
        assert (requests.arrival_us < requests.first_token_us).all()
        assert (requests.first_token_us <= requests.last_token_us).all()
        computed = sum(steps * sum(new for new, _ in counts) for steps, counts in heard)
        prompts = 0 if is_split else sum(log["input_tokens"]) - requests.hit_tokens.sum()
        assert computed == prompts + sum(log["output_tokens"]) - len(log["output_tokens"])

    check()


@pytest.mark.parametrize("fleet", FLEETS)
def test_a_tight_cache_loses_no_request_and_a_seed_repeats(make, fleet):
    deployment, keywords = FLEETS[fleet]
    step = make(**deployment)

    @given(logs, st.integers(0, 9))
    @settings(max_examples=10)
    def check(log, seed):
        load = {"arrivals": log, "concurrency": 20, "output_spread": 0.1, "seed": seed}
        runs = [simulate(step, **load, **keywords, memory=with_cache_of(step, 3500)) for _ in "ab"]
        assert runs[0] == runs[1]
        assert np.isfinite(runs[0].per_request["latency_us"]).all()

    check()


@pytest.mark.parametrize("fleet", FLEETS)
def test_skipping_equal_steps_changes_next_to_nothing(make, fleet, monkeypatch):
    deployment, keywords = FLEETS[fleet]
    load = {"rate": 8, "requests": 40, "input_tokens": 600, "output_tokens": 150, **keywords}
    _, skipping = steps_of(make(**deployment), **load)
    monkeypatch.setattr(pricing, "_straight_steps", lambda batch: 1)
    _, stepping = steps_of(make(**deployment), **load)
    figures = vars(stepping.requests.figures())
    for name in ("mean_ttft_us", "mean_tpot_us"):
        assert vars(skipping.requests.figures())[name] == pytest.approx(figures[name], rel=0.02)


def test_a_fleet_serves_its_replicas_times_the_load(make):
    step = make(engine="vllm")
    one = simulate(step, concurrency=8, **LENGTHS)
    four = simulate(step, concurrency=32, replicas=4, **LENGTHS)
    assert four.output_tokens_per_s == pytest.approx(4 * one.output_tokens_per_s, rel=0.02)
    assert four.mean_tpot_us == pytest.approx(one.mean_tpot_us, rel=0.02)
    assert (one.devices, four.devices) == (2, 8)
    assert np.bincount(four.per_request["replica"]).tolist() == [32] * 4


def test_one_ranks_prompt_delays_the_ranks_that_share_its_experts(make):
    step = make("moe", A3, ep=4)
    log = {"arrival_ms": [0, 20], "input_tokens": [10, 8000], "output_tokens": [30, 1]}
    alone = simulate(step, arrivals=log, replicas=2, requests=1).per_request["latency_us"][0]
    beside = simulate(step, arrivals=log, replicas=2).per_request
    assert beside["replica"].tolist() == [0, 1]
    assert beside["latency_us"][0] - alone > 0.8 * step.predict([], others=[[(8000, 0)]])


def test_answers_that_vary_by_a_hundredth_change_little_among_ranks_in_step(make):
    step = make("moe", A3, ep=16, engine="vllm")
    load = {"concurrency": 16, "requests": 16, "input_tokens": 4000, "output_tokens": 200}
    even = simulate(step, **load)
    spread = simulate(step, **load, output_spread=0.01)
    assert spread.mean_tpot_us == pytest.approx(even.mean_tpot_us, rel=0.03)
    assert (spread.requests, spread.replicas) == (16, 1)


def test_a_few_batches_price_a_wide_group_as_all_of_them_would(make):
    step = make("moe", A3, ep=32)
    load = {"concurrency": 200, "requests": 400, "output_spread": 0.5, "replicas": 16}
    fleet, traffic = Scenario(step, **load, **LENGTHS).build()
    ratios = []

    def compare(stretch, replicas):
        ours, *others = [batch.token_counts() if batch else [] for batch in stretch.batches]
        ratios.append(stretch.first_step_us / step.predict(ours, others=others))

    fleet.serve(traffic, listeners=[compare])
    assert np.mean(np.abs(np.log(ratios))) < 0.01


def test_a_pipeline_overlaps_the_chunks_of_a_prompt_but_not_the_tokens_of_an_answer(make):
    step = make(pp=4)
    load = {"concurrency": 1, "requests": 1, "input_tokens": 8192, "output_tokens": 20}
    run = simulate(step, **load, max_batch_tokens=512)
    in_turn_us = sum(step.predict([(512, cached)]) for cached in range(0, 8192, 512))
    assert in_turn_us / 4 < run.mean_ttft_us < in_turn_us / 2.5
    assert run.mean_tpot_us == pytest.approx(step.predict([(1, 8200)]), rel=0.01)


def test_a_split_request_waits_for_its_prompt_and_then_its_cache(make):
    prefill = make(engine="vllm", tp=1)
    decode = make(engine="vllm")
    run = simulate(decode, concurrency=1, requests=1, **LENGTHS, prefill=Pool(prefill))
    delays = (front_end_delay(prefill), hand_over_delay(prefill, decode))
    waits_us = sum(delay.request_us + 1000 * delay.token_us for delay in delays)
    assert run.mean_ttft_us == pytest.approx(prefill.predict([(1000, 0)]) + waits_us)
    assert (run.replicas, run.devices) == (2, 3)
    copy_us = 1000 * hand_over_delay(prefill, decode).token_us
    assert copy_us == pytest.approx(1000 * prefill.memory().kv_bytes_per_token / 25e3)


def test_a_prefill_pool_keeps_prompts_out_of_the_decodes(make):
    step = make(engine="vllm")
    load = {"concurrency": 16, "input_tokens": 8000, "output_tokens": 50, "output_spread": 0.5}
    mixed = simulate(step, **load, replicas=2)
    split = simulate(step, **load, replicas=1, prefill=Pool(step))
    assert split.mean_tpot_us < mixed.mean_tpot_us / 2


@pytest.mark.parametrize(
    ("engine", "mixes", "cuts"),
    [("vllm", True, True), ("sglang", False, True), ("trtllm", True, False)],
)
def test_each_engine_forms_its_own_batches(make, engine, mixes, cuts, monkeypatch):
    monkeypatch.setattr(scenario, "front_end_delay", lambda step: NO_DELAY)  # So prompts queue.
    step = make(hardware="h100-sxm", engine=engine)
    load = {"concurrency": 8, "output_spread": 0.5, "max_batch_tokens": 1500}
    heard, _ = steps_of(step, **load, **LENGTHS)
    sizes = [{new for new, _ in counts} for _, counts in heard]
    assert any(1 in news and len(news) > 1 for news in sizes) == mixes
    assert any(news - {1, 1000} for news in sizes) == cuts


def test_trtllm_reserves_each_answer_and_so_never_preempts(make):
    load = {"concurrency": 8, "input_tokens": 500, "output_tokens": 2000}
    preemptions = {}
    for engine in ("vllm", "trtllm"):
        step = make(hardware="h100-sxm", engine=engine)
        preemptions[engine] = simulate(step, **load, memory=with_cache_of(step, 6000)).preemptions
    assert preemptions["vllm"] > preemptions["trtllm"] == 0


def test_a_request_misses_the_batch_that_is_chosen_ahead(make):
    step = make()
    log = {"arrival_ms": [0, 50], "input_tokens": [10, 10], "output_tokens": [500, 1]}
    first_us = {}
    for ahead in (False, True):
        first_us[ahead] = simulate(step, arrivals=log, async_scheduling=ahead).per_request[
            "ttft_us"
        ]
    on_idle_us, on_busy_us = first_us[True] - first_us[False]
    assert on_idle_us == 0
    assert on_busy_us == pytest.approx(step.predict([(1, 40)]), rel=0.05)


def test_a_burst_queues_for_the_front_end(make):
    step = make(engine="vllm")
    log = {"arrival_s": [0, 0], "input_tokens": [1, 1_000], "output_tokens": 1}
    delay = front_end_delay(step)
    first_us, _ = simulate(step, arrivals=log).per_request["ttft_us"]
    assert first_us == pytest.approx(delay.request_us + delay.token_us + step.predict([(1, 0)]))
    assert front_end_delay(make()) == (0, 0)


def test_a_hit_covers_whole_blocks_and_never_the_last_token(make):
    log = {"arrival_s": [0, 1, 2], "input_tokens": [1000, 1000, 512], "output_tokens": 1}
    log |= {"prefix_id": "system", "prefix_tokens": [700, 700, 512]}
    run = simulate(make(), arrivals=log)
    assert run.per_request["cached_tokens"].tolist() == [0, 640, 384]
    assert run.per_request["ttft_us"][1] == pytest.approx(make().predict([(360, 640)]))
    assert run.hit_share == pytest.approx(1024 / 2512)
    assert simulate(make(), arrivals=log, prefix_caching=False).hit_share == 0


def test_a_logs_own_cached_tokens_are_used(make):
    log = {"arrival_s": [0], "input_tokens": 1000, "output_tokens": 1, "cached_tokens": 900}
    assert simulate(make(), arrivals=log).mean_ttft_us == pytest.approx(
        make().predict([(100, 900)])
    )


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    cache = PrefixCache(block_tokens=1)
    old = (("a", 100), ("b", 100))
    new = (("c", 100),)
    for prefix in (old, new):
        cache.acquire(prefix)
        cache.release(prefix, cached_tokens=0)
    cache.evict_down_to(170)
    assert [cache.hit_tokens(prefix, 1000) for prefix in (old, new)] == [70, 100]
    assert cache.shared_tokens == 0


def test_a_small_cache_forgets_prefixes_and_a_router_can_follow_them(make):
    step = make()
    log = {"input_tokens": 2100, "output_tokens": 5, "prefix_tokens": 2048}
    log["prefix_id"] = list(range(9)) * 10

    def hit_share(cache_tokens, router):
        memory = with_cache_of(step, cache_tokens)
        load = {"arrivals": log, "concurrency": 1, "replicas": 2}
        return simulate(step, **load, router=router, memory=memory).hit_share

    assert hit_share(100_000, "round_robin") > 0.75
    assert hit_share(14_000, "round_robin") == 0
    assert hit_share(14_000, "prefix") > 0.85


def test_running_requests_share_one_copy_of_a_prefix(make):
    step = make()
    log = {"input_tokens": [4100] * 20, "output_tokens": 100, "prefix_id": 0, "prefix_tokens": 4096}
    heard, served = steps_of(step, arrivals=log, concurrency=20, memory=with_cache_of(step, 8000))
    assert max(len(counts) for _, counts in heard) == 20
    assert not served.requests.preemptions.any()


def test_an_overload_is_named_with_the_rate_that_holds(make, caplog):
    step = make(engine="vllm")
    log = {"input_tokens": [2000] * 1500, "output_tokens": 100}
    with caplog.at_level(logging.WARNING):
        swamped = simulate(step, arrivals=log, rate=500, max_requests=32)
    assert swamped.overloaded
    assert f"{swamped.highest_rate:.3g}" in swamped.warnings[0]
    assert "overloaded" in caplog.text
    assert swamped.requests_per_s == pytest.approx(swamped.highest_rate, rel=0.05)
    held = simulate(step, arrivals=log, rate=0.85 * swamped.highest_rate, max_requests=32)
    assert not held.overloaded
    assert held.mean_ttft_us < swamped.mean_ttft_us / 20


@pytest.mark.parametrize(
    ("options", "load", "said"),
    [
        ({"speculative_tokens": 2}, {"concurrency": 1}, "never accepted"),
        ({}, {"concurrency": 32, "output_spread": 0.5}, "warmup_requests=32"),
        ({}, {"concurrency": 4, "target_ms": 0.1}, "cannot be met"),
        ({}, {"concurrency": 1, "chunked_prefill": False, "max_batch_tokens": 64}, "not chunked"),
    ],
)
def test_an_answer_that_is_not_what_it_seems_says_so(make, options, load, said):
    assert said in " ".join(simulate(make(**options), **load, **LENGTHS).warnings)
    assert simulate(make(), concurrency=1, **LENGTHS).warnings == ()


def test_a_warm_up_leaves_the_opening_burst_out(make):
    load = {"concurrency": 32, "output_spread": 0.5, **LENGTHS}
    whole = simulate(make(), **load)
    warm = simulate(make(), **load, warmup_requests=32)
    assert warm.mean_ttft_us == pytest.approx(whole.per_request["ttft_us"][32:].mean())
    assert warm.p99_ttft_us < whole.p99_ttft_us / 2
    assert warm.warnings == ()


def test_the_share_within_targets_counts_a_request_that_meets_both(make):
    log = {"arrival_s": [0, 1, 2, 3], "input_tokens": [10, 10, 8000, 10]}
    run = simulate(make(), arrivals=log | {"output_tokens": [1, 9, 9, 9]})
    short_ms = run.per_request["ttft_us"][0] / 1000 * 1.01
    assert run.good_share(ttft_ms=short_ms) == 0.75
    assert run.good_share(ttft_ms=short_ms, tpot_ms=0.001) == 0.25


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rate": 1e-310}, "three years"),
        ({"rate": float("inf")}, "positive number"),
        ({"rate": 1, "replicas": 3}, "multiple of the 2"),
        ({"rate": 1, "replicas": 10**9}, "at most 4,096"),
        ({"rate": 1, "router": "random"}, "round_robin"),
        ({"rate": 1, "prefill": "pool"}, "must be a Pool"),
        ({"concurrency": 2, "warmup_requests": 8}, "at most 7"),
        ({"rate": 1, "target_ms": 50, "chunked_prefill": False}, "cuts prompts"),
        ({"rate": 1, "prefix_caching": "no"}, "true or false"),
    ],
)
def test_a_bad_setting_is_named(make, keywords, message):
    with pytest.raises(UsageError, match=message):
        simulate(make("moe", A3, ep=4), **keywords, **LENGTHS)


def test_a_line_with_no_budget_gets_the_engines_default(config_file):
    step = StepModel.from_command(f"vllm serve {config_file.parent}", hardware="ascend-910b2")
    heard, _ = steps_of(step, concurrency=1, requests=1, input_tokens=5000, output_tokens=1)
    assert [counts for _, counts in heard] == [[(2048, 0)], [(2048, 2048)], [(904, 4096)]]


def test_two_pools_must_serve_one_model(make):
    with pytest.raises(UsageError, match="same model"):
        simulate(make(), rate=1, **LENGTHS, prefill=Pool(make("moe")))


def test_the_highest_rate_is_of_the_whole_log_and_not_of_its_head(make):
    step = make(engine="vllm")

    def highest_rate(input_tokens):
        log = {"input_tokens": input_tokens, "output_tokens": 4}
        return capacity.highest_rate(*Scenario(step, arrivals=log, rate=1).build())

    mixed = highest_rate(np.tile([50, 4000], 1000))
    assert highest_rate(np.repeat([50, 4000], 1000)) == pytest.approx(mixed, rel=0.2)
    assert highest_rate(np.repeat([4000, 50], 1000)) == pytest.approx(mixed, rel=0.2)


def test_a_busy_stretch_of_a_quiet_log_is_warned_of(make):
    step = make(engine="vllm")
    lengths = {"input_tokens": 8000, "output_tokens": 4}
    busy = simulate(step, arrivals={"arrival_s": [*np.arange(400) / 200, 3600], **lengths})
    (warning,) = busy.warnings
    assert warning.startswith("overloaded for a while")
    assert "to 2 s into the load" in warning
    assert not busy.overloaded
    even = simulate(step, arrivals={"arrival_s": np.arange(100), **lengths})
    assert not even.warnings


def test_a_share_given_as_the_memory_is_refused(make):
    with pytest.raises(UsageError, match="A share of the device is `memory_share=`"):
        simulate(make(), concurrency=1, memory=0.9, **LENGTHS)
