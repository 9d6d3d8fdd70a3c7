"""Prefill, chunked prefill, decode and multi-token prediction. Only decode includes the cache write."""

import torch
from torch import Tensor

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads import mla_prefill
from opperf_ml.measure.workloads.bench import (
    FLOATS,
    HALVES,
    INT8_STEP,
    Bench,
    Case,
    Workload,
    activation_type,
    dtype_objection,
    element_bytes,
    first_broken,
)
from opperf_ml.measure.workloads.fused_attention import grouped_attention, mask_elements
from opperf_ml.measure.workloads.mla_prefill import is_mla_prefill
from opperf_ml.measure.workloads.paging import (
    MOST_SEQUENCES,
    PAGE,
    Pages,
    causal_mask,
    paged_length,
    running_sums,
)

_NO_MASK, _CAUSAL, _BAND = 0, 3, 4  # Values of sparse_mode.


def _keys_in_reach(shape: Shape) -> int:
    """Keys behind every query's window are never read, so the cache leaves them out."""
    return int(
        min(shape["kv_len"], shape["window"] + shape["q_len"] - 1)
        if shape["window"]
        else shape["kv_len"]
    )


def _new_token(bench: Bench, shape: Shape) -> list[Tensor]:
    size = (shape["batch"], shape["kv_heads"], shape["head_dim"])
    dtype = torch.int8 if shape["dtype"] == "int8" else activation_type(shape)
    return [bench.normal(name, size, dtype) for name in ("new key", "new value")]


def _last_slots(pages: Pages) -> Tensor:
    return pages.bench.integers(
        [each * pages.per_request * PAGE + pages.length - 1 for each in range(pages.batch)]
    )


