"""A step's time, part by part."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opperf_ml.core.fields import Shape
from opperf_ml.llm.backends import HostCosts
from opperf_ml.llm.drivers import EACH_REQUEST
from opperf_ml.llm.operator import Load, Operator
from opperf_ml.llm.typical_shapes import Requests, any_prompt, driver_counts, driver_loads
from opperf_ml.query.records import SOURCES, TRANSFERRED
from opperf_ml.step.correction.apply import StepTimes
from opperf_ml.step.pricer import StepPricer

# Beside an operator's own sources, a part may have one of these.
ASSUMED = "assumed"
ENGINE = "engine"
OBSERVED = "observed"
UNMEASURED_SOURCES = (*SOURCES[TRANSFERRED:], ASSUMED)


@dataclass(frozen=True)
class StepPart:
    """One part of a step's time.

    Attributes:
        name: What the part does, such as "qkv projection".
        op: Its op family. It is empty for the engine's parts and for the correction.
        calls: How often it runs in the step.
        time_us: The time of all its calls.
        share: That time over the whole step's.
        source: What the time rests on. An operator's is that of its prediction: "model",
            "extrapolated", "transferred" or "analytical". "engine" is host time that was fitted to
            published runs, "observed" is what `observe` learned, and "assumed" is a time that an
            assumed constant sets.
        shapes: The operator's shape. Attention has one for each distinct request.
    """

    name: str
    op: str
    calls: int
    time_us: float
    share: float
    source: str
    shapes: tuple[Shape, ...]


class DevicePart(NamedTuple):
    """An operator's part, with what its family's model says of it."""

    part: StepPart
    driver: int
    high_over_predicted: float  # The high end of its interval, as a factor.


def device_parts(
    pricer: StepPricer, batch: Requests, others: Sequence[Requests] = ()
) -> list[DevicePart]:
    """The operators that run, with their shares left at 0."""
    deployment = pricer.deployment
    slowest = max([batch, *others], key=lambda requests: pricer.work(requests).attention_us)
    loads = driver_loads(deployment, batch, others)
    loads[EACH_REQUEST] = driver_loads(deployment, slowest)[EACH_REQUEST]
    has_prompt = any_prompt(deployment, batch, *others)
    charged_us = {
        driver: pricer.tabulated_us(driver, count, has_prompt)
        for driver, count in driver_counts(deployment, batch, others).items()
    }
    charged_us[EACH_REQUEST] = pricer.work(slowest).attention_us
    parts = [
        _device_part(pricer, operator, loads[operator.driver]) for operator in pricer.operators
    ]
    return _scaled([part for part in parts if part], charged_us)


def engine_parts(pricer: StepPricer, times: StepTimes) -> list[StepPart]:
    """The time that the device waits for the host, and the host's time between steps."""
    backend = pricer.deployment.backend
    fitted = HostCosts(**backend.fitted_host_costs)  # Any cost that is only assumed is 0 here.
    fitted_floor_us = fitted.hidden_request_us * times.requests
    fitted_floor_us += fitted.kernels_us(pricer.kernel_count, pricer.launches(times))
    fitted_host_us = fitted.step_us + fitted.request_us * times.requests
    waiting_us = times.floor_us - times.counted_us - times.attention_us
    parts = [
        _host_part("waiting for launches", waiting_us, fitted_floor_us > times.floor_us / 2),
        _host_part("host", times.host_us, fitted_host_us > times.host_us / 2),
    ]
    return [part for part in parts if part.time_us > 0]


def correction_part(time_us: float) -> StepPart:
    return StepPart("correction", "", 1, time_us, share=0.0, source=OBSERVED, shapes=())


def _host_part(name: str, time_us: float, is_mostly_fitted: bool) -> StepPart:
    source = ENGINE if is_mostly_fitted else ASSUMED
    return StepPart(name, "", 1, time_us, share=0.0, source=source, shapes=())


def _device_part(pricer: StepPricer, operator: Operator, load: Load) -> DevicePart | None:
    sized = operator.sized(load)
    if not sized.runs.any():
        return None
    codes = sized.codes[sized.runs]
    answers = pricer.operator_times.answers(operator, codes)
    is_assumed = (pricer.operator_times.least_us(operator, codes) > answers.predicted_us).any()
    part = StepPart(
        name=operator.name,
        op=operator.family.name,
        calls=operator.calls,
        time_us=_unscaled_us(pricer, operator, load),
        share=0.0,
        source=ASSUMED if is_assumed else SOURCES[answers.least_trusted_code],
        shapes=tuple(map(operator.family.decode, codes)),
    )
    high_over_predicted = float((answers.high_us / answers.predicted_us).mean())
    return DevicePart(part, operator.driver, high_over_predicted)


def _unscaled_us(pricer: StepPricer, operator: Operator, load: Load) -> float:
    """A request costs what it would in a batch as large, of requests like it."""
    all_requests = load.requests.sum()
    uniform = load._replace(requests=np.full(len(load.requests), all_requests))
    return float(pricer.operator_times.time_us(operator, uniform) @ load.requests / all_requests)


def _scaled(parts: list[DevicePart], charged_us: dict[int, float]) -> list[DevicePart]:
    """The tables even the times out, so each driver's parts are scaled to what it is charged."""
    summed_us: dict[int, float] = defaultdict(float)
    for device_part in parts:
        summed_us[device_part.driver] += device_part.part.time_us
    scaled = []
    for device_part in parts:
        driver = device_part.driver
        time_us = device_part.part.time_us * charged_us[driver] / summed_us[driver]
        scaled.append(device_part._replace(part=replace(device_part.part, time_us=time_us)))
    return scaled
