"""Several new tokens over a cached prefix, where only decodes and whole prompts were measured. Compiled.

The two models meet nowhere, and each is far off in the other's half. So the answer is the analytical time, scaled by
an efficiency that goes from the decode's at one token to the whole prompt's at a full block of queries.
"""

import math
from typing import Any

from opperf_ml.compiled.jit import jitable
from opperf_ml.compiled.pointers import call, load, stack_doubles
from opperf_ml.ops.requests import KV_LEN, Q_LEN
from opperf_ml.query import records as layout
from opperf_ml.query.records import EXCHANGE_SIZE, MOST_FIELDS, PackedFamily
from opperf_ml.tiling.attention import QUERY_BLOCK


@jitable
def is_chunk(codes: Any) -> bool:
    return 1 < codes[Q_LEN] < codes[KV_LEN]


@jitable
def bridge(packed: Any, codes: Any, exchange: Any) -> None:
    family, end, at_end = (
        load(PackedFamily, packed, 0),
        stack_doubles(MOST_FIELDS),
        stack_doubles(EXCHANGE_SIZE),
    )
    for index in range(int(family.fields)):
        end[index] = codes[index]
    towards_prompt = min(math.log(codes[Q_LEN]) / math.log(min(codes[KV_LEN], QUERY_BLOCK)), 1.0)
    time_us, scale, low, high = _analytical_us(family, codes, at_end), 0.0, 0.0, 0.0
    for q_len, weight in ((1.0, 1 - towards_prompt), (codes[KV_LEN], towards_prompt)):
        if weight:
            end[Q_LEN] = q_len
            analytical_us = _analytical_us(family, end, at_end)
            at_end[layout.SCALE] = at_end[layout.LOW_WIDENING] = at_end[layout.HIGH_WIDENING] = 0.0
            if exchange[layout.WANTED] == layout.WANT_SCALE:
                at_end[layout.WANTED] = layout.WANT_SCALE
            call(family.answer_at, packed, end, at_end)
            time_us *= (
                max(at_end[layout.TIME_US], at_end[layout.FLOOR_US]) / analytical_us
            ) ** weight
            scale += weight * at_end[layout.SCALE]
            low, high = (
                low + weight * at_end[layout.LOW_WIDENING],
                high + weight * at_end[layout.HIGH_WIDENING],
            )
    unlike_either = min(math.log2(min(codes[Q_LEN], codes[KV_LEN] / codes[Q_LEN])), 1.0)
    exchange[layout.TIME_US], exchange[layout.TREE_SHARE], exchange[layout.SCALE] = (
        time_us,
        0.0,
        scale,
    )
    exchange[layout.LOW_WIDENING] = math.sqrt(low * low + family.bridge * unlike_either)
    exchange[layout.HIGH_WIDENING] = math.sqrt(high * high + family.bridge * unlike_either)
    exchange[layout.SOURCE] = max(exchange[layout.SOURCE], layout.EXTRAPOLATED)


@jitable
def _analytical_us(family: PackedFamily, codes: Any, scratch: Any) -> float:
    scratch[layout.WANTED] = layout.WANT_TIME
    call(family.answer_at, family.analytical_at, codes, scratch)
    return scratch[layout.TIME_US]
