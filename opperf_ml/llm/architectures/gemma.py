"""Gemma 3 and 4, in which five layers of six have a window.

Their configs leave out the sizes that have the defaults of `transformers`. Their MLPs' gated GELU
is priced as SwiGLU, which moves the same bytes.
"""

from dataclasses import asdict, replace

from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.architecture import Architecture, Tables
from opperf_ml.llm.architectures.decoder import (
    decoder,
    grouped_attention,
    layer_count,
    layer_types,
)
from opperf_ml.llm.architectures.settings import refuse_unless, section, with_defaults
from opperf_ml.llm.config import ModelConfig, size
from opperf_ml.llm.layers.base import Mlp
from opperf_ml.llm.layers.sandwich import SandwichAttention, SandwichExperts, SandwichMlp

_GEMMA3_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA4_DEFAULTS = _GEMMA3_DEFAULTS | {
    "vocab_size": 262_144,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
}
_UNIFIED_DEFAULTS = {"max_position_embeddings": 262_144, "sliding_window": 1024}


def read_gemma3(given: ModelConfig) -> Architecture:
    refuse_unless(given, use_bidirectional_attention=(False,))
    config = with_defaults(given, _GEMMA3_DEFAULTS)
    # Its rope scaling is already in max_position_embeddings.
    config.update(rope_scaling=None, rope_parameters=None)
    mixers = [_attention(config, has_window) for has_window in _has_windows(config)]
    return decoder(config, mixers, [SandwichMlp(size(config, "intermediate_size"))] * len(mixers))


def read_gemma4(given: ModelConfig) -> Architecture:
    refuse_unless(given, use_bidirectional_attention=(False, "vision"))
    config = with_defaults(given, _GEMMA4_DEFAULTS)
    count = layer_count(config)
    first_sharing = count - size(config, "num_kv_shared_layers", 0, most=count - 1)
    has_windows = [*_has_windows(config)[:-1], False]
    mixers = []
    mlps = []
    for layer, has_window in enumerate(has_windows):
        shares_cache = layer >= first_sharing
        attention = _attention(_layer_config(config, layer, has_window), has_window)
        mixers.append(replace(attention, value_norm=True, shares_cache=shares_cache))
        mlps.append(_gemma4_mlp(config, shares_cache))
    embedding_width = count * size(config, "hidden_size_per_layer_input", 0)
    embeddings = size(config, "vocab_size_per_layer_input", 0) * embedding_width
    return replace(decoder(config, mixers, mlps), tables=Tables(split_parameters=embeddings))


def read_gemma4_unified(given: ModelConfig) -> Architecture:
    """Its layers have no embeddings of their own."""
    return read_gemma4(with_defaults(given, _UNIFIED_DEFAULTS) | {"hidden_size_per_layer_input": 0})


def _has_windows(config: ModelConfig) -> list[bool]:
    if types := layer_types(config, "layer_types", ("sliding_attention", "full_attention")):
        return [layer_type == "sliding_attention" for layer_type in types]
    global_every = size(config, "sliding_window_pattern", 6)
    return [(layer + 1) % global_every != 0 for layer in range(layer_count(config))]


def _attention(config: ModelConfig, has_window: bool) -> SandwichAttention:
    window = size(config, "sliding_window") if has_window else 0
    attention = replace(grouped_attention(config), qk_norm="head", window=window)
    return SandwichAttention(**asdict(attention))


def _layer_config(config: ModelConfig, layer: int, has_window: bool) -> ModelConfig:
    """A layer without a window has wider heads, and may have fewer of keys and values.

    Where one matrix gives both keys and values, vLLM holds it twice and caches both.
    """
    if by_layer := section(config, "per_layer_config"):
        by_number = {str(name).lstrip("0") or "0": sizes for name, sizes in by_layer.items()}
        sizes = section(by_number, str(layer))
        for name in sizes.keys() - {"head_dim", "num_key_value_heads"}:
            raise ConfigError(
                f"per_layer_config sets {name!r:.60}, which the step model does not cover"
            )
        return {**config, **sizes}
    if has_window:
        return config
    kv_heads = size(config, "num_key_value_heads")
    if config.get("attention_k_eq_v"):
        kv_heads = size(config, "num_global_key_value_heads", kv_heads)
    head_dim = size(config, "global_head_dim", 512)
    return {**config, "head_dim": head_dim, "num_key_value_heads": kv_heads}


def _gemma4_mlp(config: ModelConfig, shares_cache: bool) -> Mlp:
    width = size(config, "intermediate_size")
    if shares_cache and config.get("use_double_wide_mlp"):
        width *= 2
    embedding_width = size(config, "hidden_size_per_layer_input", 0)
    if not config.get("enable_moe_block"):
        return SandwichMlp(width, embedding_width=embedding_width)
    count = size(config, "num_experts")
    return SandwichExperts(
        count=count,
        topk=size(config, "top_k_experts", most=count),
        intermediate=size(config, "moe_intermediate_size"),
        shared_intermediate=width,
        embedding_width=embedding_width,
    )
