"""Compiled code: a batch to its step time, and the largest chunk that fits a budget.

Requests fall into groups by their new tokens, and a group is summed into a few totals. Operators that the step's
token count alone decides are read from a table. The others are priced on each call, from the totals.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.compiled.jit import compile_now, jitable
from opperf_ml.compiled.pointers import call, doubles, integers, load, stack_doubles
from opperf_ml.serving import layout
from opperf_ml.serving.layout import EXCHANGE_SIZE, MOST_FIELDS, PackedFamily
from opperf_ml.serving.uncertainty import time_at
from opperf_ml.tiling.attention import visible_pairs
from opperf_ml.tiling.rounding import round_up

DECODE, DRAFT, SHORT, LONG = range(4)
GROUPS = 4
GROUP_STARTS = (1.0, 2.0, 9.0, 129.0)  # The fewest new tokens: decodes, draft tokens, one query block, several.
TOKENS, REQUESTS, KEYS, SCORES, ATTENDED = range(5)  # What sizes an operator.
COUNT, NEW, ROWS, CACHED, PAIRS, PAIRS_IN_REACH = range(6)  # A group's totals. ROWS is NEW with padding.
TOTALS = 6
LONGEST = 10_000_000.0  # New and cached tokens of one request.

EXACT_TOKENS = 4096  # Past this the table has ROWS_PER_DOUBLING anchors, and the next one up is scaled down.
ROWS_PER_DOUBLING = 128
MOST_TABULATED = 2**20
# The table's columns: the prediction, then these quantiles, which are interpolated in their log-odds.
LEVELS = (0.0, 0.0005, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.8, 0.9, 0.95, 0.975, 0.99, 0.995, 0.9995)
COLUMNS = len(LEVELS)

# A correction: these figures, then a gain at each knot for steps that only decode, then those for other steps.
HOST_US, REQUEST_US, ATTENTION_GAIN, LEAST_GAIN, GAINS = range(5)
KNOTS = (1.0, 4.0, 16.0, 32.0, 64.0, 96.0, 128.0, 192.0, 256.0, 384.0, 512.0, 768.0, 1024.0, 2048.0, 4096.0, 16384.0)

MOST_PRICED = 16
_ALL_TOTALS, _ALL_TIMES = GROUPS * TOTALS, GROUPS * MOST_PRICED
_EVERY_GROUP = -1


class PackedOperator(NamedTuple):
    family_at: float
    codes_at: float  # [MOST_FIELDS]
    launches_at: float  # [GROUPS], the time of the group's smallest call
    calls: float
    driver: float
    first_group: float
    last_group: float
    field: float
    each: float
    most: float  # The field's greatest value.
    reach: float
    least_pair_us: float  # Per query-key pair, at the chip's peak rate.


class PackedStep(NamedTuple):
    table_at: float  # [rows, COLUMNS]
    least_token_us_at: float  # [COLUMNS], the table's least time per token
    operators_at: float  # The ones that are priced on each call.
    operators: float
    reach: float


@jitable
def group_of(new: float) -> int:
    return DECODE if new < GROUP_STARTS[DRAFT] else DRAFT + (new >= GROUP_STARTS[SHORT]) + (new >= GROUP_STARTS[LONG])


@jitable
def padded_rows(new: float) -> float:
    """Attention kernels work through a long query in whole blocks of rows. Pricing it so also lets a search share
    one attention time among neighbouring chunks."""
    return new if new < GROUP_STARTS[LONG] else round_up(new, 16.0 if new <= 512 else 32.0 if new <= 1024 else 64.0)


@jitable
def add_request(totals: Any, new: float, cached: float, reach: float) -> None:
    at, rows = group_of(new) * TOTALS, padded_rows(new)
    totals[at + COUNT] += 1
    totals[at + NEW] += new
    totals[at + ROWS] += rows
    totals[at + CACHED] += cached
    totals[at + PAIRS] += visible_pairs(rows, rows + cached, LONGEST)
    totals[at + PAIRS_IN_REACH] += visible_pairs(rows, rows + cached, reach)


@jitable
def total(totals: Any, which: int, first: int, last: int) -> float:
    found = 0.0
    for group in range(first, last + 1):
        found += totals[group * TOTALS + which]
    return found


@jitable
def size_shape(op: PackedOperator, totals: Any, group: int, codes: Any) -> float:
    """Write the batch's sizes into `codes`. Return how many calls of that shape they are worth: 0, 1, or more
    where a size is too large for its field."""
    if op.driver == ATTENDED:
        return _uniform_requests(op.reach, totals, group * TOTALS, codes)
    first, last = int(op.first_group), int(op.last_group)
    size = total(totals, COUNT if op.driver == REQUESTS else ROWS, first, last)
    if op.driver == KEYS:
        size += total(totals, CACHED, first, last)
    elif op.driver == SCORES and size:
        codes[int(op.field) + 1] = np.ceil(total(totals, PAIRS, first, last) / size)
    return set_size(op, size, codes)


@jitable
def set_size(op: PackedOperator, size: float, codes: Any) -> float:
    wanted = np.ceil(size * op.each)
    codes[int(op.field)] = min(wanted, op.most)
    return max(wanted / op.most, 1.0) if size else 0.0


@jitable
def _uniform_requests(reach: float, totals: Any, at: int, codes: Any) -> float:
    """As many equal requests, with the same new tokens and query-key pairs in all."""
    count = totals[at + COUNT]
    if not count:
        return 0.0
    new, pairs = totals[at + ROWS] / count, totals[at + (PAIRS_IN_REACH if reach else PAIRS)] / count
    cached = pairs / new - (new + 1) / 2
    if reach and cached + new > reach - 1:  # Some queries see all the keys they may.
        unfilled = new * reach - pairs  # The first queries' shortfall in keys, which is a triangular number.
        if unfilled < 0.5 / count:
            cached = max(totals[at + CACHED] / count, reach - 1)
        else:
            cached = reach - 0.5 - math.sqrt(0.25 + 2 * unfilled)
    codes[0], codes[1] = min(count, LONGEST), np.rint(new)
    codes[2] = min(codes[1] + max(np.rint(cached), 0.0), LONGEST)
    return max(count / LONGEST, 1.0)


@jitable
def table_row(tokens: float) -> tuple[int, float]:
    """The row that prices `tokens`, and the token count at which it was predicted."""
    if tokens <= EXACT_TOKENS:
        return int(tokens), tokens
    tokens = min(tokens, MOST_TABULATED)
    row, start = EXACT_TOKENS, float(EXACT_TOKENS)
    while tokens > 2 * start:
        row, start = row + ROWS_PER_DOUBLING, 2 * start
    steps = np.ceil((tokens / start - 1) * ROWS_PER_DOUBLING)
    return row + int(steps), start + steps * start / ROWS_PER_DOUBLING


@jitable
def knot_of(tokens: float, requests: float) -> tuple[int, float]:
    """The first of the two gains that a step lies between, and how far it is towards the second."""
    knot = 0
    while knot < len(KNOTS) - 2 and tokens >= KNOTS[knot + 1]:
        knot += 1
    between = min((tokens - KNOTS[knot]) / (KNOTS[knot + 1] - KNOTS[knot]), 1.0)
    return knot + len(KNOTS) * (tokens > requests), between


@jitable
def corrected(correction: Any, tokens: float, requests: float, other_us: float, attention_us: float) -> float:
    """It never falls as either time rises, which keeps the search's lower bounds safe."""
    knot, between = knot_of(tokens, requests)
    gain = correction[GAINS + knot] + between * (correction[GAINS + knot + 1] - correction[GAINS + knot])
    overhead_us = correction[HOST_US] + correction[REQUEST_US] * requests
    return overhead_us + gain * other_us + correction[ATTENTION_GAIN] * attention_us


