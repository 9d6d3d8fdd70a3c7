"""TensorRT-LLM, which runs on NVIDIA GPUs alone, and any step with a prompt eagerly."""

from dataclasses import replace

from opperf_ml.core.constants import assumed
from opperf_ml.llm.backends.base import Backend
from opperf_ml.llm.backends.vllm import GPU_HOST_COSTS, GPU_KERNELS, default_capture_sizes

_FUSED_HEAD_DIM = assumed(128, "TensorRT-LLM fuses q norm, k norm and RoPE at Qwen3's head size.")
_ONE_SHOT_TOKENS = assumed(
    128, "Up to this many tokens, TensorRT-LLM's one-shot all-reduce also adds and normalises."
)
_ACTIVATION_TILE = assumed(1024, "TensorRT-LLM's SwiGLU kernel cuts a row into such blocks.")

_KERNELS = replace(
    GPU_KERNELS,
    fused_qk_norm_head_dim=_FUSED_HEAD_DIM,
    rotates_in_cache_write=True,
    norm_in_all_reduce_tokens=_ONE_SHOT_TOKENS,
    activation_tile=_ACTIVATION_TILE,
)

BACKENDS = (
    Backend(
        name="trtllm-nvidia",
        engine="trtllm",
        vendors=("nvidia",),
        kernels=_KERNELS,
        assumed_host_costs=GPU_HOST_COSTS,
        capture_sizes=default_capture_sizes,
        cache_of_weights={"fp8": "fp8"},  # Its fp8 checkpoints come with scales for the cache.
    ),
)
