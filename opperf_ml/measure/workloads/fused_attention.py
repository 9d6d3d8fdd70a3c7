"""Causal grouped-query attention through torch's fused kernels, for CUDA and the CPU."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from opperf_ml.measure.workloads.bench import Bench

_FOLDED_QUERIES = 16
_QUERY_BLOCK = 1024

Attend = Callable[[Tensor, Tensor], Tensor]


def grouped_attention(
    bench: Bench, query: Tensor, kv_len: int, causal: bool = True, window: int = 0
) -> Attend:
    """(keys, values) -> output. Queries and output are [units, group, q_len, dim]; keys [units, 1, kv_len, dim].

    A unit is one KV head of one request. Masks are made here, outside the timed call.
    """
    units, group, q_len, dim = query.shape
    reach = min(window or kv_len, kv_len)

    @cache
    def band(queries: int, keys: int) -> Tensor:
        """Additive, for the last `queries` of `keys` positions. Rows are padded as the CUDA kernel needs."""
        seen = torch.ones(queries, keys, dtype=torch.bool, device=bench.device)
        seen = seen.tril(keys - queries).triu(keys - queries - reach + 1)
        seen = seen.repeat(group, 1) if q_len <= _FOLDED_QUERIES else seen
        return bench.full((len(seen), -(-keys // 16) * 16), 0, query.dtype)[:, :keys].masked_fill_(
            ~seen, -torch.inf
        )

    def spread(cached: Tensor) -> Tensor:
        return cached.expand(-1, group, -1, -1)

    # The flash kernel takes no mask but its own causal one.
    is_flash = (
        "flash" in bench.abilities
        and reach == kv_len
        and dim <= 256
        and query.dtype != torch.float32
    )
    if q_len == 1 or not causal or (q_len <= _FOLDED_QUERIES and not is_flash):
        # The group's heads become rows of one head, so each key is read once.
        folded = query.reshape(units, 1, group * q_len, dim)
        mask = band(q_len, kv_len) if causal and (q_len > 1 or reach < kv_len) else None
        return lambda keys, values: scaled_dot_product_attention(
            folded, keys, values, mask
        ).reshape(query.shape)
    if q_len == reach == kv_len:
        return lambda keys, values: scaled_dot_product_attention(
            query, spread(keys), spread(values), is_causal=True
        )
    if is_flash:
        from torch.nn.attention.bias import causal_lower_right

        bias = causal_lower_right(
            1, 2
        )  # At full size it would reserve 8 bytes of host memory for each score.
        bias.seq_len_q, bias.seq_len_kv = q_len, kv_len
        return lambda keys, values: scaled_dot_product_attention(
            query, spread(keys), spread(values), bias
        )

    # A mask hides scores but does not skip them, so each block of queries gets only the keys in its reach.
    blocks = []
    for first in range(0, q_len, _QUERY_BLOCK):
        count, before = min(_QUERY_BLOCK, q_len - first), kv_len - q_len + first
        seen = slice(max(before - reach + 1, 0), before + count)
        blocks.append(
            (query[:, :, first : first + count], seen, band(count, seen.stop - seen.start))
        )

    def in_blocks(keys: Tensor, values: Tensor) -> Tensor:
        parts = [
            scaled_dot_product_attention(
                rows, spread(keys[:, :, seen]), spread(values[:, :, seen]), mask
            )
            for rows, seen, mask in blocks
        ]
        return torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]

    return in_blocks


def mask_elements(group: int, q_len: int, kv_len: int, window: int = 0) -> int:
    if q_len <= _FOLDED_QUERIES:
        return group * q_len * kv_len * (q_len > 1)
    if 0 < window < kv_len:
        return min(q_len, window + 2 * _QUERY_BLOCK) * min(kv_len, window + _QUERY_BLOCK)
    return q_len * kv_len * (q_len < kv_len)