@jitable
def in_one_launch(times: Any, at: int, launches: Any) -> float:
    """One kernel serves every group, so only the dearest of their launches is paid."""
    work_us = launch_us = 0.0
    for group in range(GROUPS):
        launch = min(launches[group], times[at + group])
        work_us += times[at + group] - launch
        launch_us = max(launch_us, launch)
    return work_us + launch_us


@jitable
def _column(quantile: float) -> tuple[int, float]:
    if not quantile:
        return 0, 0.0
    column = 1
    while column < COLUMNS - 2 and quantile >= LEVELS[column + 1]:
        column += 1
    low, high = LEVELS[column], LEVELS[column + 1]
    between = math.log(quantile * (1 - low) / (low * (1 - quantile))) / math.log(high * (1 - low) / (low * (1 - high)))
    return column, min(max(between, 0.0), 1.0)


@jitable
def _tabulated_us(step: PackedStep, tokens: float, column: int, between: float) -> float:
    row, anchor = table_row(tokens)
    cells = doubles(step.table_at, row * COLUMNS + column)
    return (cells[0] + between * (cells[1] - cells[0])) * (tokens / anchor)


@jitable
def _copy(source: Any, target: Any, count: int) -> None:
    for index in range(count):
        target[index] = source[index]


@jitable
def _add_batch(step: PackedStep, batch: Any, requests: int, totals: Any) -> bool:
    """`batch` holds each request's new and cached tokens. False if one is invalid."""
    for index in range(_ALL_TOTALS):
        totals[index] = 0.0
    for index in range(requests):
        new, cached = np.float64(batch[2 * index]), np.float64(batch[2 * index + 1])
        if not (new >= 1 and cached >= 0 and new + cached <= LONGEST):
            return False
        add_request(totals, new, cached, step.reach)
    return True


