"""Whole LLM steps."""

from opperf_ml.llm.shapes import model_shapes

__all__ = ["model_shapes"]
