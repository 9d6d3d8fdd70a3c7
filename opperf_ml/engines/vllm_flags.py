"""A deployment as the flags of `vllm serve`."""

import shlex

from opperf_ml.llm.backends import Launch, find_backend
from opperf_ml.llm.config import ModelConfig
from opperf_ml.llm.deployment import Deployment


def serve_flags(
    config: ModelConfig,
    deployment: Deployment,
    concurrency: int,
    max_batch_tokens: int,
    tokens: int,
    memory_share: float,
) -> str:
    precision = deployment.precision
    launch = Launch(
        tp=deployment.tp,
        ep=deployment.ep,
        replicas=deployment.replicas,
        max_requests=concurrency,
        max_batch_tokens=max_batch_tokens,
        max_request_tokens=tokens,
        memory_share=memory_share,
        dtype=precision.name,
        is_quantised=precision.name != precision.activations,
        config_names_quantisation=bool(config.get("quantization_config")),
        kv_dtype=precision.cache,
        speculative_tokens=deployment.speculative_tokens,
        draft=deployment.draft,
    )
    launch_flags = find_backend("vllm", deployment.hardware).launch_flags
    return shlex.join(launch_flags(launch)) if launch_flags else ""
