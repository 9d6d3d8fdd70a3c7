"""Tests that import vLLM. test_vllm.py runs them under each release."""

import json
import logging
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from opperf_ml import StepModel, simulate
from opperf_ml.engines.governor import Governor
from tests.engines.runs import (
    CHIP,
    TARGET_MS,
    TARGETED,
    assert_one_complaint,
    both_ways,
    complaints,
    engine,
    mixed_ms,
    operators,
    run,
    traffic,
)
from tests.engines.virtual_engine import Served, make_config, make_scheduler, scheduler_for, serve
from tests.llm.configs import DENSE, MOE

COMPARED_REQUESTS = 64


@both_ways
@pytest.mark.parametrize("shared_prefix", [0, 20_000])
def test_the_target_is_held_and_not_wasted(is_async, shared_prefix, caplog):
    stock, _ = run(None, requests=traffic(shared_prefix=shared_prefix), is_async=is_async)
    ours, scheduler = run(
        TARGETED, requests=traffic(shared_prefix=shared_prefix), is_async=is_async
    )
    assert (mixed_ms(stock) > TARGET_MS).mean() > 0.3
    assert (mixed_ms(ours) > TARGET_MS).mean() < 0.1
    assert np.median(mixed_ms(ours)) > 0.85 * TARGET_MS
    assert complaints(caplog) == []
    most_prompts_in_a_step = max(sum(new > 1 for new, _ in batch) for batch, _ in ours)
    assert most_prompts_in_a_step > 1
    vllm_bases = [base for base in type(scheduler).__mro__ if base.__module__.startswith("vllm")]
    assert any("Async" in base.__name__ for base in vllm_bases) == is_async


@both_ways
def test_without_a_target_it_only_learns_and_records(is_async, tmp_path, caplog):
    caplog.set_level(logging.INFO, "opperf_ml")
    files = {"trace": str(tmp_path / "steps.jsonl"), "correction": str(tmp_path / "learned.json")}
    stock, _ = run(None, is_async=is_async)
    ours, _ = run({"hardware": CHIP, **files}, is_async=is_async)
    assert ours == stock
    assert "mean error" in caplog.text
    trace = [json.loads(line) for line in (tmp_path / "steps.jsonl").read_text().splitlines()]
    for line, (batch, time_us) in zip(trace, ours, strict=True):
        assert sorted(map(tuple, line["batch"])) == sorted(batch)
        assert line["measured_us"] == pytest.approx(time_us, abs=0.1)
    resumed, scheduler = run({**TARGETED, **files}, is_async=is_async)
    assert scheduler._governor.step.observations == len(ours) + len(resumed)
    assert mixed_ms(resumed)[0] < 1.1 * TARGET_MS


@both_ways
def test_a_target_below_the_eager_floor_is_given_up_once_for_throughput(is_async, caplog):
    stock, _ = run(None, engine(200_000), is_async=is_async)
    ours, _ = run(TARGETED, engine(200_000), is_async=is_async)
    assert mixed_ms(ours).sum() < 1.4 * mixed_ms(stock).sum()
    assert_one_complaint(caplog, "cannot be met")


@both_ways
def test_a_launch_floor_that_is_assumed_and_not_there_is_unlearned(is_async):
    device = StepModel(DENSE, "ascend-910b2")
    settings = {"hardware": "ascend-910b2", "target_ms": 15}
    eager = StepModel(DENSE, "ascend-910b2", engine="vllm", capture_sizes=())
    assert eager.predict([(16, 0)]) > 20_000
    ours, _ = run(settings, lambda batch: device.predict(batch) + 1000, is_async=is_async)
    least_median_ms = 9 if is_async else 10
    # What is left of the floor hides the attention time, so a prompt's last chunks are a little
    # late. Async, with targets of 14 to 18 ms, 6 to 17% of steps are late, and 4 to 6% by a tenth.
    assert (mixed_ms(ours) > 15).mean() < (0.2 if is_async else 0.1)
    assert (mixed_ms(ours) > 16.5).mean() < 0.1
    assert np.median(mixed_ms(ours)) > least_median_ms


@pytest.mark.parametrize(
    "options", [{"long_prefill_token_threshold": 256}, {"kv_tokens": 9000}, {"policy": "priority"}]
)
def test_no_decode_waits_for_the_budget_whatever_else_limits_the_scheduler(options, caplog):
    requests = traffic(30)
    steps, _ = run(TARGETED, requests=requests, **options)
    gaps_ms = np.concatenate([np.diff(request.token_times_us) for request in requests]) / 1000
    assert np.quantile(gaps_ms, 0.99) <= max(mixed_ms(steps)) + 1e-6
    assert complaints(caplog) == []


def test_a_prompt_that_cannot_be_split_is_not_starved(monkeypatch):
    scheduler = make_scheduler(DENSE, TARGETED)
    requests = traffic(20)
    monkeypatch.setattr(scheduler.scheduler_config, "enable_chunked_prefill", False)
    serve(scheduler, requests, engine(), concurrency=12)
    assert all(request.is_complete for request in requests)


@pytest.mark.parametrize("broken", ["prompt_budget", "finished"])
def test_the_stock_scheduler_carries_on_when_we_raise(broken, monkeypatch, caplog):
    monkeypatch.setattr(Governor, broken, lambda *_: 1 / 0)
    steps, _ = run(TARGETED)
    assert max(sum(new for new, _ in batch) for batch, _ in steps) == 8192
    assert_one_complaint(caplog, "division by zero")


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        ({"max_wait_ms": 1000}, {}, "needs ttft_ms or tpot_ms"),
        ({"ttft_ms": 0}, {}, "positive number"),
        ({"trace": "steps.json", "correction": "./steps.json"}, {}, "name one file"),
        ({"target": 25}, {}, "did you mean target_ms"),
        ({"target_ms": "fast"}, {}, "positive number"),
        ({**TARGETED, "hardware": "h1000"}, {}, "h1000"),
    ],
)
def test_what_we_cannot_do_is_left_to_the_stock_scheduler(settings, options, reason, caplog):
    ours, _ = run(settings, requests=traffic(10), **options)
    stock, _ = run(None, requests=traffic(10), **options)
    assert ours == stock
    assert_one_complaint(caplog, reason)


