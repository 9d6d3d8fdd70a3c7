"""TensorRT-LLM, which runs on NVIDIA GPUs alone, and any step with a prompt eagerly."""

from opperf_ml.llm.backends.base import Backend
from opperf_ml.llm.backends.vllm import GPU_HOST_COSTS, GPU_KERNELS, default_capture_sizes

BACKENDS = (
    Backend(
        name="trtllm-nvidia",
        engine="trtllm",
        vendors=("nvidia",),
        kernels=GPU_KERNELS,
        assumed_host_costs=GPU_HOST_COSTS,
        capture_sizes=default_capture_sizes,
        cache_of_weights={"fp8": "fp8"},  # Its fp8 checkpoints come with scales for the cache.
    ),
)
