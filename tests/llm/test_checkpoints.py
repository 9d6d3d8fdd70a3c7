import json

import pytest

from opperf_ml import ConfigError, UsageError
from opperf_ml.hardware import find_profile
from opperf_ml.llm.config import DESCRIPTION, read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.forward import operators
from opperf_ml.llm.memory import memory_of
from opperf_ml.llm.options import DeploymentOptions
from opperf_ml.llm.quantization import (
    DOWN,
    EXPERTS,
    HEAD,
    MIXER_IN,
    MIXER_OUT,
    QUERY_UP,
    SHARED_UP,
    UP,
)
from opperf_ml.workflows import plan
from tests.llm.configs import DENSE, HYBRID, LATENT, MOE

GIB = 2**30
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
INT8 = {"num_bits": 8, "type": "int", "dynamic": True}


def deployed(config, hardware="h100-sxm", **options):
    return Deployment.of(read_config(config), find_profile(hardware), DeploymentOptions(**options))


def quantised(config, scheme, **settings):
    return config | {"quantization_config": scheme | settings}


def compressed(**groups):
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def group(weights, inputs=None, targets=("Linear",)):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


def dtypes(deployment, *matrices, layer=1):
    return [deployment.precision.storage(matrix, layer).dtype for matrix in matrices]


def weights_gib(deployment):
    return memory_of(deployment).weights_bytes / GIB


@pytest.fixture
def made_up(shared):
    return lambda name: read_config(shared / "data/made-up/models" / name)


@pytest.mark.parametrize(
    ("name", "dtype", "gib"),
    [
        ("plain", "bf16", 9.60),
        ("side-file", "fp8", 5.29),
        ("excluded", "w4a16", 4.59),
        ("two-groups", "w4a16", 3.67),
    ],
)
def test_the_made_up_checkpoints_have_their_weights(made_up, name, dtype, gib):
    deployment = deployed(made_up(name))
    assert deployment.precision.name == dtype
    assert weights_gib(deployment) == pytest.approx(gib, abs=0.01)


def test_modelopts_file_gives_the_caches_type(made_up):
    assert memory_of(deployed(made_up("side-file"))).kv_bytes_per_token == 49_152


ATTENTION_MODULES = [
    f"model.layers.{layer}.self_attn.{letter}_proj" for layer in range(24) for letter in "qkvo"
]
FOUR_BITS = compressed(all=group({"num_bits": 4, "type": "int", "group_size": 128}))


@pytest.mark.parametrize(
    "scheme",
    [
        GPTQ | {"quant_method": "awq", "modules_to_not_convert": ["self_attn"]},
        GPTQ | {"modules_to_not_convert": ["model.layers.*.self_attn"]},
        GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"], ["mlp.down_proj"]]},
        FOUR_BITS | {"ignore": ATTENTION_MODULES},
        FOUR_BITS | {"ignore": ["re:.*self_attn.*"]},
        FOUR_BITS | {"ignore": ["re:^(?!.*mlp)"]},
    ],
)
def test_every_way_to_exclude_attention_weighs_the_same(made_up, scheme):
    deployment = deployed(quantised(made_up("plain"), scheme))
    assert weights_gib(deployment) == pytest.approx(4.59, abs=0.01)


def test_a_split_that_cuts_an_experts_block_is_refused(made_up):
    with pytest.raises(UsageError, match=r"320 of the 640 columns .* block of 128.*`ep=`"):
        deployed(made_up("fp8-blocks"), tp=2)
    assert deployed(made_up("fp8-blocks"), tp=2, ep=2).precision.name == "fp8_block"
    assert deployed(made_up("fp8-blocks"), tp=2, dtype="bf16").precision.name == "bf16"
    assert "cuts a block" in deployed(made_up("fp8-blocks"), tp=2, approximate=True).assumptions[0]


