"""The published steps and serving runs, each as a function of its engine's host costs.

A closed loop takes the same steps however long they last. So each run is simulated once, and its
mean TPOT is then a weighted sum of steps, for any host costs.
"""

import tempfile
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from public_data import data_folder

from opperf_ml import StepModel, UnmeasuredWarning
from opperf_ml.llm.backends import Backend, HostCosts
from opperf_ml.llm.backends.vllm import default_capture_sizes
from opperf_ml.simulation.batch import Stretch, TokenCounts
from opperf_ml.simulation.schedulers.base import BatchingRules
from opperf_ml.simulation.serving import Server
from opperf_ml.simulation.traffic import Traffic
from opperf_ml.step.correction.kalman import Correction

Row = Mapping[str, Any]  # The cells of a table's row that are not blank.

TABLES = ("steps", "serving", "runs")
# The engines whose way of batching the simulator follows. With no engine, it is vLLM's. At these
# loads TensorRT-LLM, which also puts decodes first, takes nearly the same steps.
SIMULATED_ENGINES = (None, "vllm", "trtllm")

_OPTIONS = ("tp", "ep", "dtype", "kv_dtype", "speculative_tokens", "draft", "engine")
_ROUNDS = 4  # The requests for each one in flight, where a row does not say.
_MAX_BATCH_TOKENS = 8192
_MAX_REQUESTS = 256
_SAME_SHAPE_AS = {"DeepSeek-R1": "DeepSeek-V3.1"}


class Steps(NamedTuple):
    """The steps behind one measurement. Each field has an entry for each of them."""

    weights: np.ndarray
    device_us: np.ndarray
    requests: np.ndarray
    launches: np.ndarray


class Published(NamedTuple):
    """One measurement: the time of a step, or the mean TPOT of a run."""

    table: str
    row: Row
    backend: Backend
    generation: str
    measured_us: float
    steps: Steps
    kernels: int

    @property
    def model(self) -> str:
        return _SAME_SHAPE_AS.get(self.row["model"], self.row["model"])

    @property
    def deployment(self) -> tuple[Any, ...]:
        return self.model, self.row["hardware"], self.row["tp"], self.row["ep"]

    @property
    def chips(self) -> str:
        return "Ascend" if _is_on_ascend(self.row) else "GPU"

    def predicted_us(self, costs: HostCosts) -> float:
        steps = self.steps
        kernels_us = costs.kernels_us(self.kernels, steps.launches)
        floor_us = costs.hidden_request_us * steps.requests + kernels_us
        host_us = costs.step_us + costs.request_us * steps.requests
        return float(steps.weights @ (np.maximum(steps.device_us, floor_us) + host_us))


def published() -> list[Published]:
    """Every measurement that is a weighted sum of steps."""
    return [
        _measurement(table, row)
        for table in TABLES
        for row in _rows(table)
        if table != "runs" or _is_closed_loop_on_one_replica(row)
    ]


def is_described(measurement: Published) -> bool:
    """Whether the simulator takes the steps that the server took. Only such rows are fitted."""
    row = measurement.row
    if measurement.table != "runs":
        return True
    has_one_request = row["concurrency"] == 1  # Every engine then takes the same steps.
    return has_one_request or row.get("engine") in SIMULATED_ENGINES


def _is_closed_loop_on_one_replica(row: Row) -> bool:
    """Under any other load, the steps' times decide which requests share a step."""
    has_one_replica = row.get("replicas", 1) == 1 and row["ep"] <= row["tp"]
    return row["kind"] == "closed" and has_one_replica and not row.get("prefixes")


def _is_on_ascend(row: Row) -> bool:
    return row["hardware"].startswith("ascend")


def _rows(table: str) -> list[Row]:
    frame = pd.read_csv(data_folder() / f"steps/{table}.csv").convert_dtypes()
    return [
        {name: cell for name, cell in record.items() if pd.notna(cell)}
        for record in frame.to_dict("records")
    ]


