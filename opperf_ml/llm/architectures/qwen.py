"""Qwen2, Qwen3 and Qwen3-VL's language model, dense or with experts."""

from opperf_ml.llm.architectures.decoder import (
    decoder,
    experts_where,
    grouped_attention,
    layers,
    with_windows,
)
from opperf_ml.llm.architectures.parts import Architecture, GroupedAttention, Mlp
from opperf_ml.llm.config import ModelConfig, listed, size


def read_qwen2(settings: ModelConfig) -> Architecture:
    return _read(settings, grouped_attention(settings, bias=True))


def read_qwen3(settings: ModelConfig) -> Architecture:
    return _read(settings, grouped_attention(settings, head_dim=128, qk_norm="head"))


def read_qwen3_moe(settings: ModelConfig) -> Architecture:
    return _read(settings, grouped_attention(settings, qk_norm="head"))


def mlps(settings: ModelConfig) -> list[Mlp]:
    count = "num_local_experts" if "num_local_experts" in settings else "num_experts"
    every, dense = size(settings, "decoder_sparse_step", 1), listed(settings, "mlp_only_layers")
    return experts_where(
        settings, count, lambda layer: layer not in dense and (layer + 1) % every == 0
    )


def _read(settings: ModelConfig, attention: GroupedAttention) -> Architecture:
    slides = settings.get("use_sliding_window")
    first = size(settings, "max_window_layers", 0) if slides else len(layers(settings))
    return decoder(settings, with_windows(settings, attention, first), mlps(settings))
