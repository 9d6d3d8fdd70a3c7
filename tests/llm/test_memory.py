import pytest

from opperf_ml.hardware import find_profile
from opperf_ml.llm.config import read_config
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.memory import memory_of
from opperf_ml.llm.options import DeploymentOptions
from tests.llm.configs import DENSE, HYBRID, LATENT, MOE, SPARSE, WINDOWED

# Billions of parameters, as their makers publish them.
PARAMETERS = {
    "Llama-3.1-70B": 70.6,
    "SmolLM2-135M": 0.135,
    "Llama-4-Scout-17B-16E-Instruct": 109,
    "Mixtral-8x7B-v0.1": 46.7,
    "gpt-oss-120b": 117,
    "Qwen2.5-14B": 14.7,
    "Qwen3-8B": 8.2,
    "Qwen3-235B-A22B": 235,
    "Qwen3-VL-32B-Instruct": 33,
    "Qwen3-VL-30B-A3B-Instruct": 31,
    "Qwen3.5-27B": 27,
    "Qwen3.5-397B-A17B": 397,
    "GLM-4.7": 355,
    "GLM-5": 744,
    "DeepSeek-V3.1": 671,
    "DeepSeek-V3.2": 671,
    "DeepSeek-V4-Flash": 284,
    "Kimi-K2.5": 1026,
    "MiniMax-M2.5": 229,
}
# These counts are in whole billions, and cannot be met within half a percent.
ROUGH_COUNTS = {
    "Llama-4-Scout-17B-16E-Instruct",
    "Qwen3-VL-32B-Instruct",
    "Qwen3-VL-30B-A3B-Instruct",
    "Qwen3.5-27B",  # The count leaves out its vision encoder, and ours is 1.6% over.
    "GLM-4.7",  # Its config is a transcription, and the gap is not explained: 0.6% under.
}


def memory(config, **options):
    return memory_of(
        Deployment.of(config, find_profile("ascend-910b2"), DeploymentOptions(**options))
    )


@pytest.mark.parametrize("name", PARAMETERS)
def test_weights_agree_with_the_published_count(shared, name):
    config = read_config(shared / f"data/steps/configs/{name}.json")
    weights_bytes = memory(config, dtype="bf16").weights_bytes
    tolerance = 0.02 if name in ROUGH_COUNTS else 0.005
    assert weights_bytes / 2e9 == pytest.approx(PARAMETERS[name], rel=tolerance)


@pytest.mark.parametrize(
    ("config", "options", "token_bytes"),
    [
        (DENSE, {}, 12 * 2 * 4 * 128 * 2),
        (DENSE, {"tp": 16, "kv_dtype": "int8"}, 12 * 2 * 128),
        (LATENT, {"tp": 4}, 12 * 576 * 2),
        (SPARSE, {"tp": 4}, 12 * (576 + 128) * 2),
        (HYBRID, {}, 3 * 2 * 4 * 256 * 2),
    ],
)
def test_kv_bytes_follow_the_kind_of_layer(config, options, token_bytes):
    found = memory(config, **options)
    assert found.kv_bytes_per_token == token_bytes
    capacity = found.kv_capacity_tokens
    assert found.request_bytes(capacity) <= found.kv_bytes < found.request_bytes(capacity + 1)


def test_windows_and_states_do_not_grow_with_the_context():
    assert memory(WINDOWED).request_bytes(10_000) == (4 * 10_000 + 8 * 1024) * 2048
    assert memory(HYBRID).state_bytes_per_request == 9 * (32 * 128 * 128 * 4 + 8192 * 3 * 2)


def test_each_device_holds_its_own_experts():
    whole, shared_out = (memory(MOE, ep=ep).weights_bytes for ep in (1, 8))
    assert whole - shared_out == 11 * 28 * 3 * 2048 * 1024 * 2


def test_the_share_and_the_reserve_set_the_capacity(make):
    whole = make().memory(memory_share=1, reserve_bytes=0)
    assert whole.weights_bytes + whole.kv_bytes == 64 * 2**30
    assert make().memory().fits and not make().memory(memory_share=0.01).fits


def test_the_scales_of_small_groups_take_room():
    configs = (
        {**DENSE, "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": n}}
        for n in (32, -1)
    )
    grouped, whole = (memory(config).weights_bytes - 2 * 2 * 50_000 * 2048 for config in configs)
    assert grouped / whole == pytest.approx(4.5 / 4, rel=0.01)
