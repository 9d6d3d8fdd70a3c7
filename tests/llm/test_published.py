"""The example and the accuracy figures in docs/accuracy.md."""

import random

import numpy as np
import observing

from examples import chunked_prefill as example
from opperf_ml import StepModel


def served(step):
    rng = random.Random(0)
    requests = example.traffic(rng)
    times_us = np.array(example.serve(step, requests, example.stand_in_engine(rng)))
    assert all(each.cached == each.prompt + each.output for each in requests)
    return times_us / example.TARGET_US


def test_the_example_holds_its_target_without_wasting_it():
    loads = served(StepModel(example.CONFIG, "ascend-910b2"))
    assert (loads <= 1).mean() > 0.95
    assert np.median(loads) > 0.8


def test_the_example_misses_its_target_if_it_learns_nothing(monkeypatch):
    monkeypatch.setattr(StepModel, "observe", lambda *_: None)
    assert (served(StepModel(example.CONFIG, "ascend-910b2")) <= 1).mean() < 0.8


def test_200_observed_steps_predict_the_rest(shared):
    step = StepModel(shared / "data/steps/configs/Qwen3-8B.json", "ascend-910b3", tp=2)
    assert (
        observing.table_errors(step, observing.vllm_ascend_steps(shared / "data"), seed=0)[0] < 3.5
    )


def test_observing_a_real_engine_is_as_good_as_a_regression(shared):
    step = observing.fresh(shared / "data", "SmolLM2-135M", "cpu", dtype="bf16")
    found = observing.trace_errors(
        step, observing.read_trace(shared / "data/steps/vllm-cpu-trace.jsonl")
    )
    for _, ours, regression, covered in found.values():
        assert ours < 1.03 * regression and covered >= 90
