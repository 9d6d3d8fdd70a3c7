"""The newer families, against sizes that are worked out here by hand."""

import numpy as np
import pytest

from opperf_ml import ConfigError, StepModel, UsageError
from opperf_ml.hardware import find_profile
from opperf_ml.llm.architectures import read_architecture
from opperf_ml.llm.config import read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.forward import operators
from opperf_ml.llm.operator import Load
from opperf_ml.llm.options import DeploymentOptions
from tests.llm.family_configs import EXPERTS, FAMILIES, SIZES, named

H = 512
EMBEDDING = 1000 * H
MLP = 3 * H * 1024
EXPERT = 3 * H * 256
ROUTED = 8 * (EXPERT + H)  # With the router.
V4 = FAMILIES["deepseek v4"]
M3 = FAMILIES["minimax m3"]


def omni(name, **text):
    thinker = {"text_config": SIZES | text, "vision_config": {}, "audio_config": {}}
    return {"architectures": [name], "thinker_config": thinker}


CONFIGS = FAMILIES | {
    "qwen2 vl": named("Qwen2VL"),
    "qwen2.5 vl": named("Qwen2_5_VL", sliding_window=128, use_sliding_window=False),
    "qwen2.5 omni": omni("Qwen2_5OmniModel"),
    "qwen3 omni": omni("Qwen3OmniMoeForConditionalGeneration", num_experts=8, **EXPERTS),
}


def deployed(config, **options):
    chip = find_profile("ascend-910b2")
    return Deployment.of(read_config(config), chip, DeploymentOptions(**options))


def listed(config, **options):
    return {operator.name: operator for operator in operators(deployed(config, **options))}


def attention(head_dim=64, kv_heads=2):
    return 2 * H * head_dim * (8 + kv_heads)


DENSE = 6 * (attention() + MLP) + 2 * EMBEDDING
FLASH_ATTENTION = H * (128 + 256 + 32) + 8 * (128 * 128 + 256 * (96 + 128) + 128 * H)
V4_ATTENTION = H * (128 + 256) + 128 * 8 * 256 + 8 * 256 * 64 + 4 * 64 * H
V4_LAYER = V4_ATTENTION + ROUTED + EXPERT + 2 * 24 * 4 * H
V4_INDEXER = 128 * 8 * 64 + H * 8 + H * 4 * 64
GEMMA4_EMBEDDINGS = 6 * 32 * (1000 + 3 * H)
PARAMETERS = {
    "qwen2 vl": DENSE,
    "qwen2.5 vl": DENSE,
    "qwen2.5 omni": DENSE,
    "qwen3 omni": 6 * (attention() + ROUTED) + 2 * EMBEDDING,
    "glm": DENSE,
    "glm 0414": DENSE,
    "glm flash": 6 * FLASH_ATTENTION + MLP + 5 * (ROUTED + EXPERT) + 2 * EMBEDDING,
    "gemma3": DENSE - EMBEDDING,
    "gemma4": 3 * (attention() + attention(128)) + 8 * MLP + EMBEDDING + GEMMA4_EMBEDDINGS,
    "gemma4 experts": 5 * attention() + attention(128, 1) + 6 * (MLP + ROUTED) + EMBEDDING,
    "minimax m3": 6 * attention() + 2 * MLP + 4 * (ROUTED + EXPERT + 3 * 32 * H) + 2 * EMBEDDING,
    "deepseek v4": 6 * V4_LAYER + 2 * H * 512 + 3 * (H * 1024 + V4_INDEXER) + 2 * EMBEDDING,
}
KEYS = 2 * 2 * 64 * 2  # The bytes of one layer's keys and values.
TOKEN_BYTES = {
    "glm flash": [(256 + 32) * 2] * 6,
    "gemma4": [KEYS, 2 * KEYS, KEYS, 2 * KEYS, 0, 0],
    "minimax m3": [KEYS] * 2 + [KEYS + 32 * 2] * 4,
    "deepseek v4": [4, 0, 144, 4, 144, 144],
}
CALLS = {
    "qwen2 vl": {"attention": 6, "q norm": 0},
    "qwen2.5 vl": {"attention": 6, "window attention": 0},
    "qwen2.5 omni": {"attention": 6, "mlp down": 6},
    "qwen3 omni": {"q norm": 6, "experts": 6, "mlp down": 0},
    "glm": {"attention": 6, "output norm": 0},
    "glm 0414": {"attention": 6, "output norm": 12},
    "glm flash": {"latent attention": 6, "experts": 5, "mlp down": 1},
    "gemma3": {"window attention": 5, "attention": 1, "q norm": 6, "output norm": 12},
    "gemma4": {"window attention": 3, "cache write": 4, "v norm": 4, "layer embedding gate": 6},
    "gemma4 experts": {"experts": 6, "shared expert down": 6, "layer embedding gate": 0},
    "minimax m3": {"attention": 2, "block-sparse attention": 4, "indexer": 4, "experts": 4},
    "deepseek v4": {
        "window attention": 1,
        "attention, compressed by 4": 3,
        "attention, compressed by 128": 2,
        "indexer": 3,
        "compressor projection": 5,
        "hyper-connection weights": 12,
    },
}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_parameters_are_those_of_the_matrices(name):
    deployment = deployed(CONFIGS[name])
    model = deployment.model
    parameters = model.tables.split_parameters + (0 if model.tied_embeddings else EMBEDDING)
    for operator in operators(deployment):
        if operator.owns_weights:
            parameters += operator.calls * operator.family.weight_count(operator.shape)
    assert parameters == PARAMETERS[name]
    assert not model.assumptions