def _npu_int8_decode(bench: Bench, shape: Shape) -> Case:
    """The cache is in NZ blocks of 32 channels, and the kernel scales it back channel by channel."""
    batch, kv_heads, dim = shape["batch"], shape["kv_heads"], shape["head_dim"]
    pages, query = (
        Pages(bench, batch, shape["kv_len"]),
        bench.normal("query", (batch, shape["heads"], dim), torch.bfloat16),
    )
    (new_key, new_value), slots, output = (
        _new_token(bench, shape),
        _last_slots(pages),
        torch.empty_like(query),
    )
    scales = bench.full((kv_heads, 1, dim), INT8_STEP, query.dtype)
    options = {
        "key_antiquant_scale": scales,
        "value_antiquant_scale": scales,
        "inner_precise": 1,
        "scale": dim**-0.5,
    }
    options |= {
        "block_table": pages.table(),
        "block_size": PAGE,
        "actual_seq_lengths_kv": pages.lengths,
    }
    options |= {
        "num_heads": shape["heads"],
        "num_key_value_heads": kv_heads,
        "input_layout": "BNSD",
    }

    def blocked(name: str) -> Tensor:
        return (
            pages.pool(name, (kv_heads, dim // 32, 32), torch.int8)
            .permute(0, 2, 3, 1, 4)
            .contiguous()
        )

    def call(keys: Tensor, values: Tensor) -> Tensor:
        bench.ops.npu_scatter_pa_kv_cache(new_key, new_value, keys, values, slots)
        attend = bench.ops.npu_fused_infer_attention_score
        return output.copy_(
            attend(query=query.unsqueeze(2), key=keys, value=values, **options)[0].squeeze(2)
        )

    return Case(call, lambda: (blocked("key"), blocked("value")))


def _npu(bench: Bench, shape: Shape) -> Case:
    """Under a window the kernel still gets the whole context, as in vLLM-Ascend."""
    if shape["dtype"] == "int8":
        return _npu_int8_decode(bench, shape)
    if is_mla_prefill(shape):
        return mla_prefill.on_npu(bench, shape)
    batch, q_len, dim, dtype = (
        shape["batch"],
        shape["q_len"],
        shape["head_dim"],
        activation_type(shape),
    )
    pages, token = Pages(bench, batch, shape["kv_len"]), (shape["kv_heads"], dim)
    paged = (
        q_len == 1 or pages.length != q_len
    )  # A whole prompt attends to its own keys, not to the cache.
    query = bench.normal("query", (batch * q_len, shape["heads"], dim), dtype)
    output = torch.empty_like(query)
    banded = 0 < shape["window"] < pages.length
    options = {
        "atten_mask": causal_mask(bench) if shape["causal"] else None,
        "block_table": pages.table() if paged else None,
        "input_layout": "TND",
        "block_size": PAGE,
        "actual_seq_lengths": running_sums(batch, q_len),
        "actual_seq_lengths_kv": pages.lengths if paged else running_sums(batch, q_len),
        "num_heads": shape["heads"],
        "num_key_value_heads": shape["kv_heads"],
        "scale": dim**-0.5,
        "sparse_mode": _BAND if banded else _CAUSAL if shape["causal"] else _NO_MASK,
        **({"pre_tokens": shape["window"] - 1, "next_tokens": 0} if banded else {}),
    }
    (new_key, new_value), slots = _new_token(bench, shape), _last_slots(pages)

    def operands() -> tuple[Tensor, ...]:
        if paged:
            return tuple(pages.pool(name, token, dtype) for name in ("key", "value"))
        return tuple(
            pages.unpaged(name, token, dtype).flatten(0, 1).contiguous()
            for name in ("key", "value")
        )

    def call(keys: Tensor, values: Tensor) -> Tensor:
        if q_len == 1 and "scatter_cache" in bench.abilities:
            bench.ops.npu_scatter_pa_kv_cache(
                new_key, new_value, keys, values, slots, cache_mode="Norm"
            )
        elif q_len == 1:
            bench.ops._npu_reshape_and_cache(
                key=new_key, value=new_value, key_cache=keys, value_cache=values, slot_indices=slots
            )
        if paged:
            keys, values = keys.flatten(2), values.flatten(2)
        attended, _ = bench.ops.npu_fused_infer_attention_score(
            query=query, key=keys, value=values, **options
        )
        return output.copy_(
            attended
        )  # vLLM makes this copy, and the shipped measurements include it.

    return Case(call, operands)


def _npu_reference(bench: Bench, shape: Shape) -> Case:
    return (
        mla_prefill.reference(bench, shape)
        if is_mla_prefill(shape)
        else _portable(bench, shape, shape["kv_len"])
    )


def _portable(bench: Bench, shape: Shape, length: int = 0) -> Case:
    batch, q_len, heads, dim = shape["batch"], shape["q_len"], shape["heads"], shape["head_dim"]
    pages, units = Pages(bench, batch, length or _keys_in_reach(shape)), batch * shape["kv_heads"]

    def by_unit(tokens: Tensor) -> Tensor:
        return tokens.transpose(1, 2).contiguous().view(units, -1, tokens.shape[1], dim)

    query = by_unit(bench.normal("query", (batch, q_len, heads, dim), activation_type(shape)))
    attend = grouped_attention(bench, query, pages.length, shape["causal"], shape["window"])
    new_key, new_value = (token.view(units, 1, dim) for token in _new_token(bench, shape))

    def call(keys: Tensor, values: Tensor) -> Tensor:
        if q_len == 1:
            keys[:, :, -1], values[:, :, -1] = new_key, new_value
        return attend(keys, values)

    return Case(
        call,
        lambda: tuple(
            by_unit(pages.unpaged(name, (shape["kv_heads"], dim), query.dtype))
            for name in ("key", "value")
        ),
        lambda output: output.reshape(batch, heads, q_len, dim).transpose(1, 2).flatten(0, 1),
    )


def _objection(bench: Bench, shape: Shape) -> str:
    if shape["window"] and not shape["causal"]:
        return "a window is timed with causal attention only"
    if not bench.on_npu:
        return dtype_objection(shape, tuple(FLOATS))
    is_decode, is_int8 = shape["q_len"] == 1, shape["dtype"] == "int8"
    return dtype_objection(shape, (*HALVES, "int8")) or first_broken(
        {
            "an int8 cache is timed for one new token, with no window": not is_int8
            or (is_decode and not shape["window"]),
            "the TND layout takes head_dim 64, 128, 192 or 256": shape["head_dim"]
            in (64, 128, 192, 256)
            or is_mla_prefill(shape),
            "the TND layout takes up to 4096 requests": shape["batch"] <= MOST_SEQUENCES,
            "the kernel takes up to 256 heads": shape["heads"] <= 256,
            "the kernel takes up to 64 heads per KV head": shape["heads"] <= 64 * shape["kv_heads"],
            "the kernel takes kv_heads x head_dim up to 65535": shape["kv_heads"]
            * shape["head_dim"]
            <= 65535,
            "with this torch-npu, decode writes the cache with an ATB op: install NNAL and source its set_env.sh": (
                is_int8 or not is_decode or bool({"nnal", "scatter_cache"} & bench.abilities)
            ),
        }
    )


def _undocumented(bench: Bench, shape: Shape) -> str:
    return (
        f"head_dim {shape['head_dim']}"
        if bench.on_npu and shape["head_dim"] not in (128, 192)
        else ""
    )


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    keys = shape["kv_len"] if bench.on_npu else _keys_in_reach(shape)
    # Keys and values, and a third while one is laid out; queries, output and its copy.
    per_request = (
        3
        * (paged_length(keys) * shape["kv_heads"] + shape["q_len"] * shape["heads"])
        * shape["head_dim"]
    )
    masks = mask_elements(
        shape["heads"] // shape["kv_heads"], shape["q_len"], keys, shape["window"]
    )
    return (shape["batch"] * per_request + (0 if bench.on_npu else masks)) * element_bytes(shape)


_SMALL = {"batch": 2, "kv_len": 160, "heads": 4, "kv_heads": 2, "head_dim": 128, "dtype": "bf16"}

WORKLOAD = Workload(
    _npu,
    _portable,
    _objection,
    _memory_bytes,
    examples=(
        *({**_SMALL, "q_len": q_len} for q_len in (1, 2, 32, 160)),
        *({**_SMALL, "q_len": q_len, "window": 24} for q_len in (1, 160)),
        *({**_SMALL, "q_len": 1, "head_dim": width} for width in (64, 256)),
        *(
            {**_SMALL, "q_len": q_len, "kv_heads": 4, "head_dim": mla_prefill.MEAN_WIDTH}
            for q_len in (32, 160)
        ),
        {**_SMALL, "q_len": 1, "dtype": "int8"},
    ),
    npu_reference=_npu_reference,
    undocumented=_undocumented,
)
