"""The compiled functions that Python calls: one shape or many, a time or a whole estimate."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from opperf_ml.bundle.calibration import HIGH_LEVEL, LOW_LEVEL
from opperf_ml.compiled.jit import compile_now
from opperf_ml.compiled.pointers import (
    C_FUNCTION,
    call,
    doubles,
    floats,
    integers,
    load,
    stack_doubles,
)
from opperf_ml.compiled.together import compile_together
from opperf_ml.compiled.vectors import LANES, tree_sums
from opperf_ml.features import kernel
from opperf_ml.ops import FAMILIES
from opperf_ml.query import records as layout
from opperf_ml.query.kernel import answer
from opperf_ml.query.records import (
    EXCHANGE_SIZE,
    MOST_FIELDS,
    MOST_INPUTS,
    PackedFamily,
    PackedLayer,
    PackedModel,
)
from opperf_ml.query.uncertainty import time_at

_BLOCK_SIZE = MOST_INPUTS * LANES // 2
# The columns that `_estimate_rows` writes.
TIME, LOW, HIGH, SOURCE, MODEL_NUMBER, ESTIMATE_COLUMNS = range(6)


def _predict_one(packed: int, quantile: float, codes: Any) -> float:
    """NaN for an invalid shape. The time is negated where nothing was measured, which spares a second result."""
    family = load(PackedFamily, packed, 0)
    shape, exchange = stack_doubles(MOST_FIELDS), stack_doubles(EXCHANGE_SIZE)
    for index in range(MOST_FIELDS):
        shape[index] = codes[index]
    exchange[layout.WANTED] = layout.WANT_SCALE if quantile else layout.WANT_TIME
    number = call(family.answer_at, packed, shape, exchange)
    if number < 0:
        return math.nan
    time_us = time_at(family, number, exchange, quantile)
    return -time_us if exchange[layout.SOURCE] >= layout.TRANSFERRED else time_us


def _estimate_rows(packed: int, quantile: float, codes: np.ndarray, out: np.ndarray) -> int:
    """Return the first invalid row, or -1."""
    family, exchange = load(PackedFamily, packed, 0), stack_doubles(EXCHANGE_SIZE)
    exchange[layout.WANTED] = layout.WANT_SCALE
    for row in range(len(codes)):
        number = call(family.answer_at, packed, doubles(codes, row * codes.shape[1]), exchange)
        if number < 0:
            return row
        for column, level in enumerate((quantile, LOW_LEVEL, HIGH_LEVEL)):
            out[row, column] = time_at(family, number, exchange, level)
        out[row, SOURCE], out[row, MODEL_NUMBER] = exchange[layout.SOURCE], number
    return -1


def _predict_rows(packed: int, codes: np.ndarray, out: np.ndarray) -> tuple[int, float]:
    """Return the first invalid row or -1, and the least trusted regime's source."""
    family, exchange = load(PackedFamily, packed, 0), stack_doubles(EXCHANGE_SIZE)
    inputs, block = (
        floats(doubles(exchange, layout.INPUTS), 0),
        floats(stack_doubles(_BLOCK_SIZE), 0),
    )
    numbers, floors, sums = (
        stack_doubles(LANES),
        stack_doubles(LANES),
        floats(stack_doubles(LANES), 0),
    )
    shares = stack_doubles(LANES)
    for index in range(MOST_INPUTS):
        inputs[index] = 0
    for index in range(MOST_INPUTS * LANES):
        block[index] = 0
    exchange[layout.WANTED], source = layout.WANT_ALL_BUT_TREES, 0.0
    for first in range(0, len(codes), LANES):
        lanes = min(LANES, len(codes) - first)
        for lane in range(lanes):
            numbers[lane] = call(
                family.answer_at, packed, doubles(codes, (first + lane) * codes.shape[1]), exchange
            )
            if numbers[lane] < 0:
                return first + lane, source
            out[first + lane], floors[lane] = exchange[layout.TIME_US], exchange[layout.FLOOR_US]
            shares[lane], source = exchange[layout.TREE_SHARE], max(source, exchange[layout.SOURCE])
            for index in range(MOST_INPUTS):
                block[index * LANES + lane] = inputs[index]
        for leader in range(lanes):  # One pass of the trees for each model in the block.
            number = numbers[leader]
            if number < 0:
                continue
            model = load(PackedModel, family.models_at, int(number))
            layer = load(PackedLayer, model.layers_at, int(model.layers) - 1)
            columns, thresholds = integers(layer.tree_columns_at, 0), floats(layer.thresholds_at, 0)
            tree_sums(
                block, int(layer.trees), columns, thresholds, floats(layer.leaves_at, 0), sums
            )
            for lane in range(leader, lanes):
                if numbers[lane] == number:
                    out[first + lane] = max(
                        out[first + lane] * math.exp(shares[lane] * sums[lane]), floors[lane]
                    )
                    numbers[lane] = -1
    return -1, source


@cache
def engine() -> Any:
    return compile_now(answer, C_FUNCTION, as_c=True)


@cache
def predict_one() -> Callable[[int, float, tuple[Any, ...]], float]:
    one = compile_now(_predict_one, f"float64(int64, float64, UniTuple(float64, {MOST_FIELDS}))")
    return one.get_overload(one.signatures[0])  # Skips the dispatcher's look at the argument types.


@cache
def predict_rows() -> Callable[[int, np.ndarray, np.ndarray], tuple[int, float]]:
    return compile_now(
        _predict_rows, "Tuple((int64, float64))(int64, float64[:, ::1], float64[::1])", nogil=True
    )


@cache
def estimate_rows() -> Callable[[int, float, np.ndarray, np.ndarray], int]:
    return compile_now(
        _estimate_rows, "int64(int64, float64, float64[:, ::1], float64[:, ::1])", nogil=True
    )


def prepare(ops: Sequence[str], batches: bool = True, as_helper: bool = False) -> None:
    """Compile, or load from the cache, all that answering about `ops` takes. A helper starts from the other end."""
    jobs: list[Callable[[], Any]] = [partial(kernel, FAMILIES[op]) for op in ops]
    jobs += [*((predict_rows, estimate_rows) if batches else ()), predict_one, engine]
    if as_helper:
        compile_together(jobs[::-1])
    else:
        compile_together(
            jobs, f"from {__name__} import prepare; prepare({list(ops)!r}, {batches}, True)"
        )
