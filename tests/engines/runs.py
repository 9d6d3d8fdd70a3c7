"""A made-up load and made-up step times, for the tests that import vLLM."""

import copy
import logging
import random
import warnings
from functools import cache

import numpy as np
import pytest

from opperf_ml import StepModel
from opperf_ml.engines import vllm_config
from tests.engines.virtual_engine import Served, make_scheduler, serve
from tests.llm.configs import DENSE

CHIP = "h100-sxm"
TARGET_MS = 25
TARGETED = {"hardware": CHIP, "target_ms": TARGET_MS}
both_ways = pytest.mark.parametrize("is_async", [False, True])

_step_models = {}


def _step_model_built_once(checkpoint, hardware, **options):
    """Building one takes longer than most of these tests. A copy learns apart."""
    key = repr((checkpoint | {"_name_or_path": None}, hardware, options))
    if key not in _step_models:
        _step_models[key] = StepModel(checkpoint, hardware, **options)
    return copy.copy(_step_models[key])


vllm_config.StepModel = _step_model_built_once


@cache
def operators():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return StepModel(DENSE, CHIP)


def has_prompt(batch):
    return any(new > 1 for new, _ in batch)


def engine(floor_us=0.0):
    """Make up step times that are nothing like those that the adapter starts from."""
    rng = random.Random(0)

    def step_us(batch):
        floor = floor_us if has_prompt(batch) else 0
        return max(2.2 * operators().predict(batch) + 3000, floor) * rng.lognormvariate(0, 0.03)

    return step_us


def traffic(count=60, shared_prefix=0):
    rng = random.Random(1)
    lengths = [rng.choice((40, 300, 900, 6000)) for _ in range(count)]
    prompts = [[1] * shared_prefix + [number + 2] * length for number, length in enumerate(lengths)]
    return [Served(0, prompt, rng.randint(5, 30)) for prompt in prompts]


def run(settings, step_us=None, requests=None, **options):
    """Serve a closed loop to its end, and return its steps and the scheduler."""
    scheduler = make_scheduler(DENSE, settings, **options)
    requests = requests or traffic()
    steps = serve(scheduler, requests, step_us or engine(), concurrency=12)
    assert all(request.is_complete for request in requests)
    return steps, scheduler


def mixed_ms(steps):
    return np.array([time_us / 1000 for batch, time_us in steps if has_prompt(batch)])


def complaints(caplog):
    return [
        record.getMessage()
        for record in caplog.records
        if record.name.startswith("opperf_ml") and record.levelno >= logging.WARNING
    ]


def assert_one_complaint(caplog, words):
    (complaint,) = complaints(caplog)
    assert words in complaint
