"""Multi-head and grouped-query attention: prefill, chunked prefill, decode and draft tokens.

`tiling.attention` says what tasks, groups and flash decode are.
"""

from typing import Any, NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import result_bytes, weight_bytes
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import assumed
from opperf_ml.core.fields import DTYPE, Flag, Size, sizes
from opperf_ml.hardware.profile import ASCEND_950, Chip, matrix_rate
from opperf_ml.ops import axes
from opperf_ml.ops.family import NO_RULE_BROKEN, Columns, Family, Prior, Rule, Weight
from opperf_ml.ops.requests import LENGTH_RULE, PHASES, REQUEST_FIELDS, paged_phase
from opperf_ml.tiling.attention import QUERY_BLOCK, Division, divide_attention, visible_pairs
from opperf_ml.tiling.matmul import BLOCK
from opperf_ml.tiling.rounding import alignment, cdiv, round_up

_CORE_BYTES_PER_CYCLE = assumed(
    32.0,
    "CANN's Ascend910B3.ini gives a memory rate of 32 with no unit. It is taken to be what one core"
    " of any chip can draw.",
)
_STEP_CYCLES = assumed(500.0, "A round cost of starting a task, or a step of its keys.")
_MERGE_CYCLES = assumed(
    8000.0, "Flash decode waits for every core, and then adds up their partial results."
)
_SOFTMAX_OPERATIONS = assumed(8, "A rough count of an online softmax's operations on each score.")
_DIAGONAL_WASTE_STEPS = assumed(
    0.375, "A task on the causal diagonal takes whole steps, which wastes up to half a step."
)
_REQUEST_US = assumed(0.1, "A round cost of a request, or its cache row; a model fits its weight.")

_HEADS_RULE = Rule("kv_heads", "a divisor of heads ({heads})")
_RULES = (LENGTH_RULE, _HEADS_RULE)
_TOO_FEW_KEYS = _RULES.index(LENGTH_RULE)
_UNEVEN_GROUPS = _RULES.index(_HEADS_RULE)

_WINDOWS = (0,) * 14 + (1024, 4096)  # Seven in eight of the grid's shapes have none.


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
    """A comment that begins "Empirical" gives only a likely cause of what fitting found."""

    cube_us: float  # The busiest core's two products, in whole blocks of rows.
    memory_us: float  # Keys, values and queries read once, and the output written once.
    softmax_us: float  # The busiest core's softmax, on the vector units.
    core_stream_us: float  # The busiest core's keys and values, at the rate that one core draws.
    spill_us: float  # The cache of a single KV head, from memory.
    strided_spill_us: float  # Empirical: that of several is slower, as one's keys lie apart.
    key_steps_us: float  # The fixed cost of each step of keys.
    tasks_us: float  # The fixed cost of each task.
    query_output_us: float  # Reading the queries and writing the output.
    requests_us: float  # Empirical: a fixed cost for each request.
    cache_rows_us: float  # Empirical: a fixed cost for each KV head of each request.
    core_spill_us: float  # Empirical: `core_stream_us` again, with several KV heads.
    merge_us: float  # Flash decode's merge.
    pipeline_fill_us: float  # Empirical: in a first step, matrix and vector units wait in turn.
    grouped_fill_us: float  # Empirical: the same again, as if grouped heads ran another kernel.
    grouped_steps_us: float  # Empirical: `key_steps_us` again, for the same reason.


class Features(NamedTuple):
    kv_over_l2: float
    batch: float
    q_len: float
    kv_len: float
    heads: float
    kv_heads: float
    head_dim: float
    group: float  # The query heads for each KV head.
    keys_seen: float  # By the average query.
    query_over_l2: float  # Of queries and output together.
    tasks: float
    kv_splits: float  # More than 1 under flash decode.
    core_use: float  # The share of the waves' places that hold a task.
    kv_row_alignment: float  # The power of two that divides one token's keys.
    task_rows: float  # The query positions times the heads in one task.
    grouped: float  # 2 if query heads share KV heads, and otherwise 1.
    context_over_query: float  # 1 for a whole prompt, and more over a cached prefix.


class _BusiestCore(NamedTuple):
    """The work of the core that finishes last."""

    tasks: float
    task_keys: float  # The keys that each task walks.
    task_steps: float  # The steps in which it does so.
    first_step_keys: float


