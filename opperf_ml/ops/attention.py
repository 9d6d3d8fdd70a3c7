"""Multi-head and grouped-query attention: prefill, chunked prefill, decode and multi-token prediction."""

from typing import Any, NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import result_bytes, weight_bytes
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.fields import DTYPE, Flag, Size, sizes
from opperf_ml.hardware.profile import ASCEND_950, Chip, matrix_rate
from opperf_ml.ops import axes
from opperf_ml.ops.family import Family, Prior, Rule, Weight
from opperf_ml.ops.requests import LENGTH_RULE, PHASES, REQUEST_FIELDS, paged_phase
from opperf_ml.tiling.attention import QUERY_BLOCK, divide_attention, visible_pairs
from opperf_ml.tiling.rounding import alignment, cdiv, round_up

_CORE_BYTES_PER_CYCLE = 32.0  # What one core can draw from memory.
_STEP_CYCLES = 500.0
_MERGE_CYCLES = 8000.0  # Flash decode waits for every core, then adds up their partial results.


class Attention(NamedTuple):
    batch: float
    q_len: float
    kv_len: float
    heads: float
    kv_heads: float
    head_dim: float
    dtype: float
    causal: float
    window: float  # 0 for none.


class Terms(NamedTuple):
    cube_us: float
    memory_us: float
    softmax_us: float
    core_stream_us: float
    spill_us: float
    strided_spill_us: float
    key_steps_us: float
    tasks_us: float
    query_output_us: float
    requests_us: float
    cache_rows_us: float
    core_spill_us: float
    merge_us: float
    pipeline_fill_us: float
    grouped_fill_us: float
    grouped_steps_us: float


class Features(NamedTuple):
    kv_over_l2: float
    batch: float
    q_len: float
    kv_len: float
    heads: float
    kv_heads: float
    head_dim: float
    group: float
    keys_seen: float
    query_over_l2: float
    tasks: float
    kv_splits: float
    core_use: float
    kv_row_alignment: float
    task_rows: float
    grouped: float
    context_over_query: float


@jitable
def broken_rule(s: Attention) -> int:
    return 0 if s.causal and s.kv_len < s.q_len else 1 if s.heads % s.kv_heads else -1


@jitable
def _pairs_and_keys(s: Attention) -> tuple[float, float]:
    """Per request and head: the scores computed, and the keys read."""
    reach = min(s.window, s.kv_len) if s.window else s.kv_len
    pairs = visible_pairs(s.q_len, s.kv_len, reach) if s.causal else s.q_len * reach
    return pairs, min(s.kv_len, reach + s.q_len - 1)


@jitable
def work(s: Attention) -> tuple[float, float]:
    pairs, keys = _pairs_and_keys(s)
    elements = keys * s.kv_heads * weight_bytes(s.dtype) + s.q_len * s.heads * result_bytes(s.dtype)
    return 4 * s.batch * s.heads * pairs * s.head_dim, 2 * s.batch * elements * s.head_dim