def test_a_plan_passes_over_a_split_that_cuts_a_block():
    config = quantised(DENSE | {"intermediate_size": 640}, FP8_BLOCKS)
    lengths = {"input_tokens": 16, "output_tokens": 4, "max_batch_tokens": 16}
    result = plan(config, hardware="h100-sxm", devices=2, **lengths)
    assert {candidate.tp for candidate in result.candidates} == {1}


@pytest.mark.parametrize(
    ("config", "what"),
    [
        (DENSE | {"intermediate_size": 640}, "an MLP"),
        (DENSE | {"head_dim": 64}, "the keys"),
        (MOE | {"shared_expert_intermediate_size": 640}, "the shared expert"),
        (LATENT | {"num_attention_heads": 4}, "the queries"),
        (HYBRID | {"linear_key_head_dim": 16}, "the keys"),
    ],
)
def test_no_kind_of_layer_may_have_its_blocks_cut(config, what):
    assert deployed(quantised(config, FP8_BLOCKS)).precision.name == "fp8_block"
    with pytest.raises(UsageError, match=f"columns of {what}, which cuts a block"):
        deployed(quantised(config, FP8_BLOCKS), tp=4)


@pytest.mark.parametrize("scheme", [GPTQ, GPTQ | {"quant_method": "awq"}, FOUR_BITS])
def test_a_split_that_cuts_a_group_is_refused(scheme):
    config = quantised(DENSE | {"intermediate_size": 29_568}, scheme)  # As in Qwen2.5-72B.
    assert deployed(config).precision.name == "w4a16"
    with pytest.raises(UsageError, match=r"14784 of the 29568 columns .* group of 128"):
        deployed(config, tp=2)
    assert "cuts a group" in deployed(config, tp=2, approximate=True).assumptions[0]


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [(GPTQ | {"group_size": 64}, None), (GPTQ | {"group_size": -1}, None), ({}, "w4a16")],
)
def test_only_a_stated_group_rules_out_a_split(scheme, dtype):
    config = quantised(DENSE | {"intermediate_size": 29_568}, scheme)
    assert dtypes(deployed(config, tp=2, dtype=dtype), DOWN) == ["w4a16"]


def test_an_experts_groups_are_halved_down_to_32():
    config = quantised(MOE | {"moe_intermediate_size": 768}, GPTQ)
    assert dtypes(deployed(config, tp=8), EXPERTS) == ["w4a16"]
    with pytest.raises(UsageError, match=r"48 of the 768 columns of an expert.*`ep=`"):
        deployed(config, tp=16)


def test_a_matrix_that_is_left_out_may_be_split_anywhere():
    config = quantised(DENSE | {"intermediate_size": 640}, FP8_BLOCKS, ignored_layers=["mlp"])
    assert dtypes(deployed(config, tp=4), UP, MIXER_IN) == ["bf16", "fp8_block"]


def test_each_stage_has_the_types_of_its_own_layers():
    first_two = ["model.layers.0", "model.layers.1."]  # Neither names layers 10 and 11.
    deployment = deployed(quantised(DENSE, FP8_BLOCKS, ignored_layers=first_two), pp=2)
    calls = [
        {
            operator.shape["dtype"]: operator.calls
            for operator in operators(deployment, stage)
            if operator.name == "mlp down"
        }
        for stage in deployment.stages
    ]
    assert calls == [{"bf16": 2, "fp8_block": 4}, {"fp8_block": 6}]


def test_leaving_out_the_router_or_a_tower_leaves_out_nothing_else():
    excluded = ["gate", "mlp.gate", "vision_model.model.layers.1.self_attn.q_proj", "visual*"]
    deployment = deployed(quantised(MOE, FP8_BLOCKS, modules_to_not_convert=excluded))
    assert set(dtypes(deployment, EXPERTS, UP, SHARED_UP, MIXER_IN)) == {"fp8_block"}


