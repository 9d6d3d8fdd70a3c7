"""Compiled code: a batch to its step time, and the largest chunk that fits a budget.

Nothing here calls an operator's model. What a count decides is read from a table, and what depends on each request's
own lengths comes from a grid of curves: see `sharing`.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.compiled.jit import compile_now, jitable
from opperf_ml.compiled.pointers import doubles, integers, load, stack_doubles
from opperf_ml.llm.drivers import LOGITS, MEAN_TOKENS, REQUESTS, TOKENS
from opperf_ml.step.attention_shares import POINTS, cell, shared_us
from opperf_ml.step.correction.apply import Step, corrected_us, least_gain

COLUMNS = 4
LONGEST = 10_000_000.0  # New and cached tokens of one request.

EXACT_ROWS = (
    4096  # Past this the table has ROWS_PER_DOUBLING anchors, and the next one up is scaled down.
)
ROWS_PER_DOUBLING = 128
MOST_TABULATED = 2**20
_DEEPEST_SEARCH = 64


class PackedStep(NamedTuple):
    table_at: float  # [rows, COLUMNS]
    least_token_us: float  # The first column's least time per token.
    curves_at: float  # [news, cacheds, POINTS]
    counts_at: float  # [POINTS]
    news_at: float
    news: float
    cacheds_at: float
    cacheds: float
    decode_tokens: float
    most_captured: float  # A step of more tokens runs eagerly.
    step_us: float
    request_us: float
    hidden_request_us: float
    decode_floor_us: float  # The host's time for the kernels of a captured decode...
    prompt_floor_us: float  # ...of a step with a prompt that fits a graph...
    eager_floor_us: float  # ...and of any step that does not.


class Work(NamedTuple):
    """A batch's totals. For ranks that wait for one another, the greatest of each."""

    tokens: float = 0.0
    requests: float = 0.0
    logits: float = 0.0
    prompt_tokens: float = 0.0
    attention_us: float = 0.0


class Others(NamedTuple):
    """The other data-parallel ranks whose batches are known."""

    work_at: float
    own_share: float  # Of the ranks, those that run our own batch.
    mean_tokens: float  # What the others add to the mean.


@jitable
def table_row(count: float) -> tuple[int, float]:
    """The row that prices `count`, and the count at which it was predicted."""
    if count <= EXACT_ROWS:
        return int(count), count
    count = min(count, MOST_TABULATED)
    row, start = EXACT_ROWS, float(EXACT_ROWS)
    while count > 2 * start:
        row, start = row + ROWS_PER_DOUBLING, 2 * start
    steps = np.ceil((count / start - 1) * ROWS_PER_DOUBLING)
    return row + int(steps), start + steps * start / ROWS_PER_DOUBLING


@jitable
def _tabulated_us(step: PackedStep, column: int, count: float) -> float:
    row, anchor = table_row(count)
    return doubles(step.table_at, row * COLUMNS)[column] * (
        count / anchor if count > EXACT_ROWS else 1.0
    )


@jitable
def _fill_curve(step: PackedStep, new: float, cached: float, curve: Any) -> None:
    row, down = cell(doubles(step.news_at, 0), int(step.news), new) if new > 1 else (0, 0.0)
    column, across = cell(doubles(step.cacheds_at, 0), int(step.cacheds), cached)
    near = doubles(step.curves_at, (row * int(step.cacheds) + column) * POINTS)
    for point in range(POINTS):
        curve[point] = near[point] + across * (near[POINTS + point] - near[point])
    if down:
        far = doubles(near, int(step.cacheds) * POINTS)
        for point in range(POINTS):
            curve[point] += down * (
                far[point] + across * (far[POINTS + point] - far[point]) - curve[point]
            )


@jitable
def _with_request(step: PackedStep, work: Work, new: float, attention_us: float) -> Work:
    """A decode's tokens all get logits, and of a prompt only the last."""
    logits, prompt_tokens = (new, 0.0) if new <= step.decode_tokens else (1.0, new)
    return Work(
        work.tokens + new,
        work.requests + 1,
        work.logits + logits,
        work.prompt_tokens + prompt_tokens,
        attention_us,
    )


@jitable
def _work_of(step: PackedStep, batch: Any, requests: int, curves: Any) -> Work:
    """`batch` holds each request's new and cached tokens. The attention time is NaN if one is invalid."""
    work = Work(0.0, 0.0, 0.0, 0.0, 0.0)
    for index in range(requests):
        new, cached = np.float64(batch[2 * index]), np.float64(batch[2 * index + 1])
        if not (new >= 1 and cached >= 0 and new + cached <= LONGEST):
            return Work(0.0, 0.0, 0.0, 0.0, math.nan)
        _fill_curve(step, new, cached, doubles(curves, index * POINTS))
        work = _with_request(step, work, new, 0.0)
    attention_us = shared_us(doubles(step.counts_at, 0), curves, requests)
    return Work(work.tokens, work.requests, work.logits, work.prompt_tokens, attention_us)


