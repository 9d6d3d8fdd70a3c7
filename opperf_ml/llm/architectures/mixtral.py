"""Mixtral."""

from opperf_ml.llm.architectures.decoder import decoder, grouped_attention, layer_count, routed_experts
from opperf_ml.llm.architectures.parts import Architecture
from opperf_ml.llm.config import Settings, size


def read(settings: Settings) -> Architecture:
    experts = routed_experts(settings, size(settings, "num_local_experts"), layer_count(settings), "intermediate_size")
    return decoder(settings, grouped_attention(settings), experts)