def test_gptqs_patterns_change_the_bits_and_only_its_flag_quantises_the_head():
    dynamic = {"lm_head": {}, r"+:.*\.1\..*": {"bits": 8}, "-:.*down_proj": {}}
    deployment = deployed(quantised(DENSE, GPTQ, dynamic=dynamic))
    assert dtypes(deployment, UP, DOWN, layer=1) == ["w8a16", "w8a16"]
    assert dtypes(deployment, UP, DOWN, HEAD, layer=12) == ["w4a16", "bf16", "bf16"]
    assert dtypes(deployed(quantised(DENSE, GPTQ, lm_head=True)), HEAD, layer=12) == ["w4a16"]


def test_a_group_that_names_a_module_beats_one_for_its_class():
    scheme = compressed(a=group(INT8, INT8), b=group({"num_bits": 4}, targets=["re:.*experts.*"]))
    assert dtypes(deployed(quantised(MOE, scheme)), EXPERTS, MIXER_OUT) == ["w4a16", "w8a8"]


def fp4(group_size):
    return {"num_bits": 4, "type": "float", "group_size": group_size}


MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        "model.layers.1.mlp.experts": {"quant_algo": "NVFP4"},
        "model.layers.1.self_attn.q_proj": {"quant_algo": "FP8"},
    },
}
QUARK_FP4 = {"dtype": "fp4", "group_size": 32}
QUARK = {
    "quant_method": "quark",
    "global_quant_config": {"weight": QUARK_FP4, "input_tensors": QUARK_FP4},
    "exclude": ["*self_attn*"],
}


