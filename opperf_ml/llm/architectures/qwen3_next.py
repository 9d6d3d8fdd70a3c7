"""Qwen3-Next and Qwen3.5: linear attention in most layers, and gated attention in the rest."""

from dataclasses import replace

from opperf_ml.core.errors import ConfigError
from opperf_ml.llm.architecture import Architecture
from opperf_ml.llm.architectures import qwen
from opperf_ml.llm.architectures.decoder import decoder, grouped_attention, layer_count, layer_types
from opperf_ml.llm.config import ModelConfig, size
from opperf_ml.llm.layers.linear_attention import LinearAttention


def read(config: ModelConfig) -> Architecture:
    is_gated = bool(config.get("attn_output_gate", True))
    full = replace(grouped_attention(config), qk_norm="head", output_gate=is_gated)
    linear = _linear_attention(config)
    mixers = [full if is_full else linear for is_full in _has_full_attention(config)]
    model = decoder(config, mixers, qwen.mlps(config))
    # Qwen3-Next ships the layer, and its config does not say so.
    is_unstated = "mtp_num_hidden_layers" not in config
    return replace(model, has_mtp=is_unstated or size(config, "mtp_num_hidden_layers", 0) > 0)


def _has_full_attention(config: ModelConfig) -> list[bool]:
    every = size(config, "full_attention_interval", 4)
    if types := layer_types(config, "layer_types", ("full_attention", "linear_attention")):
        return [layer_type == "full_attention" for layer_type in types]
    return [(layer + 1) % every == 0 for layer in range(layer_count(config))]


def _linear_attention(config: ModelConfig) -> LinearAttention:
    key_heads = size(config, "linear_num_key_heads")
    value_heads = size(config, "linear_num_value_heads")
    if value_heads % key_heads:
        raise ConfigError(
            f"linear_num_key_heads is {key_heads};"
            f" it must divide linear_num_value_heads ({value_heads})"
        )
    return LinearAttention(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=size(config, "linear_key_head_dim"),
        value_dim=size(config, "linear_value_head_dim"),
        convolution=size(config, "linear_conv_kernel_dim", 4),
    )
