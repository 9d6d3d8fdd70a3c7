"""The settings that most decoder-only configs spell alike."""

from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.architectures.parts import Architecture, Experts, GroupedAttention, LatentAttention
from opperf_ml.llm.config import Settings, listed, size

_MOST_LAYERS = 10_000


def layer_count(settings: Settings) -> int:
    return size(settings, "num_hidden_layers", most=_MOST_LAYERS)


def decoder(
    settings: Settings, attention: GroupedAttention | LatentAttention, experts: Experts | None = None
) -> Architecture:
    layers = layer_count(settings)
    return Architecture(
        layers=layers,
        hidden=size(settings, "hidden_size"),
        heads=size(settings, "num_attention_heads"),
        intermediate=0 if experts and experts.layers == layers else size(settings, "intermediate_size"),
        mlp_bias=bool(settings.get("mlp_bias")),
        vocabulary=size(settings, "vocab_size"),
        attention=attention,
        experts=experts,
    )


def grouped_attention(
    settings: Settings,
    *,
    head_dim: int | None = None,
    qk_norm: bool = False,
    bias: bool = False,
    window_layers: int | None = None,
) -> GroupedAttention:
    """The keywords are what the architecture does where its config is silent."""
    heads = size(settings, "num_attention_heads")
    kv_heads = size(settings, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise ConfigError(f"num_key_value_heads is {kv_heads}; it must divide num_attention_heads ({heads})")
    head_dim = size(settings, "head_dim", head_dim or max(size(settings, "hidden_size") // heads, 1))
    rotary = settings.get("partial_rotary_factor") or 1
    if not (isinstance(rotary, int | float) and 0 < rotary <= 1):
        raise ConfigError(f"partial_rotary_factor is {rotary!r:.60}; it must be above 0 and at most 1")
    window_layers = _window_layers(settings, window_layers)
    return GroupedAttention(
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope_dim=max(int(head_dim * rotary), 1),
        qk_norm=qk_norm or bool(settings.get("use_qk_norm")),
        bias=bias or bool(settings.get("attention_bias")),
        window=size(settings, "sliding_window") if window_layers else 0,
        window_layers=window_layers,
    )


def routed_experts(settings: Settings, count: int, layers: int, width: str = "moe_intermediate_size") -> Experts | None:
    if not (count and layers):
        return None
    intermediate, gated_shared = size(settings, width), size(settings, "shared_expert_intermediate_size", 0)
    return Experts(
        layers=layers,
        count=count,
        topk=size(settings, "num_experts_per_tok", most=count),
        intermediate=intermediate,
        shared_intermediate=gated_shared or intermediate * size(settings, "n_shared_experts", 0),
        shared_gate=gated_shared > 0,
    )


def _window_layers(settings: Settings, default: int | None) -> int:
    if types := listed(settings, "layer_types"):
        for each in types:
            if each not in ("full_attention", "sliding_attention"):
                raise ConfigError(f"layer_types has {each!r:.60}, which the step model does not cover")
        return types[: layer_count(settings)].count("sliding_attention")
    if not settings.get("sliding_window"):
        return 0
    return layer_count(settings) if default is None else default
