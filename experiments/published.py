"""The published steps and serving runs, each as a function of its engine's host costs."""

import csv
import tempfile
import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
from public_data import data_folder

from opperf_ml import StepModel, UnmeasuredWarning
from opperf_ml.llm.engine import HostCosts
from opperf_ml.simulation.replica import Batching, Rules
from opperf_ml.simulation.traffic import Traffic
from opperf_ml.step.correction.apply import Step
from opperf_ml.step.correction.kalman import Correction


class Published(NamedTuple):
    """A step's time, or a run's mean TPOT, is a weighted sum of steps."""

    table: str
    source: str
    model: str
    engine: str
    vendor: str
    generation: str
    measured_us: float
    weights: np.ndarray
    device_us: np.ndarray
    requests: np.ndarray
    launches: np.ndarray
    kernels: int

    def predicted_us(self, costs: HostCosts) -> float:
        floor_us = costs.hidden_request_us * self.requests + costs.floor_us(
            self.kernels, self.launches
        )
        step_us = (
            np.maximum(self.device_us, floor_us) + costs.step_us + costs.request_us * self.requests
        )
        return float(self.weights @ step_us)


class _Recording(Batching):
    """A closed loop takes the same steps however long they are, so one run serves for any host costs."""

    def _advance(self, decodes, steps, time_us, usage, batch):
        middle = (
            self._batch(decodes, (steps - 1) / 2 * self._rules.accept_length)
            if steps > 1
            else batch
        )
        self.stretches.append((steps * len(decodes), middle))
        super()._advance(decodes, steps, time_us, usage, batch)


@cache
def _step_model(model: str, hardware: str, **options) -> StepModel:
    with tempfile.TemporaryDirectory() as home, warnings.catch_warnings():
        warnings.simplefilter("ignore", UnmeasuredWarning)
        return StepModel(
            data_folder() / f"steps/configs/{model}.json", hardware, home=home, **options
        )


def published() -> list[Published]:
    found = []
    for table in ("steps", "serving"):
        with (data_folder() / f"steps/{table}.csv").open(encoding="utf-8") as file:
            found += [_as_sum(table, row) for row in csv.DictReader(file)]
    return found


def _as_sum(table: str, row: dict[str, str]) -> Published:
    options = {name: row.get(name) or None for name in ("dtype", "kv_dtype", "draft", "engine")}
    options |= {name: int(row[name]) for name in ("tp", "ep", "speculative_tokens")}
    step = _step_model(row["model"], row["hardware"], **options)
    if table == "steps":
        batch = [(int(row["new_tokens"]), int(row["cached_tokens"]))] * int(row["requests"])
        measured_us, stretches = float(row["latency_us"]), [(1.0, batch)]
    else:
        measured_us, stretches = 1000 * float(row["tpot_ms"]), _stretches(step, row)
    pricing, figures = step._pricing, []
    for weight, batch in stretches:
        priced = Step(*pricing.price(Correction(), batch)[1:])
        captured = priced.tokens <= max(pricing.deployment.engine.capture_sizes, default=0)
        launches = (
            (pricing.prompt_launches if priced.prompt_tokens else 0)
            if captured
            else pricing.kernel_count
        )
        figures.append((weight, priced.other_us + priced.attention_us, priced.requests, launches))
    hardware, model = (
        pricing.deployment.hardware,
        row["model"].replace("DeepSeek-R1", "DeepSeek-V3.1"),
    )  # One shape.
    names = table, row["source"], model, row["engine"], hardware.vendor, hardware.generation
    return Published(*names, measured_us, *np.transpose(figures), pricing.kernel_count)


def _stretches(step: StepModel, row: dict[str, str]) -> list[tuple[float, list[tuple[int, int]]]]:
    concurrency, inputs, outputs = (
        int(row[name]) for name in ("concurrency", "input_tokens", "output_tokens")
    )
    requests = concurrency * (4 if row["mode"] == "closed" else 1)
    rules = Rules(
        8192,
        256,
        step.memory(),
        float(row["accept_length"] or 1),
        row["mode"] == "decode",
        None,
        None,
    )
    run = _Recording(step, Traffic.of(concurrency, None, None, inputs, outputs, requests, 0), rules)
    run.stretches = []
    run.run()
    return [
        (waiting / (requests * (outputs - 1)), batch) for waiting, batch in run.stretches if waiting
    ]
