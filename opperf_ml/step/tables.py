"""Operators' times over every count, and over a grid of requests.

Both are evened out, so that more work is never much faster.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np

from opperf_ml.core.constants import assumed
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.drivers import EACH_REQUEST
from opperf_ml.llm.operator import Load, Operator
from opperf_ml.llm.typical_shapes import padded
from opperf_ml.step.attention_shares import COUNTS
from opperf_ml.step.kernel import COLUMNS, EXACT_ROWS, MOST_TABULATED, ROWS_PER_DOUBLING

Timer = Callable[[Operator, Load], np.ndarray]  # The time of all an operator's calls, by batch.

_SLACK = assumed(1.015, "A count's time may stray this far from a rising curve, as kernels do.")
_LEAST_RISE = 1.002  # From one point of a curve to the next, so that it can be inverted.


def _between_powers(powers: range, multiples: tuple[float, ...]) -> list[float]:
    return [multiple * 2**power for power in powers for multiple in multiples]


_NEW_KNOTS = (
    *range(1, 9),
    *_between_powers(range(3, 7), (1.5, 2)),
    *_between_powers(range(7, 15), (1.25, 1.5, 2)),
    *_between_powers(range(15, 18), (1.5, 2)),
    *_between_powers(range(19, 25), (1,)),
)
# A decode meets a window, or a measured context, one token short of a round number.
_ROUND_CONTEXTS = (1, 64, *_between_powers(range(7, 18), (1, 1.5)))
CACHED_KNOTS = np.array([*(context - 1 for context in _ROUND_CONTEXTS), 2**18, 2**20, 2**24])


def row_counts() -> np.ndarray:
    """The count of each row of the table."""
    doublings = int(math.log2(MOST_TABULATED / EXACT_ROWS))
    steps = 1 + np.arange(1, ROWS_PER_DOUBLING + 1) / ROWS_PER_DOUBLING
    sparse_rows = [EXACT_ROWS * 2**doubling * steps for doubling in range(doublings)]
    return np.concatenate([np.arange(EXACT_ROWS + 1.0), *sparse_rows])


def new_knots(deployment: Deployment) -> np.ndarray:
    """The last decode and the first prompt are on the grid, since kernels change between them."""
    knots = [*_NEW_KNOTS, deployment.decode_tokens, deployment.decode_tokens + 1]
    return np.unique(knots).astype(np.float64)


def by_count(deployment: Deployment, operators: Iterable[Operator], time_us: Timer) -> np.ndarray:
    """Two tables of [rows, COLUMNS], with each driver's operators at each count.

    The first is for steps of decodes alone, and the second for steps with a prompt.
    """
    counts = row_counts()
    unpadded = np.zeros((len(counts), COLUMNS))
    for operator in operators:
        if operator.driver != EACH_REQUEST:
            unpadded[:, operator.driver] += time_us(operator, Load.counted(counts))
    decodes = np.column_stack(
        [
            unpadded[np.searchsorted(counts, padded(deployment, driver, counts)), driver]
            for driver in range(COLUMNS)
        ]
    )
    prompts = decodes if deployment.pads_prompts else unpadded
    return np.stack([_evened_table(decodes), _evened_table(prompts)])


def by_request(deployment: Deployment, operators: Iterable[Operator], time_us: Timer) -> np.ndarray:
    """The curves, [new knots, cached knots, COUNTS], rising along each axis."""
    new, cached, requests = np.meshgrid(
        new_knots(deployment), CACHED_KNOTS, np.array(COUNTS, np.float64), indexing="ij"
    )
    load = Load(requests.ravel(), new.ravel(), cached.ravel())
    times = [time_us(operator, load) for operator in operators if operator.driver == EACH_REQUEST]
    return _evened_curves(np.reshape(sum(times), requests.shape))


def _evened_table(table: np.ndarray) -> np.ndarray:
    rising = _rising(table, axis=0)
    return table.clip(rising / _SLACK, rising * _SLACK)


def _evened_curves(curves: np.ndarray) -> np.ndarray:
    least_rise = _LEAST_RISE ** np.arange(len(COUNTS))
    curves = _rising(curves / least_rise, axis=2) * least_rise
    # Decodes and whole prompts are the best measured, so what lies between them gives way.
    curves = np.maximum.accumulate(curves, axis=0)
    return np.maximum.accumulate(curves, axis=1)


def _rising(times: np.ndarray, axis: int) -> np.ndarray:
    """Half-way between the least rising curve above the times and the greatest below them."""
    above = np.maximum.accumulate(times, axis=axis)
    below = np.flip(np.minimum.accumulate(np.flip(times, axis), axis=axis), axis)
    return np.sqrt(above * below)
