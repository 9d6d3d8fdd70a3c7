"""Scheduling for `ttft_ms` and `tpot_ms`, in vLLM's real scheduler on a virtual clock."""

import logging
import random

import numpy as np
import prometheus_client
import pytest

from opperf_ml.engines.scorecard import Scorecard
from opperf_ml.engines.vllm import Scheduler
from opperf_ml.engines.vllm_deadlines import DeadlineSteering
from opperf_ml.step.deadlines import DeadlinePolicy
from tests.engines import remote_kv
from tests.engines.runs import CHIP, assert_one_complaint, both_ways, complaints, engine, mixed_ms
from tests.engines.virtual_engine import Served, image, make_scheduler, serve, virtual_clock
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
    loose = DEADLINES | {"ttft_ms": 2000, "tpot_ms": 30}
    unbounded = run(loose, mixed_load(30), is_async=is_async, graph_mode="NONE")
    requests = mixed_load(30)
    bounded = run(loose | {"target_ms": 20}, requests, is_async=is_async, graph_mode="NONE")
    assert (mixed_ms(unbounded) > 20).mean() > 0.25
    assert (mixed_ms(bounded) > 20).mean() < 0.1
    assert all(request.meets(2000, 30) for request in requests)


@pytest.mark.parametrize(("is_async", "as_sent"), [(False, float), (True, str)])
def test_a_request_may_have_a_ttft_target_of_its_own(is_async, as_sent):
    patient = [Served(0, [1] * 8000, 2, {"ttft_ms": as_sent(30_000)}) for _ in range(4)]
    hurried = Served(0, [2] * 8000, 2)
    run(DEADLINES, [*patient, hurried], is_async=is_async)
    assert hurried.ttft_us < 1000 * TTFT_MS
    assert hurried.ttft_us < min(request.ttft_us for request in patient)


@both_ways
def test_a_request_may_have_a_tpot_target_of_its_own(is_async):
    def tpot_ms_beside_long_prompts(servers_ms, own):
        decoding = Served(0, [1] * 100, 60, own)
        prompts = [Served(50_000, [2] * 24_000, 1) for _ in range(2)]
        run(DEADLINES | {"tpot_ms": servers_ms}, [decoding, *prompts], is_async=is_async)
        return decoding.tpot_us / 1000

    assert tpot_ms_beside_long_prompts(1000, {"tpot_ms": 7}) <= 7
    assert tpot_ms_beside_long_prompts(7, {"tpot_ms": 1000}) > 7.5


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


def with_image(length, offset, tokens):
    return Served(0, [1] * length, 2, keywords={"mm_features": [image(offset, tokens)]})


def scheduler_for_images(settings, cached_image_tokens):
    scheduler = make_scheduler(DENSE, settings, prefix_caching=False)
    scheduler.max_num_encoder_input_tokens = cached_image_tokens
    scheduler.encoder_cache_manager = type(scheduler.encoder_cache_manager)(cached_image_tokens)
    return scheduler


def test_an_image_that_must_be_seen_whole_is_not_split(caplog):
    scheduler = scheduler_for_images(DEADLINES | {"target_ms": 15}, 8000)
    scheduler.scheduler_config.disable_chunked_mm_input = True
    request = with_image(12_000, offset=100, tokens=7000)
    steps = serve(scheduler, [request], engine())
    assert request.is_complete
    assert not any(100 < new + cached < 7100 for batch, _ in steps for new, cached in batch)
    assert not any("is off" in complaint for complaint in complaints(caplog))


def test_a_paused_prompt_gives_up_the_room_for_images_that_a_pressing_one_needs(caplog):
    patient = with_image(20_000, offset=0, tokens=15_000)
    patient.extra_args = {"ttft_ms": 30_000}
    hurried = with_image(6000, offset=100, tokens=5000)
    hurried.arrival_us = 1000
    serve(scheduler_for_images(DEADLINES | {"ttft_ms": 1000}, 16_000), [patient, hurried], engine())
    assert patient.is_complete and hurried.is_complete
    assert complaints(caplog) == []


@both_ways
def test_requests_whose_kv_is_loaded_from_elsewhere_are_served(is_async, caplog):
    local = Served(0, [1] * 24_000, 20)
    remote = [Served(10_000, [2] * 4000, 20, remote_kv.PREFILLED_ELSEWHERE) for _ in range(3)]
    stored = Served(10_000, [remote_kv.STORED_TOKEN] * 1600, 20)
    options = {"is_async": is_async, "prefix_caching": False, "kv_transfer": remote_kv.KV_TRANSFER}
    scheduler = make_scheduler(DENSE, DEADLINES, **options)
    loading = remote_kv.LoadingEngine(scheduler, [local, *remote, stored], engine())
    with virtual_clock(loading):
        loading.run()
    assert local.is_complete
    assert all(each.is_complete and each.ttft_us < local.ttft_us / 2 for each in [*remote, stored])
    computed = sum(new for batch, _ in loading.steps for new, _ in batch if new > 1)
    assert computed == pytest.approx(24_000 + 800, abs=2)
    assert complaints(caplog) == []


def test_deadlines_are_refused_where_vllm_ascend_would_stall_a_load(caplog):
    class OnAPrefillServer(Scheduler):
        def _start(self):
            self._disable_preemption = True
            super()._start()

    make_scheduler(
        DENSE, DEADLINES, scheduler_cls=OnAPrefillServer, kv_transfer=remote_kv.KV_TRANSFER
    )
    assert_one_complaint(caplog, "cannot be used on a prefill server")
