"""Data, pipeline and context parallelism, and graph modes."""

from dataclasses import dataclass, replace

import pytest

from opperf_ml import BundleError, StepModel, UsageError
from opperf_ml.hardware import find_profile
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.forward import operators
from opperf_ml.llm.layers.base import Mixer
from opperf_ml.llm.layers.grouped_attention import GroupedAttention
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.llm.stages import cut_into_stages
from tests.llm.configs import DENSE, LATENT, MOE, WINDOWED

DECODES = [(1, 1535)] * 9
MIXED = [*DECODES, (24, 0)]


def deployment(config, hardware="ascend-910b2", **options):
    return Deployment.of(config, find_profile(hardware), DeploymentOptions(**options))


def by_name(deployed, stage=None):
    return {operator.name: operator for operator in operators(deployed, stage)}


def shape_of(step, batch, name):
    return next(part.shapes[0] for part in step.breakdown(batch) if part.name == name)


def test_dp_follows_from_ep_and_a_dense_models_ranks_are_independent():
    assert deployment(MOE, tp=2, ep=8).dp == 4
    dense = deployment(DENSE, tp=2, dp=4)
    assert (dense.dp, dense.replicas, dense.devices) == (4, 1, 8)


def test_without_ep_every_rank_holds_a_slice_of_each_expert():
    deployed = deployment(MOE, tp=2, dp=2)
    listed = by_name(deployed)
    assert deployed.replicas == 2
    assert listed["experts"].shape["intermediate"] == deployed.model.experts.intermediate / 4
    assert listed["experts"].shape["experts"] == deployed.model.experts.count
    assert listed["token all-gather"].shape["ranks"] == 2


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (MOE, {"tp": 2, "ep": 8, "dp": 2}, "tp x dp"),
        (MOE, {"tp": 2, "ep": 4, "dp": 1}, "tp x dp"),
        (MOE, {"tp": 2, "ep": 2, "pcp": 2}, "tp x pcp x dp"),
        (MOE, {"pp": 13}, "12 layers"),
        (MOE, {"pp": 2, "pp_layers": (6, 5)}, "add up"),
        (MOE, {"pp_layers": (6, 6)}, "each stage"),
        (LATENT, {"tp": 4, "dcp": 3}, "divide tp"),
        (DENSE, {"tp": 2, "dcp": 2}, "KV heads"),
        (WINDOWED, {"pcp": 2}, "window"),
        (DENSE, {"graph_mode": "fast"}, "piecewise"),
    ],
)
def test_a_contradiction_is_refused(config, options, cause):
    with pytest.raises(UsageError, match=cause):
        deployment(config, **options)


@pytest.mark.parametrize(
    ("layers", "sizes"), [(61, [31, 30]), (61, [15, 15, 16, 15]), (94, [23, 24, 24, 23])]
)
def test_layers_are_cut_as_vllm_cuts_them(layers, sizes):
    assert [len(stage.layers) for stage in cut_into_stages(layers, len(sizes), None)] == sizes


def test_the_ends_of_a_pipeline_have_the_embedding_and_the_head():
    deployed = deployment(MOE, pp=3, speculative_tokens=1)
    first, middle, last = (by_name(deployed, stage).keys() for stage in deployed.stages)
    assert "embedding" in first - middle - last
    assert {"LM head", "draft LM head"} <= last - middle - first
    assert "stage send" in (first & middle) - last
    assert "no measured step" in deployed.assumptions[0]


def test_a_send_crosses_machines_only_where_a_machine_ends():
    deployed = deployment(MOE, tp=4, pp=4)
    sends = [by_name(deployed, stage)["stage send"] for stage in deployed.stages[:-1]]
    assert [send.shape["nodes"] for send in sends] == [1, 2, 1]


def test_a_pipelines_step_is_all_the_layers_and_the_sends(make):
    piped = make(pp=2)
    sends_us = sum(part.time_us for part in piped.breakdown(MIXED) if "stage" in part.name)
    assert piped.predict(MIXED) == pytest.approx(make().predict(MIXED) + sends_us, rel=0.01)
    assert sends_us > 0
    first, last = piped._stage_shares(DECODES)
    assert first + last == pytest.approx(1)
    assert 0.2 < first < last
    assert make()._stage_shares(DECODES) == (1.0,)