@jitable
def describe(s: Attention, chip: Chip) -> tuple[Terms, Features]:
    pairs, keys = _pairs_and_keys(s)
    split = divide_attention(chip, s.batch, s.q_len, keys, s.heads, s.kv_heads)
    key_bytes = 2 * s.head_dim * weight_bytes(s.dtype)
    kv_bytes = s.batch * s.kv_heads * keys * key_bytes
    query_bytes = 2 * s.batch * s.q_len * s.heads * s.head_dim * result_bytes(s.dtype)
    # A block of queries walks as far as its last query sees.
    block_keys = min(pairs / s.q_len + (min(s.q_len, QUERY_BLOCK) - 1) / 2, keys)
    task_keys = block_keys / split.kv_splits
    # The busiest core: with whole waves for equal tasks, or an even share plus half the longest where they differ.
    turns = (
        split.waves
        if s.q_len <= QUERY_BLOCK
        else max(split.tasks / chip.cores + 0.5, keys / block_keys)
    )
    core_scores = turns * round_up(split.rows, 16) * task_keys
    # Whole steps at each end of a diagonal, which on average wastes half a step.
    steps = (
        cdiv(task_keys, split.key_step)
        if s.q_len <= QUERY_BLOCK
        else max(task_keys / split.key_step + 0.375, 1.0)
    )
    core_stream_us = turns * task_keys * key_bytes / (_CORE_BYTES_PER_CYCLE * chip.clock_mhz)
    first_step_keys = min(visible_pairs(s.q_len, keys, split.key_step) / s.q_len, task_keys)
    # Empirical: in a task's first step the matrix and vector units wait for each other.
    fill_us = 8 * turns * split.rows * first_step_keys * chip.cores / chip.vector_rate
    terms = Terms(
        cube_us=4 * core_scores * s.head_dim * chip.cores / matrix_rate(chip, s.dtype),
        memory_us=(kv_bytes + query_bytes) / chip.memory_rate,
        softmax_us=8 * turns * split.rows * task_keys * chip.cores / chip.vector_rate,
        core_stream_us=core_stream_us,
        # Empirical: keys stream more slowly with several KV heads, likely because one head's are not contiguous.
        spill_us=kv_bytes / chip.memory_rate * (s.kv_heads == 1),
        strided_spill_us=kv_bytes / chip.memory_rate * (s.kv_heads > 1),
        key_steps_us=turns * steps * _STEP_CYCLES / chip.clock_mhz,
        tasks_us=turns * _STEP_CYCLES / chip.clock_mhz,
        query_output_us=query_bytes / chip.memory_rate,
        requests_us=0.1 * s.batch,
        cache_rows_us=0.1 * s.batch * s.kv_heads,
        core_spill_us=core_stream_us * (s.kv_heads > 1),
        merge_us=(split.kv_splits > 1) * _MERGE_CYCLES / chip.clock_mhz,
        pipeline_fill_us=fill_us,
        # Empirical: grouped heads show overheads of their own, as if they ran another kernel.
        grouped_fill_us=fill_us * (s.heads > s.kv_heads),
        grouped_steps_us=turns * steps * _STEP_CYCLES / chip.clock_mhz * (s.heads > s.kv_heads),
    )
    features = Features(
        batch=s.batch,
        q_len=s.q_len,
        kv_len=s.kv_len,
        heads=s.heads,
        kv_heads=s.kv_heads,
        head_dim=s.head_dim,
        group=s.heads / s.kv_heads,
        keys_seen=pairs / s.q_len,
        kv_over_l2=kv_bytes / chip.l2_bytes,
        query_over_l2=query_bytes / chip.l2_bytes,
        tasks=split.tasks,
        kv_splits=split.kv_splits,
        core_use=split.tasks * split.kv_splits / (split.waves * chip.cores),
        kv_row_alignment=alignment(s.kv_heads * s.head_dim, 8192),
        task_rows=split.rows,
        grouped=1.0 + (s.heads > s.kv_heads),
        context_over_query=s.kv_len / s.q_len,
    )
    return terms, features


def _tiling(s: Attention, chip: Chip) -> dict[str, Any]:
    return {
        "tasks": divide_attention(
            chip, s.batch, s.q_len, _pairs_and_keys(s)[1], s.heads, s.kv_heads
        )._asdict()
    }


def _grid(rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    windows = (0,) * 14 + (1024, 4096)
    return axes.draw_requests(
        rng,
        count,
        heads=axes.QUERY_HEADS,
        kv_heads=axes.KV_HEADS,
        head_dim=axes.HEAD_SIZES,
        window=windows,
    )


FAMILY = Family(
    name="attention",
    fields=(
        *REQUEST_FIELDS,
        *sizes("kv_heads", "head_dim"),
        DTYPE,
        Flag("causal", True),
        Size("window", 0, least=0),
    ),
    record=Attention,
    work=work,
    describe=describe,
    all_terms=Terms._fields,
    all_features=Features._fields,
    weights={
        "cube_us": Weight(1.3, limit="compute"),
        "memory_us": Weight(1, limit="memory"),
        "softmax_us": Weight(0.5),
        "core_stream_us": Weight(0.5),
        "spill_us": Weight(1, past_cliff=True),
        "strided_spill_us": Weight(1, past_cliff=True, empirical=True),
        "key_steps_us": Weight(0),
        "tasks_us": Weight(0, 1),
        "query_output_us": Weight(0),
        "requests_us": Weight(0, empirical=True),
        "cache_rows_us": Weight(0, empirical=True),
        "core_spill_us": Weight(0, past_cliff=True, empirical=True),
        "merge_us": Weight(0, 1),
        "pipeline_fill_us": Weight(0, empirical=True),
        "grouped_fill_us": Weight(0, empirical=True),
        "grouped_steps_us": Weight(0, empirical=True),
    },
    grid=_grid,
    sweep="kv_len",
    sweep_values=axes.LENGTHS,
    tokens=("kv_len", "q_len"),
    ranged=("context_over_query",),
    rules=(LENGTH_RULE, Rule("kv_heads", "a divisor of heads ({heads})")),
    broken_rule=broken_rule,
    variants=PHASES,
    variant=paged_phase,
    streams_cold=True,
    streamed=("spill_us", "strided_spill_us"),
    chunked=True,
    alike=(PHASES,),
    priors={"ascend": {"": Prior(launch_us=20)}, ASCEND_950: {}},
    tiling=_tiling,
)
