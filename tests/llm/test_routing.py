"""Routing by predicted harm in `simulate`."""

import math

import numpy as np
import pytest
from goodput_loads import mixed
from routers import good_share

from opperf_ml import Pool, StepModel, UsageError, simulate
from opperf_ml.simulation import routing
from opperf_ml.simulation.forecasts.replay import Forecaster
from opperf_ml.simulation.scenario import Scenario

HARM = {"router": "harm", "deadlines": False}


@pytest.fixture
def occupancies(monkeypatch):
    """What each forecast was told of its replica."""
    seen = []
    outlook = Forecaster.outlook

    def spy(self, prompt, occupancy, answer_tokens):
        seen.append(occupancy)
        return outlook(self, prompt, occupancy, answer_tokens)

    monkeypatch.setattr(Forecaster, "outlook", spy)
    return seen


def replicas_chosen(step, rows, **keywords):
    """Each row has a request's arrival in ms, its two lengths, and its TPOT target in ms."""
    names = ("arrival_ms", "input_tokens", "output_tokens", "tpot_target_ms")
    log = dict(zip(names, zip(*rows, strict=True), strict=True))
    fleet, traffic = Scenario(step, arrivals=log, replicas=2, ttft_ms=60_000, **keywords).build()
    return list(fleet.serve(traffic).requests.columns()["replica"])


def lengths(count):
    load = mixed(count, seed=0)
    return {name: load[name] for name in ("input_tokens", "output_tokens")}


def test_it_avoids_a_long_prompt_where_counting_requests_does_not(make):
    step = make(engine="vllm")
    rows = [(0, 30_000, 10, 1000), (1, 100, 500, 1000), (2, 100, 500, 1000), (3, 100, 5, 1000)]
    assert replicas_chosen(step, rows, **HARM) == [0, 1, 1, 1]
    assert 0 in replicas_chosen(step, rows, deadlines=False)[1:]


@pytest.mark.parametrize("tight", [0, 1])
def test_a_long_prompt_goes_where_the_decodes_have_slack(make, tight):
    step = make(engine="vllm")
    tpot_ms = step.predict([(1, 500)] * 2) / 1000
    rows = [(0, 500, 2000, 1.2 * tpot_ms if place == tight else 50 * tpot_ms) for place in (0, 1)]
    chosen = replicas_chosen(step, [*rows, (500, 16_000, 2, 1000)], **HARM)
    assert chosen == [0, 1, 1 - tight]


def test_it_follows_a_cached_prefix(make):
    log = {
        "arrival_s": [0, 0, 10, 20],
        "input_tokens": [8000] * 4,
        "output_tokens": [5] * 4,
        "prefix_id": ["a", "b", "b", "a"],
        "prefix_tokens": [7000] * 4,
    }
    run = simulate(make(engine="vllm"), arrivals=log, replicas=2, ttft_ms=5000, **HARM)
    assert list(run.per_request["replica"]) == [0, 1, 1, 0]


def test_it_sees_the_tokens_of_steps_that_the_simulation_skips_over(make, occupancies):
    step = make()
    after_100_steps_ms = (step.predict([(500, 0)]) + 100.5 * step.predict([(1, 550)])) / 1000
    replicas_chosen(step, [(0, 500, 2000, 50), (after_100_steps_ms, 10, 2, 50)], **HARM)
    contexts = [context for seen in occupancies for context in seen.contexts]
    assert contexts == [pytest.approx(600, abs=1)]


def test_more_requests_meet_their_targets_than_under_the_other_routers(shared):
    config = shared / "data/steps/configs/Qwen3-32B.json"
    step = StepModel(config, "ascend-910b3", tp=4, engine="vllm")
    load = {"arrivals": mixed(500, seed=0), "rate": 4.5}
    others = [good_share(step, **load, router=name) for name in ("fewest_requests", "round_robin")]
    assert good_share(step, **load, router="harm") > max(others) + 0.05


@pytest.mark.parametrize(
    ("deployment", "keywords"),
    [
        ({"engine": "sglang"}, {}),
        ({"engine": "vllm", "pp": 3}, {}),
        ({"engine": "vllm"}, {"deadlines": True}),
        ({"engine": "vllm"}, {"decode_only": True}),
        ({"engine": "vllm"}, {"max_requests": 2}),
        ({"name": "moe", "hardware": "ascend-910-9392", "ep": 8, "engine": "sglang"}, {}),
        ({"engine": "vllm"}, {"prefill": True}),
    ],
    ids=["sglang", "pipeline", "deadlines", "decode only", "full", "in step", "two pools"],
)
def test_every_kind_of_fleet_serves_all_its_requests_on_all_its_replicas(
    make, deployment, keywords
):
    step = make(**deployment)
    if "prefill" in keywords:
        keywords = {"prefill": Pool(step, replicas=2)}
    load = {"arrivals": lengths(60), "concurrency": 16, "replicas": 4}
    run = simulate(step, **load, ttft_ms=2000, tpot_ms=30, **HARM | keywords)
    assert np.isfinite(run.per_request["latency_us"]).all()
    assert set(run.per_request["replica"]) == {0, 1, 2, 3}


def test_no_forecast_is_made_of_an_overloads_endless_queue(make, occupancies):
    chosen = replicas_chosen(make(), [(0, 500, 2, 50)] * 400, **HARM)
    assert max(len(seen.waiting) for seen in occupancies) == routing._LONGEST_FORECAST_QUEUE
    assert chosen.count(0) == chosen.count(1)


def test_it_needs_targets_and_either_one_will_do(make):
    load = {"arrivals": lengths(20), "concurrency": 4, "replicas": 2, **HARM}
    with pytest.raises(UsageError, match="routing by harm needs targets: `ttft_ms=`"):
        simulate(make(), **load)
    for target in ("ttft_ms", "tpot_ms"):
        assert math.isfinite(simulate(make(), **load, **{target: 100}).mean_ttft_us)
