"""MiniMax-M2, which normalises queries and keys over all their heads."""

from dataclasses import replace

from opperf_ml.llm.architecture import Architecture
from opperf_ml.llm.architectures.decoder import (
    decoder,
    grouped_attention,
    routed_experts,
    with_windows,
)
from opperf_ml.llm.config import ModelConfig, size


def read(config: ModelConfig) -> Architecture:
    attention = grouped_attention(config)
    if attention.qk_norm and config.get("qk_norm_type", "per_layer") == "per_layer":
        attention = replace(attention, qk_norm="layer")
    experts = routed_experts(config, "num_local_experts", "intermediate_size")
    experts = replace(experts, shared_intermediate=size(config, "shared_intermediate_size", 0))
    mixers = with_windows(config, attention)
    return decoder(config, mixers, [experts] * len(mixers))
