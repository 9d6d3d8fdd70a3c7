"""Answering for a chunk where only decodes and whole prompts were measured. This is compiled.

A *chunk* is several new tokens over a cached prefix. The decode's model and the whole prompt's meet
nowhere, and each is far off in the other's half. So the answer *bridges* them: it is the chunk's
analytical time, scaled by an efficiency that goes from the decode's at one token to the whole
prompt's at a full block of queries.
"""

import math

from opperf_ml.compiled.jit import jitable
from opperf_ml.compiled.pointers import call, load, stack_doubles
from opperf_ml.core.constants import assumed
from opperf_ml.ops.requests import KV_LEN, Q_LEN
from opperf_ml.query import records
from opperf_ml.query.records import EXCHANGE_SIZE, MOST_FIELDS, PackedFamily, Pointer
from opperf_ml.tiling.attention import QUERY_BLOCK

_DOUBLINGS_TO_FULL_DOUBT = assumed(
    1.0,
    "A bridged chunk's interval is widened in full once its new tokens are this many doublings "
    "away both from a decode and from a whole prompt.",
)


@jitable
def is_chunk(codes: Pointer) -> bool:
    """Say whether the shape is neither a decode nor a whole prompt."""
    return 1 < codes[Q_LEN] < codes[KV_LEN]


@jitable
def bridge(packed: Pointer, codes: Pointer, exchange: Pointer) -> None:
    """Fill the exchange for a chunk, from the answers at the two ends of the bridge."""
    family = load(PackedFamily, packed, 0)
    end_codes = stack_doubles(MOST_FIELDS)
    for index in range(int(family.field_count)):
        end_codes[index] = codes[index]
    at_end = stack_doubles(EXCHANGE_SIZE)

    exchange[records.TIME_US] = _analytical_us(family, codes, at_end)
    exchange[records.TREE_SHARE] = 0.0  # The ends' trees are in the time, so a batch adds none.
    exchange[records.SOURCE] = max(exchange[records.SOURCE], records.EXTRAPOLATED)
    _clear_interval(exchange)

    prompt_weight = _prompt_weight(codes)
    for q_len, weight in ((1.0, 1 - prompt_weight), (codes[KV_LEN], prompt_weight)):
        if weight:
            end_codes[Q_LEN] = q_len
            slowdown = _answer_end(packed, end_codes, exchange[records.WANTED], at_end)
            exchange[records.TIME_US] *= slowdown**weight
            for slot in (records.SCALE, records.LOW_WIDENING, records.HIGH_WIDENING):
                exchange[slot] += weight * at_end[slot]

    doubt = family.bridge_doubt * _unlikeness(codes)
    for slot in (records.LOW_WIDENING, records.HIGH_WIDENING):
        exchange[slot] = math.sqrt(exchange[slot] * exchange[slot] + doubt)


@jitable
def _prompt_weight(codes: Pointer) -> float:
    """Go from 0 at one new token to 1 at a full block of queries, or at the whole prompt."""
    return min(math.log(codes[Q_LEN]) / math.log(min(codes[KV_LEN], QUERY_BLOCK)), 1.0)


@jitable
def _unlikeness(codes: Pointer) -> float:
    """Go from 0 at either end of the bridge to 1 for a chunk that is like neither."""
    doublings = math.log2(min(codes[Q_LEN], codes[KV_LEN] / codes[Q_LEN]))
    return min(doublings / _DOUBLINGS_TO_FULL_DOUBT, 1.0)


@jitable
def _answer_end(packed: Pointer, codes: Pointer, wanted: float, at_end: Pointer) -> float:
    """Answer in `at_end` for one end of the bridge. Return its time over its analytical time."""
    family = load(PackedFamily, packed, 0)
    analytical_us = _analytical_us(family, codes, at_end)
    _clear_interval(at_end)
    wants_interval = wanted == records.WANT_INTERVAL
    at_end[records.WANTED] = records.WANT_INTERVAL if wants_interval else records.WANT_TIME
    call(family.answer_at, packed, codes, at_end)
    return max(at_end[records.TIME_US], at_end[records.FLOOR_US]) / analytical_us


@jitable
def _analytical_us(family: PackedFamily, codes: Pointer, scratch: Pointer) -> float:
    scratch[records.WANTED] = records.WANT_TIME
    call(family.answer_at, family.analytical_at, codes, scratch)
    return scratch[records.TIME_US]


@jitable
def _clear_interval(exchange: Pointer) -> None:
    exchange[records.SCALE] = 0.0
    exchange[records.LOW_WIDENING] = 0.0
    exchange[records.HIGH_WIDENING] = 0.0
