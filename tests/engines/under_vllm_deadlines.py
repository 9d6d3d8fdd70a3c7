"""Scheduling for `ttft_ms` and `tpot_ms`, in vLLM's real scheduler on a virtual clock."""

import logging
import random

import numpy as np
import prometheus_client
import pytest

from opperf_ml.engines.scorecard import Scorecard
from opperf_ml.engines.vllm_deadlines import DeadlineSteering
from opperf_ml.step.deadlines import DeadlinePolicy
from tests.engines.runs import CHIP, assert_one_complaint, both_ways, complaints, engine, mixed_ms
from tests.engines.virtual_engine import Served, make_scheduler, serve
from tests.llm.configs import DENSE

TTFT_MS = 200
TPOT_MS = 12
DEADLINES = {"hardware": CHIP, "ttft_ms": TTFT_MS, "tpot_ms": TPOT_MS}


def mixed_load(count=100, rate=14):
    """One prompt in ten is long."""
    rng = random.Random(2)
    arrival_us = 0.0
    requests = []
    for number in range(count):
        arrival_us += rng.expovariate(rate / 1e6)
        length = 24_000 if number % 10 == 5 else rng.randint(100, 900)
        requests.append(Served(arrival_us, [number + 1] * length, rng.randint(20, 60)))
    return requests


def run(settings, requests, before_arrival=lambda engine, request: None, **options):
    options = {"prefix_caching": False, "graph_mode": "FULL_AND_PIECEWISE"} | options
    scheduler = make_scheduler(DENSE, settings, **options)
    steps = serve(scheduler, requests, engine(), before_arrival=before_arrival)
    assert not scheduler.requests
    return steps


def good_share(requests):
    assert all(request.is_complete for request in requests)
    return np.mean([request.meets(TTFT_MS, TPOT_MS) for request in requests])


def counted(outcome):
    labels = {"engine": "0", "outcome": outcome}
    return prometheus_client.REGISTRY.get_sample_value("opperf_ml_requests_total", labels) or 0


@both_ways
def test_more_requests_meet_their_targets_and_are_counted(is_async, caplog):
    caplog.set_level(logging.INFO, "opperf_ml")
    stock = mixed_load()
    run(None, stock, is_async=is_async)
    counted_before = counted("within_targets")
    ours = mixed_load()
    run(DEADLINES, ours, is_async=is_async)
    assert good_share(stock) < 0.65
    assert good_share(ours) > 0.8
    assert f"100 requests: {good_share(ours):.1%} within their targets" in caplog.text
    assert counted("within_targets") - counted_before == round(100 * good_share(ours))
    assert complaints(caplog) == []


@both_ways
def test_a_step_target_beside_them_bounds_the_gap_between_tokens(is_async):
    unbounded = run(DEADLINES, mixed_load(40), is_async=is_async)
    requests = mixed_load(40)
    bounded = run(DEADLINES | {"target_ms": 15}, requests, is_async=is_async)
    print(
        "GAP",
        (mixed_ms(unbounded) > 15).mean(),
        (mixed_ms(bounded) > 15).mean(),
        good_share(requests),
    )
    assert mixed_ms(unbounded).max() > 45
    assert mixed_ms(bounded).max() < 30
    assert (mixed_ms(bounded) > 15).mean() < 0.1
    assert good_share(requests) > 0.7


@pytest.mark.parametrize(("is_async", "as_sent"), [(False, float), (True, str)])
def test_a_request_may_have_a_ttft_target_of_its_own(is_async, as_sent):
    patient = [Served(0, [1] * 8000, 2, {"ttft_ms": as_sent(30_000)}) for _ in range(4)]
    hurried = Served(0, [2] * 8000, 2)
    run(DEADLINES, [*patient, hurried], is_async=is_async)
    assert hurried.ttft_us < 1000 * TTFT_MS
    assert hurried.ttft_us < min(request.ttft_us for request in patient)


@both_ways
def test_a_request_may_have_a_tpot_target_of_its_own(is_async):
    def tpot_ms_beside_long_prompts(own):
        decoding = Served(0, [1] * 100, 100, own)
        prompts = [Served(50_000, [2] * 24_000, 1) for _ in range(6)]
        run(DEADLINES, [decoding, *prompts], is_async=is_async)
        return decoding.tpot_us / 1000

    assert 8 < tpot_ms_beside_long_prompts(None) <= TPOT_MS
    assert tpot_ms_beside_long_prompts({"tpot_ms": 8}) <= 8
    assert tpot_ms_beside_long_prompts({"tpot_ms": 1000}) > TPOT_MS