@pytest.mark.parametrize(
    ("scheme", "experts", "bits", "attention"),
    [
        (GPTQ, "w4a16", 4.125, "w4a16"),
        (GPTQ | {"quant_method": "awq", "zero_point": True}, "w4a16", 4.156, "w4a16"),
        ({"quant_method": "mxfp4"}, "w4a16", 4.25, "bf16"),
        ({"quant_method": "mxfp8"}, "mxfp8", 8.25, "mxfp8"),
        ({"quant_method": "w4afp8"}, "w4a8", 4.125, "fp8_block"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4", 4.5, "nvfp4"),
        (FP8_BLOCKS | {"expert_dtype": "fp4"}, "w4a16", 4.25, "fp8_block"),
        (compressed(all=group(fp4(16), fp4(16))), "nvfp4", 4.5, "nvfp4"),
        (compressed(all=group(fp4(32))), "w4a16", 4.25, "w4a16"),
        (MIXED, "nvfp4", 4.5, "fp8"),
        (QUARK, "mxfp4", 4.25, "bf16"),
    ],
)
def test_each_scheme_gives_its_types_and_scales(scheme, experts, bits, attention):
    deployment = deployed(quantised(MOE, scheme), "b200")
    assert dtypes(deployment, EXPERTS, MIXER_IN) == [experts, attention]
    products = next(
        operator
        for operator in operators(deployment)
        if (operator.name, operator.shape.get("dtype")) == ("experts", experts)
    )
    weights = products.calls * products.family.weight_count(products.shape)
    assert 8 * products.weight_bytes / weights == pytest.approx(bits, abs=0.001)


@pytest.mark.parametrize(
    ("name", "matrices", "expected"),
    [
        ("Qwen3.5-27B-GPTQ-Int4.json", (UP, MIXER_IN), ["w4a16", "bf16"]),
        ("Llama-4-Scout-FP8-dynamic.json", (EXPERTS, SHARED_UP, MIXER_IN), ["fp8", "fp8", "bf16"]),
        ("Kimi-K2.5.json", (EXPERTS, SHARED_UP, UP, QUERY_UP), ["w4a16", "bf16", "bf16", "bf16"]),
        ("DeepSeek-V4-Flash.json", (EXPERTS, SHARED_UP), ["w4a16", "fp8_block"]),
        ("gpt-oss-20b.json", (EXPERTS, MIXER_OUT), ["w4a16", "bf16"]),
        ("Llama-3.1-70B-Instruct-FP8", (UP, MIXER_IN), ["fp8", "fp8"]),
    ],
)
def test_published_checkpoints(shared, name, matrices, expected):
    deployment = deployed(shared / "data/steps/configs" / name, approximate="V4" in name)
    assert dtypes(deployment, *matrices) == expected


@pytest.mark.parametrize(("tp", "logged_gib"), [(1, 13.64), (2, 7.01)])
def test_mxfp4_experts_are_padded_as_in_vllms_logs(shared, tp, logged_gib):
    deployment = deployed(shared / "data/steps/configs/gpt-oss-20b.json", tp=tp, engine="vllm")
    assert weights_gib(deployment) == pytest.approx(logged_gib, rel=0.015)


@pytest.mark.parametrize(
    ("scheme", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "has no quant_method"),
        (GPTQ | {"bits": 3}, "3 bits"),
        (GPTQ | {"group_size": "128"}, "group size is '128'"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "cannot be read"),
        (FP8_BLOCKS | {"weight_block_size": [0, 128]}, "block is 0"),
        (FP8_BLOCKS | {"expert_dtype": "fp6"}, "fp6"),
        (FP8_BLOCKS | {"ignored_layers": "mlp"}, "ignored_layers"),
        ({"quant_method": "modelopt", "quant_algo": "INT2"}, "INT2"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}, "KV cache the type 'NVFP4'"),
        (compressed(a=group(INT8), b=group({"num_bits": 2})), "'b' is w2a16"),
        (FOUR_BITS | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_a_scheme_that_cannot_be_priced_is_refused_by_name(scheme, named):
    config = quantised(DENSE, scheme)
    with pytest.raises(ConfigError, match=named):
        deployed(config)
    assert deployed(config, dtype="fp8").precision.name == "fp8"
    assert "taken as bf16" in deployed(config, approximate=True).assumptions[0]


@pytest.mark.parametrize(
    ("dtype", "has_it", "lacks_it", "nearest"),
    [
        ("w4a4", "ascend-910b2", "ascend-950pr-9579", "mxfp4"),
        ("mxfp8", "ascend-950pr-9579", "ascend-910b2", "w8a8"),
        ("mxfp4", "mi355x", "mi300x", "w4a16"),
        ("nvfp4", "b200", "h100-sxm", "w4a16"),
    ],
)
def test_a_narrow_type_runs_only_on_chips_that_have_it(dtype, has_it, lacks_it, nearest):
    assert dtypes(deployed(DENSE, has_it, dtype=dtype), UP) == [dtype]
    with pytest.raises(UsageError, match=f"{lacks_it} has no {dtype} arithmetic.*as {nearest}"):
        deployed(DENSE, lacks_it, dtype=dtype)
    assert dtypes(deployed(DENSE, lacks_it, dtype=dtype, approximate=True), UP) == [nearest]


def test_a_dense_model_in_w4a8_has_4_bit_weights():
    assert dtypes(deployed(DENSE, dtype="w4a8"), UP, MIXER_IN) == ["w4a8", "w4a8"]


def test_a_description_is_read_matrix_by_matrix_and_layer_by_layer():
    description = {
        "model.layers.1.self_attn.q_a_proj.weight": "W8A8",
        "model.layers.1.self_attn.q_b_proj.weight": "W8A8_DYNAMIC",
        "model.layers.1.mlp.experts.0.up_proj.weight": "W4A8_DYNAMIC",
        "model.layers.12.mlp.experts.0.up_proj.weight": "FLOAT",
    }
    deployment = deployed(LATENT | {DESCRIPTION: description})
    assert dtypes(deployment, MIXER_IN, QUERY_UP, EXPERTS) == ["w8a8_static", "w8a8", "w4a8"]
    assert dtypes(deployment, EXPERTS, layer=12) == ["bf16"]  # The layer that drafts.


def test_experts_of_two_types_in_one_layer_are_named_as_an_assumption():
    description = {
        "model.layers.1.mlp.experts.0.up_proj.weight": "W4A8_DYNAMIC",
        "model.layers.1.mlp.experts.0.down_proj.weight": "W8A8_DYNAMIC",
    }
    assert "differ in type" in deployed(LATENT | {DESCRIPTION: description}).assumptions[0]


@pytest.mark.parametrize(
    ("file_name", "contents"),
    [("quantize_config.json", {"bits": 4}), ("quant_config.json", {"w_bit": 4})],
)
def test_gptqs_and_awqs_own_files_are_read(tmp_path, file_name, contents):
    (tmp_path / "config.json").write_text(json.dumps(DENSE))
    (tmp_path / file_name).write_text(json.dumps(contents))
    assert deployed(tmp_path).precision.name == "w4a16"


def checkpoint(folder, config, tensors, file_name="model.safetensors"):
    """It has a header and no weights. `tensors` gives every layer's, by their names within it."""
    header = {
        f"model.layers.{layer}.{name}": {"dtype": dtype, "shape": shape}
        for layer in range(config["num_hidden_layers"])
        for name, (dtype, *shape) in tensors.items()
    }
    encoded = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    (folder / file_name).write_bytes(len(encoded).to_bytes(8, "little") + encoded)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def up_and_query(weight, scale=None):
    tensors = {"mlp.up_proj.weight": (weight, 256, 256), "self_attn.q_proj.weight": ("BF16", 8, 8)}
    return tensors | ({"mlp.up_proj.weight_scale": scale} if scale else {})


@pytest.mark.parametrize(
    ("scheme", "tensors", "dtype"),
    [
        ({}, up_and_query("F8_E4M3", ("F32", 256, 1)), "fp8"),
        ({}, up_and_query("F8_E4M3", ("F32", 2, 2)), "fp8_block"),
        ({}, up_and_query("F8_E4M3", ("U8", 256, 8)), "mxfp8"),
        ({}, up_and_query("U8", ("F8_E4M3", 256, 32)), "nvfp4"),
        ({}, up_and_query("I8", ("F32", 256)), "w8a8"),
        (GPTQ, up_and_query("I32"), "w4a16"),
        (FP8_BLOCKS, up_and_query("F8_E4M3"), "fp8_block"),
        (FP8_BLOCKS, up_and_query("BF16"), "bf16"),
    ],
)
def test_headers_settle_the_types(tmp_path, scheme, tensors, dtype):
    deployment = deployed(checkpoint(tmp_path, quantised(DENSE, scheme), tensors), "b200")
    assert dtypes(deployment, UP, MIXER_IN) == [dtype, "bf16"]
    assert deployment.precision.name == dtype


def test_stacked_experts_are_found_in_the_headers(tmp_path):
    tensors = {
        "mlp.experts.gate_up_proj_blocks": ("U8", 32, 64, 4, 16),
        "mlp.experts.gate_up_proj_scales": ("U8", 32, 64, 4),
        "mlp.experts.gate_up_proj_bias": ("BF16", 32, 64),
    }
    assert dtypes(deployed(checkpoint(tmp_path, MOE, tensors)), EXPERTS) == ["w4a16"]


def test_packed_weights_of_no_named_scheme_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="up_proj is stored as I32"):
        deployed(checkpoint(tmp_path, DENSE, up_and_query("I32")))


def test_weights_that_are_not_all_downloaded_settle_nothing(tmp_path):
    config = quantised(DENSE, FP8_BLOCKS)
    checkpoint(tmp_path, config, up_and_query("BF16"), "model-00001-of-00002.safetensors")
    assert read_config(tmp_path) == config
    (tmp_path / "model-00002-of-00002.safetensors").write_text("version https://git-lfs")
    assert read_config(tmp_path) == config


@pytest.mark.parametrize(("length", "reason"), [(2**40, "over 64 MiB"), (50, "Expecting")])
def test_a_damaged_header_is_named(tmp_path, length, reason):
    checkpoint(tmp_path, DENSE, {})
    (tmp_path / "model.safetensors").write_bytes(length.to_bytes(8, "little") + b"{")
    with pytest.raises(ConfigError, match=rf"model\.safetensors: .*{reason}"):
        read_config(tmp_path)