@jitable
def broken_rule(shape: Attention) -> int:
    if shape.causal and shape.kv_len < shape.q_len:
        return _TOO_FEW_KEYS
    if shape.heads % shape.kv_heads:
        return _UNEVEN_GROUPS
    return NO_RULE_BROKEN


@jitable
def _pairs_and_keys(shape: Attention) -> tuple[float, float]:
    """Count the scores that are computed, and the keys that are read, for one request and head."""
    reach = min(shape.window, shape.kv_len) if shape.window else shape.kv_len
    pairs = visible_pairs(shape.q_len, shape.kv_len, reach) if shape.causal else shape.q_len * reach
    return pairs, min(shape.kv_len, reach + shape.q_len - 1)


@jitable
def work(shape: Attention) -> tuple[float, float]:
    pairs, keys = _pairs_and_keys(shape)
    flops = 4 * shape.batch * shape.heads * pairs * shape.head_dim
    # Values are as large as keys, and the output is as large as the queries.
    key_column = keys * shape.kv_heads * weight_bytes(shape.dtype)
    query_column = shape.q_len * shape.heads * result_bytes(shape.dtype)
    return flops, 2 * shape.batch * (key_column + query_column) * shape.head_dim


@jitable
def _bytes_per_key(shape: Attention) -> float:
    """A key and its value."""
    return 2 * shape.head_dim * weight_bytes(shape.dtype)


@jitable
def _cache_and_query_bytes(shape: Attention) -> tuple[float, float]:
    """The keys and values that are read, and the queries with their output."""
    _, keys = _pairs_and_keys(shape)
    cache = shape.batch * shape.kv_heads * keys * _bytes_per_key(shape)
    query_elements = 2 * shape.batch * shape.q_len * shape.heads * shape.head_dim
    return cache, query_elements * result_bytes(shape.dtype)


@jitable
def _divide(shape: Attention, chip: Chip) -> Division:
    _, keys = _pairs_and_keys(shape)
    return divide_attention(chip, shape.batch, shape.q_len, keys, shape.heads, shape.kv_heads)


@jitable
def _busiest_core(shape: Attention, chip: Chip, division: Division) -> _BusiestCore:
    pairs, keys = _pairs_and_keys(shape)
    # A block of queries walks as far as its last query sees.
    block_keys = min(pairs / shape.q_len + (min(shape.q_len, QUERY_BLOCK) - 1) / 2, keys)
    task_keys = block_keys / division.kv_splits
    if shape.q_len <= QUERY_BLOCK:  # The tasks are equal, so they run in whole waves.
        tasks = division.waves
        steps = cdiv(task_keys, division.key_step)
    else:  # They differ: it has an even share and half a task, or else the longest one alone.
        tasks = max(division.tasks / chip.cores + 0.5, keys / block_keys)
        steps = max(task_keys / division.key_step + _DIAGONAL_WASTE_STEPS, 1.0)
    first_step_keys = visible_pairs(shape.q_len, keys, division.key_step) / shape.q_len
    return _BusiestCore(tasks, task_keys, steps, first_step_keys=min(first_step_keys, task_keys))


@jitable
def _only_if(applies: bool, time_us: float) -> float:
    """Numba allows no conditional expression inside a call with as many keywords as `Terms`."""
    return time_us if applies else 0.0


@jitable
def _terms(shape: Attention, chip: Chip, division: Division) -> Terms:
    core = _busiest_core(shape, chip, division)
    cache_bytes, query_bytes = _cache_and_query_bytes(shape)
    padded_scores = core.tasks * round_up(division.rows, BLOCK) * core.task_keys
    operations_per_key = _SOFTMAX_OPERATIONS * core.tasks * division.rows
    core_bytes = core.tasks * core.task_keys * _bytes_per_key(shape)

    cache_us = cache_bytes / chip.memory_rate
    core_stream_us = core_bytes / (_CORE_BYTES_PER_CYCLE * chip.clock_mhz)
    key_steps_us = core.tasks * core.task_steps * _STEP_CYCLES / chip.clock_mhz
    fill_us = operations_per_key * core.first_step_keys * chip.cores / chip.vector_rate
    strided = shape.kv_heads > 1
    grouped = shape.heads > shape.kv_heads
    return Terms(
        cube_us=4 * padded_scores * shape.head_dim * chip.cores / matrix_rate(chip, shape.dtype),
        memory_us=(cache_bytes + query_bytes) / chip.memory_rate,
        softmax_us=operations_per_key * core.task_keys * chip.cores / chip.vector_rate,
        core_stream_us=core_stream_us,
        spill_us=_only_if(not strided, cache_us),
        strided_spill_us=_only_if(strided, cache_us),
        key_steps_us=key_steps_us,
        tasks_us=core.tasks * _STEP_CYCLES / chip.clock_mhz,
        query_output_us=query_bytes / chip.memory_rate,
        requests_us=_REQUEST_US * shape.batch,
        cache_rows_us=_REQUEST_US * shape.batch * shape.kv_heads,
        core_spill_us=_only_if(strided, core_stream_us),
        merge_us=_only_if(division.kv_splits > 1, _MERGE_CYCLES / chip.clock_mhz),
        pipeline_fill_us=fill_us,
        grouped_fill_us=_only_if(grouped, fill_us),
        grouped_steps_us=_only_if(grouped, key_steps_us),
    )