@jitable
def _step_of(step: PackedStep, own: Work, others: Others) -> Step:
    theirs = load(Work, others.work_at, 0)
    tokens, requests = max(own.tokens, theirs.tokens), max(own.requests, theirs.requests)
    prompt_tokens = max(own.prompt_tokens, theirs.prompt_tokens)
    other_us = (
        _tabulated_us(step, TOKENS, tokens)
        + _tabulated_us(
            step, MEAN_TOKENS, np.ceil(own.tokens * others.own_share + others.mean_tokens - 1e-9)
        )
        + _tabulated_us(step, REQUESTS, requests)
        + _tabulated_us(step, LOGITS, max(own.logits, theirs.logits))
    )
    floor_us = step.prompt_floor_us if prompt_tokens else step.decode_floor_us
    floor_us = step.hidden_request_us * requests + (
        step.eager_floor_us if tokens > step.most_captured else floor_us
    )
    host_us = step.step_us + step.request_us * requests
    return Step(
        tokens,
        requests,
        prompt_tokens,
        other_us,
        max(own.attention_us, theirs.attention_us),
        host_us,
        floor_us,
    )


def _summarise(packed: int, batch: int, requests: int, curves: np.ndarray) -> tuple[float, ...]:
    return _work_of(load(PackedStep, packed, 0), integers(batch, 0), requests, curves)[:]


def _price(
    packed: int, correction: int, others: int, batch: int, requests: int, curves: np.ndarray
) -> tuple[float, ...]:
    """The corrected time, then the fields of its `Step`. NaN for a bad request."""
    step = load(PackedStep, packed, 0)
    work = _work_of(step, integers(batch, 0), requests, curves)
    found = _step_of(step, work, load(Others, others, 0))
    time_us = (
        math.nan if math.isnan(work.attention_us) else corrected_us(doubles(correction, 0), found)
    )
    return (time_us,) + found[:]  # noqa: RUF005 (Numba cannot unpack into a tuple)


def _largest_chunk(
    packed: int, correction_at: int, others_at: int, batch: int, requests: int, curves: np.ndarray,
    decode_margin: float, prompt_margin: float, budget_us: float, limit: int, cached: float, align: int,
) -> int:  # fmt: skip
    """-1 for a bad request. Candidate i is min(i * align, limit) tokens.

    Attention never falls as the chunk grows, but the rest may. So a candidate's attention bounds that of all above it,
    and with that bound the table alone rules them out, from the top down. Where it cannot, the range is halved.
    """
    step, correction, others = (
        load(PackedStep, packed, 0),
        doubles(correction_at, 0),
        load(Others, others_at, 0),
    )
    running = _work_of(step, integers(batch, 0), requests, curves)
    if math.isnan(running.attention_us):
        return -1
    beyond_us = budget_us * (
        1 + 1e-7
    )  # Rounding must not lift a bound over a budget that is just met.
    most = beyond_us / (
        step.least_token_us * least_gain(correction) * min(decode_margin, prompt_margin)
    )
    high = (limit + align - 1) // align if most >= limit else int(max(most, 0.0)) // align
    lows, attentions, depth = stack_doubles(_DEEPEST_SEARCH), stack_doubles(_DEEPEST_SEARCH), 0
    lows[0], attentions[0], is_first = 0, running.attention_us - 1e-3, True
    while high > 0:
        low, chunk = int(lows[depth]), min(high * align, limit)
        found = _step_of(
            step, _with_request(step, running, float(chunk), attentions[depth]), others
        )
        time_us = corrected_us(correction, found) * (
            prompt_margin if found.prompt_tokens else decode_margin
        )
        if high == low:  # The attention time is its own.
            if time_us <= budget_us:
                return chunk
            high, depth = high - 1, depth - 1
        elif time_us > beyond_us:
            high -= 1
        else:
            middle = high if is_first else (low + high + 1) // 2  # Often the whole prompt fits.
            _fill_curve(
                step, float(min(middle * align, limit)), cached, doubles(curves, requests * POINTS)
            )
            depth, is_first = depth + 1, False
            lows[depth], attentions[depth] = (
                middle,
                shared_us(doubles(step.counts_at, 0), curves, requests + 1),
            )
    return 0


class Kernels(NamedTuple):
    summarise: Callable[..., tuple[float, ...]]
    price: Callable[..., tuple[float, ...]]
    largest_chunk: Callable[..., int]


@cache
def compiled() -> Kernels:
    batch = "int64, int64, int64, float64[::1]"  # The batch's address and length and room for its curves come last.
    search = "float64, float64, float64, int64, float64, int64"
    return Kernels(
        compile_now(_summarise, f"UniTuple(float64, {len(Work._fields)})({batch})"),
        compile_now(_price, f"UniTuple(float64, {1 + len(Step._fields)})(int64, int64, {batch})"),
        compile_now(_largest_chunk, f"int64(int64, int64, {batch}, {search})", nogil=True),
    )
