"""Qwen3-Next and Qwen3.5: linear attention in most layers, and gated attention in the rest."""

from dataclasses import replace

from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.architectures import qwen
from opperf_ml.llm.architectures.decoder import decoder, grouped_attention, layer_types, layers
from opperf_ml.llm.architectures.parts import Architecture, LinearAttention
from opperf_ml.llm.config import ModelConfig, size


def read(settings: ModelConfig) -> Architecture:
    gated = bool(settings.get("attn_output_gate", True))
    full, linear = (
        grouped_attention(settings, qk_norm="head", output_gate=gated),
        linear_attention(settings),
    )
    every = size(settings, "full_attention_interval", 4)
    types = layer_types(settings, "layer_types", ("full_attention", "linear_attention"))
    is_full = [each == "full_attention" for each in types] or [
        (each + 1) % every == 0 for each in layers(settings)
    ]
    model = decoder(settings, [full if each else linear for each in is_full], qwen.mlps(settings))
    # Qwen3-Next ships the layer, and its config does not say so.
    return replace(
        model,
        has_mtp=size(settings, "mtp_num_hidden_layers", 0) > 0
        or "mtp_num_hidden_layers" not in settings,
    )


def linear_attention(settings: ModelConfig) -> LinearAttention:
    key_heads, heads = (
        size(settings, "linear_num_key_heads"),
        size(settings, "linear_num_value_heads"),
    )
    if heads % key_heads:
        raise ConfigError(
            f"linear_num_key_heads is {key_heads}; it must divide linear_num_value_heads ({heads})"
        )
    widths = size(settings, "linear_key_head_dim"), size(settings, "linear_value_head_dim")
    return LinearAttention(key_heads, heads, *widths, size(settings, "linear_conv_kernel_dim", 4))
