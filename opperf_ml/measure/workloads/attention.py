"""Prefill, chunked prefill, decode and multi-token prediction. Only decode includes the cache write."""

import torch
from torch import Tensor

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
from opperf_ml.measure.workloads.paging import MOST_SEQUENCES, PAGE, Pages, causal_mask, paged_length, running_sums

_NO_MASK, _CAUSAL, _BAND = 0, 3, 4  # Values of sparse_mode.


def _keys_in_reach(shape: Shape) -> int:
    """Keys behind every query's window are never read, so the cache leaves them out."""
    return int(min(shape["kv_len"], shape["window"] + shape["q_len"] - 1) if shape["window"] else shape["kv_len"])


def _new_token(bench: Bench, shape: Shape) -> list[Tensor]:
    size = (shape["batch"], shape["kv_heads"], shape["head_dim"])
    return [bench.normal(name, size, activation_type(shape)) for name in ("new key", "new value")]


def _npu(bench: Bench, shape: Shape) -> Case:
    batch, q_len, dim, dtype = shape["batch"], shape["q_len"], shape["head_dim"], activation_type(shape)
    pages, token = Pages(bench, batch, _keys_in_reach(shape)), (shape["kv_heads"], dim)
    paged = q_len == 1 or pages.length != q_len  # A whole prompt attends to its own keys, not to the cache.
    query = bench.normal("query", (batch * q_len, shape["heads"], dim), dtype)
    output = torch.empty_like(query)
    banded = q_len > 1 and 0 < shape["window"] < pages.length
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
    new_key, new_value = _new_token(bench, shape)
    slots = bench.integers([request * pages.per_request * PAGE + pages.length - 1 for request in range(batch)])

    def operands() -> tuple[Tensor, ...]:
        if paged:
            return tuple(pages.pool(name, token, dtype) for name in ("key", "value"))
        return tuple(pages.unpaged(name, token, dtype).flatten(0, 1).contiguous() for name in ("key", "value"))

    def call(keys: Tensor, values: Tensor) -> Tensor:
        if q_len == 1:
            bench.ops._npu_reshape_and_cache(
                key=new_key, value=new_value, key_cache=keys, value_cache=values, slot_indices=slots
            )
        if paged:
            keys, values = keys.flatten(2), values.flatten(2)
        attended, _ = bench.ops.npu_fused_infer_attention_score(query=query, key=keys, value=values, **options)
        return output.copy_(attended)  # vLLM makes this copy, and the shipped measurements include it.

    return Case(call, operands)


def _portable(bench: Bench, shape: Shape) -> Case:
    batch, q_len, heads, dim = shape["batch"], shape["q_len"], shape["heads"], shape["head_dim"]
    pages, units = Pages(bench, batch, _keys_in_reach(shape)), batch * shape["kv_heads"]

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
        lambda: tuple(by_unit(pages.unpaged(name, (shape["kv_heads"], dim), query.dtype)) for name in ("key", "value")),
        lambda output: output.reshape(batch, heads, q_len, dim).transpose(1, 2).flatten(0, 1),
    )


def _objection(bench: Bench, shape: Shape) -> str:
    if shape["window"] and not shape["causal"]:
        return "a window is timed with causal attention only"
    if not bench.on_npu:
        return dtype_objection(shape, tuple(FLOATS))
    return dtype_objection(shape, HALVES) or first_broken(
        {
            "the TND layout takes head_dim 128 or 192": shape["head_dim"] in (128, 192),
            "the TND layout takes up to 4096 requests": shape["batch"] <= MOST_SEQUENCES,
            "the kernel takes up to 256 heads": shape["heads"] <= 256,
            "the kernel takes up to 64 heads per KV head": shape["heads"] <= 64 * shape["kv_heads"],
            "the kernel takes kv_heads x head_dim up to 65535": shape["kv_heads"] * shape["head_dim"] <= 65535,
            "decode writes the cache with an ATB op: install NNAL and source its set_env.sh": shape["q_len"] > 1
            or "nnal" in bench.abilities,
        }
    )


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    keys = _keys_in_reach(shape)
    # Keys and values, and a third while one is laid out; queries, output and its copy.
    per_request = 3 * (paged_length(keys) * shape["kv_heads"] + shape["q_len"] * shape["heads"]) * shape["head_dim"]
    masks = mask_elements(shape["heads"] // shape["kv_heads"], shape["q_len"], keys, shape["window"])
    return (shape["batch"] * per_request + (0 if bench.on_npu else masks)) * element_bytes(shape)


_SMALL = {"batch": 2, "kv_len": 160, "heads": 4, "kv_heads": 2, "head_dim": 128, "dtype": "bf16"}

WORKLOAD = Workload(
    _npu,
    _portable,
    _objection,
    _memory_bytes,
    examples=(*({**_SMALL, "q_len": q_len} for q_len in (1, 2, 32, 160)), {**_SMALL, "q_len": 160, "window": 24}),
)
