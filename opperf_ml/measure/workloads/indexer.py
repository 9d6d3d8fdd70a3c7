"""The lightning indexer. On Ascend it includes top-k; elsewhere it is the scores alone, as in the H100 table."""

import torch
from torch import Tensor
from torch.nn import functional

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import (
    FLOATS,
    HALVES,
    Bench,
    Case,
    Workload,
    activation_type,
    dtype_objection,
    element_bytes,
    first_broken,
)
from opperf_ml.measure.workloads.paging import Pages, paged_length, running_sums

_QUERY_BLOCK = 128


def _queries(bench: Bench, shape: Shape) -> tuple[Tensor, Tensor]:
    size, dtype = (shape["batch"] * shape["q_len"], shape["heads"]), activation_type(shape)
    query = bench.normal("query", (*size, shape["head_dim"]), dtype, shape["head_dim"] ** -0.5)
    return query, bench.normal("head weights", size, dtype)


def _chosen(indices: Tensor, kv_len: int) -> Tensor:
    """[tokens, kv_len]: one where a key is among the indices. An index of -1 is padding."""
    indices = indices.cpu().long().flatten(1)
    return torch.zeros(len(indices), kv_len + 1).scatter_(1, indices + 1, 1.0)[:, 1:]


def _npu(bench: Bench, shape: Shape) -> Case:
    pages = Pages(bench, shape["batch"], shape["kv_len"])
    query, weights = _queries(bench, shape)
    options = {
        "actual_seq_lengths_query": bench.integers(running_sums(shape["batch"], shape["q_len"])),
        "actual_seq_lengths_key": bench.integers(pages.lengths),
        "block_table": pages.table(),
        "layout_query": "TND",
        "layout_key": "PA_BSND",
        "sparse_count": shape["topk"],
        "sparse_mode": 3,
    }
    return Case(
        lambda keys: bench.ops.npu_lightning_indexer(
            query=query, key=keys, weights=weights, **options
        )[0],
        lambda: (pages.pool("key", (1, shape["head_dim"]), query.dtype),),
        lambda indices: _chosen(indices, shape["kv_len"]),
    )


def _portable(bench: Bench, shape: Shape) -> Case:
    batch, q_len, kv_len = shape["batch"], shape["q_len"], shape["kv_len"]
    pages = Pages(bench, batch, kv_len)
    query, weights = (part.unflatten(0, (batch, q_len)) for part in _queries(bench, shape))
    ahead = torch.ones(_QUERY_BLOCK, _QUERY_BLOCK, dtype=torch.bool, device=bench.device).triu(1)

    def call(keys: Tensor) -> list[Tensor]:
        """By block of queries: [batch, queries, keys that the block's last query sees]."""
        blocks = []
        for first in range(0, q_len, _QUERY_BLOCK):
            count = min(_QUERY_BLOCK, q_len - first)
            rows, seen = slice(first, first + count), kv_len - q_len + first + count
            by_head = (
                torch.bmm(query[:, rows].flatten(1, 2), keys[:, :seen].mT)
                .relu_()
                .view(batch, count, -1, seen)
            )
            scores = (weights[:, rows].unsqueeze(2) @ by_head).squeeze(2)
            if count > 1:
                scores[..., -count:].masked_fill_(ahead[:count, :count], -torch.inf)
            blocks.append(scores)
        return blocks

    def result(blocks: list[Tensor]) -> Tensor:
        padded = [
            functional.pad(block.float(), (0, kv_len - block.shape[-1]), value=-torch.inf)
            for block in blocks
        ]
        best = torch.cat(padded, dim=1).flatten(0, 1).topk(min(shape["topk"], kv_len))
        return _chosen(best.indices.masked_fill(best.values.isinf(), -1), kv_len)

    return Case(call, lambda: (pages.unpaged("key", (shape["head_dim"],), query.dtype),), result)


def _objection(bench: Bench, shape: Shape) -> str:
    if not bench.on_npu:
        return dtype_objection(shape, tuple(FLOATS))
    return dtype_objection(shape, HALVES) or first_broken(
        {
            "npu_lightning_indexer needs torch-npu 2.9 or later": "dsa" in bench.abilities,
            "npu_lightning_indexer takes head_dim 128": shape["head_dim"] == 128,
            "npu_lightning_indexer takes up to 64 heads": shape["heads"] <= 64,
            "before CANN 9, npu_lightning_indexer takes 64 heads only": shape["heads"] == 64
            or "cann9" in bench.abilities,
            "npu_lightning_indexer takes topk up to 2048": shape["topk"] <= 2048,
        }
    )


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    q_len, kv_len = shape["q_len"], shape["kv_len"]
    inputs = (paged_length(kv_len) + q_len * shape["heads"]) * shape["head_dim"]
    scores = (2 * min(q_len, _QUERY_BLOCK) * shape["heads"] + q_len) * kv_len
    return (
        shape["batch"]
        * (inputs + (3 * q_len * shape["topk"] if bench.on_npu else scores))
        * element_bytes(shape)
    )


WORKLOAD = Workload(
    _npu,
    _portable,
    _objection,
    _memory_bytes,
    examples=tuple(
        {"batch": 2, "q_len": q_len, "kv_len": 4096, "heads": 64, "dtype": "bf16"}
        for q_len in (1, 4)
    ),
    tolerance=0.2,  # Rounding swaps keys at the edge of the top k. A wrong choice would give about 1.
)
