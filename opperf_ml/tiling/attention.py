"""How fused attention kernels divide a batch among the cores.

A task takes a block of query rows, and walks their keys a step at a time. Where that leaves cores
idle, flash decode also cuts the keys among the cores, and merges their partial results afterwards.
A group is the query heads that share one KV head, and a unit is one KV head of one request.
"""

from typing import NamedTuple

from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import assumed, documented
from opperf_ml.hardware.profile import ASCEND, Chip
from opperf_ml.tiling.matmul import BLOCK
from opperf_ml.tiling.rounding import cdiv, round_down, round_up, whole_times

QUERY_BLOCK = documented(
    128.0,
    "A task holds this many query rows in CANN's flash_attention_infer_tiling.h. GPUs are taken to"
    " do the same.",
)
_ASCEND_KEY_STEP = documented(
    512.0, "CANN's flash_attention_infer_tiling.h and split_core.h walk keys in steps of this many."
)
_ASCEND_LATENT_ROWS = documented(256.0, "CANN's split_core.h deals out MLA in blocks of such rows.")
_FLASH_DECODE_MOST_QUERIES = documented(
    16, "CANN's fused_infer_attention_score_tiling.cpp cuts the keys only up to this q_len."
)
_FEW_UNITS_PER_CORE = documented(
    0.4, "With so few units, CANN's fused_infer_attention_score_tiling.cpp cuts even short keys."
)
_FLASH_DECODE_LEAST_KEYS = documented(
    1024, "With few units, CANN's fused_infer_attention_score_tiling.cpp cuts this many keys."
)
_MOST_UNITS_PER_CORE = documented(
    0.8, "With more units, CANN's fused_infer_attention_score_tiling.cpp never cuts the keys."
)
_GPU_KEY_STEP = assumed(128.0, "FlashAttention's blocks of keys are commonly this long.")
_GPU_LATENT_ROWS = assumed(64.0, "A GPU's MLA kernel holds fewer rows, because its keys are wide.")
_GPU_BUSY_SHARE = assumed(0.8, "FlashAttention cuts the keys while tasks fill less of the cores.")
_GPU_LEAST_SPLIT_STEPS = assumed(2, "A part with fewer steps of keys would not repay its merge.")

_ROUNDING_SLACK = 1e-6  # Splits may be fractions, whose rounding error must not start a wave.


class Division(NamedTuple):
    """How a batch is cut up. `explain` shows these names."""

    rows: float  # The query positions times the heads in one task.
    tasks: float  # Before the keys are cut.
    kv_splits: float  # The parts that a task's keys are cut into: more than 1 under flash decode.
    waves: float
    key_step: float


@jitable
def visible_pairs(q_len: float, kv_len: float, reach: float) -> float:
    """Count the query-key pairs under a causal mask, when a query sees at most `reach` keys."""
    cached = kv_len - q_len
    growing = min(max(reach - cached, 0.0), q_len)  # The first queries each see one key more.
    return growing * cached + growing * (growing + 1) / 2 + (q_len - growing) * reach


@jitable
def _divide_on_ascend(
    chip: Chip, units: float, group: float, q_len: float, kv_len: float
) -> Division:
    """Follow FusedInferAttentionScore in its packed layout."""
    packed_heads = max(1.0, min(group, round_down(QUERY_BLOCK / q_len, 2)))
    tasks = units * cdiv(group, packed_heads) * cdiv(q_len, QUERY_BLOCK)
    rows = packed_heads * min(q_len, QUERY_BLOCK)
    most_splits = min(chip.cores / units, cdiv(kv_len, _ASCEND_KEY_STEP))
    if q_len * group == 1:
        # One row gives the cube nothing to do: the vector cores share the keys evenly.
        splits = max(most_splits, 1.0)
        waves = max(tasks * splits / chip.cores, 1.0)
        return Division(rows, tasks, splits, waves, _ASCEND_KEY_STEP)
    few_queries = q_len <= _FLASH_DECODE_MOST_QUERIES and group * q_len <= QUERY_BLOCK
    few_units = units <= _FEW_UNITS_PER_CORE * chip.cores and kv_len >= _FLASH_DECODE_LEAST_KEYS
    long_keys = (
        units <= _MOST_UNITS_PER_CORE * chip.cores and kv_len >= _ASCEND_KEY_STEP * chip.cores
    )
    splits = most_splits if few_queries and (few_units or long_keys) else 1.0
    waves = cdiv(tasks * splits - _ROUNDING_SLACK, chip.cores)
    return Division(rows, tasks, splits, waves, _ASCEND_KEY_STEP)


@jitable
def _divide_on_gpu(chip: Chip, units: float, group: float, q_len: float, kv_len: float) -> Division:
    """Follow FlashAttention, which packs a group's heads into the query block."""
    tasks = units * cdiv(group * q_len, QUERY_BLOCK)
    rows = min(group * q_len, QUERY_BLOCK)
    splits = 1.0
    if tasks < _GPU_BUSY_SHARE * chip.cores:
        most_splits = whole_times(kv_len, _GPU_LEAST_SPLIT_STEPS * _GPU_KEY_STEP)
        splits = min(whole_times(chip.cores, tasks), most_splits)
    waves = cdiv(tasks * splits - _ROUNDING_SLACK, chip.cores)
    return Division(rows, tasks, splits, waves, _GPU_KEY_STEP)


@jitable
def divide_attention(
    chip: Chip, batch: float, q_len: float, kv_len: float, heads: float, kv_heads: float
) -> Division:
    """Divide multi-head or grouped-query attention."""
    group = heads / kv_heads
    units = batch * kv_heads
    if chip.vendor == ASCEND:
        return _divide_on_ascend(chip, units, group, q_len, kv_len)
    return _divide_on_gpu(chip, units, group, q_len, kv_len)


@jitable
def divide_latent(chip: Chip, batch: float, q_len: float, kv_len: float, heads: float) -> Division:
    """Divide MLA, which deals out blocks in runs of equal price: any rows may straddle cores."""
    block_rows = _ASCEND_LATENT_ROWS if chip.vendor == ASCEND else _GPU_LATENT_ROWS
    key_step = _ASCEND_KEY_STEP if chip.vendor == ASCEND else _GPU_KEY_STEP
    tasks = batch * cdiv(q_len * heads, block_rows)
    splits = max(min(round_down(chip.cores / tasks, 1), cdiv(kv_len, key_step)), 1.0)
    return Division(
        rows=min(round_up(q_len * heads, BLOCK), block_rows),
        tasks=tasks,
        kv_splits=splits,
        waves=cdiv(tasks * splits, chip.cores),
        key_step=key_step,
    )
