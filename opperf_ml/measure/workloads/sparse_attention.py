"""Attention over chosen keys: DeepSeek's sparse attention (DSA) here, and NSA in `nsa`.

DSA is latent attention in which each query sees only the `topk` keys that an indexer chose.
"""

import torch
from torch import Tensor

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads import nsa
from opperf_ml.measure.workloads.bench import Bench
from opperf_ml.measure.workloads.dtypes import FLOATS, HALVES, element_bytes
from opperf_ml.measure.workloads.gathering import attend_to_chosen, gathered_elements, query_blocks
from opperf_ml.measure.workloads.mla import (
    joined_cache,
    joined_queries,
    latent_pools,
    latent_queries,
)
from opperf_ml.measure.workloads.paging import CAUSAL, Pages, paged_length, running_sums
from opperf_ml.measure.workloads.workload import Case, Workload, dtype_objection

_RANK = 512
_ROPE = 64
_NPU_HEADS = (1, 2, 4, 8, 16, 32, 64, 128)
_CHOOSING_BYTES = 32  # What `chosen_keys` holds for each slot while it works.


def chosen_keys(bench: Bench, shape: Shape, slots: int) -> Tensor:
    """Choose distinct keys for each query, spread evenly over those that it sees.

    The result is int32 [q_len, slots]. A query that sees too few keys has -1 in its last slots.
    """
    first_position = shape["kv_len"] - shape["q_len"]
    visible = torch.arange(first_position + 1, shape["kv_len"] + 1).unsqueeze(1)
    generator = torch.Generator().manual_seed(0)
    offset = visible * torch.rand(visible.shape, generator=generator, dtype=torch.float64)
    on_host = (visible, offset.long(), torch.arange(slots))
    visible, offset, slot = (bench.integers(numbers, torch.int64) for numbers in on_host)
    must_choose = visible > slots
    spread_evenly = (slot * visible + offset) // slots
    all_visible = torch.where(slot < visible, slot, -1)
    return torch.where(must_choose, spread_evenly, all_visible).int()


def _is_nsa(shape: Shape) -> bool:
    return shape["kind"] == "nsa"


def _npu(bench: Bench, shape: Shape) -> Case:
    if _is_nsa(shape):
        return nsa.npu(bench, shape)
    pages = Pages(bench, shape["batch"], shape["kv_len"])
    query, query_rope = latent_queries(bench, shape, _RANK, _ROPE)
    chosen = chosen_keys(bench, shape, shape["topk"])
    arguments = {
        "sparse_indices": chosen.repeat(shape["batch"], 1).unsqueeze(1),
        "scale_value": (_RANK + _ROPE) ** -0.5,
        "sparse_block_size": 1,
        "block_table": pages.table(),
        "actual_seq_lengths_query": bench.integers(running_sums(shape["batch"], shape["q_len"])),
        "actual_seq_lengths_kv": bench.integers(pages.lengths),
        "layout_query": "TND",
        "layout_kv": "PA_BSND",
        "sparse_mode": CAUSAL,
        "attention_mode": 2,  # The only documented value, though not the default.
    }

    def call(cache: Tensor, key_rope: Tensor) -> Tensor:
        return bench.ops.npu_sparse_flash_attention(
            query=query,
            key=cache,
            value=cache,
            query_rope=query_rope,
            key_rope=key_rope,
            **arguments,
        )[0]

    return Case(call, operands=lambda: latent_pools(pages, _RANK, _ROPE, query.dtype))


def _portable(bench: Bench, shape: Shape) -> Case:
    if _is_nsa(shape):
        return nsa.portable(bench, shape)
    pages = Pages(bench, shape["batch"], shape["kv_len"])
    query = joined_queries(bench, shape, _RANK, _ROPE)
    slots = _portable_slots(shape)
    chosen = chosen_keys(bench, shape, slots).long().expand(shape["batch"], -1, -1)
    blocks = query_blocks(shape, slots)

    def call(cache: Tensor) -> Tensor:
        outputs = [
            attend_to_chosen(query[:, rows], cache, chosen[:, rows], _RANK) for rows in blocks
        ]
        return torch.cat(outputs, dim=1).flatten(0, 1)

    return Case(call, operands=lambda: (joined_cache(pages, _RANK, _ROPE, query.dtype),))


def _portable_slots(shape: Shape) -> int:
    """The most keys that plain torch gathers for one query."""
    return nsa.keys_per_query(shape) if _is_nsa(shape) else min(shape["topk"], shape["kv_len"])


def _npu_reference(bench: Bench, shape: Shape) -> Case:
    if _is_nsa(shape):
        return nsa.portable(bench, shape, nsa.NPU_WIDTHS)
    return _portable(bench, shape)


def _objection(bench: Bench, shape: Shape) -> str:
    if not bench.on_npu:
        return dtype_objection(shape, FLOATS)
    kernel_objection = nsa.npu_objection if _is_nsa(shape) else _dsa_npu_objection
    return dtype_objection(shape, HALVES) or kernel_objection(bench, shape)


def _dsa_npu_objection(bench: Bench, shape: Shape) -> str:
    if "dsa" not in bench.abilities:
        return "npu_sparse_flash_attention needs torch-npu 2.9 or later"
    if shape["heads"] not in _NPU_HEADS:
        return "npu_sparse_flash_attention takes a power of two of heads, up to 128"
    if shape["topk"] > 2048:
        return "npu_sparse_flash_attention takes topk up to 2048"
    return ""


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    q_len = shape["q_len"]
    rows = shape["batch"] * (2 * paged_length(shape["kv_len"]) + 3 * q_len * shape["heads"])
    elements = rows * (_RANK + _ROPE)
    if bench.on_npu:
        slot_bytes = _CHOOSING_BYTES + torch.int32.itemsize * shape["batch"]
        return elements * torch.bfloat16.itemsize + q_len * shape["topk"] * slot_bytes
    slots = _portable_slots(shape)
    elements += gathered_elements(shape, slots)
    return elements * element_bytes(shape) + _CHOOSING_BYTES * q_len * slots


_SMALL = {"batch": 2, "kv_len": 2112, "heads": 16, "dtype": "bf16"}

WORKLOAD = Workload(
    npu=_npu,
    portable=_portable,
    objection=_objection,
    memory_bytes=_memory_bytes,
    examples=(
        {**_SMALL, "q_len": 1},
        {**_SMALL, "q_len": 4},
        # This selects all 33 blocks, so its result does not hang on how a kernel ranks them.
        {**_SMALL, "q_len": 1, "kind": "nsa", "topk": 33},
    ),
    npu_reference=_npu_reference,
)