@pytest.mark.parametrize("name", CONFIGS)
def test_each_layer_caches_its_own_bytes(name):
    deployment = deployed(CONFIGS[name])
    cached = [layer.mixer.cache(deployment).token_bytes for layer in deployment.model.layers]
    assert cached == TOKEN_BYTES.get(name, [KEYS] * 6)


@pytest.mark.parametrize("name", CONFIGS)
def test_operators_run_in_the_layers_that_have_them(name):
    calls = dict.fromkeys(CALLS[name], 0)
    for operator in operators(deployed(CONFIGS[name], tp=2)):
        if operator.name in calls:
            calls[operator.name] += operator.calls
    assert calls == CALLS[name]


@pytest.mark.parametrize("name", ["deepseek v4", "minimax m3"])
def test_a_step_grows_with_its_context_and_its_prompt(name):
    step = StepModel(CONFIGS[name], "ascend-910b2", tp=2, speculative_tokens=1)
    assert 0 < step.predict([(2, 100)] * 8) < step.predict([(2, 500_000)] * 8)
    assert step.predict([(1024, 0)]) < step.predict([(8192, 0)]) < step.predict([(8192, 100_000)])


def test_m3s_indexer_reads_one_narrow_key_for_each_token():
    shape = listed(M3, tp=2)["indexer"].shape
    assert (shape["heads"], 2 * shape["kv_heads"] * shape["head_dim"]) == (1, 32)


def test_v4_keeps_its_window_and_its_compressors_states():
    deployment = deployed(V4, tp=4)
    states = [layer.mixer.cache(deployment).state_bytes for layer in deployment.model.layers[:3]]
    window = 128 * 256 * 2
    assert states == [window + 128 * 512 * 4, window, window + 8 * 4 * (256 + 64) * 4]


def test_v4_sees_its_window_and_the_compressed_keys():
    def sizes(name, new, cached):
        load = Load(np.array([1.0]), np.array([float(new)]), np.array([float(cached)]))
        return {field: size.item() for field, size in listed(V4)[name].sizing(load).items()}

    assert sizes("attention, compressed by 128", 2, 127_999)["topk"] == 128 + 1000
    assert sizes("attention, compressed by 4", 2, 399)["topk"] == 128 + 100
    assert sizes("attention, compressed by 4", 2, 127_999)["topk"] == 128 + 512
    assert sizes("indexer", 1, 3999) == {"batch": 1, "q_len": 1, "kv_len": 1000}
    assert sizes("indexer", 4000, 0) == {"batch": 4, "q_len": 1000, "kv_len": 1000}


def test_v4_leaves_its_output_projections_out_of_int8():
    by_name = listed(V4, dtype="w8a8")
    names = ("q projection", "grouped output projection", "output projection")
    assert [by_name[name].shape["dtype"] for name in names] == ["w8a8", "bf16", "bf16"]


def test_each_of_v4s_query_projections_has_its_own_type():
    scheme = {"quant_method": "fp8", "ignored_layers": ["attn.wq_a"]}
    by_name = listed(V4 | {"quantization_config": scheme}, approximate=True)
    names = ("latent projection", "q projection", "indexer q projection")
    assert [by_name[name].shape["dtype"] for name in names] == ["bf16", "w8a8", "w8a8"]


def test_v4_holds_rotary_tables_hash_tables_and_buffers():
    model = deployed(V4).model
    tables = 2**20 * 64 * 16 + 2 * 1000 * 2 * 4
    assert model.tables.device_bytes(4, 2, 100) == tables + 100 * (512 * 4 + 4 * H * 2)
    assert model.mtp_tables.device_bytes(4, 2, 100) == EMBEDDING + 100 * 512 * 4


def test_v4_is_read_alike_from_the_names_of_transformers():
    heavy = "heavily_compressed_attention"
    sparse = "compressed_sparse_attention"
    types = [heavy, "sliding_attention", sparse, heavy, sparse, sparse]
    renamed = V4 | {"compress_ratios": None, "layer_types": types}
    assert read_architecture(renamed) == read_architecture(V4)


