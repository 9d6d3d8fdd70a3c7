"""Steps follow their operators, and each engine's operators follow the kernels that it runs."""

import pytest

from opperf_ml import StepModel

QWEN3_32B = {
    "model_type": "qwen3",
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "torch_dtype": "bfloat16",
}
DECODES = [(1, 1000)] * 8


def parts_of(step, batch):
    return {part.name: part for part in step.breakdown(batch)}


def test_under_vllm_ascend_twice_the_devices_decode_faster():
    sizes = (32, 64, 128, 256, 512)
    on_four = StepModel(QWEN3_32B, "ascend-910b2", tp=4, engine="vllm")
    on_eight = StepModel(QWEN3_32B, "ascend-910b2", tp=8, engine="vllm")
    for requests in sizes:
        decodes = [(1, 1500)] * requests
        assert on_eight.predict(decodes) < 0.95 * on_four.predict(decodes), requests


def test_tensorrt_llm_folds_a_decodes_norms_into_its_all_reduces(make):
    step = make("dense", "h100-sxm", engine="trtllm")
    assert "residual norm" not in parts_of(step, DECODES)
    assert "residual norm" in parts_of(step, [(1024, 0)])
    assert "residual norm" in parts_of(make("dense", "h100-sxm", 1, engine="trtllm"), DECODES)
    assert "residual norm" in parts_of(make("dense", "h100-sxm", engine="vllm"), DECODES)


def test_tensorrt_llm_rotates_a_decode_as_it_writes_the_cache():
    step = StepModel(QWEN3_32B | {"model_type": "llama"}, "h100-sxm", engine="trtllm")
    assert "rope" not in parts_of(step, DECODES)
    assert "rope" in parts_of(step, [(1024, 0)])


@pytest.mark.parametrize("tp", [2, 8])
def test_four_bit_experts_on_an_h100_are_priced_from_measurements(tp):
    config = QWEN3_32B | {
        "model_type": "gpt_oss",
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4"},
    }
    assert parts_of(StepModel(config, "h100-sxm", tp), DECODES)["experts"].source == "model"
