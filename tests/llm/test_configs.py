import json

import pytest

from opperf_ml import ConfigError, StepModel, UsageError
from opperf_ml.hardware import find_profile
from opperf_ml.llm import model_shapes
from opperf_ml.llm.config import read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.operators import operators
from opperf_ml.ops import FAMILIES
from tests.llm.configs import CONFIGS, DENSE, LATENT, MOE, SPARSE, WINDOWED

FP8 = {**LATENT, "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
# Billions of parameters, from the models' own cards. DeepSeek's leave out the multi-token prediction layer.
PARAMETERS = {
    "Qwen3-8B": 8.2,
    "Qwen3-32B": 32.8,
    "Qwen3-30B-A3B": 30.5,
    "Meta-Llama-3.1-70B": 70.6,
    "Mixtral-8x7B-v0.1": 46.7,
    "DeepSeek-V3": 671,
    "DeepSeek-V3.2": 672,
    "Kimi-K2-Instruct": 1026,
}


def listed(config, hardware="ascend-910b2", tp=1, ep=1, dtype=None):
    return {each.name: each for each in operators(Deployment.of(config, find_profile(hardware), tp, ep, dtype))}


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_operators_of_a_real_model_hold_all_its_weights(shared, name):
    config = read_config(shared / f"data/raw/model-configs/{name}.json")
    weights = config["vocab_size"] * config["hidden_size"]  # The embedding.
    for each in listed(config, dtype="bf16").values():
        s = each.shape
        if each.family.name == "gemm" and each.name != "kv expansion":  # It shares the absorbed form's weights.
            weights += each.calls * s["batch"] * s["n"] * s["k"]
        elif each.family.name == "moe":
            weights += each.calls * 3 * s["experts"] * s["hidden"] * s["intermediate"]
    assert weights / 1e9 == pytest.approx(PARAMETERS[name], rel=0.005)


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_real_model_loads_and_a_prompt_costs_more_than_a_decode(shared, name):
    step = StepModel(shared / f"data/raw/model-configs/{name}.json", "h100-sxm", tp=8)
    assert 1000 < step.predict([(1, 1000)]) < step.predict([(1, 1000), (4096, 0)]) < 2e6


def test_kv_heads_are_split_and_then_replicated():
    heads = [(s["heads"], s["kv_heads"]) for s in (listed(DENSE, tp=tp)["attention"].shape for tp in (1, 2, 4, 16))]
    assert heads == [(16, 4), (8, 2), (4, 1), (1, 1)]


def test_collectives_follow_the_split():
    assert not any(each.family.name == "collective" for each in listed(DENSE).values())
    reduce = listed(DENSE, tp=16)["all-reduce"]
    assert (reduce.calls, reduce.each, reduce.shape["ranks"], reduce.shape["nodes"]) == (25, 4096, 16, 2)


@pytest.mark.parametrize(
    ("tp", "ep", "intermediate", "replicas"), [(4, 1, 256, 1), (4, 2, 512, 1), (4, 4, 1024, 1), (2, 8, 1024, 4)]
)
def test_experts_are_split_by_width_or_by_expert(tp, ep, intermediate, replicas):
    found = listed(MOE, tp=tp, ep=ep)
    experts = found["experts"]
    assert (experts.shape["intermediate"], experts.shape["ep"], experts.each) == (intermediate, ep, replicas)
    assert ("dispatch and combine" in found) == (replicas > 1)
    assert (experts.calls, found["mlp down"].calls, found["shared expert down"].shape["k"]) == (11, 1, 4096 // tp)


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


def test_a_type_that_the_chip_lacks_asks_for_another():
    with pytest.raises(UsageError, match=r"ascend-910b2 has no fp8_block.*dtype="):
        listed(FP8)
    assert listed(FP8, dtype="W8A8")["experts"].shape["dtype"] == "w8a8"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3"}, "Qwen3NextForCausalLM"),
        ({"architectures": None, "model_type": "mamba"}, "mamba"),
        ({"architectures": None}, "architectures"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"layer_types": 3}, "layer_types"),
        ({"attention_chunk_size": 8192}, "attention_chunk_size"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantize": "w4a8"}, "w4a8"),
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


@pytest.mark.parametrize("name", CONFIGS)
def test_model_shapes_are_complete_and_distinct(name):
    hardware = find_profile("ascend-910b2")
    found = model_shapes(CONFIGS[name], 2, hardware, "w8a8")
    assert all(FAMILIES[op].shape(shape, hardware) == shape for op, shape in found)
    assert len({(op, *shape.values()) for op, shape in found}) == len(found)
    assert {1, 256, 8192} <= {shape["m"] for op, shape in found if op == "gemm" and shape["dtype"] == "w8a8"}
