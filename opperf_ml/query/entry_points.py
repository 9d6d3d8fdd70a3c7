"""The compiled functions that Python calls, for one shape or many, and for times or intervals.

Each takes the address of a `PackedFamily`. A quantile of 0 stands for the prediction itself.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numba import float64, int64

from opperf_ml import features
from opperf_ml.bundle.calibration import HIGH_LEVEL, LOW_LEVEL
from opperf_ml.compiled.jit import CFunction, compile_now, jitable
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
from opperf_ml.compiled.tuples import (
    NO_TUPLE,
    OBJECT,
    int_or_nan,
    item,
    number_or_nan,
    tuple_length,
)
from opperf_ml.compiled.vectors import LANES, tree_sums
from opperf_ml.ops import FAMILIES
from opperf_ml.query import records
from opperf_ml.query.kernel import answer
from opperf_ml.query.records import (
    EXCHANGE_SIZE,
    MOST_FIELDS,
    MOST_INPUTS,
    PackedFamily,
    PackedModel,
    Pointer,
    last_layer,
)
from opperf_ml.query.uncertainty import time_at

PREDICTION = 0.0  # In place of a quantile.
ALL_VALID = -1  # In place of the first invalid row.

# The columns of the table that `estimate_rows` fills. `Answers` gives them names.
TIME = 0
LOW = 1
HIGH = 2
SOURCE = 3
MODEL_NUMBER = 4
ESTIMATE_COLUMNS = 5

_BLOCK_DOUBLES = MOST_INPUTS * LANES // 2  # The room for LANES shapes' inputs, in single precision.
_FINISHED = -1  # In place of a lane's model number, once its trees have been added.


def _predict_one(packed: int, quantile: float, sizes: object, others: object) -> float:
    family = load(PackedFamily, packed, 0)
    size_count = tuple_length(sizes)
    other_count = tuple_length(others)
    if NO_TUPLE in (size_count, other_count) or size_count + other_count != family.field_count:
        return math.nan
    shape = stack_doubles(MOST_FIELDS)
    for index in range(size_count):
        shape[index] = int_or_nan(item(sizes, index))
    for index in range(other_count):
        shape[size_count + index] = number_or_nan(item(others, index))
    exchange = stack_doubles(EXCHANGE_SIZE)
    exchange[records.WANTED] = records.WANT_INTERVAL if quantile else records.WANT_TIME
    number = call(family.answer_at, packed, shape, exchange)
    if number == records.INVALID:
        return math.nan
    time_us = time_at(family, number, exchange, quantile)
    is_unmeasured = exchange[records.SOURCE] >= records.TRANSFERRED
    return -time_us if is_unmeasured else time_us


def _estimate_rows(packed: int, quantile: float, codes: np.ndarray, out: np.ndarray) -> int:
    family = load(PackedFamily, packed, 0)
    exchange = stack_doubles(EXCHANGE_SIZE)
    exchange[records.WANTED] = records.WANT_INTERVAL
    for row in range(len(codes)):
        number = call(family.answer_at, packed, doubles(codes, row * codes.shape[1]), exchange)
        if number == records.INVALID:
            return row
        for column, level in ((TIME, quantile), (LOW, LOW_LEVEL), (HIGH, HIGH_LEVEL)):
            out[row, column] = time_at(family, number, exchange, level)
        out[row, SOURCE] = exchange[records.SOURCE]
        out[row, MODEL_NUMBER] = number
    return ALL_VALID


class _Block(NamedTuple):
    """Up to LANES shapes that lack only their last trees. Each array has a lane for each shape."""

    inputs: Pointer  # [MOST_INPUTS, LANES]
    model_numbers: Pointer
    tree_shares: Pointer
    floors_us: Pointer


def _predict_rows(packed: int, codes: np.ndarray, out: np.ndarray) -> tuple[int, float]:
    """Answer a block of shapes at a time, since the trees are quickest on many shapes at once."""
    family = load(PackedFamily, packed, 0)
    exchange = stack_doubles(EXCHANGE_SIZE)
    exchange[records.WANTED] = records.WANT_ALL_BUT_TREES
    block = _Block(
        inputs=floats(stack_doubles(_BLOCK_DOUBLES), 0),
        model_numbers=stack_doubles(LANES),
        tree_shares=stack_doubles(LANES),
        floors_us=stack_doubles(LANES),
    )
    # The trees read every lane, and a bridged chunk writes no inputs.
    _clear(block.inputs, MOST_INPUTS * LANES)
    _clear(floats(doubles(exchange, records.INPUTS), 0), MOST_INPUTS)

    least_trusted = float(records.MODEL)
    for first in range(0, len(codes), LANES):
        lanes = min(LANES, len(codes) - first)
        for lane in range(lanes):
            row = first + lane
            number = call(family.answer_at, packed, doubles(codes, row * codes.shape[1]), exchange)
            if number == records.INVALID:
                return row, least_trusted
            out[row] = exchange[records.TIME_US]
            least_trusted = max(least_trusted, exchange[records.SOURCE])
            _put_in_lane(block, lane, number, exchange)
        _add_last_trees(family, block, lanes, doubles(out, first))
    return ALL_VALID, least_trusted


@jitable
def _clear(values: Pointer, count: int) -> None:
    for index in range(count):
        values[index] = 0


@jitable
def _put_in_lane(block: _Block, lane: int, number: int, exchange: Pointer) -> None:
    block.model_numbers[lane] = number
    block.tree_shares[lane] = exchange[records.TREE_SHARE]
    block.floors_us[lane] = exchange[records.FLOOR_US]
    inputs = floats(doubles(exchange, records.INPUTS), 0)
    for index in range(MOST_INPUTS):
        block.inputs[index * LANES + lane] = inputs[index]


@jitable
def _add_last_trees(family: PackedFamily, block: _Block, lanes: int, times_us: Pointer) -> None:
    """Finish the block's times, in one pass of the trees for each model that it has."""
    sums = floats(stack_doubles(LANES), 0)
    for first_lane in range(lanes):
        number = block.model_numbers[first_lane]
        if number == _FINISHED:
            continue
        layer = last_layer(load(PackedModel, family.models_at, int(number)))
        columns = integers(layer.tree_columns_at, 0)
        thresholds = floats(layer.thresholds_at, 0)
        leaves = floats(layer.leaves_at, 0)
        tree_sums(block.inputs, int(layer.tree_count), columns, thresholds, leaves, sums)
        for lane in range(first_lane, lanes):
            if block.model_numbers[lane] == number:
                time_us = times_us[lane] * math.exp(block.tree_shares[lane] * sums[lane])
                times_us[lane] = max(time_us, block.floors_us[lane])
                block.model_numbers[lane] = _FINISHED


