"""The intervals of a run, and the delays outside its steps."""

import math

import pytest

from opperf_ml import Pool, simulate
from opperf_ml.simulation import intervals
from opperf_ml.simulation.delays import front_end_delay
from opperf_ml.simulation.scenario import Scenario

LOAD = {"concurrency": 4, "input_tokens": 1000, "output_tokens": 50}
H100 = "h100-sxm"


def width(run, figure="mean_tpot_us"):
    return abs(math.log(getattr(run.slow, figure) / getattr(run.fast, figure)))


def test_ttft_is_less_certain_than_tpot_and_tpot_no_more_certain_than_a_step(make):
    step = make(hardware=H100, engine="vllm")
    run = simulate(step, **LOAD)
    low_us, high_us = (step.predict([(1, 1000)], quantile=level) for level in (0.05, 0.95))
    assert width(run, "mean_ttft_us") > width(run) > math.log(high_us / low_us)
    assert width(run, "output_tokens_per_s") == pytest.approx(width(run))


def test_what_is_unmeasured_widens_both_latencies(make):
    fleet, traffic = Scenario(make(hardware=H100, engine="vllm"), **LOAD).build()
    served = fleet.serve(traffic)
    _, measured = intervals.fast_and_slow(fleet, served, 0, unmeasured=0.0)
    _, unmeasured = intervals.fast_and_slow(fleet, served, 0, unmeasured=1.0)
    assert unmeasured.mean_ttft_us > measured.mean_ttft_us
    assert unmeasured.mean_tpot_us > measured.mean_tpot_us


def test_serving_with_the_slowdowns_of_the_ends_gives_the_interval_of_tpot(make):
    step = make(hardware=H100, engine="vllm")
    load = {"rate": 2, "requests": 50, "input_tokens": 1000, "output_tokens": 50}
    run = simulate(step, **load)
    fleet, traffic = Scenario(step, **load).build()
    slowdowns = intervals.slowdowns_at_the_ends(fleet, fleet.serve(traffic))
    for slowdown, end in zip(slowdowns, (run.fast, run.slow), strict=True):
        assert fleet.serve(traffic, slowdown).requests.figures().mean_tpot_us == end.mean_tpot_us


def test_a_generation_with_no_published_run_is_less_certain(make, monkeypatch):
    step = make(engine="vllm")
    published = simulate(step, **LOAD)
    fit = intervals.serving_fit()._replace(generations=["Hopper"])
    monkeypatch.setattr(intervals, "serving_fit", lambda: fit)
    unseen = simulate(step, **LOAD)
    assert width(unseen) > width(published)
    assert width(unseen, "mean_ttft_us") > width(published, "mean_ttft_us")


def test_a_kind_of_fleet_with_no_published_run_is_less_certain(make):
    step = make(engine="vllm")
    usual = width(simulate(step, **LOAD))
    assert width(simulate(make(pp=3, engine="vllm"), **LOAD)) > 1.05 * usual
    assert width(simulate(step, **LOAD, prefill=Pool(step))) > 1.05 * usual


def test_observed_steps_narrow_tpot_more_than_ttft(make):
    step = make(engine="vllm")
    before = simulate(step, **LOAD)
    for batch in ([(1, 1000)] * 4, [(1000, 0)]):
        true_us = step.predict(batch)
        for number in range(40):
            step.observe(batch, true_us * (1.01 if number % 2 else 0.99))
    after = simulate(step, **LOAD)
    assert 0 < width(after) < width(before) / 3
    assert 1 / 3 < width(after, "mean_ttft_us") / width(before, "mean_ttft_us") < 2 / 3


def test_the_slow_end_of_a_nearly_full_open_loop_is_an_overload(make):
    step = make(engine="vllm")
    load = {"input_tokens": 4000, "output_tokens": 2, "requests": 400}
    light = simulate(step, **load, rate=0.1)
    nearly_full = simulate(step, **load, rate=0.85 * light.highest_rate)
    assert light.slow.mean_ttft_us < 3 * light.mean_ttft_us
    assert nearly_full.slow.mean_ttft_us > 5 * nearly_full.mean_ttft_us


def test_a_chip_with_no_published_run_has_the_front_end_of_a_gpus_host(make):
    on_gpu = front_end_delay(make(hardware=H100, engine="vllm"))
    assert front_end_delay(make(hardware="mi355x", engine="vllm")) == on_gpu
    assert front_end_delay(make(engine="vllm")).request_us > on_gpu.request_us