@pytest.mark.parametrize(("config", "tp"), [(LATENT, 4), (DENSE | {"num_key_value_heads": 2}, 4)])
def test_context_parallelism_shares_out_the_cache(config, tp):
    def token_bytes(**options):
        deployed = deployment(config, tp=tp, **options)
        return deployed.model.layers[0].mixer.cache(deployed).token_bytes

    assert token_bytes() == 2 * token_bytes(dcp=2) == 4 * token_bytes(dcp=2, pcp=2)


def test_a_decode_attends_over_its_own_keys_and_a_prompt_is_shared_out(make):
    step = make("latent", tp=4, dcp=2, pcp=2)
    attention = shape_of(step, [(1, 4000)], "latent attention over own keys")
    assert attention["kv_len"] == 1001
    assert attention["heads"] == LATENT["num_attention_heads"] / 2
    names = {part.name for part in step.breakdown([(1, 4000)])}
    assert {"query all-gather", "partial output all-to-all", "partial output merge"} <= names
    batch = [(1, 4000), (4096, 0)]
    assert shape_of(step, batch, "latent projection")["m"] == 2049
    assert shape_of(step, batch, "prefill attention")["q_len"] == 2048
    assert sum(part.time_us for part in step.breakdown(batch)) == pytest.approx(step.predict(batch))
    chunk = step.max_tokens_within(step.predict(batch), batch[:1], limit=9000)
    assert 4096 <= chunk < 9000


def test_a_new_mixer_is_refused_under_context_parallelism(monkeypatch):
    @dataclass(frozen=True)
    class Novel(GroupedAttention):
        check_context_split = Mixer.check_context_split

    model = deployment(DENSE).model
    layer = model.layers[0]
    novel = replace(model, layers=(layer._replace(mixer=Novel(**vars(layer.mixer))),))
    monkeypatch.setattr("opperf_ml.llm.deployment.read_architecture", lambda *_: novel)
    with pytest.raises(UsageError, match="not covered"):
        deployment(DENSE, pcp=2)


def test_each_graph_mode_launches_what_it_does_not_replay(make):
    usual = make(engine="vllm")
    eager, piecewise, decode_only, full = (
        make(engine="vllm", graph_mode=mode)
        for mode in ("none", "piecewise", "FULL_DECODE_ONLY", "full")
    )
    assert (usual.graph_mode, decode_only.graph_mode) == ("full_and_piecewise", "full_decode_only")
    assert eager.predict(DECODES) > piecewise.predict(DECODES) > usual.predict(DECODES)
    assert decode_only.predict(DECODES) == full.predict(DECODES) == usual.predict(DECODES)
    assert decode_only.predict(MIXED) == eager.predict(MIXED) > usual.predict(MIXED)
    assert piecewise.predict(MIXED) == usual.predict(MIXED) > full.predict(MIXED)
    assert shape_of(usual, MIXED, "qkv projection")["m"] == 40
    assert shape_of(decode_only, MIXED, "qkv projection")["m"] == 33
    assert shape_of(decode_only, DECODES, "qkv projection")["m"] == 16


def test_a_short_prompt_under_full_decode_only_costs_an_eager_step(shared):
    config = shared / "data/steps/configs/Qwen2.5-14B.json"
    batch = [(1, 1535)] * 32 + [(64, 0)]
    piecewise_ms, eager_ms = (
        StepModel(config, "ascend-910b2", engine="vllm", graph_mode=mode).predict(batch) / 1e3
        for mode in (None, "full_decode_only")
    )
    assert piecewise_ms == pytest.approx(47, rel=0.2)
    assert eager_ms == pytest.approx(100, rel=0.2)


def test_a_correction_suits_any_graph_mode_but_no_other_split(make, tmp_path):
    path = tmp_path / "correction.json"
    make(engine="vllm").save_correction(path)
    make(engine="vllm", graph_mode="none").load_correction(path)
    make().save_correction(path)
    with pytest.raises(BundleError, match="pp 1"):
        make(pp=2).load_correction(path)
