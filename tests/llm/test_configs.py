import json

import pytest

from opperf_ml import ConfigError, StepModel, UnmeasuredWarning, UsageError
from opperf_ml.hardware import find_profile
from opperf_ml.llm import architectures
from opperf_ml.llm.config import DESCRIPTION, read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.forward import operators
from opperf_ml.llm.options import DeploymentOptions
from tests.llm.configs import ARCHITECTURES, DENSE, HYBRID, LATENT, MOE, SPARSE, WINDOWED
from tests.llm.family_configs import FAMILIES

FP8 = {**LATENT, "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def listed(config, hardware="ascend-910b2", **options):
    return {
        each.name: each
        for each in operators(
            Deployment.of(config, find_profile(hardware), DeploymentOptions(**options))
        )
    }


def test_every_published_config_loads_and_a_prompt_costs_more_than_a_decode(shared):
    paths = sorted((shared / "data/steps/configs").glob("*.json"))
    assert len(paths) >= 30
    # Four devices do not divide the one's heads, and would cut the other's blocks.
    narrower = {"SmolLM2-135M": 1, "Qwen3-30B-A3B-FP8": 2}
    for path in paths:
        step = StepModel(path, "h100-sxm", tp=narrower.get(path.stem, 4))
        assert not step.assumptions
        assert 500 < step.predict([(1, 1000)]) < step.predict([(1, 1000), (4096, 0)]) < 3e6, (
            path.name
        )


def test_the_made_up_models_cover_every_reader():
    by_class = {covered.class_name: covered.read for covered in architectures.COVERED}
    used = {
        by_class[each["architectures"][0].removesuffix("ForCausalLM")]
        for each in (ARCHITECTURES | FAMILIES).values()
    }
    assert used == set(by_class.values())


def test_the_language_model_is_read_from_text_config():
    wrapped = {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "hidden_size": 1,
        "text_config": DENSE,
    }
    assert architectures.read_architecture(read_config(wrapped)) == architectures.read_architecture(
        DENSE
    )


def test_linear_attention_runs_in_three_layers_of_four():
    found = listed(HYBRID, tp=2)
    assert [found[name].calls for name in ("linear attention", "convolution", "attention")] == [
        9,
        9,
        3,
    ]
    assert [found["linear attention"].shape[name] for name in ("key_heads", "value_heads")] == [
        8,
        16,
    ]


def test_an_approximation_says_what_it_assumed_and_is_less_sure(make):
    unknown = {
        **DENSE,
        "architectures": ["NovelForCausalLM"],
        "num_hidden_layers": None,
        "n_layer": 12,
    }
    with pytest.warns(
        UnmeasuredWarning, match="NovelForCausalLM.*12 layers are taken to have attention"
    ):
        step = StepModel(unknown, tp=2, approximate=True)
    batch = [(1, 1000)] * 8
    assert step.predict(batch) == pytest.approx(make().predict(batch), rel=0.1)
    assert step.predict(batch, quantile=0.95) > 1.2 * make().predict(batch, quantile=0.95)


def test_kv_heads_are_split_and_then_replicated():
    heads = [
        (s["heads"], s["kv_heads"])
        for s in (listed(DENSE, tp=tp)["attention"].shape for tp in (1, 2, 4, 16))
    ]
    assert heads == [(16, 4), (8, 2), (4, 1), (1, 1)]


def test_collectives_follow_the_split():
    assert not any(each.family.name == "collective" for each in listed(DENSE).values())
    reduce = listed(DENSE, tp=16)["all-reduce"]
    assert (reduce.calls, reduce.shape["ranks"], reduce.shape["nodes"]) == (25, 16, 2)


@pytest.mark.parametrize(
    ("tp", "ep", "intermediate"), [(4, 1, 256), (4, 2, 512), (4, 4, 1024), (2, 8, 1024)]
)
def test_experts_are_split_by_width_or_by_expert(tp, ep, intermediate):
    found = listed(MOE, tp=tp, ep=ep)
    experts = found["experts"]
    assert (experts.shape["intermediate"], experts.shape["experts"] // experts.shape["ep"]) == (
        intermediate,
        32 // ep,
    )
    assert (experts.calls, found["mlp down"].calls, found["shared expert down"].shape["k"]) == (
        11,
        1,
        4096 // tp,
    )


def test_only_some_layers_have_the_window():
    found = listed(WINDOWED)
    assert (found["attention"].calls, found["window attention"].calls) == (4, 8)
    assert "window attention" not in listed({**WINDOWED, "use_sliding_window": False})
    assert "attention" not in listed({**WINDOWED, "architectures": ["MistralForCausalLM"]})


def test_top_k_is_added_only_where_the_indexer_leaves_it_out():
    assert "indexer top-k" in listed(SPARSE, "h100-sxm")
    assert "indexer top-k" not in listed(SPARSE)


def test_a_quantised_model_keeps_its_cache_router_and_head_in_16_bits():
    types = {name: each.shape.get("dtype") for name, each in listed(FP8, "h100-sxm").items()}
    assert types["experts"] == types["output projection"] == "fp8_block"
    assert types["latent attention"] == types["router"] == types["LM head"] == "bf16"


def test_an_ascend_checkpoint_is_read_layer_kind_by_layer_kind(tmp_path):
    labels = {"self_attn.q_proj": "W8A8", "self_attn.o_proj": "W8A8", "mlp.up_proj": "W8A8_DYNAMIC"}
    described = {
        f"model.layers.{n}.{name}.weight": label
        for n in range(12)
        for name, label in labels.items()
    }
    described |= {
        f"model.layers.{n}.mlp.down_proj.weight": "FLOAT" if n < 3 else "W8A8_DYNAMIC"
        for n in range(12)
    }
    (tmp_path / "config.json").write_text(json.dumps(DENSE))
    (tmp_path / DESCRIPTION).write_text(json.dumps({**described, "kv_cache_type": "C8"}))
    found = operators(
        Deployment.of(read_config(tmp_path), find_profile("ascend-910b2"), DeploymentOptions())
    )
    calls = {(each.name, each.shape.get("dtype")): each.calls for each in found}
    expected = {
        ("qkv projection", "int8"): 12,
        ("mlp gate and up", "w8a8"): 12,
        ("attention", "int8"): 12,
    }
    expected |= {
        ("mlp down", "bf16"): 3,
        ("mlp down", "w8a8"): 9,
        ("output projection quantisation", "bf16"): 12,
    }
    assert expected.items() <= calls.items() and ("LM head", "bf16") in calls
    assert listed(read_config(tmp_path), dtype="bf16")["qkv projection"].shape["dtype"] == "bf16"


def test_the_shared_ascend_checkpoint_is_faster_than_bf16(shared):
    folder = shared / "data/made-up/ascend-w8a8-model"
    batch = [(1, 1000)] * 8
    # Measured: 0.802. Only the projections gain, and they are 62% of this small model's bf16 step.
    assert StepModel(folder).predict(batch) < 0.82 * StepModel(folder, dtype="bf16").predict(batch)


@pytest.mark.parametrize(("dtype", "elsewhere"), [("w4a8", "w8a8"), ("w4a16", "bf16")])
def test_4_bit_weights_are_the_experts_alone(dtype, elsewhere):
    found = listed(MOE, dtype=dtype)
    assert [found[name].shape["dtype"] for name in ("experts", "qkv projection")] == [
        dtype,
        elsewhere,
    ]


def test_a_type_that_the_chip_lacks_asks_for_another():
    with pytest.raises(UsageError, match=r"ascend-910b2 has no fp8_block.*dtype="):
        listed(FP8)
    assert listed(FP8, dtype="W8A8")["experts"].shape["dtype"] == "w8a8"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["JambaForCausalLM"], "model_type": "qwen3"}, "JambaForCausalLM"),
        ({"architectures": None, "model_type": "mamba"}, "mamba"),
        ({"architectures": None, "model_type": None}, "architectures"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"layer_types": 3}, "layer_types"),
        ({"attention_chunk_size": 8192}, "attention_chunk_size"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantize": "w2a8"}, "w2a8"),
        ({"torch_dtype": "float64"}, "float64"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"vocab_size": "many"}, "vocab_size"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(change, named):
    with pytest.raises(ConfigError, match=named):
        StepModel({**DENSE, **change})


@pytest.mark.parametrize(
    ("config", "split", "message"),
    [
        (DENSE, {"tp": 3}, "16 attention heads"),
        (DENSE, {"tp": 0}, "tp is 0"),
        ({**DENSE, "num_attention_heads": 24}, {"tp": 6}, "4 KV heads"),
        (DENSE, {"ep": 2}, "no experts"),
        (MOE, {"ep": 64}, "32 experts"),
        (MOE, {"tp": 4, "ep": 6}, "multiple of tp"),
    ],
)
def test_an_impossible_split_is_refused(config, split, message):
    with pytest.raises(UsageError, match=message):
        StepModel(config, **split)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_read_from_its_file_or_folder(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(DENSE, indent=2), encoding=encoding)
    assert read_config(tmp_path) == read_config(str(tmp_path / "config.json")) == DENSE


@pytest.mark.parametrize("text", [None, "", "{", "[1]"])
def test_an_unreadable_config_is_named(tmp_path, text):
    if text is not None:
        (tmp_path / "model.json").write_text(text)
    with pytest.raises(ConfigError, match=r"model\.json"):
        read_config(tmp_path / "model.json")


def compressed(weights, **more):
    group = {
        "weights": {"num_bits": 8, "type": "float", **weights},
        "input_activations": {"num_bits": 8},
    }
    return {
        **DENSE,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "config_groups": {"0": group},
            **more,
        },
    }