def test_v4_is_not_split_past_its_groups():
    with pytest.raises(UsageError, match="o_groups"):
        deployed(V4, tp=8)


@pytest.mark.parametrize(
    ("family", "setting", "value"),
    [
        ("deepseek v4", "compress_ratios", [0, 0, 8, 128, 4, 4]),
        ("deepseek v4", "compress_ratios", [0, 4]),
        ("deepseek v4", "compress_rates", {"compressed_sparse_attention": 2}),
        ("deepseek v4", "use_index_cache", True),
        ("deepseek v4", "o_groups", 3),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "per_layer_config", {"01": {"intermediate_size": 64}}),
        ("gemma4", "num_kv_shared_layers", 6),
        ("gemma4", "vision_config", "large"),
        ("glm flash", "mlp_layer_types", ["hashed"]),
        ("minimax m3", "attention_output_gate", True),
        ("minimax m3", "moe_layer_freq", [0, 1]),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(family, setting, value):
    with pytest.raises(ConfigError, match=setting):
        read_architecture(FAMILIES[family] | {setting: value})


# The counts are those of the models of transformers 5.27, with their norms and biases.
@pytest.mark.parametrize(
    ("name", "hidden", "vision", "counts"),
    [
        ("qwen2_vl", 8192, {}, [675_759_104]),
        ("qwen2_5_vl", 8192, {"hidden_size": 1280}, [676_550_144]),
        ("qwen3_vl", 4096, {}, [566_949_104]),
        ("qwen3_5", 4096, {}, [453_650_672]),
        ("qwen2_5_omni", 3584, {"hidden_size": 1280}, [676_550_144, 639_647_232]),
        ("qwen3_omni_moe", 2048, {}, [566_949_104, 649_894_784]),
        ("llama4", 5120, {}, [455_178_240]),
        ("kimi_k25", 7168, {}, [471_143_920]),
        ("gemma3", 2304, {"image_size": 896, "patch_size": 14}, [90_424_320]),
        ("gemma4", 2304, {}, [169_134_080, 308_363_552]),
        ("minimax_m3_vl", 6144, {}, [865_567_232]),
    ],
)
def test_towers_have_the_defaults_of_transformers(name, hidden, vision, counts):
    sizes = FAMILIES["glm flash"] | M3 | {"moe_layer_freq": None, "hidden_size": hidden}
    linear = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    config = sizes | {f"linear_{size}": 16 for size in linear}
    config |= {"architectures": [name], "vision_config": vision}
    if len(counts) > 1:
        config["audio_config"] = {}
    towers = read_architecture(config).towers
    assert [tower.parameters for tower in towers] == pytest.approx(counts, rel=0.002)


def test_a_tower_says_what_decides_its_peak():
    vision = {"depth": 2, "hidden_size": 64, "intermediate_size": 256, "out_hidden_size": H}
    config = named("Qwen3VL", vision_config=vision, max_position_embeddings=4096)
    model = read_architecture(config)
    (tower,) = model.towers
    assert tower.split_parameters == 2 * 12 * 64**2 + 4 * 256 * (256 + H)
    assert (tower.width, tower.mlp_width, tower.most_patches) == (64, 256, 65_536)
    assert model.tables.device_bytes(1, 2, 100) == (4 * 4096 * 64 + 3 * 100 * H) * 2


def test_an_unknown_tower_is_named_in_the_assumptions():
    model = read_architecture(named("Llama", vision_config={"hidden_size": 64}))
    assert not model.towers
    assert "vision_config" in model.assumptions[0]


@pytest.mark.parametrize(
    ("name", "positions", "rope", "longest"),
    [
        ("Llama", None, None, None),
        ("Llama", 10_485_760, {"rope_type": "llama3", "factor": 16.0}, 10_485_760),
        ("Llama", 4096, {"type": "linear", "factor": 2}, 8192),
        (
            "Qwen3",
            40_960,
            {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32_768},
            131_072,
        ),
        ("Gemma3", None, {"rope_type": "linear", "factor": 8.0}, 131_072),
        ("Gemma3", 131_072, {"rope_type": "linear", "factor": 8.0}, 131_072),
    ],
)
def test_the_longest_context_follows_rope_scaling(name, positions, rope, longest):
    config = named(name, max_position_embeddings=positions, rope_scaling=rope)
    assert read_architecture(config).longest_context == longest


@pytest.mark.parametrize(
    ("config", "attention_name"), [(V4, "window attention"), (M3, "block-sparse attention")]
)
def test_the_mtp_layer_is_not_like_the_first(config, attention_name):
    assert listed(config, speculative_tokens=1)[f"draft {attention_name}"].calls == 1


@pytest.mark.parametrize("config", [V4, M3])
def test_chosen_keys_are_not_shared_out_by_context_parallelism(config):
    with pytest.raises(UsageError, match="context parallelism"):
        deployed(config, tp=4, dcp=2)
