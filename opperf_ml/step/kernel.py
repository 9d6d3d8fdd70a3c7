"""Compiled code: a batch to its step's time, and the largest chunk that fits a budget.

Nothing here calls an operator's model. The time that a count decides is read from a table. The time
that depends on each request's own lengths comes from a grid of curves: see `attention_shares`.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.compiled.jit import compile_now, jitable
from opperf_ml.compiled.pointers import doubles, integers, load, stack_doubles
from opperf_ml.llm.drivers import LOGITS, MEAN_TOKENS, REQUESTS, TOKENS
from opperf_ml.step.attention_shares import POINTS, interval_of, shared_us
from opperf_ml.step.batch import plain_pairs_packer
from opperf_ml.step.correction.apply import StepTimes, corrected_us, least_gain

COLUMNS = 4  # One for each driver that is a count.
EXACT_ROWS = 4096  # Each count up to this has a row. A larger one scales the next row down.
ROWS_PER_DOUBLING = 128
MOST_TABULATED = 2**20
BAD_REQUEST = -1

_MOST_REQUEST_TOKENS = 10_000_000.0
_DEEPEST_SEARCH = 64


class PackedStep(NamedTuple):
    """A deployment's tables and host costs. A field that ends in `_at` is an address."""

    decode_table_at: float  # [rows, COLUMNS]
    prompt_table_at: float  # The same, for a step with a prompt.
    least_token_us: float  # The least time for each token in the tables' first column.
    curves_at: float  # [new knots, cached knots, POINTS]
    counts_at: float  # [POINTS]
    new_knots_at: float
    new_knots: float
    cached_knots_at: float
    cached_knots: float
    decode_tokens: float
    pcp: float  # So many ranks share out the prompts' tokens.
    # A step of more tokens than these runs eagerly.
    most_captured_decode: float
    most_captured_prompt: float
    step_us: float
    request_us: float
    hidden_request_us: float
    # The host's time for the kernels of each kind of step.
    decode_floor_us: float  # A captured decode.
    prompt_floor_us: float  # A step with a prompt that fits a graph.
    eager_floor_us: float  # Any step that fits none.


class Work(NamedTuple):
    """A batch's totals. For ranks that wait for one another, the greatest of each."""

    tokens: float = 0.0
    requests: float = 0.0
    logits: float = 0.0
    prompt_tokens: float = 0.0
    attention_us: float = 0.0


class PackedRanks(NamedTuple):
    """The other data-parallel ranks whose batches are known."""

    work_at: float
    own_share: float  # The share of all the ranks that run our own batch.
    mean_tokens: float  # What the others add to the ranks' mean.


@jitable
def table_row(count: float) -> tuple[int, float]:
    """The row that prices `count`, and the count at which that row was predicted."""
    if count <= EXACT_ROWS:
        return int(count), count
    count = min(count, MOST_TABULATED)
    row = EXACT_ROWS
    start = float(EXACT_ROWS)
    while count > 2 * start:
        row += ROWS_PER_DOUBLING
        start *= 2
    steps = np.ceil((count / start - 1) * ROWS_PER_DOUBLING)
    return row + int(steps), start + steps * start / ROWS_PER_DOUBLING


@jitable
def _tabulated_us(table_at: float, column: int, count: float) -> float:
    row, row_count = table_row(count)
    scale = count / row_count if count > EXACT_ROWS else 1.0
    return doubles(table_at, row * COLUMNS)[column] * scale


@jitable
def _fill_curve(step: PackedStep, new: float, cached: float, curve: Any) -> None:
    """Interpolate a request's curve between the four nearest on the grid."""
    columns = int(step.cached_knots)
    row = 0
    down = 0.0
    if new > 1:
        row, down = interval_of(doubles(step.new_knots_at, 0), int(step.new_knots), new)
    column, across = interval_of(doubles(step.cached_knots_at, 0), columns, cached)
    upper = doubles(step.curves_at, (row * columns + column) * POINTS)
    for point in range(POINTS):
        curve[point] = upper[point] + across * (upper[POINTS + point] - upper[point])
    if down:
        lower = doubles(upper, columns * POINTS)
        for point in range(POINTS):
            lower_us = lower[point] + across * (lower[POINTS + point] - lower[point])
            curve[point] += down * (lower_us - curve[point])


