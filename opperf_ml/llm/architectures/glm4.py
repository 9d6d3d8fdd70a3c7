"""GLM-4 MoE: grouped-query attention, with experts as in DeepSeek."""

from opperf_ml.llm.architectures import deepseek
from opperf_ml.llm.architectures.decoder import decoder, grouped_attention, with_windows
from opperf_ml.llm.architectures.parts import Architecture
from opperf_ml.llm.config import ModelConfig


def read(settings: ModelConfig) -> Architecture:
    return decoder(
        settings, with_windows(settings, grouped_attention(settings)), deepseek.mlps(settings)
    )
