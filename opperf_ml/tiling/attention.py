"""How fused attention kernels divide a batch among the cores."""

from typing import NamedTuple

from opperf_ml.compiled.jit import jitable
from opperf_ml.hardware.profile import ASCEND, Chip
from opperf_ml.tiling.rounding import cdiv, round_down, round_up

QUERY_BLOCK = 128.0
ASCEND_KEY_STEP = 512.0
GPU_KEY_STEP = 128.0


class Division(NamedTuple):
    rows: float  # Query positions times heads in one task.
    tasks: float
    kv_splits: float  # More than 1 under flash decode.
    waves: float
    key_step: float


@jitable
def visible_pairs(q_len: float, kv_len: float, reach: float) -> float:
    """Query-key pairs under a causal mask, when a query sees at most `reach` keys."""
    cached = kv_len - q_len
    growing = min(max(reach - cached, 0.0), q_len)
    return growing * cached + growing * (growing + 1) / 2 + (q_len - growing) * reach


@jitable
def divide_attention(
    chip: Chip, batch: float, q_len: float, kv_len: float, heads: float, kv_heads: float
) -> Division:
    group = heads / kv_heads
    units = batch * kv_heads
    splits = 1.0
    if chip.vendor == ASCEND:  # FusedInferAttentionScore in its packed layout.
        key_step = ASCEND_KEY_STEP
        packed_heads = max(1.0, min(group, round_down(QUERY_BLOCK / q_len, 2)))
        tasks = units * cdiv(group, packed_heads) * cdiv(q_len, QUERY_BLOCK)
        rows = packed_heads * min(q_len, QUERY_BLOCK)
        few = units <= 0.4 * chip.cores and kv_len >= 1024
        long = units <= 0.8 * chip.cores and kv_len >= key_step * chip.cores
        if q_len <= 16 and group * q_len <= QUERY_BLOCK and (few or long):
            splits = min(chip.cores / units, cdiv(kv_len, key_step))
        if (
            q_len * group == 1
        ):  # One row gives the cube nothing to do: the vector cores share the keys evenly.
            splits = max(min(chip.cores / units, cdiv(kv_len, key_step)), 1.0)
            return Division(rows, tasks, splits, max(tasks * splits / chip.cores, 1.0), key_step)
    else:  # FlashAttention packs a group's heads into the query block, and splits the keys while cores idle.
        key_step = GPU_KEY_STEP
        tasks = units * cdiv(group * q_len, QUERY_BLOCK)
        rows = min(group * q_len, QUERY_BLOCK)
        if tasks < 0.8 * chip.cores:
            splits = max(
                min(round_down(chip.cores / tasks, 1), round_down(kv_len / (2 * key_step), 1)), 1.0
            )
    return Division(rows, tasks, splits, cdiv(tasks * splits - 1e-6, chip.cores), key_step)


@jitable
def divide_latent(chip: Chip, batch: float, q_len: float, kv_len: float, heads: float) -> Division:
    """MLA deals out blocks of rows by keys in runs of equal price, so any row block may straddle cores."""
    block_rows, key_step = (
        (256.0, ASCEND_KEY_STEP) if chip.vendor == ASCEND else (64.0, GPU_KEY_STEP)
    )
    tasks = batch * cdiv(q_len * heads, block_rows)
    splits = max(min(round_down(chip.cores / tasks, 1), cdiv(kv_len, key_step)), 1.0)
    return Division(
        min(round_up(q_len * heads, 16), block_rows),
        tasks,
        splits,
        cdiv(tasks * splits, chip.cores),
        key_step,
    )
