"""Forecasts against vLLM's real scheduler. test_vllm.py runs this under each release."""

import numpy as np
import pytest
from forecast_accuracy import Case, Replica, trials
from goodput_loads import mixed

from opperf_ml import StepModel
from tests.llm.configs import DENSE


@pytest.mark.filterwarnings("ignore::opperf_ml.UnmeasuredWarning")
@pytest.mark.parametrize("is_async", [False, True])
def test_forecasts_are_within_15_percent_in_the_median(is_async):
    step = StepModel(DENSE, "ascend-910b3", engine="vllm")
    replica = Replica(DENSE, step, Case(mixed, rate=6, is_async=is_async))
    *ratios, _ = zip(*trials(replica, count=5), strict=True)
    errors = np.nanmedian(np.abs(np.subtract(ratios, 1)), axis=1)
    assert (errors < 0.15).all(), f"TTFT, TPOT and delay are off by {errors}"
