"""A step's time, operator by operator."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opperf_ml.core.fields import Shape
from opperf_ml.llm.drivers import EACH_REQUEST
from opperf_ml.llm.typical_shapes import Requests, counts, loads
from opperf_ml.query import entry_points as calls
from opperf_ml.query.records import SOURCES
from opperf_ml.step import kernel as kernels
from opperf_ml.step.packed_step import Pricing


@dataclass(frozen=True)
class StepPart:
    """One operator's part of a step. For attention, `shapes` has one entry for each distinct request."""

    name: str
    op: str
    calls: int
    time_us: float
    share: float
    source: str
    shapes: tuple[Shape, ...]


def device_parts(
    pricing: Pricing, batch: Requests, others: Sequence[Requests] = ()
) -> list[tuple[StepPart, float]]:
    """Each with the high end of its interval over its prediction. The shares are left at 0.

    Tables even the operators' times out, so those of each driver are scaled to add up to what the step is charged.
    """
    on, slowest = (
        pricing.deployment,
        max([batch, *others], key=lambda each: pricing.work(each).attention_us),
    )
    sized_by = {**loads(on, batch, others), EACH_REQUEST: loads(on, slowest)[EACH_REQUEST]}
    charged_us = {EACH_REQUEST: pricing.work(slowest).attention_us}
    for driver, count in counts(on, batch, others).items():
        row, anchor = kernels.table_row(count)
        charged_us[driver] = pricing.table[row, driver] * count / max(anchor, 1)
    found, summed_us = [], dict.fromkeys(charged_us, 0.0)
    for operator in pricing.operators:
        load = sized_by[operator.driver]
        codes, worth = operator.sized(load)
        if not worth.any():
            continue
        # A request's part is what it would cost in a batch as large, of requests like it.
        whole = load._replace(requests=np.full(len(worth), load.requests.sum()))
        time_us = float(pricing.time_us(operator, whole) @ load.requests / load.requests.sum())
        estimates = pricing.estimates(operator, codes[worth > 0])
        source = SOURCES[int(estimates[:, calls.SOURCE].max())]
        shapes = tuple(map(operator.family.decode, codes[worth > 0]))
        part = StepPart(
            operator.name, operator.family.name, operator.calls, time_us, 0.0, source, shapes
        )
        found.append(
            (
                part,
                operator.driver,
                float((estimates[:, calls.HIGH] / estimates[:, calls.TIME]).mean()),
            )
        )
        summed_us[operator.driver] += time_us
    return [
        (replace(part, time_us=float(part.time_us * charged_us[driver] / summed_us[driver])), high)
        for part, driver, high in found
    ]
