"""The example and the accuracy figures in docs/evidence/."""

import random

import numpy as np
import observing

from examples import chunked_prefill as example
from opperf_ml import StepModel


def shares_of_target(step):
    """Run the example, and return each step's time over the target."""
    rng = random.Random(0)
    requests = example.traffic(rng)
    times_us = np.array(example.serve(step, requests, example.stand_in_engine(rng)))
    for request in requests:
        assert request.cached_tokens == request.prompt_tokens + request.output_tokens
    return times_us / example.TARGET_US


def test_the_example_holds_its_target_without_wasting_it():
    shares = shares_of_target(StepModel(example.CONFIG, "ascend-910b2"))
    assert (shares <= 1).mean() > 0.95
    assert np.median(shares) > 0.8


def test_the_example_misses_its_target_if_it_learns_nothing(monkeypatch):
    monkeypatch.setattr(StepModel, "observe", lambda *_: None)
    assert (shares_of_target(StepModel(example.CONFIG, "ascend-910b2")) <= 1).mean() < 0.8


def test_200_observed_steps_predict_the_rest(shared):
    step = StepModel(shared / "data/steps/configs/Qwen3-8B.json", "ascend-910b3", tp=2)
    steps = observing.vllm_ascend_steps(shared / "data")
    error_pct, *_ = observing.table_errors(step, steps, seed=0)
    assert error_pct < 3.5


def test_observing_a_real_engine_is_as_good_as_a_regression(shared):
    step = observing.fresh(shared / "data", "SmolLM2-135M", "cpu", dtype="bf16")
    trace = observing.read_trace(shared / "data/steps/vllm-cpu-trace.jsonl")
    for _, our_error, regression_error, coverage_pct in observing.trace_errors(
        step, trace
    ).values():
        assert our_error < 1.03 * regression_error
        assert coverage_pct >= 90
