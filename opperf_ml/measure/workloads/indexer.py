"""The lightning indexer, which scores every key for each query so that the best can be chosen.

On Ascend it includes that top-k. Elsewhere it is the scores alone, as in the H100 table.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import Bench
from opperf_ml.measure.workloads.dtypes import FLOATS, HALVES, activation_type, element_bytes
from opperf_ml.measure.workloads.paging import CAUSAL, Pages, paged_length, running_sums
from opperf_ml.measure.workloads.workload import Case, Workload, dtype_objection

_QUERY_BLOCK = 128


def _query_and_head_weights(bench: Bench, shape: Shape) -> tuple[Tensor, Tensor]:
    """Queries [tokens, heads, head_dim], and each head's weight in the score, [tokens, heads]."""
    size = (shape["batch"] * shape["q_len"], shape["heads"])
    dtype = activation_type(shape)
    query = bench.normal("query", (*size, shape["head_dim"]), dtype, shape["head_dim"] ** -0.5)
    return query, bench.normal("head weights", size, dtype)


def _marked(indices: Tensor, kv_len: int) -> Tensor:
    """Mark the keys that are among the indices with 1, in [tokens, kv_len]."""
    indices = indices.cpu().long().flatten(1)
    # An index of -1 is padding. It lands in an extra first column, which is dropped.
    return torch.zeros(len(indices), kv_len + 1).scatter_(1, indices + 1, 1.0)[:, 1:]


def _npu(bench: Bench, shape: Shape) -> Case:
    pages = Pages(bench, shape["batch"], shape["kv_len"])
    query, head_weights = _query_and_head_weights(bench, shape)
    arguments = {
        "actual_seq_lengths_query": bench.integers(running_sums(shape["batch"], shape["q_len"])),
        "actual_seq_lengths_key": bench.integers(pages.lengths),
        "block_table": pages.table(),
        "layout_query": "TND",
        "layout_key": "PA_BSND",
        "sparse_count": shape["topk"],
        "sparse_mode": CAUSAL,
    }

    def call(keys: Tensor) -> Tensor:
        return bench.ops.npu_lightning_indexer(
            query=query, key=keys, weights=head_weights, **arguments
        )[0]

    return Case(
        call,
        operands=lambda: (pages.pool("key", (1, shape["head_dim"]), query.dtype),),
        result=lambda indices: _marked(indices, shape["kv_len"]),
    )


def _portable(bench: Bench, shape: Shape) -> Case:
    batch = shape["batch"]
    q_len = shape["q_len"]
    pages = Pages(bench, batch, shape["kv_len"])
    query, head_weights = _query_and_head_weights(bench, shape)
    query = query.unflatten(0, (batch, q_len))
    head_weights = head_weights.unflatten(0, (batch, q_len))
    is_ahead = torch.ones(_QUERY_BLOCK, _QUERY_BLOCK, dtype=torch.bool, device=bench.device).triu(1)

    def call(keys: Tensor) -> list[Tensor]:
        """Score each block of queries, as [batch, queries, keys that the last of them sees]."""
        blocks = []
        for first in range(0, q_len, _QUERY_BLOCK):
            count = min(_QUERY_BLOCK, q_len - first)
            rows = slice(first, first + count)
            visible = shape["kv_len"] - q_len + first + count
            by_head = torch.bmm(query[:, rows].flatten(1, 2), keys[:, :visible].mT)
            by_head = by_head.relu_().view(batch, count, -1, visible)
            scores = (head_weights[:, rows].unsqueeze(2) @ by_head).squeeze(2)
            if count > 1:
                scores[..., -count:].masked_fill_(is_ahead[:count, :count], -torch.inf)
            blocks.append(scores)
        return blocks

    return Case(
        call,
        operands=lambda: (pages.unpaged("key", (shape["head_dim"],), query.dtype),),
        result=partial(_best_keys, shape),
    )


def _best_keys(shape: Shape, score_blocks: list[Tensor]) -> Tensor:
    """Take the top k that the Ascend op includes, so that the results can be compared."""
    kv_len = shape["kv_len"]
    padded = [
        functional.pad(scores.float(), (0, kv_len - scores.shape[-1]), value=-torch.inf)
        for scores in score_blocks
    ]
    best = torch.cat(padded, dim=1).flatten(0, 1).topk(min(shape["topk"], kv_len))
    return _marked(best.indices.masked_fill(best.values.isinf(), -1), kv_len)


def _objection(bench: Bench, shape: Shape) -> str:
    if not bench.on_npu:
        return dtype_objection(shape, FLOATS)
    return dtype_objection(shape, HALVES) or _npu_objection(bench, shape)


def _npu_objection(bench: Bench, shape: Shape) -> str:
    if "dsa" not in bench.abilities:
        return "npu_lightning_indexer needs torch-npu 2.9 or later"
    if shape["head_dim"] != 128:
        return "npu_lightning_indexer takes head_dim 128"
    if shape["heads"] > 64:
        return "npu_lightning_indexer takes up to 64 heads"
    if shape["heads"] != 64 and "cann9" not in bench.abilities:
        return "before CANN 9, npu_lightning_indexer takes 64 heads only"
    if shape["topk"] > 2048:
        return "npu_lightning_indexer takes topk up to 2048"
    return ""


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    q_len = shape["q_len"]
    kv_len = shape["kv_len"]
    inputs = (paged_length(kv_len) + q_len * shape["heads"]) * shape["head_dim"]
    if bench.on_npu:
        outputs = 3 * q_len * shape["topk"]
    else:
        outputs = (2 * min(q_len, _QUERY_BLOCK) * shape["heads"] + q_len) * kv_len
    return shape["batch"] * (inputs + outputs) * element_bytes(shape)


WORKLOAD = Workload(
    npu=_npu,
    portable=_portable,
    objection=_objection,
    memory_bytes=_memory_bytes,
    examples=(
        {"batch": 2, "q_len": 1, "kv_len": 4096, "heads": 64, "dtype": "bf16"},
        {"batch": 2, "q_len": 4, "kv_len": 4096, "heads": 64, "dtype": "bf16"},
    ),
    tolerance=0.2,  # Rounding swaps keys at the edge of the top k. A wrong choice gives about 1.
)
