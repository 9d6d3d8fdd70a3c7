"""A deployment as the flags of `vllm serve`."""

import json
import shlex

from opperf_ml.llm.config import ModelConfig
from opperf_ml.llm.deployment import Deployment


def serve_flags(
    settings: ModelConfig,
    on: Deployment,
    concurrency: int,
    max_batch_tokens: int,
    tokens: int,
    memory_share: float,
) -> str:
    words = ["--tensor-parallel-size", on.tp]
    words += ["--data-parallel-size", on.replicas] if on.replicas > 1 else []
    words += ["--enable-expert-parallel"] if on.ep > 1 else []
    words += [
        "--max-num-seqs",
        concurrency,
        "--max-num-batched-tokens",
        max_batch_tokens,
        "--max-model-len",
        tokens,
    ]
    words += ["--gpu-memory-utilization", memory_share]
    if on.on_ascend and on.precision.name != on.precision.activations:
        words += ["--quantization", "ascend"]
    elif on.precision.name == "fp8" and not settings.get(
        "quantization_config"
    ):  # vLLM quantises as it loads.
        words += ["--quantization", "fp8"]
    words += ["--kv-cache-dtype", "fp8"] if on.precision.cache == "fp8" else []
    if on.speculative_tokens:
        draft = {
            "method": on.draft.replace("none", "ngram"),
            "num_speculative_tokens": on.speculative_tokens,
        }
        words += [
            "--speculative-config",
            json.dumps(draft | ({"model": "DRAFT"} if on.draft == "eagle3" else {})),
        ]
    return shlex.join(map(str, words))
