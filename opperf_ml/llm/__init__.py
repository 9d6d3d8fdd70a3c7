"""Whole LLM steps."""

from opperf_ml.llm.pricing import StepPart
from opperf_ml.llm.shapes import model_shapes
from opperf_ml.llm.step import StepModel

__all__ = ["StepModel", "StepPart", "model_shapes"]
