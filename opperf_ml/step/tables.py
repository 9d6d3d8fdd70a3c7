"""Operators' times over every count and over a grid of requests, evened out so that more work is never much faster."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.drivers import EACH_REQUEST
from opperf_ml.llm.operators import Load, Operator
from opperf_ml.llm.typical_shapes import padded
from opperf_ml.step import kernel as kernels
from opperf_ml.step.attention_shares import COUNTS
from opperf_ml.step.kernel import COLUMNS

Timer = Callable[
    [Operator, Load], np.ndarray
]  # The time of all an operator's calls, for each batch.

_SLACK = 1.015  # A count's time may stray this far from a rising curve: kernels do have steps that go down.
_LEAST_RISE = 1.002  # From one point of a curve to the next, so that it can be inverted.
_NEWS = (
    *range(1, 9),
    *(step * 2**power for power in range(3, 7) for step in (1.5, 2)),
    *(step * 2**power for power in range(7, 15) for step in (1.25, 1.5, 2)),
    *(step * 2**power for power in range(15, 18) for step in (1.5, 2)),
    *(2**power for power in range(19, 25)),
)
# One short of a round number, which is where a decode meets a window or a measured context.
CACHEDS = np.array(
    [
        0,
        63,
        *(step * 2**power - 1 for power in range(7, 18) for step in (1, 1.5)),
        2**18,
        2**20,
        2**24,
    ]
)


def anchors() -> np.ndarray:
    """The count of each row of the table."""
    doublings = range(int(math.log2(kernels.MOST_TABULATED / kernels.EXACT_ROWS)))
    steps = 1 + np.arange(1, kernels.ROWS_PER_DOUBLING + 1) / kernels.ROWS_PER_DOUBLING
    sparse = [kernels.EXACT_ROWS * 2**each * steps for each in doublings]
    return np.concatenate([np.arange(kernels.EXACT_ROWS + 1.0), *sparse])


def by_count(on: Deployment, operators: Iterable[Operator], time_us: Timer) -> np.ndarray:
    """[rows, COLUMNS]"""
    counts = anchors()
    table = np.zeros((len(counts), COLUMNS))
    for each in operators:
        if each.driver != EACH_REQUEST:
            table[:, each.driver] += time_us(each, Load.counted(padded(on, each.driver, counts)))
    rising = _rising(table, axis=0)
    return table.clip(rising / _SLACK, rising * _SLACK)


def news(on: Deployment) -> np.ndarray:
    """The last decode and the first prompt are on the grid, since kernels change between them."""
    return np.unique([*_NEWS, on.decode_tokens, on.decode_tokens + 1]).astype(np.float64)


def by_request(on: Deployment, operators: Iterable[Operator], time_us: Timer) -> np.ndarray:
    """[news, cacheds, COUNTS], rising along each."""
    new, cached, count = np.meshgrid(news(on), CACHEDS, np.array(COUNTS, np.float64), indexing="ij")
    load = Load(count.ravel(), new.ravel(), cached.ravel())
    curves = np.reshape(
        sum(time_us(each, load) for each in operators if each.driver == EACH_REQUEST), count.shape
    )
    rise = _LEAST_RISE ** np.arange(len(COUNTS))
    curves = _rising(curves / rise, axis=2) * rise
    # Decodes and whole prompts are the best measured, so what lies between them gives way.
    return np.maximum.accumulate(np.maximum.accumulate(curves, axis=0), axis=1)


def _rising(times: np.ndarray, axis: int) -> np.ndarray:
    """Half-way between the least rising curve above the times and the greatest below them."""
    below = np.flip(np.minimum.accumulate(np.flip(times, axis), axis=axis), axis)
    return np.sqrt(np.maximum.accumulate(times, axis=axis) * below)
