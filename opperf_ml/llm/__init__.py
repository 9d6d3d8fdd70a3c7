"""Whole LLM steps, and serving many of them."""

from opperf_ml.llm.breakdown import StepPart
from opperf_ml.llm.memory import Memory
from opperf_ml.llm.simulation import Simulation, simulate
from opperf_ml.llm.step import StepModel

__all__ = ["Memory", "Simulation", "StepModel", "StepPart", "simulate"]
