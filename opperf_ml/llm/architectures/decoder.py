"""The settings that most decoder-only configs spell alike."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.architectures.parts import (
    Architecture,
    Block,
    DenseMlp,
    Experts,
    GroupedAttention,
    Mixer,
    Mlp,
)
from opperf_ml.llm.config import ModelConfig, listed, size

_MOST_LAYERS = 10_000
_MTP_SETTINGS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def layers(settings: ModelConfig) -> range:
    return range(size(settings, "num_hidden_layers", most=_MOST_LAYERS))


def decoder(
    settings: ModelConfig, mixers: Sequence[Mixer], mlps: Sequence[Mlp] | None = None
) -> Architecture:
    """`mixers` and `mlps` have one entry for each layer. Without `mlps`, all are dense."""
    counts = Counter(zip(mixers, mlps or [dense_mlp(settings)] * len(mixers), strict=True))
    return Architecture(
        hidden=size(settings, "hidden_size"),
        heads=size(settings, "num_attention_heads"),
        vocabulary=size(settings, "vocab_size"),
        blocks=tuple(Block(count, *parts) for parts, count in counts.items()),
        tied_embeddings=bool(settings.get("tie_word_embeddings")),
        has_mtp=any(size(settings, name, 0) for name in _MTP_SETTINGS),
    )


def grouped_attention(
    settings: ModelConfig, *, head_dim: int | None = None, **known: Any
) -> GroupedAttention:
    """`head_dim` is for a config that gives none. `known` is what the architecture does whatever its config says."""
    heads = size(settings, "num_attention_heads")
    kv_heads = size(settings, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise ConfigError(
            f"num_key_value_heads is {kv_heads}; it must divide num_attention_heads ({heads})"
        )
    head_dim = size(
        settings, "head_dim", head_dim or max(size(settings, "hidden_size") // heads, 1)
    )
    rope = settings.get("rope_parameters")
    rotary = (rope.get("partial_rotary_factor") if isinstance(rope, dict) else None) or 1
    rotary = settings.get("partial_rotary_factor") or rotary
    if not (isinstance(rotary, int | float) and 0 < rotary <= 1):
        raise ConfigError(
            f"partial_rotary_factor is {rotary!r:.60}; it must be above 0 and at most 1"
        )
    rope_dim = size(settings, "rotary_dim", max(int(head_dim * rotary), 1))
    qk_norm, bias = (
        "head" if settings.get("use_qk_norm") else "",
        bool(settings.get("attention_bias")),
    )
    return replace(GroupedAttention(heads, kv_heads, head_dim, rope_dim, qk_norm, bias), **known)


def layer_types(settings: ModelConfig, name: str, allowed: Sequence[str]) -> list[str]:
    """One for each layer, or none if the config has no such list."""
    types, count = listed(settings, name), len(layers(settings))
    for each in types:
        if each not in allowed:
            raise ConfigError(f"{name} has {each!r:.60}, which the step model does not cover")
    return (types + list(allowed[:1]) * count)[:count] if types else []


def with_windows(settings: ModelConfig, attention: GroupedAttention, first: int = 0) -> list[Mixer]:
    """Each layer's attention. Without `layer_types`, a sliding window applies from layer `first` on."""
    if types := layer_types(settings, "layer_types", ("full_attention", "sliding_attention")):
        slides = [each == "sliding_attention" for each in types]
    else:
        slides = [
            bool(settings.get("sliding_window")) and layer >= first for layer in layers(settings)
        ]
    return [
        replace(attention, window=size(settings, "sliding_window")) if each else attention
        for each in slides
    ]


def dense_mlp(settings: ModelConfig, width: str = "intermediate_size") -> DenseMlp:
    return DenseMlp(size(settings, width), bool(settings.get("mlp_bias")))


def routed_experts(
    settings: ModelConfig, count: str, width: str = "moe_intermediate_size"
) -> Experts:
    """`count` and `width` name the settings."""
    intermediate, gated_shared = (
        size(settings, width),
        size(settings, "shared_expert_intermediate_size", 0),
    )
    return Experts(
        count=size(settings, count),
        topk=size(settings, "num_experts_per_tok", most=size(settings, count)),
        intermediate=intermediate,
        shared_intermediate=gated_shared or intermediate * size(settings, "n_shared_experts", 0),
        shared_gate=gated_shared > 0,
    )


def experts_where(settings: ModelConfig, count: str, is_routed: Callable[[int], bool]) -> list[Mlp]:
    """Each layer's MLP. Only the sizes that some layer needs are read."""
    routed = [size(settings, count, 0) > 0 and is_routed(layer) for layer in layers(settings)]
    return [routed_experts(settings, count) if each else dense_mlp(settings) for each in routed]