@jitable
def _features(shape: Attention, chip: Chip, division: Division) -> Features:
    pairs, _ = _pairs_and_keys(shape)
    cache_bytes, query_bytes = _cache_and_query_bytes(shape)
    grouped = 2.0 if shape.heads > shape.kv_heads else 1.0
    return Features(
        kv_over_l2=cache_bytes / chip.l2_bytes,
        batch=shape.batch,
        q_len=shape.q_len,
        kv_len=shape.kv_len,
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        group=shape.heads / shape.kv_heads,
        keys_seen=pairs / shape.q_len,
        query_over_l2=query_bytes / chip.l2_bytes,
        tasks=division.tasks,
        kv_splits=division.kv_splits,
        core_use=division.tasks * division.kv_splits / (division.waves * chip.cores),
        kv_row_alignment=alignment(shape.kv_heads * shape.head_dim, 8192),
        task_rows=division.rows,
        grouped=grouped,
        context_over_query=shape.kv_len / shape.q_len,
    )


@jitable
def describe(shape: Attention, chip: Chip) -> tuple[Terms, Features]:
    division = _divide(shape, chip)
    return _terms(shape, chip, division), _features(shape, chip, division)


def _tiling(shape: Attention, chip: Chip) -> dict[str, Any]:
    return {"tasks": _divide(shape, chip)._asdict()}


def _grid(rng: np.random.Generator, count: int) -> Columns:
    return axes.draw_requests(
        rng,
        count,
        heads=axes.QUERY_HEADS,
        kv_heads=axes.KV_HEADS,
        head_dim=axes.HEAD_SIZES,
        window=_WINDOWS,
    )


_WEIGHTS = assumed(
    {
        "cube_us": Weight(1.3, limit="compute"),
        "memory_us": Weight(1, limit="memory"),
        "softmax_us": Weight(0.5),
        "core_stream_us": Weight(0.5),
        "spill_us": Weight(1, past_cliff=True),
        "strided_spill_us": Weight(1, past_cliff=True, empirical=True),
        "key_steps_us": Weight(0),
        "tasks_us": Weight(0, serial=1),
        "query_output_us": Weight(0),
        "requests_us": Weight(0, empirical=True),
        "cache_rows_us": Weight(0, empirical=True),
        "core_spill_us": Weight(0, past_cliff=True, empirical=True),
        "merge_us": Weight(0, serial=1),
        "pipeline_fill_us": Weight(0, empirical=True),
        "grouped_fill_us": Weight(0, empirical=True),
        "grouped_steps_us": Weight(0, empirical=True),
    },
    "Until it is measured, attention overlaps its products, softmax and traffic, is somewhat less"
    " efficient than a GEMM, and pays for each task and for a merge.",
)
_PRIORS = assumed(
    {"ascend": {"": Prior(launch_us=20)}, ASCEND_950: {}},
    "Ascend's fused attention is taken to start more slowly than a product, except on the 950.",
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
    weights=_WEIGHTS,
    grid=_grid,
    sweep="kv_len",
    sweep_values=axes.LENGTHS,
    rules=_RULES,
    broken_rule=broken_rule,
    variants=PHASES,
    variant=paged_phase,
    alike=(PHASES,),
    priors=_PRIORS,
    tokens=("kv_len", "q_len"),
    ranged=("context_over_query",),
    chunked=True,
    streams_cold=True,
    streamed=("spill_us", "strided_spill_us"),
    tiling=_tiling,
)
