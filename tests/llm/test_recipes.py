"""Launch lines with the splits and limits of vLLM-Ascend's tutorials and nightly tests.

Those deployments run, so each must be said to hold a request of its `--max-model-len`.
"""

import json

import pytest

from opperf_ml import StepModel
from opperf_ml.hardware import find_profile
from opperf_ml.llm.launch.server import read_server
from opperf_ml.llm.memory import memory_of

A2 = "Atlas 800 A2 313T"
A3 = "A3-752T"
DECODE_GRAPHS = """--compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}'"""
INT8_CACHE = """--additional-config '{"enable_sparse_sfa_c8": true, "enable_sparse_li_c8": true}'"""
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}


def drafts(tokens, method="mtp"):
    settings = {"method": method, "num_speculative_tokens": tokens}
    return f"--speculative-config '{json.dumps(settings)}'"


def transfer(role):
    return (
        f"""--kv-transfer-config '{{"kv_connector": "MooncakeConnectorV1", "kv_role": "{role}"}}'"""
    )


def limits(length, budget, requests, share):
    return (
        f"--max-model-len {length} --max-num-batched-tokens {budget} --max-num-seqs {requests}"
        f" --gpu-memory-utilization {share}"
    )


# Each has its config's name, its chip and its line.
RECIPES = {
    "dense, with a whole prompt in a step": (
        "Qwen3-32B",
        A2,
        """export TASK_QUEUE_ENABLE=1 HCCL_OP_EXPANSION_MODE="AIV"
        vllm serve vllm-ascend/Qwen3-32B-W8A8 --quantization ascend --tensor-parallel-size 4 \\
            --max-model-len 40960 --max-num-batched-tokens 40960 --block-size 128 \\
            --gpu-memory-utilization 0.9 --no-enable-prefix-caching --enforce-eager""",
    ),
    "dense, on a 300I Duo": (
        "Qwen3-14B",
        "300I Duo",
        f"""vllm serve /weights/Qwen3-14B-w8a8sc -q ascend --dtype float16 --max-model-len 20480 \\
            --max-num-seqs 32 --gpu-memory-utilization 0.8 --load_format sharded_state \\
            {DECODE_GRAPHS}""",
    ),
    "vision": (
        "Qwen3-VL-32B-Instruct",
        A3,
        f"""vllm serve Qwen3-VL-32B-Instruct-w8a8 -q ascend -tp 2 --mm-processor-cache-gb 0 \\
            {limits(20000, 8192, 256, 0.9)} --async-scheduling {DECODE_GRAPHS}""",
    ),
    "experts on one device": (
        "Qwen3-30B-A3B",
        A3,
        f"""python -m vllm.entrypoints.openai.api_server --model Qwen3-30B-A3B-W8A8 \\
            {limits(5600, 16384, 100, 0.9)} {DECODE_GRAPHS}""",
    ),
    "experts, piecewise": (
        "Qwen3-235B-A22B",
        A3,
        f"""vllm serve Qwen3-235B-A22B-W8A8 -q ascend -dp 4 -tp 4 --enable-expert-parallel \\
            {limits(40960, 8192, 12, 0.9)} -cc.cudagraph_mode=PIECEWISE""",
    ),
    "experts with mtp": (
        "GLM-4.7",
        A3,
        f"""nohup vllm serve GLM-4.7-W8A8 -q ascend -tp 8 -dp 2 -ep {limits(8192, 8192, 16, 0.9)} \\
            {drafts(3)} {DECODE_GRAPHS} > glm.log 2>&1 &""",
    ),
    "eagle3, and the model's own longest context": (
        "MiniMax-M2.5",
        A2,
        f"""vllm serve MiniMax-M2.5-w8a8 -q ascend -tp 8 -ep --enable-prefix-caching \\
            --max-num-seqs 100 --max-num-batched-tokens 6144 --gpu-memory-utilization 0.9 \\
            {drafts(3, "eagle3")} {DECODE_GRAPHS} --cudagraph-capture-sizes 4 40 160 400""",
    ),
    "hybrid, unquantised": (
        "Qwen3-Next-80B-A3B",
        A2,
        f"""vllm serve Qwen/Qwen3-Next-80B-A3B-Instruct -tp 4 -ep --no-enable-prefix-caching \\
            {limits(40960, 32768, 64, 0.8)} {DECODE_GRAPHS}""",
    ),
    "hybrid at 128k": (
        "Qwen3.5-27B",
        A2,
        f"""vllm serve Qwen3.5-27B-w8a8-mtp -q ascend -tp 2 --no-enable-prefix-caching \\
            {limits(133000, 8096, 32, 0.9)} {drafts(3, "qwen3_5_mtp")} {DECODE_GRAPHS}""",
    ),
    "hybrid experts at 128k": (
        "Qwen3.5-397B-A17B",
        A3,
        f"""vllm serve Qwen3.5-397B-A17B-w8a8-mtp -q ascend -tp 16 -ep --enable-prefix-caching \\
            {limits(133000, 16384, 128, 0.9)} {drafts(3, "qwen3_5_mtp")} {DECODE_GRAPHS}""",
    ),
    "hybrid experts on two machines": (
        "Qwen3.5-397B-A17B",
        A2,
        f"""first_node="xxxx"
        vllm serve Qwen3.5-397B-A17B-w8a8-mtp -q ascend -tp 8 -dp 2 -ep --headless \\
            --data-parallel-size-local 1 --data-parallel-address $first_node \\
            --no-enable-prefix-caching {limits(32768, 4096, 16, 0.9)} \\
            {drafts(3)} {DECODE_GRAPHS}""",
    ),
    "latent, on one machine": (
        "DeepSeek-V3.1",
        A3,
        f"""vllm serve /weights/DeepSeek-V3.1-w8a8-mtp -q ascend -dp 4 -tp 4 -ep \\
            {limits(16384, 4096, 16, 0.92)} {drafts(3)} {DECODE_GRAPHS}""",
    ),
    "latent, on two machines": (
        "DeepSeek-V3.1",
        A2,
        f"""export HCCL_BUFFSIZE=200
        vllm serve /weights/DeepSeek-V3.1-w8a8-mtp -q ascend -dp 4 -dpl 2 -tp 4 -ep \\
            {limits(16384, 4096, 16, 0.92)} {drafts(3)} {DECODE_GRAPHS}""",
    ),
    "latent, as a prefill server": (
        "DeepSeek-V3.1",
        A3,
        f"""vllm serve /weights/DeepSeek-V3.1-w8a8-mtp -q ascend -dp 2 -tp 8 -ep --port $2 \\
            {limits(65536, 16384, 8, 0.9)} {drafts(1)} --enforce-eager {transfer("kv_producer")}""",
    ),
    "latent, with 4-bit experts": (
        "Kimi-K2.5",
        A3,
        f"vllm serve Kimi-K2.5-W4A8 -q ascend -tp 8 -dp 2 -ep {limits(8192, 8192, 32, 0.9)}",
    ),
    "sparse": (
        "DeepSeek-V3.2",
        A3,
        f"""vllm serve DeepSeek-V3.2-W8A8 -q ascend -tp 8 -dp 2 -ep \\
            {limits(67000, 4096, 8, 0.95)} {drafts(3, "deepseek_mtp")} {DECODE_GRAPHS}""",
    ),
    "sparse, with 4-bit experts": (
        "GLM-5",
        A3,
        f"""vllm serve GLM-5-w4a8 -q ascend -tp 16 -ep {limits(8192, 4096, 8, 0.95)} \\
            {drafts(3, "deepseek_mtp")} {DECODE_GRAPHS}""",
    ),
    "128k in a pipeline": (
        "DeepSeek-V3.1",
        A3,
        f"""vllm serve DeepSeek-V3.1-w8a8 -q ascend -tp 8 --pipeline-parallel-size 2 -ep \\
            {limits(131072, 32768, 32, 0.9)} --enable-chunked-prefill --no-enable-prefix-caching""",
    ),
    "128k with both context parallelisms": (
        "Qwen3-235B-A22B",
        A3,
        f"""VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 vllm serve Qwen3-235B-A22B-w8a8 -q ascend -tp 8 -ep \\
            --prefill-context-parallel-size 2 --decode-context-parallel-size 2 \\
            --hf-overrides '{json.dumps({"rope_parameters": YARN})}' \\
            {limits(133008, 133008, 1, 0.95)} {DECODE_GRAPHS}""",
    ),
    "128k in one step, as a prefill server": (
        "DeepSeek-V3.1",
        A3,
        f"""vllm serve DeepSeek-V3.1_w8a8mix_mtp -q ascend -tp 16 -pcp 2 -dcp 8 -ep --nnodes 2 \\
            {limits(136000, 136000, 1, 0.8)} --no-enable-chunked-prefill --enforce-eager \\
            {drafts(3)} {transfer("kv_producer")}""",
    ),
    "128k, as a decode server": (
        "DeepSeek-V3.1",
        A3,
        f"""vllm serve DeepSeek-V3.1_w8a8mix_mtp -q ascend -tp 16 -ep \\
            {limits(136000, 128, 4, 0.96)} {drafts(3)} {DECODE_GRAPHS} {transfer("kv_consumer")}""",
    ),
    "1M on one machine": (
        "GLM-5.2",
        A3,
        f"""vllm serve GLM-5.2-w4a8c8 -q ascend -tp 16 -dcp 16 -ep \\
            {limits(1024000, 6144, 32, 0.8)} {INT8_CACHE} {drafts(5)} {DECODE_GRAPHS}""",
    ),
    "1M on two machines": (
        "GLM-5.2",
        A3,
        f"""vllm serve GLM-5.2-w4a8c8 -q ascend -dp 4 -tp 8 -dcp 8 -ep \\
            {limits(1024000, 6144, 8, 0.75)} {INT8_CACHE} {drafts(5)} {DECODE_GRAPHS}""",
    ),
    "1M with a compressed cache": (
        "DeepSeek-V4-Flash",
        A3,
        f"""vllm serve DeepSeek-V4-Flash-w8a8-mtp -q ascend -dp 4 -tp 4 -ep --block-size 128 \\
            {limits(1048576, 10240, 64, 0.9)} {drafts(1)} {DECODE_GRAPHS}""",
    ),
}


def recipe(shared, name):
    model, chip, line = RECIPES[name]
    return shared / "data/steps/configs" / f"{model}.json", chip, line


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_that_runs_is_said_to_fit(shared, name):
    config, chip, line = recipe(shared, name)
    deployment = read_server(line, config).deployment(find_profile(chip))
    memory = memory_of(deployment)
    longest = deployment.limits.max_request_tokens or deployment.model.longest_context
    assert memory.fits
    assert memory.request_bytes(longest) <= memory.kv_bytes
    assert not [note for note in deployment.assumptions if "not known" in note]


@pytest.mark.parametrize(
    ("name", "without"), [("128k in a pipeline", {"pp": 1}), ("1M on one machine", {"dcp": 1})]
)
def test_a_long_recipe_needs_its_parallelism(shared, name, without):
    config, chip, line = recipe(shared, name)
    deployment = read_server(line, config, **without).deployment(find_profile(chip))
    assert not memory_of(deployment).fits


def test_sharing_out_a_million_tokens_is_priced(shared):
    config, chip, line = recipe(shared, "1M on one machine")
    step = StepModel.from_command(line, hardware=chip, config=config)
    assert step.predict([(6, 1000)]) < step.predict([(6, 1_000_000)]) < 1e6
