"""Mixtral and gpt-oss: experts in every layer, and windows in some."""

from opperf_ml.llm.architectures.decoder import (
    decoder,
    grouped_attention,
    routed_experts,
    with_windows,
)
from opperf_ml.llm.architectures.parts import Architecture
from opperf_ml.llm.config import ModelConfig


def read(settings: ModelConfig) -> Architecture:
    mixers = with_windows(settings, grouped_attention(settings))
    return decoder(
        settings,
        mixers,
        [routed_experts(settings, "num_local_experts", "intermediate_size")] * len(mixers),
    )
