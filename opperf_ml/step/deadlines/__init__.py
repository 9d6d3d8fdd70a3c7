"""Scheduling for TTFT and TPOT targets. The vLLM adapter and `simulate` share this."""

from opperf_ml.step.deadlines.policy import DEFAULT_MAX_WAIT_MS, Choice, DeadlinePolicy
from opperf_ml.step.deadlines.queue import Progress
from opperf_ml.step.deadlines.slack import Pace

__all__ = ["DEFAULT_MAX_WAIT_MS", "Choice", "DeadlinePolicy", "Pace", "Progress"]
