"""Qwen2 and Qwen3, dense or with experts."""

from opperf_ml.llm.architectures.decoder import decoder, grouped_attention, layer_count, routed_experts
from opperf_ml.llm.architectures.parts import Architecture, Experts
from opperf_ml.llm.config import Settings, listed, size


def read_qwen2(settings: Settings, experts: Experts | None = None) -> Architecture:
    return decoder(settings, grouped_attention(settings, bias=True, window_layers=_window_layers(settings)), experts)


def read_qwen2_moe(settings: Settings) -> Architecture:
    return read_qwen2(settings, _experts(settings))


def read_qwen3(settings: Settings) -> Architecture:
    attention = grouped_attention(settings, head_dim=128, qk_norm=True, window_layers=_window_layers(settings))
    return decoder(settings, attention)


def read_qwen3_moe(settings: Settings) -> Architecture:
    attention = grouped_attention(settings, qk_norm=True, window_layers=_window_layers(settings))
    return decoder(settings, attention, _experts(settings))


def _window_layers(settings: Settings) -> int:
    if not settings.get("use_sliding_window"):
        return 0
    return max(layer_count(settings) - size(settings, "max_window_layers", 0), 0)


def _experts(settings: Settings) -> Experts | None:
    count = size(settings, "num_local_experts" if "num_local_experts" in settings else "num_experts")
    every, dense = size(settings, "decoder_sparse_step", 1), listed(settings, "mlp_only_layers")
    layers = sum(layer not in dense and (layer + 1) % every == 0 for layer in range(layer_count(settings)))
    return routed_experts(settings, count, layers)