@jitable
def _price(step: PackedStep, totals: Any, quantile: float, times: Any, changed: int, ask: bool) -> tuple[float, float]:
    """The time of the operators outside the table: (others, attention). `times` keeps each one's parts, and only
    those that more tokens in group `changed` would move are redone. Without `ask`, those get a lower bound."""
    codes, exchange = stack_doubles(MOST_FIELDS), stack_doubles(EXCHANGE_SIZE)
    exchange[layout.WANTED] = layout.WANT_SCALE if quantile else layout.WANT_TIME
    other_us = attention_us = 0.0
    for index in range(int(step.operators)):
        op = load(PackedOperator, step.operators_at, index)
        attends, at = op.driver == ATTENDED, index * GROUPS
        counts_changed = op.driver != REQUESTS and op.first_group <= changed <= op.last_group
        for group in range(GROUPS if attends else 1):
            moved = group == changed if attends else counts_changed
            if not (moved or changed == _EVERY_GROUP):
                continue
            times[at + group] = 0.0
            if attends and not op.first_group <= group <= op.last_group:
                continue
            if not ask:
                if attends and group == LONG:  # Rounding to equal requests loses under 2% of this group's pairs.
                    pairs = totals[LONG * TOTALS + (PAIRS_IN_REACH if op.reach else PAIRS)]
                    times[at + group] = 0.98 * op.least_pair_us * pairs
                continue
            _copy(doubles(op.codes_at, 0), codes, MOST_FIELDS)
            worth = size_shape(op, totals, group, codes)
            if worth:
                family = load(PackedFamily, op.family_at, 0)
                regime = call(family.answer_at, op.family_at, codes, exchange)
                times[at + group] = worth * time_at(family, regime, exchange, quantile) if regime >= 0 else math.nan
        if attends:
            attention_us += op.calls * in_one_launch(times, at, doubles(op.launches_at, 0))
        else:
            other_us += op.calls * times[at]
    return other_us, attention_us


def _step_us(packed: int, correction: int, batch: int, requests: int, quantile: float) -> tuple[float, ...]:
    """The corrected time, then the tokens and the uncorrected times (others, attention). NaN for a bad request."""
    step, totals, times = load(PackedStep, packed, 0), stack_doubles(_ALL_TOTALS), stack_doubles(_ALL_TIMES)
    if not _add_batch(step, integers(batch, 0), requests, totals):
        return math.nan, 0.0, 0.0, 0.0
    tokens = total(totals, NEW, DECODE, LONG)
    other_us, attention_us = _price(step, totals, quantile, times, _EVERY_GROUP, True)
    column, between = _column(quantile)
    other_us += _tabulated_us(step, tokens, column, between)
    time_us = corrected(doubles(correction, 0), tokens, float(requests), other_us, attention_us)
    return time_us, tokens, other_us, attention_us