@cache
def compiled_answer() -> CFunction:
    """Compile `kernel.answer` as a C function, which the entry points call by its address."""
    return compile_now(answer, C_FUNCTION, as_c=True)


@cache
def predict_one() -> Callable[[int, float, object, object], float]:
    """Compile `(address, quantile, sizes, others) -> signed time`.

    A shape's codes come as two tuples, which follow each other. `sizes` has plain ints, and may be
    what the user passed, unchecked. `others` has plain floats or ints.

    A second result would slow every call, so the one float tells three cases apart:

    - It is positive where measurements on the chip stand behind the time.
    - It is the time negated where the answer is transferred or analytical.
    - It is NaN for an invalid shape, or for anything but two such tuples.
    """
    dispatcher = compile_now(_predict_one, float64(int64, float64, OBJECT, OBJECT))
    # Calling the one overload skips the dispatcher's look at the arguments' types.
    return dispatcher.get_overload(dispatcher.signatures[0])


@cache
def predict_rows() -> Callable[[int, np.ndarray, np.ndarray], tuple[int, float]]:
    """Compile `(address, codes, out)`, which writes each row's time to `out`.

    It returns the first invalid row or ALL_VALID, and the least trusted regime's source code.
    """
    signature = "Tuple((int64, float64))(int64, float64[:, ::1], float64[::1])"
    return compile_now(_predict_rows, signature, nogil=True)


@cache
def estimate_rows() -> Callable[[int, float, np.ndarray, np.ndarray], int]:
    """Compile `(address, quantile, codes, out)`, which fills `out`, [rows, ESTIMATE_COLUMNS].

    It returns the first invalid row, or ALL_VALID.
    """
    signature = "int64(int64, float64, float64[:, ::1], float64[:, ::1])"
    return compile_now(_estimate_rows, signature, nogil=True)


def prepare(ops: Sequence[str], batches: bool = True, as_helper: bool = False) -> None:
    """Compile, or load from the cache, all that it takes to answer about `ops`.

    Args:
        ops: The names of the op families.
        batches: Whether to include the functions for many shapes.
        as_helper: Whether this is the second process, which `compile_together` starts to share the
            work. It takes the jobs from the other end.
    """
    jobs: list[Callable[[], object]] = [partial(features.kernel, FAMILIES[op]) for op in ops]
    if batches:
        jobs += [predict_rows, estimate_rows]
    jobs += [predict_one, compiled_answer]
    if as_helper:
        compile_together(jobs[::-1])
    else:
        helper_call = f"prepare({list(ops)!r}, batches={batches}, as_helper=True)"
        compile_together(jobs, f"from {__name__} import prepare; {helper_call}")
