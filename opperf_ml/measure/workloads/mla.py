"""Latent attention in absorbed form, without its projections."""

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
from opperf_ml.measure.workloads.fused_attention import grouped_attention, mask_elements
from opperf_ml.measure.workloads.paging import (
    MOST_SEQUENCES,
    PAGE,
    Pages,
    causal_mask,
    paged_length,
    running_sums,
)


def latent_queries(bench: Bench, shape: Shape, rank: int, rope: int) -> tuple[Tensor, Tensor]:
    """The latent and the rotary part, each [tokens, heads, width]."""
    size, dtype = (shape["batch"] * shape["q_len"], shape["heads"]), activation_type(shape)
    return bench.normal("query", (*size, rank), dtype), bench.normal(
        "query rope", (*size, rope), dtype
    )


def latent_pools(pages: Pages, rank: int, rope: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return pages.pool("latent", (1, rank), dtype), pages.pool("key rope", (1, rope), dtype)


def joined_cache(pages: Pages, rank: int, rope: int, dtype: torch.dtype) -> Tensor:
    """The values of `latent_pools`, as [batch, length, rank + rope]."""
    return torch.cat(
        [pages.unpaged("latent", (rank,), dtype), pages.unpaged("key rope", (rope,), dtype)], dim=-1
    )


def _npu(bench: Bench, shape: Shape) -> Case:
    batch, q_len, rank, rope = (
        shape["batch"],
        shape["q_len"],
        shape["kv_lora_rank"],
        shape["rope_dim"],
    )
    pages, decode = Pages(bench, batch, shape["kv_len"]), q_len == 1
    heads = 1 << (shape["heads"] - 1).bit_length()  # vLLM-Ascend pads to what the kernel takes.
    parts = (
        functional.pad(part, (0, 0, 0, heads - shape["heads"]))
        for part in latent_queries(bench, shape, rank, rope)
    )
    query, query_rope = (part.unsqueeze(2) if decode else part for part in parts)
    options = {
        "num_query_heads": heads,
        "num_key_value_heads": 1,
        "input_layout": "BNSD_NBSD" if decode else "TND_NTD",
        "atten_mask": None if decode else causal_mask(bench),
        "sparse_mode": 0 if decode else 3,
        "softmax_scale": (rank + rope) ** -0.5,
        "block_table": pages.table(),
        "block_size": PAGE,
        "actual_seq_qlen": None if decode else running_sums(batch, q_len),
        "actual_seq_kvlen": pages.lengths,
    }

    def call(cache: Tensor, key_rope: Tensor) -> Tensor:
        attend = bench.ops.npu_fused_infer_attention_score_v2
        return attend(query, cache, cache, query_rope=query_rope, key_rope=key_rope, **options)[0]

    return Case(
        call,
        lambda: tuple(
            pool.view(len(pool), 1, PAGE, -1)
            for pool in latent_pools(pages, rank, rope, query.dtype)
        ),
        lambda output: output.reshape(heads, -1, rank)[: shape["heads"]].transpose(0, 1),
    )


def _portable(bench: Bench, shape: Shape) -> Case:
    rank, rope = shape["kv_lora_rank"], shape["rope_dim"]
    pages = Pages(bench, shape["batch"], shape["kv_len"])
    query = torch.cat(latent_queries(bench, shape, rank, rope), dim=-1).unflatten(
        0, (shape["batch"], -1)
    )
    attend = grouped_attention(bench, query.transpose(1, 2).contiguous(), shape["kv_len"])
    return Case(
        # The fused kernels want values as wide as keys, so the rotary columns go along and are then dropped.
        lambda cache: attend(cache, cache)[..., :rank],
        lambda: (joined_cache(pages, rank, rope, query.dtype).unsqueeze(1),),
        lambda output: output.transpose(1, 2).flatten(0, 1),
    )


def _objection(bench: Bench, shape: Shape) -> str:
    if not bench.on_npu:
        return dtype_objection(shape, tuple(FLOATS))
    widths = shape["kv_lora_rank"], shape["rope_dim"]
    return dtype_objection(shape, HALVES) or first_broken(
        {
            "the latent kernel takes kv_lora_rank 512 and rope_dim 64": widths == (512, 64),
            "the latent kernel takes up to 128 heads": shape["heads"] <= 128,
            "the latent kernel takes q_len up to 16": shape["q_len"] <= 16,
            "the latent kernel takes up to 4096 requests": shape["batch"] <= MOST_SEQUENCES,
        }
    )


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    rows = (
        paged_length(shape["kv_len"]) * (1 if bench.on_npu else 2)
        + 4 * shape["q_len"] * shape["heads"]
    )
    masks = 0 if bench.on_npu else mask_elements(shape["heads"], shape["q_len"], shape["kv_len"])
    return (
        shape["batch"] * rows * (shape["kv_lora_rank"] + shape["rope_dim"]) + masks
    ) * element_bytes(shape)


WORKLOAD = Workload(
    _npu,
    _portable,
    _objection,
    _memory_bytes,
    examples=tuple(
        {"batch": 2, "q_len": q_len, "kv_len": 160, "heads": heads, "dtype": "bf16"}
        for q_len, heads in ((1, 32), (2, 24))
    ),
)