def test_a_clients_bad_target_costs_one_warning_and_nothing_else(caplog):
    plain = run(DEADLINES, mixed_load(12))
    requests = mixed_load(12)
    for request, bad in zip(requests, ["soon", -1, 0, [1], True, "nan", "1e999"], strict=False):
        request.extra_args = {"ttft_ms": bad, "tpot_ms": bad}
    assert run(DEADLINES, requests) == plain
    assert_one_complaint(caplog, "'soon', which is not a positive number")


@both_ways
def test_a_long_prompt_waits_no_longer_than_the_longest_wait(is_async):
    def long_prompts_ttft_ms(settings):
        long = Served(1, [1] * 24_000, 2)
        flood = [Served(10_000 * number, [2] * 1500, 2) for number in range(200)]
        run(settings, [flood[0], long, *flood[1:]], is_async=is_async)
        return long.ttft_us / 1000

    assert long_prompts_ttft_ms(DEADLINES) > 2000
    assert long_prompts_ttft_ms(DEADLINES | {"max_wait_ms": 1000}) < 1100


@pytest.mark.parametrize(
    ("owner", "method", "is_async"),
    [
        (DeadlinePolicy, "add", False),
        (DeadlinePolicy, "choose", False),
        (DeadlinePolicy, "choose", True),
        (DeadlineSteering, "scheduled", True),
        (DeadlineSteering, "updated", False),
        (Scorecard, "count", True),
    ],
)
def test_every_request_is_served_when_we_raise_midway(owner, method, is_async, monkeypatch, caplog):
    requests = mixed_load(20, rate=50)

    def break_while_a_long_prompt_is_paused(engine, request):
        if request is requests[10]:
            assert any(each.is_prefill_chunk for each in engine.scheduler.running)
            monkeypatch.setattr(owner, method, lambda *_, **__: 1 / 0)

    steps = run(DEADLINES, requests, break_while_a_long_prompt_is_paused, is_async=is_async)
    assert all(request.is_complete for request in requests)
    computed = sum(new for batch, _ in steps for new, _ in batch)
    assert computed == sum(len(each.prompt) + each.output_tokens - 1 for each in requests)
    assert max(sum(new for new, _ in batch) for batch, _ in steps) == 8192
    assert_one_complaint(caplog, "division by zero")


@both_ways
@pytest.mark.parametrize(
    "options",
    [
        {"kv_tokens": 24_500, "prefix_caching": True},
        {"max_num_seqs": 2, "policy": "priority"},
        {"long_prefill_token_threshold": 700, "max_num_batched_tokens": 1024},
    ],
    ids=["cache", "seats", "chunks"],
)
def test_every_request_is_served_whatever_else_limits_the_scheduler(options, is_async, caplog):
    requests = mixed_load(20, rate=200)
    run(DEADLINES, requests, is_async=is_async, **options)
    assert all(request.is_complete for request in requests)
    assert complaints(caplog) == []


@both_ways
def test_preempted_answers_are_resumed(is_async, caplog):
    requests = [Served(0, [number + 1] * 100, 150) for number in range(8)]
    steps = run(DEADLINES, requests, is_async=is_async, kv_tokens=1200)
    assert max(new for batch, _ in steps for new, _ in batch) > 100  # An answer is computed again.
    assert all(request.is_complete for request in requests)
    assert complaints(caplog) == []


@both_ways
def test_requests_may_be_aborted_at_any_stage(is_async, caplog):
    requests = mixed_load(20, rate=200)
    aborted = []

    def abort_everything_so_far(engine, request):
        if request is requests[16]:
            aborted.extend(engine.scheduler.requests)
            engine.abort(aborted)

    run(DEADLINES, requests, abort_everything_so_far, is_async=is_async)
    assert {"5", "15"} <= set(aborted)  # The long prompts: one under way, and one waiting.
    assert all(request.is_complete for request in requests[16:])
    assert complaints(caplog) == []
