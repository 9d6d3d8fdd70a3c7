"""Llama, and those that differ from it only in their windows and experts."""

from dataclasses import replace

from opperf_ml.llm.architecture import Architecture
from opperf_ml.llm.architectures.decoder import (
    decoder,
    dense_mlp,
    grouped_attention,
    layer_count,
    routed_experts,
    with_windows,
)
from opperf_ml.llm.config import ModelConfig, listed, size
from opperf_ml.llm.layers.base import Mixer, Mlp

_LLAMA4_GLOBAL_EVERY = 4


def read(config: ModelConfig) -> Architecture:
    """Llama up to 3, and Mistral."""
    return decoder(config, with_windows(config, grouped_attention(config)))


def read_mixtral(config: ModelConfig) -> Architecture:
    """Mixtral and gpt-oss, which have experts in every layer."""
    mixers = with_windows(config, grouped_attention(config))
    experts = routed_experts(config, "num_local_experts", "intermediate_size")
    return decoder(config, mixers, [experts] * len(mixers))


def read_llama4(config: ModelConfig) -> Architecture:
    return decoder(config, _llama4_mixers(config), _llama4_mlps(config))


def _llama4_mixers(config: ModelConfig) -> list[Mixer]:
    """Attention within a chunk is priced as a window of that size: its cost at the chunk's end."""
    attention = grouped_attention(config)
    chunked = replace(attention, window=size(config, "attention_chunk_size", 0))
    listed_as_local = dict(enumerate(listed(config, "no_rope_layers")))
    mixers: list[Mixer] = []
    for layer in range(layer_count(config)):
        is_usually_local = (layer + 1) % _LLAMA4_GLOBAL_EVERY != 0
        mixers.append(chunked if listed_as_local.get(layer, is_usually_local) else attention)
    return mixers


def _llama4_mlps(config: ModelConfig) -> list[Mlp]:
    experts = routed_experts(config, "num_local_experts", "intermediate_size")
    experts = replace(experts, shared_intermediate=experts.intermediate)
    every = size(config, "interleave_moe_layer_step", 1)
    return [
        experts if (layer + 1) % every == 0 else dense_mlp(config, "intermediate_size_mlp")
        for layer in range(layer_count(config))
    ]
