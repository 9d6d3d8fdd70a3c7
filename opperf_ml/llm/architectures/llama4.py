"""Llama-4's language model."""

from dataclasses import replace

from opperf_ml.llm.architectures.decoder import (
    decoder,
    dense_mlp,
    grouped_attention,
    layers,
    routed_experts,
)
from opperf_ml.llm.architectures.parts import Architecture
from opperf_ml.llm.config import ModelConfig, listed, size

_GLOBAL_EVERY = 4


def read(settings: ModelConfig) -> Architecture:
    """Attention within a chunk is priced as a window of that size, which is its cost at the chunk's end."""
    attention = grouped_attention(settings)
    chunked = replace(attention, window=size(settings, "attention_chunk_size", 0))
    is_local = dict(enumerate(listed(settings, "no_rope_layers")))
    mixers = [
        chunked if is_local.get(each, (each + 1) % _GLOBAL_EVERY) else attention
        for each in layers(settings)
    ]
    experts = routed_experts(settings, "num_local_experts", "intermediate_size")
    experts = replace(experts, shared_intermediate=experts.intermediate)
    every = size(settings, "interleave_moe_layer_step", 1)
    mlps = [
        dense_mlp(settings, "intermediate_size_mlp") if (each + 1) % every else experts
        for each in layers(settings)
    ]
    return decoder(settings, mixers, mlps)
