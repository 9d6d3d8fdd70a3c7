"""Latent attention (MLA) in absorbed form, without its projections.

All the heads share one cache. A token has a latent part there, `rank` wide, which is both key and
value, and a rotary part, `rope` wide, which is key alone.
"""

import torch
from torch import Tensor
from torch.nn import functional

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import Bench
from opperf_ml.measure.workloads.dtypes import FLOATS, HALVES, activation_type, element_bytes
from opperf_ml.measure.workloads.fused_attention import grouped_attention, mask_elements
from opperf_ml.measure.workloads.paging import (
    CAUSAL,
    MOST_REQUESTS,
    NO_MASK,
    PAGE_TOKENS,
    Pages,
    causal_mask,
    paged_length,
    running_sums,
)
from opperf_ml.measure.workloads.workload import Case, Operands, Workload, dtype_objection

# The only widths that the Ascend kernels take.
_NPU_RANK = 512
_NPU_ROPE = 64


def latent_queries(bench: Bench, shape: Shape, rank: int, rope: int) -> tuple[Tensor, Tensor]:
    """The latent and the rotary part of the queries, each [tokens, heads, width]."""
    size = (shape["batch"] * shape["q_len"], shape["heads"])
    dtype = activation_type(shape)
    latent = bench.normal("query", (*size, rank), dtype)
    rotary = bench.normal("query rope", (*size, rope), dtype)
    return latent, rotary


def joined_queries(bench: Bench, shape: Shape, rank: int, rope: int) -> Tensor:
    """The values of `latent_queries`, as [batch, q_len, heads, rank + rope]."""
    joined = torch.cat(latent_queries(bench, shape, rank, rope), dim=-1)
    return joined.unflatten(0, (shape["batch"], -1))


def latent_pools(pages: Pages, rank: int, rope: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The pages of the cache's latent part, and those of its rotary part."""
    return pages.pool("latent", (1, rank), dtype), pages.pool("key rope", (1, rope), dtype)


def joined_cache(pages: Pages, rank: int, rope: int, dtype: torch.dtype) -> Tensor:
    """The values of `latent_pools`, as [batch, length, rank + rope]."""
    latent = pages.unpaged("latent", (rank,), dtype)
    rotary = pages.unpaged("key rope", (rope,), dtype)
    return torch.cat([latent, rotary], dim=-1)


def _npu(bench: Bench, shape: Shape) -> Case:
    rank = shape["kv_lora_rank"]
    rope = shape["rope_dim"]
    pages = Pages(bench, shape["batch"], shape["kv_len"])
    query, query_rope = (
        _padded_queries(part, shape) for part in latent_queries(bench, shape, rank, rope)
    )
    arguments = _npu_arguments(bench, shape, pages)

    def operands() -> Operands:
        pools = latent_pools(pages, rank, rope, query.dtype)
        return tuple(pool.view(len(pool), 1, PAGE_TOKENS, -1) for pool in pools)

    def call(cache: Tensor, key_rope: Tensor) -> Tensor:
        return bench.ops.npu_fused_infer_attention_score_v2(
            query, cache, cache, query_rope=query_rope, key_rope=key_rope, **arguments
        )[0]

    def without_padding(output: Tensor) -> Tensor:
        by_head = output.reshape(_padded_heads(shape), -1, rank)
        return by_head[: shape["heads"]].transpose(0, 1)

    return Case(call, operands, result=without_padding)


def _padded_heads(shape: Shape) -> int:
    """The kernel takes a power of two of heads, so vLLM-Ascend pads them to the next one."""
    return 1 << (shape["heads"] - 1).bit_length()


def _padded_queries(queries: Tensor, shape: Shape) -> Tensor:
    """Pad the heads. In decode, also add the axis of length 1 that the BNSD layout has."""
    padded = functional.pad(queries, (0, 0, 0, _padded_heads(shape) - shape["heads"]))
    return padded.unsqueeze(2) if shape["q_len"] == 1 else padded


def _npu_arguments(bench: Bench, shape: Shape, pages: Pages) -> dict[str, object]:
    is_decode = shape["q_len"] == 1
    return {
        "num_query_heads": _padded_heads(shape),
        "num_key_value_heads": 1,
        "input_layout": "BNSD_NBSD" if is_decode else "TND_NTD",
        "atten_mask": None if is_decode else causal_mask(bench),
        "sparse_mode": NO_MASK if is_decode else CAUSAL,
        "softmax_scale": (shape["kv_lora_rank"] + shape["rope_dim"]) ** -0.5,
        "block_table": pages.table(),
        "block_size": PAGE_TOKENS,
        "actual_seq_qlen": None if is_decode else running_sums(shape["batch"], shape["q_len"]),
        "actual_seq_kvlen": pages.lengths,
    }


def _portable(bench: Bench, shape: Shape) -> Case:
    rank = shape["kv_lora_rank"]
    rope = shape["rope_dim"]
    pages = Pages(bench, shape["batch"], shape["kv_len"])
    query = joined_queries(bench, shape, rank, rope)
    attend = grouped_attention(bench, query.transpose(1, 2).contiguous(), shape["kv_len"])

    def call(cache: Tensor) -> Tensor:
        # The fused kernels want values as wide as keys, so the rotary columns go along and are
        # then dropped.
        return attend(cache, cache)[..., :rank]

    return Case(
        call,
        operands=lambda: (joined_cache(pages, rank, rope, query.dtype).unsqueeze(1),),
        result=lambda output: output.transpose(1, 2).flatten(0, 1),
    )


def _objection(bench: Bench, shape: Shape) -> str:
    if not bench.on_npu:
        return dtype_objection(shape, FLOATS)
    return dtype_objection(shape, HALVES) or _npu_objection(shape)


def _npu_objection(shape: Shape) -> str:
    if shape["kv_lora_rank"] != _NPU_RANK or shape["rope_dim"] != _NPU_ROPE:
        return f"the latent kernel takes kv_lora_rank {_NPU_RANK} and rope_dim {_NPU_ROPE}"
    if shape["heads"] > 128:
        return "the latent kernel takes up to 128 heads"
    if shape["q_len"] > 16:
        return "the latent kernel takes q_len up to 16"
    if shape["batch"] > MOST_REQUESTS:
        return f"the latent kernel takes up to {MOST_REQUESTS} requests"
    return ""


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    cache_copies = 1 if bench.on_npu else 2  # Joining its two parts copies it.
    rows = paged_length(shape["kv_len"]) * cache_copies + 4 * shape["q_len"] * shape["heads"]
    elements = shape["batch"] * rows * (shape["kv_lora_rank"] + shape["rope_dim"])
    if not bench.on_npu:
        elements += mask_elements(shape["heads"], shape["q_len"], shape["kv_len"])
    return elements * element_bytes(shape)


WORKLOAD = Workload(
    npu=_npu,
    portable=_portable,
    objection=_objection,
    memory_bytes=_memory_bytes,
    examples=(
        {"batch": 2, "q_len": 1, "kv_len": 160, "heads": 32, "dtype": "bf16"},
        {"batch": 2, "q_len": 2, "kv_len": 160, "heads": 24, "dtype": "bf16"},
    ),
)
