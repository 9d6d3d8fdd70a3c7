"""Expert parallelism, draft tokens, and what an engine adds."""

import numpy as np
import pytest

from opperf_ml import UsageError
from opperf_ml.hardware import find_profile
from opperf_ml.llm.architectures import read_architecture
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.forward import operators
from opperf_ml.llm.operator import Load
from opperf_ml.llm.options import DeploymentOptions
from tests.llm.configs import ARCHITECTURES, MOE

A2 = "ascend-910b2"
A3 = "ascend-910-9392"
WITH_EXPERTS = [name for name, config in ARCHITECTURES.items() if read_architecture(config).experts]


def times(step, batch, **more):
    return {each.name: each.time_us for each in step.breakdown(batch, **more)}


@pytest.mark.parametrize("hardware", [A2, A3, "h100-sxm"])
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_at_equal_rows_wider_ep_does_not_make_the_experts_slower(make, name, hardware):
    batches = [[(1, 500)] * count for count in (1, 5, 32, 200)] + [[(1000, 0)], [(8192, 0)]]
    found = [
        [times(make(name, hardware, ep=ep), each)["experts"] for each in batches] for ep in (4, 32)
    ]
    assert (np.divide(*found) > 0.95).all()


@pytest.mark.parametrize(
    ("hardware", "tp", "ep", "tokens", "expected"),
    [
        (A3, 4, 4, 64, {"MC2 dispatch", "MC2 combine", "output all-gather"}),
        (A3, 1, 8, 2000, {"dispatch", "combine"}),
        (A2, 1, 16, 64, {"MC2 dispatch", "MC2 combine"}),
        (A2, 1, 8, 64, {"token all-gather", "token reduce-scatter"}),
        (A2, 1, 16, 2000, {"token all-gather", "token reduce-scatter"}),
        (A2, 4, 4, 64, {"output all-reduce"}),
    ],
)
def test_tokens_reach_their_experts_as_vllm_ascend_sends_them(hardware, tp, ep, tokens, expected):
    unshared = {**MOE, "shared_expert_intermediate_size": None}
    listed = operators(
        Deployment.of(unshared, find_profile(hardware), DeploymentOptions(tp, ep, engine="vllm"))
    )
    running = {
        each.name
        for each in listed
        if each.family.name == "collective" and each.sized(Load.counted(tokens)).runs
    }
    assert running - {"all-reduce", "logits all-gather"} == expected


def test_a_rank_waits_for_the_others(make):
    step = make("moe", A3, ep=8)
    own = [(1, 500)] * 4
    prompt = [(4096, 0)]
    assert step.predict(own, others=[own] * 3) == step.predict(own)
    assert (
        step.predict(own)
        < step.predict(own, others=[prompt])
        <= step.predict(prompt) + step.predict(own)
    )
    assert step.predict([], others=[prompt]) > step.predict(own)
    with pytest.raises(UsageError, match="3 other ranks"):
        step.predict(own, others=[own] * 4)


def test_draft_tokens_get_logits_and_draft_passes(make):
    batch = [(4, 900)] * 8
    by_draft = {
        draft: make(speculative_tokens=3, draft=draft).breakdown(batch)
        for draft in ("none", "eagle3")
    }
    none, eagle = ({each.name: each for each in parts} for parts in by_draft.values())
    assert none["LM head"].shapes[0]["m"] == 32 and not any("draft" in name for name in none)
    assert [
        eagle[name].calls for name in ("draft attention", "later draft attention", "draft LM head")
    ] == [1, 2, 3]
    assert [eagle[f"{which}draft mlp down"].shapes[0]["m"] for which in ("", "later ")] == [32, 8]


def test_a_step_is_padded_to_a_captured_size(make):
    step = make(capture_sizes=(1, 64))
    padded = [step.breakdown([(1, 100)] * count) for count in (2, 64, 65)]
    assert [next(p.shapes[0]["m"] for p in parts if p.name == "mlp down") for parts in padded] == [
        64,
        64,
        65,
    ]


def test_an_eager_step_waits_for_the_host(make):
    device = make()
    served = make(engine="vllm")
    prompt = [(600, 0)]
    assert "waiting for launches" in times(served, prompt) and "host" not in times(device, prompt)
    assert served.predict(prompt) > 2 * device.predict(prompt)
    assert served.predict([(32_768, 0)]) == pytest.approx(device.predict([(32_768, 0)]), rel=0.01)


@pytest.mark.parametrize(
    "bad",
    [{"engine": "tgi"}, {"speculative_tokens": -1}, {"capture_sizes": "1,2"}, {"kv_dtype": "int2"}],
)
def test_a_bad_option_is_named(make, bad):
    with pytest.raises(UsageError, match=next(iter(bad))):
        make(**bad)