@jitable
def _with_request(step: PackedStep, work: Work, new: float, attention_us: float) -> Work:
    """A decode's tokens all get logits, and of a prompt's only the last."""
    is_decode = new <= step.decode_tokens
    return Work(
        tokens=work.tokens + new,
        requests=work.requests + 1,
        logits=work.logits + (new if is_decode else 1.0),
        prompt_tokens=work.prompt_tokens + (0.0 if is_decode else new),
        attention_us=attention_us,
    )


@jitable
def _work_of(step: PackedStep, batch: Any, requests: int, curves: Any) -> Work:
    """Also fills in each request's curve. The attention time is NaN if a request is invalid."""
    work = Work(0.0, 0.0, 0.0, 0.0, 0.0)
    for index in range(requests):
        new = np.float64(batch[2 * index])
        cached = np.float64(batch[2 * index + 1])
        if not (new >= 1 and cached >= 0 and new + cached <= _MOST_REQUEST_TOKENS):
            return Work(0.0, 0.0, 0.0, 0.0, math.nan)
        _fill_curve(step, new, cached, doubles(curves, index * POINTS))
        work = _with_request(step, work, new, 0.0)
    attention_us = shared_us(doubles(step.counts_at, 0), curves, requests)
    return Work(work.tokens, work.requests, work.logits, work.prompt_tokens, attention_us)


@jitable
def device_tokens(work: Work, pcp: float) -> float:
    return work.tokens - work.prompt_tokens + np.ceil(work.prompt_tokens / pcp)


@jitable
def _kernels_floor_us(step: PackedStep, tokens: float, prompt_tokens: float) -> float:
    if prompt_tokens:
        return step.eager_floor_us if tokens > step.most_captured_prompt else step.prompt_floor_us
    return step.eager_floor_us if tokens > step.most_captured_decode else step.decode_floor_us


@jitable
def _times_of(step: PackedStep, ours: Work, ranks: PackedRanks) -> StepTimes:
    theirs = load(Work, ranks.work_at, 0)
    our_tokens = device_tokens(ours, step.pcp)
    tokens = max(our_tokens, theirs.tokens)
    mean_tokens = np.ceil(our_tokens * ranks.own_share + ranks.mean_tokens - 1e-9)
    requests = max(ours.requests, theirs.requests)
    prompt_tokens = max(ours.prompt_tokens, theirs.prompt_tokens)
    table_at = step.prompt_table_at if prompt_tokens else step.decode_table_at
    counted_us = (
        _tabulated_us(table_at, TOKENS, tokens)
        + _tabulated_us(table_at, MEAN_TOKENS, mean_tokens)
        + _tabulated_us(table_at, REQUESTS, requests)
        + _tabulated_us(table_at, LOGITS, max(ours.logits, theirs.logits))
    )
    return StepTimes(
        tokens=tokens,
        requests=requests,
        prompt_tokens=prompt_tokens,
        counted_us=counted_us,
        attention_us=max(ours.attention_us, theirs.attention_us),
        host_us=step.step_us + step.request_us * requests,
        floor_us=step.hidden_request_us * requests + _kernels_floor_us(step, tokens, prompt_tokens),
    )


def _summarise(step_at: int, batch_at: int, requests: int, curves: np.ndarray) -> tuple[float, ...]:
    """The fields of a batch's `Work`."""
    return _work_of(load(PackedStep, step_at, 0), integers(batch_at, 0), requests, curves)[:]


def _price(
    step_at: int,
    correction_at: int,
    ranks_at: int,
    batch_at: int,
    requests: int,
    curves: np.ndarray,
) -> tuple[float, ...]:
    """The corrected time, which is NaN for a bad request, and then the fields of `StepTimes`."""
    step = load(PackedStep, step_at, 0)
    work = _work_of(step, integers(batch_at, 0), requests, curves)
    times = _times_of(step, work, load(PackedRanks, ranks_at, 0))
    time_us = math.nan
    if not math.isnan(work.attention_us):
        time_us = corrected_us(doubles(correction_at, 0), times)
    return (time_us,) + times[:]  # noqa: RUF005 (Numba cannot unpack into a tuple)


