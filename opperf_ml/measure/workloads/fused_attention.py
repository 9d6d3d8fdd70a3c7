"""Causal grouped-query attention through torch's fused kernels, for CUDA and the CPU.

A unit is one KV head of one request, and its group is the query heads that share it. Queries and
output are [units, group, q_len, dim]. Keys and values are [units, 1, kv_len, dim].
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from opperf_ml.core.rounding import next_multiple
from opperf_ml.measure.workloads.bench import Bench

_MOST_FOLDED_QUERIES = 16
_QUERY_BLOCK = 1024
_MASK_ALIGNMENT = 16  # The CUDA kernel needs a mask's rows padded to a multiple of this.
_WIDEST_FLASH_HEAD = 256

Attend = Callable[[Tensor, Tensor], Tensor]


class _QueryBlock(NamedTuple):
    queries: Tensor
    visible: slice  # The keys that any of the queries sees.
    mask: Tensor


def grouped_attention(
    bench: Bench, query: Tensor, kv_len: int, causal: bool = True, window: int = 0
) -> Attend:
    """Choose how to attend from `query`, and return a function of the keys and the values.

    Masks are made here, outside the timed call.
    """
    _, _, q_len, dim = query.shape
    reach = min(window or kv_len, kv_len)  # The most keys that one query sees.
    # The flash kernel takes no mask but its own causal one.
    suits_flash = (
        "flash" in bench.abilities
        and reach == kv_len
        and dim <= _WIDEST_FLASH_HEAD
        and query.dtype != torch.float32
    )
    if q_len == 1 or not causal or (q_len <= _MOST_FOLDED_QUERIES and not suits_flash):
        return _folded(bench, query, kv_len, reach, causal)
    if q_len == reach == kv_len:
        return _whole_prompt(query)
    if suits_flash:
        return _flash_after_prefix(query, kv_len)
    return _in_blocks(bench, query, kv_len, reach)


def mask_elements(group: int, q_len: int, kv_len: int, window: int = 0) -> int:
    """How many elements the masks of `grouped_attention` hold."""
    if q_len == 1:
        return 0
    if q_len <= _MOST_FOLDED_QUERIES:
        return group * q_len * kv_len
    if 0 < window < kv_len:
        return min(q_len, window + 2 * _QUERY_BLOCK) * min(kv_len, window + _QUERY_BLOCK)
    return q_len * kv_len if q_len < kv_len else 0


def _folded(bench: Bench, query: Tensor, kv_len: int, reach: int, causal: bool) -> Attend:
    """The group's heads become rows of one head, so that each key is read once."""
    units, group, q_len, dim = query.shape
    folded = query.reshape(units, 1, group * q_len, dim)
    hides_keys = causal and (q_len > 1 or reach < kv_len)
    mask = _band_mask(bench, query, q_len, kv_len, reach) if hides_keys else None

    def attend(keys: Tensor, values: Tensor) -> Tensor:
        return scaled_dot_product_attention(folded, keys, values, mask).reshape(query.shape)

    return attend


def _whole_prompt(query: Tensor) -> Attend:
    """With as many queries as keys, the kernel's own causal mask is the right one."""
    _, group, _, _ = query.shape

    def attend(keys: Tensor, values: Tensor) -> Tensor:
        return scaled_dot_product_attention(
            query, _for_each_head(keys, group), _for_each_head(values, group), is_causal=True
        )

    return attend


def _flash_after_prefix(query: Tensor, kv_len: int) -> Attend:
    """The flash kernel aligns its causal mask with the last key."""
    from torch.nn.attention.bias import causal_lower_right

    _, group, q_len, _ = query.shape
    # Made at full size, the bias would reserve 8 bytes of host memory for each score.
    bias = causal_lower_right(1, 2)
    bias.seq_len_q = q_len
    bias.seq_len_kv = kv_len

    def attend(keys: Tensor, values: Tensor) -> Tensor:
        return scaled_dot_product_attention(
            query, _for_each_head(keys, group), _for_each_head(values, group), bias
        )

    return attend


def _in_blocks(bench: Bench, query: Tensor, kv_len: int, reach: int) -> Attend:
    """Each block of queries gets only the keys in its reach, since a mask does not skip scores."""
    _, group, _, _ = query.shape
    blocks = _query_blocks(bench, query, kv_len, reach)

    def attend(keys: Tensor, values: Tensor) -> Tensor:
        outputs = [
            scaled_dot_product_attention(
                block.queries,
                _for_each_head(keys[:, :, block.visible], group),
                _for_each_head(values[:, :, block.visible], group),
                block.mask,
            )
            for block in blocks
        ]
        return torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]

    return attend


def _query_blocks(bench: Bench, query: Tensor, kv_len: int, reach: int) -> list[_QueryBlock]:
    _, _, q_len, _ = query.shape

    @cache
    def shared_mask(query_count: int, key_count: int) -> Tensor:
        return _band_mask(bench, query, query_count, key_count, reach)

    blocks = []
    for first in range(0, q_len, _QUERY_BLOCK):
        count = min(_QUERY_BLOCK, q_len - first)
        position = kv_len - q_len + first
        visible = slice(max(position - reach + 1, 0), position + count)
        queries = query[:, :, first : first + count]
        mask = shared_mask(count, visible.stop - visible.start)
        blocks.append(_QueryBlock(queries, visible, mask))
    return blocks


def _band_mask(bench: Bench, query: Tensor, query_count: int, key_count: int, reach: int) -> Tensor:
    """An additive mask for queries that are the last `query_count` of `key_count` positions."""
    _, group, q_len, _ = query.shape
    earlier_keys = key_count - query_count
    visible = torch.ones(query_count, key_count, dtype=torch.bool, device=bench.device)
    visible = visible.tril(earlier_keys).triu(earlier_keys - reach + 1)
    if q_len <= _MOST_FOLDED_QUERIES:
        visible = visible.repeat(group, 1)
    padded = bench.full((len(visible), next_multiple(key_count, _MASK_ALIGNMENT)), 0, query.dtype)
    return padded[:, :key_count].masked_fill_(~visible, -torch.inf)


def _for_each_head(cached: Tensor, group: int) -> Tensor:
    return cached.expand(-1, group, -1, -1)