def step_model_of(row: Row) -> StepModel:
    options = {name: row[name] for name in _OPTIONS if name in row}
    if "max_requests" in row and row.get("engine") == "vllm" and _is_on_ascend(row):
        # vLLM-Ascend captures no graph beyond a full batch, so a short prompt runs eagerly too.
        sizes = default_capture_sizes(1)
        options["capture_sizes"] = tuple(size for size in sizes if size <= row["max_requests"])
    return _load(row["model"], row["hardware"], **options)


@cache
def _load(model: str, hardware: str, **options: Any) -> StepModel:
    config = data_folder() / f"steps/configs/{model}.json"
    with tempfile.TemporaryDirectory() as home, warnings.catch_warnings():
        warnings.simplefilter("ignore", UnmeasuredWarning)
        return StepModel(config, hardware, home=home, **options)


def _measurement(table: str, row: Row) -> Published:
    step = step_model_of(row)
    if table == "steps":
        measured_us = row["latency_us"]
        weights = np.ones(1)
        batches = [[(row["new_tokens"], row["cached_tokens"])] * row["requests"]]
    else:
        measured_us = 1000 * row["tpot_ms"]
        weights, batches = _steps_of_run(step, row)
    deployment = step._pricer.deployment
    return Published(
        table=table,
        row=row,
        backend=deployment.backend,
        generation=deployment.hardware.generation,
        measured_us=measured_us,
        steps=_priced(step, weights, batches),
        kernels=step._pricer.kernel_count,
    )


def _priced(step: StepModel, weights: np.ndarray, batches: Sequence[TokenCounts]) -> Steps:
    pricer = step._pricer
    nothing_learned = Correction()
    parts = [pricer.time_and_parts(nothing_learned, batch)[1] for batch in batches]
    return Steps(
        weights=weights,
        device_us=np.array([times.device_us for times in parts]),
        requests=np.array([times.requests for times in parts]),
        launches=np.array([pricer.launches(times) for times in parts]),
    )


def _steps_of_run(step: StepModel, row: Row) -> tuple[np.ndarray, list[TokenCounts]]:
    """The middle step of each stretch of like steps, and its weight in the mean TPOT."""
    traffic = _traffic(row)
    share_of_a_step = 1 / (len(traffic) * (traffic.output_tokens - 1))
    unfinished = set()  # A request waits through every step from its first token to its last.
    weights = []
    batches = []

    def record(stretch: Stretch) -> None:
        unfinished.update(stretch.batch.decodes)
        unfinished.difference_update(
            [request for request in unfinished if request.last_token_us is not None]
        )
        waiting = [request.number for request in unfinished]
        weights.append(stretch.steps * share_of_a_step[waiting].sum())
        batches.append(stretch.batch.token_counts(after_steps=(stretch.steps - 1) / 2))

    Server(step, _rules(step, row)).serve(traffic, listeners=[record])
    return np.array(weights), batches


def _traffic(row: Row) -> Traffic:
    concurrency = row["concurrency"]
    rounds = 1 if row.get("mode") == "decode" else _ROUNDS
    count = row.get("requests", rounds * concurrency)
    rng = np.random.default_rng(0)

    def lengths(nominal: int) -> np.ndarray:
        shares = rng.uniform(row.get("shortest_share", 1), row.get("longest_share", 1), count)
        return np.rint(nominal * shares).astype(int)

    arrival_us = np.where(np.arange(count) < concurrency, 0.0, np.inf)
    return Traffic(
        arrival_us, lengths(row["input_tokens"]), lengths(row["output_tokens"]), concurrency
    )


def _rules(step: StepModel, row: Row) -> BatchingRules:
    # Other engines mean something else by the share.
    gives_share = row.get("engine") == "vllm" and "memory_share" in row
    limits = {
        "max_batch_tokens": row.get("max_batch_tokens", _MAX_BATCH_TOKENS),
        "max_requests": row.get("max_requests", _MAX_REQUESTS),
    }
    return BatchingRules(
        **limits,
        memory=step.memory(memory_share=row["memory_share"] if gives_share else None, **limits),
        accept_length=row.get("accept_length", 1.0),
        decode_only=row.get("mode") == "decode",
    )
