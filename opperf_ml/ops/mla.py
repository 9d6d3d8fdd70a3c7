"""Multi-head latent attention in absorbed form, without its projections.

All heads share one latent key for each token. Its first `kv_lora_rank` elements are the value too.
"""

from typing import Any, NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import result_bytes, weight_bytes
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import assumed, documented
from opperf_ml.core.fields import DTYPE, Size
from opperf_ml.hardware.profile import ASCEND_950, Chip, matrix_rate
from opperf_ml.ops import axes, deepseek
from opperf_ml.ops.family import Columns, Family, Prior, Stage, Weight
from opperf_ml.ops.requests import (
    LENGTH_RULE,
    PHASES,
    REQUEST_FIELDS,
    broken_length_rule,
    paged_phase,
)
from opperf_ml.tiling.attention import Division, divide_latent, visible_pairs
from opperf_ml.tiling.rounding import cdiv, round_up

_KEY_TILE = documented(64, "CANN's split_core.h prices MLA's keys in pieces of this many.")
_STEP_CYCLES = assumed(1000.0, "A round cost of starting a task, or a step of its keys.")
_MERGE_US = assumed(1, "A round cost of waiting for every core, before flash decode's merge.")


class Mla(NamedTuple):
    batch: float
    q_len: float
    kv_len: float
    heads: float
    dtype: float
    kv_lora_rank: float
    rope_dim: float


class Terms(NamedTuple):
    cube_us: float  # The two products, in whole tiles of keys and whole waves.
    memory_us: float  # The cache and the queries read once, and the output written once.
    ideal_cube_us: float  # The products with no padding and no idle core.
    cache_reload_us: float  # The cache, read again for each block of query rows.
    key_steps_us: float  # The fixed cost of each step of keys.
    tasks_us: float  # The fixed cost of each task.
    query_output_us: float  # Reading the queries and writing the output.
    merge_us: float  # Flash decode's partial results, written and read back.
    spill_us: float  # The cache, from memory.


class Features(NamedTuple):
    cache_over_l2: float
    batch: float
    q_len: float
    kv_len: float
    heads: float
    width: float  # Of one latent key.
    query_rows: float  # The new tokens times the heads, in the whole batch.
    tasks: float
    kv_splits: float  # More than 1 under flash decode.
    core_use: float  # The share of the waves' places that hold a task.
    key_tile_fill: float  # 1 more than the share of the tiles of keys that is not padding.


@jitable
def _pair_width(shape: Mla) -> float:
    """The elements of a key and its value, which are also those of a query and its output."""
    return 2 * shape.kv_lora_rank + shape.rope_dim


@jitable
def _cache_bytes(shape: Mla) -> float:
    """The cache is read only once, because values are a slice of the keys."""
    width = shape.kv_lora_rank + shape.rope_dim
    return shape.batch * shape.kv_len * width * weight_bytes(shape.dtype)


@jitable
def _query_output_bytes(shape: Mla) -> float:
    return shape.batch * shape.q_len * shape.heads * _pair_width(shape) * result_bytes(shape.dtype)


@jitable
def _keys_seen(shape: Mla) -> float:
    """Count the keys that the average query sees."""
    return visible_pairs(shape.q_len, shape.kv_len, shape.kv_len) / shape.q_len


@jitable
def work(shape: Mla) -> tuple[float, float]:
    pairs = shape.batch * shape.heads * visible_pairs(shape.q_len, shape.kv_len, shape.kv_len)
    return 2 * pairs * _pair_width(shape), _cache_bytes(shape) + _query_output_bytes(shape)