def _largest_chunk(
    packed: int, correction_at: int, batch: int, requests: int, quantile: float, margin: float,
    budget_us: float, limit: int, cached: float, align: int,
) -> int:  # fmt: skip
    """Try candidates from the top, skipping those that a lower bound rules out. -1 for a bad request."""
    step, correction = load(PackedStep, packed, 0), doubles(correction_at, 0)
    running, totals, times = stack_doubles(_ALL_TOTALS), stack_doubles(_ALL_TOTALS), stack_doubles(_ALL_TIMES)
    if not _add_batch(step, integers(batch, 0), requests, running):
        return -1
    running_tokens, count = total(running, NEW, DECODE, LONG), requests + 1.0
    column, between = _column(quantile)
    beyond_us = budget_us * (1 + 1e-9) / margin  # Rounding must not lift a bound over a budget that is just met.
    least_token_us = doubles(step.least_token_us_at, 0)[column] * correction[LEAST_GAIN]
    most = beyond_us / least_token_us - running_tokens
    chunk = limit if most >= limit else int(max(most, 0.0)) // align * align
    priced_group, priced_rows, exact, other_us, attention_us = _EVERY_GROUP, 0.0, False, 0.0, 0.0
    while chunk > 0:
        tokens, group, rows = running_tokens + chunk, group_of(float(chunk)), padded_rows(float(chunk))
        tabulated_us = _tabulated_us(step, tokens, column, between)
        if rows != priced_rows:
            exact, other_us, attention_us = False, 0.0, 0.0
        # Tighten the time until it is over the budget or exact: the table alone, then a bound, then the operators.
        while True:
            time_us = corrected(correction, tokens, count, other_us + tabulated_us, attention_us)
            if exact and time_us * margin <= budget_us:
                return chunk
            if exact or time_us > beyond_us:
                break
            _copy(running, totals, _ALL_TOTALS)
            add_request(totals, float(chunk), cached, step.reach)
            changed = group if group == priced_group else _EVERY_GROUP
            exact = rows == priced_rows or changed == _EVERY_GROUP
            other_us, attention_us = _price(step, totals, quantile, times, changed, exact)
            priced_group, priced_rows = group, rows
        chunk = (chunk - 1) // align * align
    return 0


def _add_to_table(operator: int, anchors: np.ndarray, table: np.ndarray) -> None:
    op = load(PackedOperator, operator, 0)
    family = load(PackedFamily, op.family_at, 0)
    codes, exchange = stack_doubles(MOST_FIELDS), stack_doubles(EXCHANGE_SIZE)
    _copy(doubles(op.codes_at, 0), codes, MOST_FIELDS)
    exchange[layout.WANTED] = layout.WANT_SCALE
    for row in range(1, len(anchors)):
        calls = op.calls * set_size(op, anchors[row], codes)
        regime = call(family.answer_at, op.family_at, codes, exchange)
        for column in range(COLUMNS):
            table[row, column] += calls * time_at(family, regime, exchange, LEVELS[column]) if regime >= 0 else math.nan


class Kernels(NamedTuple):
    step_us: Callable[..., tuple[float, float, float, float]]
    largest_chunk: Callable[..., int]
    add_to_table: Callable[[int, np.ndarray, np.ndarray], None]


@cache
def compiled() -> Kernels:
    batch = "int64, int64, int64, int64, float64"
    return Kernels(
        compile_now(_step_us, f"UniTuple(float64, 4)({batch})"),
        compile_now(_largest_chunk, f"int64({batch}, float64, float64, int64, float64, int64)", nogil=True),
        compile_now(_add_to_table, "void(int64, float64[::1], float64[:, ::1])", nogil=True),
    )