@jitable
def _highest_candidate(most_tokens: float, limit: int, align: int) -> int:
    if most_tokens >= limit:
        return (limit + align - 1) // align
    return int(max(most_tokens, 0.0)) // align


def _largest_chunk(
    step_at: int,
    correction_at: int,
    ranks_at: int,
    batch_at: int,
    requests: int,
    curves: np.ndarray,
    decode_margin: float,
    prompt_margin: float,
    budget_us: float,
    limit: int,
    cached: float,
    align: int,
) -> int:
    """The most tokens that fit, or `BAD_REQUEST`. Candidate i is min(i * align, limit) tokens.

    Attention never falls as the chunk grows, but the other operators may. So one candidate's
    attention is a bound for all those above it, and with that bound the table alone rules them out,
    from the top down. Where it cannot, the range is halved. A stack holds each range's lowest
    candidate, and that candidate's attention time.
    """
    step = load(PackedStep, step_at, 0)
    correction = doubles(correction_at, 0)
    ranks = load(PackedRanks, ranks_at, 0)
    running = _work_of(step, integers(batch_at, 0), requests, curves)
    if math.isnan(running.attention_us):
        return BAD_REQUEST

    beyond_us = budget_us * (1 + 1e-7)  # Rounding must not lift a bound over a budget just met.
    token_us = step.least_token_us * least_gain(correction) * min(decode_margin, prompt_margin)
    candidate = _highest_candidate(beyond_us / token_us, limit, align)
    lowest = stack_doubles(_DEEPEST_SEARCH)
    attention_us = stack_doubles(_DEEPEST_SEARCH)
    lowest[0] = 0
    attention_us[0] = running.attention_us - 1e-3
    depth = 0
    is_first_try = True

    while candidate > 0:
        low = int(lowest[depth])
        chunk = min(candidate * align, limit)
        work = _with_request(step, running, float(chunk), attention_us[depth])
        times = _times_of(step, work, ranks)
        margin = prompt_margin if times.prompt_tokens else decode_margin
        time_us = corrected_us(correction, times) * margin
        if candidate == low:  # The attention time is its own, so this is no mere bound.
            if time_us <= budget_us:
                return chunk
            candidate -= 1
            depth -= 1
        elif time_us > beyond_us:
            candidate -= 1
        else:
            # Often the whole prompt fits, so the top is tried before any halving.
            middle = candidate if is_first_try else (low + candidate + 1) // 2
            is_first_try = False
            middle_chunk = float(min(middle * align, limit))
            _fill_curve(step, middle_chunk, cached, doubles(curves, requests * POINTS))
            depth += 1
            lowest[depth] = middle
            attention_us[depth] = shared_us(doubles(step.counts_at, 0), curves, requests + 1)
    return 0


class EntryPoints(NamedTuple):
    summarise: Callable[..., tuple[float, ...]]
    price: Callable[..., tuple[float, ...]]
    largest_chunk: Callable[..., int]


@cache
def compiled() -> EntryPoints:
    """Compile the functions that Python calls for a step, or load them from the cache."""
    plain_pairs_packer()
    batch = "int64, int64, float64[::1]"
    priced_batch = f"int64, int64, int64, {batch}"
    search = "float64, float64, float64, int64, float64, int64"
    work = f"UniTuple(float64, {len(Work._fields)})"
    time_and_parts = f"UniTuple(float64, {1 + len(StepTimes._fields)})"
    return EntryPoints(
        summarise=compile_now(_summarise, f"{work}(int64, {batch})"),
        price=compile_now(_price, f"{time_and_parts}({priced_batch})"),
        largest_chunk=compile_now(_largest_chunk, f"int64({priced_batch}, {search})", nogil=True),
    )