@jitable
def _terms(shape: Mla, chip: Chip, division: Division) -> Terms:
    flops, moved = work(shape)
    rate = matrix_rate(chip, shape.dtype)
    cache_bytes = _cache_bytes(shape)
    query_bytes = _query_output_bytes(shape)
    task_keys = round_up(_keys_seen(shape) / division.kv_splits, _KEY_TILE)
    padded_pairs = division.waves * chip.cores * division.rows * task_keys
    steps = division.waves * cdiv(task_keys, division.key_step)
    merge_us = _MERGE_US + 2 * query_bytes * division.kv_splits / chip.memory_rate
    return Terms(
        cube_us=2 * padded_pairs * _pair_width(shape) / rate,
        memory_us=moved / chip.memory_rate,
        ideal_cube_us=flops / rate,
        cache_reload_us=cache_bytes * division.tasks / shape.batch / chip.memory_rate,
        key_steps_us=steps * _STEP_CYCLES / chip.clock_mhz,
        tasks_us=division.waves * _STEP_CYCLES / chip.clock_mhz,
        query_output_us=query_bytes / chip.memory_rate,
        merge_us=merge_us if division.kv_splits > 1 else 0.0,
        spill_us=cache_bytes / chip.memory_rate,
    )


@jitable
def describe(shape: Mla, chip: Chip) -> tuple[Terms, Features]:
    division = divide_latent(chip, shape.batch, shape.q_len, _keys_seen(shape), shape.heads)
    features = Features(
        cache_over_l2=_cache_bytes(shape) / chip.l2_bytes,
        batch=shape.batch,
        q_len=shape.q_len,
        kv_len=shape.kv_len,
        heads=shape.heads,
        width=shape.kv_lora_rank + shape.rope_dim,
        query_rows=shape.batch * shape.q_len * shape.heads,
        tasks=division.tasks,
        kv_splits=division.kv_splits,
        core_use=division.tasks * division.kv_splits / (division.waves * chip.cores),
        key_tile_fill=1 + shape.kv_len / round_up(shape.kv_len, _KEY_TILE),
    )
    return _terms(shape, chip, division), features


def _stages(shape: Mla) -> list[Stage]:
    flops, _ = work(shape)
    return [
        deepseek.prolog(shape, shape.kv_lora_rank, shape.rope_dim),
        Stage("latent attention", flops, bytes=_cache_bytes(shape)),
        deepseek.output_projection(shape, shape.kv_lora_rank),
    ]


def _tiling(shape: Mla, chip: Chip) -> dict[str, Any]:
    division = divide_latent(chip, shape.batch, shape.q_len, _keys_seen(shape), shape.heads)
    return {"tasks": division._asdict()}


def _grid(rng: np.random.Generator, count: int) -> Columns:
    return axes.draw_requests(rng, count, heads=axes.LATENT_HEADS)


_WEIGHTS = assumed(
    {
        "cube_us": Weight(1.2, limit="compute"),
        "memory_us": Weight(1, limit="memory"),
        "ideal_cube_us": Weight(0),
        "cache_reload_us": Weight(0),
        "key_steps_us": Weight(1),
        "tasks_us": Weight(0, serial=1),
        "query_output_us": Weight(0),
        "merge_us": Weight(0, serial=1),
        "spill_us": Weight(0, past_cliff=True),
    },
    "Until it is measured, MLA overlaps its products and traffic, is somewhat less efficient than a"
    " GEMM, and pays for each task and for a merge.",
)
_PRIORS = assumed(
    {"ascend": {"": Prior(launch_us=15)}, ASCEND_950: {}},
    "Ascend's fused MLA is taken to start more slowly than a product, except on the 950.",
)

FAMILY = Family(
    name="mla",
    fields=(
        *REQUEST_FIELDS,
        DTYPE,
        Size("kv_lora_rank", deepseek.KV_RANK),
        Size("rope_dim", deepseek.ROPE_DIM),
    ),
    record=Mla,
    work=work,
    describe=describe,
    all_terms=Terms._fields,
    all_features=Features._fields,
    weights=_WEIGHTS,
    grid=_grid,
    sweep="kv_len",
    sweep_values=axes.LENGTHS,
    rules=(LENGTH_RULE,),
    broken_rule=broken_length_rule,
    presets=deepseek.presets(),
    variants=PHASES,
    variant=paged_phase,
    alike=(PHASES,),
    priors=_PRIORS,
    tokens=("kv_len", "q_len"),
    chunked=True,
    streams_cold=True,
    streamed=("spill_us",),
    stages=_stages,
    tiling=_tiling,
)
