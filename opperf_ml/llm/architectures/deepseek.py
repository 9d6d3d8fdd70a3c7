"""DeepSeek-V2 to V3.2, Kimi-K2 and GLM-5: latent attention, which an indexer may make sparse."""

from dataclasses import replace

from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.architectures.decoder import decoder, experts_where, layer_types, layers
from opperf_ml.llm.architectures.parts import Architecture, Indexer, LatentAttention, Mlp
from opperf_ml.llm.config import ModelConfig, size


def read(settings: ModelConfig) -> Architecture:
    if settings.get("index_topk"):
        return read_sparse(settings)
    return decoder(settings, [_latent(settings)] * len(layers(settings)), mlps(settings))


def read_sparse(settings: ModelConfig) -> Architecture:
    sharing = replace(
        _latent(settings), q_rank=size(settings, "q_lora_rank"), topk=size(settings, "index_topk")
    )
    indexing = replace(
        sharing, indexer=Indexer(size(settings, "index_n_heads"), size(settings, "index_head_dim"))
    )
    return decoder(
        settings, [indexing if each else sharing for each in _indexing(settings)], mlps(settings)
    )


def mlps(settings: ModelConfig) -> list[Mlp]:
    every, first = size(settings, "moe_layer_freq", 1), size(settings, "first_k_dense_replace", 0)
    return experts_where(
        settings, "n_routed_experts", lambda layer: layer >= first and layer % every == 0
    )


def _latent(settings: ModelConfig) -> LatentAttention:
    return LatentAttention(
        heads=size(settings, "num_attention_heads"),
        q_rank=size(settings, "q_lora_rank", 0),
        kv_rank=size(settings, "kv_lora_rank"),
        nope_dim=size(settings, "qk_nope_head_dim"),
        rope_dim=size(settings, "qk_rope_head_dim"),
        value_dim=size(settings, "v_head_dim"),
    )


def _indexing(settings: ModelConfig) -> list[bool]:
    """Which layers choose their own keys."""
    if types := layer_types(settings, "indexer_types", ("full", "shared")):
        return [each == "full" for each in types]
    if settings.get("index_topk_pattern"):
        raise ConfigError("the config sets index_topk_pattern, which the step model does not cover")
    every, offset = (
        size(settings, "index_topk_freq", 1),
        size(settings, "index_skip_topk_offset", 2),
    )
    return [max(layer - offset + 1, 0) % every == 0 for layer in layers(settings)]
