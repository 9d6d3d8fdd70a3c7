"""Llama up to 3, and Mistral."""

from opperf_ml.llm.architectures.decoder import decoder, grouped_attention, with_windows
from opperf_ml.llm.architectures.parts import Architecture
from opperf_ml.llm.config import ModelConfig


def read(settings: ModelConfig) -> Architecture:
    return decoder(settings, with_windows(settings, grouped_attention(settings)))
