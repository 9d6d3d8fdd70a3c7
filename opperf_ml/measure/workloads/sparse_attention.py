"""Attention over chosen keys: DSA here, and NSA in `nsa`."""

import torch
from torch import Tensor

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads import nsa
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
from opperf_ml.measure.workloads.gathering import attend_to_chosen, gathered_elements, query_blocks
from opperf_ml.measure.workloads.mla import joined_cache, latent_pools, latent_queries
from opperf_ml.measure.workloads.paging import LATENT_HEADS, Pages, paged_length, running_sums

_RANK, _ROPE = 512, 64


def chosen_keys(bench: Bench, shape: Shape, slots: int) -> Tensor:
    """int32 [q_len, slots]: distinct keys spread over what each query sees, then -1 where it sees too few."""
    seen = torch.arange(shape["kv_len"] - shape["q_len"] + 1, shape["kv_len"] + 1).unsqueeze(1)
    phase = seen * torch.rand(
        seen.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64
    )
    seen, phase, slot = (
        bench.integers(part, torch.int64) for part in (seen, phase.long(), torch.arange(slots))
    )
    return torch.where(
        seen > slots, (slot * seen + phase) // slots, torch.where(slot < seen, slot, -1)
    ).int()


def _npu(bench: Bench, shape: Shape) -> Case:
    if shape["kind"] == "nsa":
        return nsa.on_npu(bench, shape)
    pages = Pages(bench, shape["batch"], shape["kv_len"])
    query, query_rope = latent_queries(bench, shape, _RANK, _ROPE)
    options = {
        "sparse_indices": chosen_keys(bench, shape, shape["topk"])
        .repeat(shape["batch"], 1)
        .unsqueeze(1),
        "scale_value": (_RANK + _ROPE) ** -0.5,
        "sparse_block_size": 1,
        "block_table": pages.table(),
        "actual_seq_lengths_query": bench.integers(running_sums(shape["batch"], shape["q_len"])),
        "actual_seq_lengths_kv": bench.integers(pages.lengths),
        "layout_query": "TND",
        "layout_kv": "PA_BSND",
        "sparse_mode": 3,
        "attention_mode": 2,  # The only documented value, though not the default.
    }

    def call(cache: Tensor, key_rope: Tensor) -> Tensor:
        attend = bench.ops.npu_sparse_flash_attention
        return attend(
            query=query, key=cache, value=cache, query_rope=query_rope, key_rope=key_rope, **options
        )[0]

    return Case(call, lambda: latent_pools(pages, _RANK, _ROPE, query.dtype))


def _portable(bench: Bench, shape: Shape) -> Case:
    if shape["kind"] == "nsa":
        return nsa.portable(bench, shape)
    pages, dtype = Pages(bench, shape["batch"], shape["kv_len"]), activation_type(shape)
    query = torch.cat(latent_queries(bench, shape, _RANK, _ROPE), dim=-1).unflatten(
        0, (shape["batch"], -1)
    )
    chosen = (
        chosen_keys(bench, shape, min(shape["topk"], shape["kv_len"]))
        .long()
        .expand(shape["batch"], -1, -1)
    )
    blocks = query_blocks(shape, chosen.shape[-1])

    def call(cache: Tensor) -> Tensor:
        parts = [attend_to_chosen(query[:, rows], cache, chosen[:, rows], _RANK) for rows in blocks]
        return torch.cat(parts, dim=1).flatten(0, 1)

    return Case(call, lambda: (joined_cache(pages, _RANK, _ROPE, dtype),))


def _npu_reference(bench: Bench, shape: Shape) -> Case:
    return (
        nsa.portable(bench, shape, nsa.NPU_WIDTHS)
        if shape["kind"] == "nsa"
        else _portable(bench, shape)
    )


def _objection(bench: Bench, shape: Shape) -> str:
    if not bench.on_npu:
        return dtype_objection(shape, tuple(FLOATS))
    dsa_limits = {
        "npu_sparse_flash_attention needs torch-npu 2.9 or later": "dsa" in bench.abilities,
        "npu_sparse_flash_attention takes a power of two of heads, up to 128": shape["heads"]
        in LATENT_HEADS,
        "npu_sparse_flash_attention takes topk up to 2048": shape["topk"] <= 2048,
    }
    limits = nsa.npu_limits(bench, shape) if shape["kind"] == "nsa" else dsa_limits
    return dtype_objection(shape, HALVES) or first_broken(limits)


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    rows = shape["batch"] * (
        2 * paged_length(shape["kv_len"]) + 3 * shape["q_len"] * shape["heads"]
    )
    if bench.on_npu:
        return rows * (_RANK + _ROPE) * 2 + shape["q_len"] * shape["topk"] * (
            32 + 4 * shape["batch"]
        )
    slots = (
        nsa.keys_per_query(shape) if shape["kind"] == "nsa" else min(shape["topk"], shape["kv_len"])
    )
    working = gathered_elements(shape, slots)
    return (rows * (_RANK + _ROPE) + working) * element_bytes(shape) + 32 * shape["q_len"] * slots


_SMALL = {"batch": 2, "kv_len": 2112, "heads": 16, "dtype": "bf16"}

WORKLOAD = Workload(
    _npu,
    _portable,
    _objection,
    _memory_bytes,
    # The NSA example selects all 33 blocks, so its result does not hang on how a kernel ranks them.
    examples=(
        {**_SMALL, "q_len": 1},
        {**_SMALL, "q_len": 4},
        {**_SMALL, "q_len": 1, "kind": "nsa", "topk": 33},
    ),
    npu_reference=_npu_reference,
)
