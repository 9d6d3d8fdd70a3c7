"""DeepSeek-V2 to V3.2, and the Kimi and GLM models that are built like them."""

from dataclasses import replace

from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.architecture import Architecture
from opperf_ml.llm.architectures.decoder import (
    decoder,
    experts_where,
    grouped_attention,
    layer_count,
    layer_types,
    with_windows,
)
from opperf_ml.llm.config import ModelConfig, size
from opperf_ml.llm.layers.base import Mlp
from opperf_ml.llm.layers.latent_attention import Indexer, LatentAttention


def read(config: ModelConfig) -> Architecture:
    if config.get("index_topk"):
        return read_sparse(config)
    return decoder(config, [latent_attention(config)] * layer_count(config), mlps(config))


def read_sparse(config: ModelConfig) -> Architecture:
    """DeepSeek-V3.2 and GLM-5, in which an indexer picks the keys."""
    reusing_keys = replace(
        latent_attention(config),
        q_rank=size(config, "q_lora_rank"),
        topk=size(config, "index_topk"),
    )
    indexer = Indexer(size(config, "index_n_heads"), size(config, "index_head_dim"))
    picking_keys = replace(reusing_keys, indexer=indexer)
    mixers = [picking_keys if picks else reusing_keys for picks in _picks_keys(config)]
    return decoder(config, mixers, mlps(config))


def read_glm4_moe(config: ModelConfig) -> Architecture:
    """It has these experts, but grouped-query attention."""
    return decoder(config, with_windows(config, grouped_attention(config)), mlps(config))


def mlps(config: ModelConfig) -> list[Mlp]:
    every = size(config, "moe_layer_freq", 1)
    first = size(config, "first_k_dense_replace", 0)
    return experts_where(
        config, "n_routed_experts", lambda layer: layer >= first and layer % every == 0
    )


def latent_attention(config: ModelConfig) -> LatentAttention:
    return LatentAttention(
        heads=size(config, "num_attention_heads"),
        q_rank=size(config, "q_lora_rank", 0),
        kv_rank=size(config, "kv_lora_rank"),
        nope_dim=size(config, "qk_nope_head_dim"),
        rope_dim=size(config, "qk_rope_head_dim"),
        value_dim=size(config, "v_head_dim"),
    )


def _picks_keys(config: ModelConfig) -> list[bool]:
    """For each layer, whether it has an indexer of its own."""
    if types := layer_types(config, "indexer_types", ("full", "shared")):
        return [layer_type == "full" for layer_type in types]
    if config.get("index_topk_pattern"):
        raise ConfigError("the config sets index_topk_pattern, which the step model does not cover")
    every = size(config, "index_topk_freq", 1)
    offset = size(config, "index_skip_topk_offset", 2)
    return [max(layer - offset + 1, 0) % every == 0 for layer in range(layer_count(config))]
