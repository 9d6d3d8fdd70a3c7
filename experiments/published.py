"""The published steps and serving runs, each as a function of its engine's host costs.

A closed loop takes nearly the same steps however long they last. So each run is simulated once, and
its mean TPOT and its mean TTFT are then weighted sums of steps, for any host costs.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from public_data import data_folder
from published_runs import Row, arguments_of, read_rows, step_model_of, usual_arguments_of

from opperf_ml import StepModel
from opperf_ml.llm.backends import Backend, HostCosts
from opperf_ml.simulation.batch import TokenCounts
from opperf_ml.simulation.pricing import Stretch
from opperf_ml.simulation.replica import Replica
from opperf_ml.simulation.scenario import Scenario
from opperf_ml.step.correction.kalman import Correction

STEPS = "steps"
SERVING_TPOT = "TPOT, settings unknown"
CLOSED_TPOT = "TPOT, closed loops"
CLOSED_TTFT = "TTFT, closed loops"
KINDS = (STEPS, SERVING_TPOT, CLOSED_TPOT, CLOSED_TTFT)

_SAME_SHAPE_AS = {"DeepSeek-R1": "DeepSeek-V3.1"}
_LIKE_STEPS = 0.02  # Steps whose logarithms of time are this near are merged, for a quick fit.


class Steps(NamedTuple):
    """The steps behind one measurement. Each field has an entry for each of them."""

    device_us: np.ndarray
    requests: np.ndarray
    launches: np.ndarray


class Published(NamedTuple):
    """One measurement: the time of a step, or the mean TPOT or TTFT of a run."""

    kind: str
    row: Row
    backend: Backend
    generation: str
    kernels: int
    measured_us: float
    steps: Steps
    weights: np.ndarray  # How often each step counts.
    outside_steps_us: float = 0.0

    @property
    def chips(self) -> str:
        return "Ascend" if self.row["hardware"].startswith("ascend") else "GPU"

    def predicted_us(self, costs: HostCosts) -> float:
        steps = self.steps
        kernels_us = costs.kernels_us(self.kernels, steps.launches)
        floor_us = costs.hidden_request_us * steps.requests + kernels_us
        host_us = costs.step_us + costs.request_us * steps.requests
        steps_us = np.maximum(steps.device_us, floor_us) + host_us
        return float(self.weights @ steps_us) + self.outside_steps_us


def model_of(row: Row) -> str:
    return _SAME_SHAPE_AS.get(row["model"], row["model"])


def deployment_of(row: Row) -> tuple[Any, ...]:
    return model_of(row), row["hardware"], row["tp"], row["ep"]


def published() -> list[Published]:
    """Every measurement that is a weighted sum of steps."""
    folder = data_folder()
    measurements = [_step(row) for row in read_rows(folder, "steps")]
    for row in read_rows(folder, "serving"):
        measurements.append(_Run(row, usual_arguments_of(row)).tpot(SERVING_TPOT))
    for row in filter(_is_closed_loop_on_one_replica, read_rows(folder, "runs")):
        measurements += _latencies(row)
    return measurements


def _is_closed_loop_on_one_replica(row: Row) -> bool:
    """Under any other load, the steps' times decide which requests share a step."""
    has_one_replica = row.get("replicas", 1) == 1 and row["ep"] <= row["tp"]
    return row["kind"] == "closed" and has_one_replica and not row.get("prefixes")


def _step(row: Row) -> Published:
    batch = [(row["new_tokens"], row["cached_tokens"])] * row["requests"]
    steps = _priced(step_model_of(row), [batch])
    return _measurement(STEPS, row, row["latency_us"], steps, weights=np.ones(1))


def _latencies(row: Row) -> Iterator[Published]:
    run = _Run(row, arguments_of(row))
    yield run.tpot(CLOSED_TPOT)
    if row["ttft_reliable"]:
        yield run.ttft()


class _Run:
    """One simulation. The middle step of each stretch of like steps stands for them all."""

    def __init__(self, row: Row, arguments: dict[str, Any]) -> None:
        self._row = row
        self._stretches: list[Stretch] = []
        self._batches: list[TokenCounts] = []
        self._fleet, traffic = Scenario(**arguments).build()
        self._log = self._fleet.serve(traffic, listeners=[self._record]).requests
        self._steps = _priced(arguments["step"], self._batches)

    def tpot(self, kind: str) -> Published:
        log = self._log
        shares = 1 / (len(log.traffic) * (log.traffic.output_tokens - 1))
        weights = self._steps_between(log.first_token_us, log.last_token_us, shares)
        return _measurement(kind, self._row, 1000 * self._row["tpot_ms"], self._steps, weights)

    def ttft(self) -> Published:
        """A request is in the front end for a fixed time, and then waits through steps."""
        log = self._log
        front_end = self._fleet.front_end
        front_end_us = front_end.request_us + front_end.token_us * log.traffic.input_tokens
        shares = np.full(len(log.traffic), 1 / len(log.traffic))
        weights = self._steps_between(log.arrival_us + front_end_us, log.first_token_us, shares)
        measured_us = 1000 * self._row["ttft_ms"]
        in_steps = _measurement(CLOSED_TTFT, self._row, measured_us, self._steps, weights)
        in_steps_us = in_steps.predicted_us(in_steps.backend.host_costs)
        return in_steps._replace(outside_steps_us=log.ttft_us.mean() - in_steps_us)

    def _record(self, stretch: Stretch, replicas: Sequence[Replica]) -> None:
        batch = stretch.batches[0]
        assert batch
        self._stretches.append(stretch)
        self._batches.append(batch.token_counts(after_steps=(stretch.steps - 1) / 2))

    def _steps_between(
        self, from_us: np.ndarray, until_us: np.ndarray, shares: np.ndarray
    ) -> np.ndarray:
        """Each stretch's steps within each request's span, summed by the requests' shares."""
        weights = []
        for stretch in self._stretches:
            end_us = stretch.start_us + stretch.time_us
            overlap_us = np.minimum(until_us, end_us) - np.maximum(from_us, stretch.start_us)
            weights.append(shares @ overlap_us.clip(min=0) * stretch.steps / stretch.time_us)
        return np.array(weights)


def _measurement(
    kind: str, row: Row, measured_us: float, steps: Steps, weights: np.ndarray
) -> Published:
    pricer = step_model_of(row)._pricer
    steps, weights = _merged(steps, weights)
    return Published(
        kind=kind,
        row=row,
        backend=pricer.deployment.backend,
        generation=pricer.deployment.hardware.generation,
        kernels=pricer.kernel_count,
        measured_us=measured_us,
        steps=steps,
        weights=weights,
    )


def _merged(steps: Steps, weights: np.ndarray) -> tuple[Steps, np.ndarray]:
    counts = weights > 0
    steps = Steps(*(field[counts] for field in steps))
    weights = weights[counts]
    likeness = [np.rint(np.log(steps.device_us) / _LIKE_STEPS), steps.launches]
    _, groups = np.unique(likeness, axis=1, return_inverse=True)
    groups = groups.ravel()
    totals = np.bincount(groups, weights)
    return Steps(*(np.bincount(groups, weights * field) / totals for field in steps)), totals


def _priced(step: StepModel, batches: Sequence[TokenCounts]) -> Steps:
    pricer = step._pricer
    nothing_learned = Correction()
    parts = [pricer.time_and_parts(nothing_learned, batch)[1] for batch in batches]
    return Steps(
        device_us=np.array([times.device_us for times in parts]),
        requests=np.array([times.requests for times in parts]),
        launches=np.array([pricer.launches(times) for times in parts]),
    )
