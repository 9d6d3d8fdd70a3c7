"""Qwen2, Qwen3 and Qwen3-VL's language model, dense or with experts."""

from dataclasses import replace

from opperf_ml.llm.architecture import Architecture
from opperf_ml.llm.architectures.decoder import (
    decoder,
    experts_where,
    grouped_attention,
    layer_count,
    with_windows,
)
from opperf_ml.llm.config import ModelConfig, listed, size
from opperf_ml.llm.layers.base import Mlp
from opperf_ml.llm.layers.grouped_attention import GroupedAttention


def read_qwen2(config: ModelConfig) -> Architecture:
    return _read(config, replace(grouped_attention(config), bias=True))


def read_qwen3(config: ModelConfig) -> Architecture:
    return _read(config, replace(grouped_attention(config, usual_head_dim=128), qk_norm="head"))


def read_qwen3_moe(config: ModelConfig) -> Architecture:
    return _read(config, replace(grouped_attention(config), qk_norm="head"))


def mlps(config: ModelConfig) -> list[Mlp]:
    count_setting = "num_local_experts" if "num_local_experts" in config else "num_experts"
    every = size(config, "decoder_sparse_step", 1)
    dense_layers = listed(config, "mlp_only_layers")
    return experts_where(
        config, count_setting, lambda layer: layer not in dense_layers and (layer + 1) % every == 0
    )


def _read(config: ModelConfig, attention: GroupedAttention) -> Architecture:
    if config.get("use_sliding_window"):
        first_windowed = size(config, "max_window_layers", 0)
    else:
        first_windowed = layer_count(config)
    return decoder(config, with_windows(config, attention, first_windowed), mlps(config))
