"""The settings that most decoder-only configs spell alike."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.architecture import Architecture, Layer
from opperf_ml.llm.architectures.settings import longest_context
from opperf_ml.llm.config import ModelConfig, listed, size
from opperf_ml.llm.layers.base import Mixer, Mlp
from opperf_ml.llm.layers.dense_mlp import DenseMlp
from opperf_ml.llm.layers.experts import Experts
from opperf_ml.llm.layers.grouped_attention import GroupedAttention

_MOST_LAYERS = 10_000
_MTP_SETTINGS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def layer_count(config: ModelConfig) -> int:
    return size(config, "num_hidden_layers", most=_MOST_LAYERS)


def decoder(
    config: ModelConfig, mixers: Sequence[Mixer], mlps: Sequence[Mlp] | None = None
) -> Architecture:
    """`mixers` and `mlps` have one entry for each layer. Without `mlps`, all are dense."""
    mlps = mlps or [dense_mlp(config)] * len(mixers)
    return Architecture(
        hidden=size(config, "hidden_size"),
        heads=size(config, "num_attention_heads"),
        vocabulary=size(config, "vocab_size"),
        layers=tuple(Layer(mixer, mlp) for mixer, mlp in zip(mixers, mlps, strict=True)),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        has_mtp=any(size(config, name, 0) for name in _MTP_SETTINGS),
        longest_context=longest_context(config),
    )


def grouped_attention(config: ModelConfig, usual_head_dim: int | None = None) -> GroupedAttention:
    """`usual_head_dim` is the architecture's, for a config that gives none."""
    heads = size(config, "num_attention_heads")
    kv_heads = size(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise ConfigError(
            f"num_key_value_heads is {kv_heads}; it must divide num_attention_heads ({heads})"
        )
    usual_head_dim = usual_head_dim or max(size(config, "hidden_size") // heads, 1)
    head_dim = size(config, "head_dim", usual_head_dim)
    usual_rope_dim = max(int(head_dim * _rotary_share(config)), 1)
    return GroupedAttention(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope_dim=size(config, "rotary_dim", usual_rope_dim),
        qk_norm="head" if config.get("use_qk_norm") else "",
        bias=bool(config.get("attention_bias")),
    )


def layer_types(config: ModelConfig, name: str, allowed: Sequence[str]) -> list[str]:
    """One for each layer, or none if the config has no such list. The first allowed is usual."""
    types = listed(config, name)
    count = layer_count(config)
    for layer_type in types:
        if layer_type not in allowed:
            raise ConfigError(f"{name} has {layer_type!r:.60}, which the step model does not cover")
    if not types:
        return []
    return (types + [allowed[0]] * count)[:count]


def with_windows(config: ModelConfig, attention: GroupedAttention, first: int = 0) -> list[Mixer]:
    """Each layer's attention. Without `layer_types`, any window applies from layer `first` on."""
    if types := layer_types(config, "layer_types", ("full_attention", "sliding_attention")):
        slides = [layer_type == "sliding_attention" for layer_type in types]
    else:
        has_window = bool(config.get("sliding_window"))
        slides = [has_window and layer >= first for layer in range(layer_count(config))]
    if not any(slides):
        return [attention] * len(slides)
    windowed = replace(attention, window=size(config, "sliding_window"))
    return [windowed if is_windowed else attention for is_windowed in slides]


def dense_mlp(config: ModelConfig, width_setting: str = "intermediate_size") -> DenseMlp:
    return DenseMlp(size(config, width_setting), bias=bool(config.get("mlp_bias")))


def routed_experts(
    config: ModelConfig, count_setting: str, width_setting: str = "moe_intermediate_size"
) -> Experts:
    intermediate = size(config, width_setting)
    gated_shared_width = size(config, "shared_expert_intermediate_size", 0)
    count = size(config, count_setting)
    shared_width = gated_shared_width or intermediate * size(config, "n_shared_experts", 0)
    return Experts(
        count=count,
        topk=size(config, "num_experts_per_tok", most=count),
        intermediate=intermediate,
        shared_intermediate=shared_width,
        shared_gate=gated_shared_width > 0,
    )


def experts_where(
    config: ModelConfig, count_setting: str, is_routed: Callable[[int], bool]
) -> list[Mlp]:
    """Each layer's MLP. Only the sizes that some layer needs are read."""
    has_experts = size(config, count_setting, 0) > 0
    mlps: list[Mlp] = []
    for layer in range(layer_count(config)):
        if has_experts and is_routed(layer):
            mlps.append(routed_experts(config, count_setting))
        else:
            mlps.append(dense_mlp(config))
    return mlps


def _rotary_share(config: ModelConfig) -> float:
    """The share of a head that gets the rotary embedding."""
    rope = config.get("rope_parameters")
    nested_share = rope.get("partial_rotary_factor") if isinstance(rope, dict) else None
    share = config.get("partial_rotary_factor") or nested_share or 1
    if not (isinstance(share, int | float) and 0 < share <= 1):
        raise ConfigError(
            f"partial_rotary_factor is {share!r:.60}; it must be above 0 and at most 1"
        )
    return share