def test_the_step_model_follows_vllms_config_and_the_environment(monkeypatch):
    monkeypatch.setenv("OPPERF_ML_SCHEDULER", '{"hardware": "Ascend910B3", "target_ms": 80}')
    described = {"model.layers.1.mlp.experts.0.up_proj.weight": "W8A8_DYNAMIC"}
    split = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    config = make_config(MOE, {}, parallel=split)
    config.quant_config = SimpleNamespace(quant_description=described)
    governor = scheduler_for(config)._governor
    assert repr(governor.step) == "<StepModel of 12 layers on ascend-910b3, tp=2, ep=2, w8a8>"
    assert governor.settings.target_ms == 80
    monkeypatch.delenv("OPPERF_ML_SCHEDULER")
    assert make_scheduler(DENSE, {})._governor.step.hardware == "cpu"


@pytest.mark.parametrize(
    ("load", "limits"),
    [
        ({"concurrency": 16, "input_tokens": 3000, "output_tokens": 100}, {}),
        (
            {"concurrency": 40, "input_tokens": 300, "output_tokens": 150},
            {"max_requests": 24, "max_batch_tokens": 512},
        ),
        ({"concurrency": 16, "input_tokens": 2000, "output_tokens": 300}, {"kv_tokens": 20_000}),
        ({"rate": 30, "input_tokens": 1500, "output_tokens": 60}, {}),
    ],
)
@both_ways
def test_simulate_agrees_with_the_real_scheduler(load, limits, is_async):
    limits = {"max_requests": 256, "max_batch_tokens": 8192, "kv_tokens": 2**20, **limits}
    limits["async_scheduling"] = is_async
    # Async, vLLM frees a finished request's cache a step later. With preemptions, that is 3.1%.
    tolerance = 0.04 if is_async else 0.03
    real = real_figures(load, **limits)
    assert simulated_figures(load, **limits) == pytest.approx(real, rel=tolerance)


def simulated_figures(load, kv_tokens, **limits):
    memory = operators().memory()
    memory = replace(memory, kv_bytes=kv_tokens * memory.kv_bytes_per_token)
    result = simulate(operators(), **load, **limits, requests=COMPARED_REQUESTS, memory=memory)
    return result.mean_ttft_us, result.mean_tpot_us, result.output_tokens_per_s


def real_figures(load, kv_tokens, max_requests, max_batch_tokens, async_scheduling):
    output_tokens = load["output_tokens"]
    gaps_us = np.random.default_rng(0).exponential(1e6 / load.get("rate", 1), COMPARED_REQUESTS)
    requests = [
        Served(arrival_us, [number + 1] * load["input_tokens"], output_tokens)
        for number, arrival_us in enumerate(gaps_us.cumsum())
    ]
    scheduler = make_scheduler(
        DENSE,
        is_async=async_scheduling,
        kv_tokens=kv_tokens,
        max_num_seqs=max_requests,
        max_num_batched_tokens=max_batch_tokens,
    )
    serve(scheduler, requests, operators().predict, load.get("concurrency"))
    arrival_us = np.array([request.arrival_us for request in requests])
    first_us = np.array([request.token_times_us[0] for request in requests])
    last_us = np.array([request.token_times_us[-1] for request in requests])
    mean_ttft_us = (first_us - arrival_us).mean()
    mean_tpot_us = (last_us - first_us).mean() / (output_tokens - 1)
    seconds = (last_us.max() - arrival_us.min()) / 1e6
    return mean_ttft_us, mean_tpot_us, COMPARED_REQUESTS * output_tokens / seconds


@both_ways
@pytest.mark.parametrize("kv_tokens", [2**20, 12_000], ids=["roomy", "evicting"])
def test_simulate_finds_the_prefixes_that_the_real_cache_keeps(kv_tokens, is_async):
    rng = np.random.default_rng(0)
    arrival_us = rng.exponential(1e6 / 15, COMPARED_REQUESTS).cumsum()
    prefix_ids = rng.integers(1, 9, COMPARED_REQUESTS).tolist()
    requests = [
        Served(arrival_us[number], [prefix_id] * 2000 + [100 + number] * 200, output_tokens=30)
        for number, prefix_id in enumerate(prefix_ids)
    ]
    scheduler = make_scheduler(DENSE, is_async=is_async, kv_tokens=kv_tokens)
    steps = serve(scheduler, requests, operators().predict)
    computed = sum(new for batch, _ in steps for new, _ in batch if new > 1)
    ttft_us = [request.token_times_us[0] - request.arrival_us for request in requests]

    log = {"arrival_us": arrival_us, "input_tokens": 2200, "output_tokens": 30}
    log |= {"prefix_id": prefix_ids, "prefix_tokens": 2000}
    memory = operators().memory()
    memory = replace(memory, kv_bytes=kv_tokens * memory.kv_bytes_per_token)
    run = simulate(operators(), arrivals=log, memory=memory, async_scheduling=is_async)
    assert run.hit_share == pytest.approx(1 - computed / (2200 * COMPARED_REQUESTS), abs=0.01)
    assert run.mean_ttft_us == pytest.approx(np.mean(ttft_us), rel=0.03)
