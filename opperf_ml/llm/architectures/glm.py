"""The dense GLM-4, and GLM-4.7-Flash. The larger GLM models are read with DeepSeek's."""

from dataclasses import asdict

from opperf_ml.llm.architecture import Architecture
from opperf_ml.llm.architectures import deepseek
from opperf_ml.llm.architectures.decoder import (
    decoder,
    experts_where,
    grouped_attention,
    layer_count,
    layer_types,
)
from opperf_ml.llm.architectures.settings import with_defaults
from opperf_ml.llm.config import ModelConfig, size
from opperf_ml.llm.layers.sandwich import SandwichAttention, SandwichMlp

_DENSE_DEFAULTS = {
    "num_key_value_heads": 2,
    "head_dim": 128,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
}


def read_dense(given: ModelConfig) -> Architecture:
    """GLM-4-9B of 2024."""
    config = with_defaults(given, _DENSE_DEFAULTS)
    return decoder(config, [grouped_attention(config)] * layer_count(config))


def read_dense_0414(given: ModelConfig) -> Architecture:
    """GLM-4-0414 and GLM-Z1, which add a norm after each half of a layer."""
    config = with_defaults(given, _DENSE_DEFAULTS)
    attention = SandwichAttention(**asdict(grouped_attention(config)))
    mlp = SandwichMlp(size(config, "intermediate_size"))
    count = layer_count(config)
    return decoder(config, [attention] * count, [mlp] * count)


def read_flash(config: ModelConfig) -> Architecture:
    mixers = [deepseek.latent_attention(config)] * layer_count(config)
    if types := layer_types(config, "mlp_layer_types", ("sparse", "dense")):
        mlps = experts_where(config, "n_routed_experts", lambda layer: types[layer] == "sparse")
    else:
        mlps = deepseek.mlps(with_defaults(config, {"first_k_dense_replace": 1}))
    return decoder(config, mixers, mlps)