def test_compressed_tensors_gives_blocks_a_cache_type_and_layers_to_ignore():
    config = compressed(
        {"strategy": "block"}, kv_cache_scheme={"type": "float"}, ignore=["lm_head", "re:.*mlp.*"]
    )
    types = {
        each.name: each.shape.get("dtype")
        for each in operators(Deployment.of(config, find_profile("h100-sxm"), DeploymentOptions()))
    }
    assert [types[name] for name in ("qkv projection", "mlp down", "attention")] == [
        "fp8_block",
        "bf16",
        "fp8",
    ]


def test_an_approximation_takes_the_chips_own_8_bit_type():
    on = Deployment.of(
        compressed({}), find_profile("ascend-910b2"), DeploymentOptions(approximate=True)
    )
    assert on.precision.name == "w8a8" and "no fp8 arithmetic" in on.model.assumptions[-1]


def test_a_mixture_with_no_experts_is_refused():
    with pytest.raises(ConfigError, match="any experts"):
        StepModel({**DENSE, "architectures": ["Qwen3MoeForCausalLM"]})


@pytest.mark.parametrize("change", [{"num_experts": 0}, {"mlp_only_layers": list(range(12))}])
def test_a_mixture_may_say_that_all_its_layers_are_dense(change):
    assert "experts" not in listed({**MOE, **change})
