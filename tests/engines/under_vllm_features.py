"""Scheduling by deadline beside vLLM's other features, each of which moves requests by itself."""

from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from tests.engines import remote_kv, virtual_engine
from tests.engines.runs import CHIP, assert_one_complaint, both_ways, complaints, engine
from tests.engines.virtual_engine import Served, image, make_scheduler, serve, virtual_clock
from tests.llm.configs import DENSE

DEADLINES = {"hardware": CHIP, "ttft_ms": 2000, "tpot_ms": 50}
PATIENT = {"ttft_ms": 30_000}


class SlowlyLoadingEngine(remote_kv.LoadingEngine):
    """A load ends only once nothing else runs."""

    def begin_step(self):
        if self.scheduler.running:
            return virtual_engine.VirtualEngine.begin_step(self)
        return super().begin_step()


def with_lora(number):
    return {"lora_request": LoRARequest(f"lora-{number}", number, "never-read")}


def with_image(offset, tokens):
    return {"mm_features": [image(offset, tokens)]}


@pytest.mark.parametrize(
    ("in_seconds", "words"),
    [({"ttft_ms": 2}, "TTFT target of 2 ms"), ({"tpot_ms": 0.05}, "TPOT target of 0.05 ms")],
)
def test_a_target_that_no_request_can_meet_is_named_at_start(in_seconds, words, caplog):
    make_scheduler(DENSE, DEADLINES | in_seconds)
    assert_one_complaint(caplog, f"{words} is below")


@both_ways
def test_a_paused_prompts_lora_counts_against_the_limit(is_async, caplog):
    scheduler = make_scheduler(DENSE, DEADLINES, is_async=is_async, prefix_caching=False)
    scheduler.lora_config = SimpleNamespace(max_loras=1)
    patient = Served(0, [1] * 24_000, 20, PATIENT, with_lora(1))
    hurried = Served(1000, [2] * 16_384, 20, keywords=with_lora(2))
    serve(scheduler, [patient, hurried], engine())
    assert patient.is_complete and hurried.is_complete
    assert hurried.token_times_us[0] > patient.token_times_us[-1]
    assert complaints(caplog) == []


def test_a_load_of_kv_may_begin_in_a_step_that_is_left_to_vllm(caplog):
    """That step comes because the hurried prompt is stuck, without room for its image."""
    options = {"prefix_caching": False, "max_num_batched_tokens": 32_768}
    scheduler = make_scheduler(DENSE, DEADLINES, kv_transfer=remote_kv.KV_TRANSFER, **options)
    scheduler.max_num_encoder_input_tokens = 21_000
    scheduler.encoder_cache_manager = type(scheduler.encoder_cache_manager)(21_000)
    patient = Served(0, [1] * 24_000, 2, PATIENT, with_image(0, 20_000))
    hurried = Served(1000, [2] * 28_000, 2, keywords=with_image(100, 5000))
    stored = Served(1000, [remote_kv.STORED_TOKEN] * 1600, 20, {"ttft_ms": 10_000})
    requests = [patient, hurried, stored]
    loading = SlowlyLoadingEngine(scheduler, requests, engine())
    with virtual_clock(loading):
        loading.run()
    assert all(request.is_complete for request in requests)
    assert complaints(caplog) == []


@both_ways
def test_a_request_waits_for_its_grammar_and_holds_nobody_up(is_async, monkeypatch, caplog):
    scheduler = make_scheduler(DENSE, DEADLINES, is_async=is_async, prefix_caching=False)
    scheduler.structured_output_manager = mock.Mock(should_advance=lambda request: False)
    structured = Served(0, [1] * 300, 5)
    plain = Served(0, [2] * 300, 100)
    later = Served(100_000, [3] * 300, 5)
    with_grammar = partial(SamplingParams, structured_outputs=StructuredOutputsParams(regex="a*"))
    grammar = Future()

    def compile_until_the_last_arrives(engine, request):
        sampling = with_grammar if request is structured else SamplingParams
        monkeypatch.setattr(virtual_engine, "SamplingParams", sampling)
        if request is plain:
            scheduler.requests["0"].structured_output_request.grammar = grammar
        if request is later:
            grammar.set_result(mock.Mock())

    requests = [structured, plain, later]
    serve(scheduler, requests, engine(), before_arrival=compile_until_the_last_arrives)
    assert all(request.is_complete for request in requests)
    assert plain.ttft_us < later.arrival_us < structured.ttft_us
    assert complaints(caplog) == []
