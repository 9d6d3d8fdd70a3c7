"""Attention: prefill, chunked prefill, decode and multi-token prediction.

Only decode includes the write of the new token to the cache.
"""

import torch
from torch import Tensor

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads import mla_prefill
from opperf_ml.measure.workloads.bench import Bench
from opperf_ml.measure.workloads.dtypes import (
    FLOATS,
    HALVES,
    INT8_STEP,
    activation_type,
    element_bytes,
    input_type,
)
from opperf_ml.measure.workloads.fused_attention import grouped_attention, mask_elements
from opperf_ml.measure.workloads.mla_prefill import is_mla_prefill
from opperf_ml.measure.workloads.paging import (
    BAND,
    CAUSAL,
    MOST_REQUESTS,
    NO_MASK,
    PAGE_TOKENS,
    Pages,
    causal_mask,
    paged_length,
    running_sums,
)
from opperf_ml.measure.workloads.workload import Case, Workload, dtype_objection

_INT8_BLOCK_CHANNELS = 32
_DOCUMENTED_HEAD_DIMS = (128, 192)


def _new_key_and_value(bench: Bench, shape: Shape) -> tuple[Tensor, Tensor]:
    """What decode writes to the cache, each [batch, kv_heads, head_dim]."""
    size = (shape["batch"], shape["kv_heads"], shape["head_dim"])
    dtype = input_type(shape)
    return bench.normal("new key", size, dtype), bench.normal("new value", size, dtype)


def _npu(bench: Bench, shape: Shape) -> Case:
    if shape["dtype"] == "int8":
        return _npu_int8_decode(bench, shape)
    if is_mla_prefill(shape):
        return mla_prefill.npu(bench, shape)
    return _npu_packed(bench, shape)


def _npu_packed(bench: Bench, shape: Shape) -> Case:
    """Attention in 16 bits, with the requests' queries packed end to end."""
    pages = Pages(bench, shape["batch"], shape["kv_len"])
    is_decode = shape["q_len"] == 1
    is_paged = _reads_the_cache(shape)
    query_size = (shape["batch"] * shape["q_len"], shape["heads"], shape["head_dim"])
    query = bench.normal("query", query_size, activation_type(shape))
    output = torch.empty_like(query)
    arguments = _packed_arguments(bench, shape, pages)
    new_key, new_value = _new_key_and_value(bench, shape)
    slots = pages.last_slots()

    def cached(name: str) -> Tensor:
        token_size = (shape["kv_heads"], shape["head_dim"])
        if is_paged:
            return pages.pool(name, token_size, query.dtype)
        return pages.unpaged(name, token_size, query.dtype).flatten(0, 1).contiguous()

    def call(keys: Tensor, values: Tensor) -> Tensor:
        if is_decode and "scatter_cache" in bench.abilities:
            bench.ops.npu_scatter_pa_kv_cache(
                new_key, new_value, keys, values, slots, cache_mode="Norm"
            )
        elif is_decode:
            bench.ops._npu_reshape_and_cache(
                key=new_key, value=new_value, key_cache=keys, value_cache=values, slot_indices=slots
            )
        if is_paged:
            keys = keys.flatten(2)
            values = values.flatten(2)
        attended, _ = bench.ops.npu_fused_infer_attention_score(
            query=query, key=keys, value=values, **arguments
        )
        # vLLM makes this copy, and the shipped measurements include it.
        return output.copy_(attended)

    return Case(call, operands=lambda: (cached("key"), cached("value")))


def _reads_the_cache(shape: Shape) -> bool:
    """A whole prompt attends to its own keys, and anything else to the paged cache."""
    return shape["q_len"] == 1 or shape["kv_len"] != shape["q_len"]


def _packed_arguments(bench: Bench, shape: Shape, pages: Pages) -> dict[str, object]:
    """The kernel's keywords. Under a window it still gets the whole context, as in vLLM-Ascend."""
    is_paged = _reads_the_cache(shape)
    query_ends = running_sums(shape["batch"], shape["q_len"])
    arguments: dict[str, object] = {
        "atten_mask": causal_mask(bench) if shape["causal"] else None,
        "block_table": pages.table() if is_paged else None,
        "input_layout": "TND",
        "block_size": PAGE_TOKENS,
        "actual_seq_lengths": query_ends,
        "actual_seq_lengths_kv": pages.lengths if is_paged else query_ends,
        "num_heads": shape["heads"],
        "num_key_value_heads": shape["kv_heads"],
        "scale": shape["head_dim"] ** -0.5,
        "sparse_mode": CAUSAL if shape["causal"] else NO_MASK,
    }
    if 0 < shape["window"] < shape["kv_len"]:
        arguments.update(sparse_mode=BAND, pre_tokens=shape["window"] - 1, next_tokens=0)
    return arguments


def _npu_int8_decode(bench: Bench, shape: Shape) -> Case:
    """Decode over an int8 cache in NZ blocks, which the kernel scales back channel by channel."""
    head_dim = shape["head_dim"]
    pages = Pages(bench, shape["batch"], shape["kv_len"])
    query = bench.normal("query", (shape["batch"], shape["heads"], head_dim), torch.bfloat16)
    new_key, new_value = _new_key_and_value(bench, shape)
    slots = pages.last_slots()
    output = torch.empty_like(query)
    arguments = _int8_arguments(bench, shape, pages)

    def cached(name: str) -> Tensor:
        """[pages, kv_heads, blocks of channels, PAGE_TOKENS, channels in a block]."""
        token_size = (shape["kv_heads"], head_dim // _INT8_BLOCK_CHANNELS, _INT8_BLOCK_CHANNELS)
        return pages.pool(name, token_size, torch.int8).permute(0, 2, 3, 1, 4).contiguous()

    def call(keys: Tensor, values: Tensor) -> Tensor:
        bench.ops.npu_scatter_pa_kv_cache(new_key, new_value, keys, values, slots)
        attended = bench.ops.npu_fused_infer_attention_score(
            query=query.unsqueeze(2), key=keys, value=values, **arguments
        )[0]
        return output.copy_(attended.squeeze(2))

    return Case(call, operands=lambda: (cached("key"), cached("value")))


def _int8_arguments(bench: Bench, shape: Shape, pages: Pages) -> dict[str, object]:
    scales = bench.full((shape["kv_heads"], 1, shape["head_dim"]), INT8_STEP, torch.bfloat16)
    return {
        "key_antiquant_scale": scales,
        "value_antiquant_scale": scales,
        "inner_precise": 1,
        "scale": shape["head_dim"] ** -0.5,
        "block_table": pages.table(),
        "block_size": PAGE_TOKENS,
        "actual_seq_lengths_kv": pages.lengths,
        "num_heads": shape["heads"],
        "num_key_value_heads": shape["kv_heads"],
        "input_layout": "BNSD",
    }


def _portable(bench: Bench, shape: Shape) -> Case:
    return _plain_torch(bench, shape, cached_keys=_keys_in_reach(shape))


def _npu_reference(bench: Bench, shape: Shape) -> Case:
    if is_mla_prefill(shape):
        return mla_prefill.reference(bench, shape)
    return _plain_torch(bench, shape, cached_keys=shape["kv_len"])


def _keys_in_reach(shape: Shape) -> int:
    """The keys that any query sees. Those behind every window are never read, so none is made."""
    if not shape["window"]:
        return shape["kv_len"]
    return min(shape["kv_len"], shape["window"] + shape["q_len"] - 1)


def _plain_torch(bench: Bench, shape: Shape, cached_keys: int) -> Case:
    batch = shape["batch"]
    q_len = shape["q_len"]
    heads = shape["heads"]
    head_dim = shape["head_dim"]
    pages = Pages(bench, batch, cached_keys)
    query = bench.normal("query", (batch, q_len, heads, head_dim), activation_type(shape))
    query = _by_unit(query, shape)
    attend = grouped_attention(bench, query, cached_keys, shape["causal"], shape["window"])
    new_key, new_value = (
        token.view(len(query), 1, head_dim) for token in _new_key_and_value(bench, shape)
    )

    def cached(name: str) -> Tensor:
        return _by_unit(pages.unpaged(name, (shape["kv_heads"], head_dim), query.dtype), shape)

    def call(keys: Tensor, values: Tensor) -> Tensor:
        if q_len == 1:
            keys[:, :, -1] = new_key
            values[:, :, -1] = new_value
        return attend(keys, values)

    def packed(output: Tensor) -> Tensor:
        return output.reshape(batch, heads, q_len, head_dim).transpose(1, 2).flatten(0, 1)

    return Case(call, operands=lambda: (cached("key"), cached("value")), result=packed)


def _by_unit(tokens: Tensor, shape: Shape) -> Tensor:
    """Lay [batch, length, heads, head_dim] out as `grouped_attention` takes it."""
    _, length, _, head_dim = tokens.shape
    units = shape["batch"] * shape["kv_heads"]
    return tokens.transpose(1, 2).contiguous().view(units, -1, length, head_dim)


def _objection(bench: Bench, shape: Shape) -> str:
    if shape["window"] and not shape["causal"]:
        return "a window is timed with causal attention only"
    if not bench.on_npu:
        return dtype_objection(shape, FLOATS)
    return dtype_objection(shape, (*HALVES, "int8")) or _npu_objection(bench, shape)


def _npu_objection(bench: Bench, shape: Shape) -> str:
    is_decode = shape["q_len"] == 1
    is_int8 = shape["dtype"] == "int8"
    if is_int8 and (not is_decode or shape["window"]):
        return "an int8 cache is timed for one new token, with no window"
    if shape["head_dim"] not in (64, 128, 192, 256) and not is_mla_prefill(shape):
        return "the TND layout takes head_dim 64, 128, 192 or 256"
    if shape["batch"] > MOST_REQUESTS:
        return f"the TND layout takes up to {MOST_REQUESTS} requests"
    if shape["heads"] > 256:
        return "the kernel takes up to 256 heads"
    if shape["heads"] > 64 * shape["kv_heads"]:
        return "the kernel takes up to 64 heads per KV head"
    if shape["kv_heads"] * shape["head_dim"] > 65535:
        return "the kernel takes kv_heads x head_dim up to 65535"
    can_write_cache = is_int8 or "nnal" in bench.abilities or "scatter_cache" in bench.abilities
    if is_decode and not can_write_cache:
        return (
            "with this torch-npu, decode writes the cache with an ATB op: "
            "install NNAL and source its set_env.sh"
        )
    return ""


def _undocumented(bench: Bench, shape: Shape) -> str:
    if bench.on_npu and shape["head_dim"] not in _DOCUMENTED_HEAD_DIMS:
        return f"head_dim {shape['head_dim']}"
    return ""


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    keys = shape["kv_len"] if bench.on_npu else _keys_in_reach(shape)
    cache_rows = 3 * paged_length(keys) * shape["kv_heads"]  # Keys, values, and one being laid out.
    query_rows = 3 * shape["q_len"] * shape["heads"]  # Queries, the output and its copy.
    elements = shape["batch"] * (cache_rows + query_rows) * shape["head_dim"]
    if not bench.on_npu:
        group = shape["heads"] // shape["kv_heads"]
        elements += mask_elements(group, shape["q_len"], keys, shape["window"])
    return elements * element_bytes(shape)


_SMALL = {"batch": 2, "kv_len": 160, "heads": 4, "kv_heads": 2, "head_dim": 128, "dtype": "bf16"}

WORKLOAD = Workload(
    npu=_npu,
    portable=_portable,
    objection=_objection,
    memory_bytes=_memory_bytes,
    examples=(
        {**_SMALL, "q_len": 1},
        {**_SMALL, "q_len": 2},
        {**_SMALL, "q_len": 32},
        {**_SMALL, "q_len": 160},
        {**_SMALL, "q_len": 1, "window": 24},
        {**_SMALL, "q_len": 160, "window": 24},
        {**_SMALL, "q_len": 1, "head_dim": 64},
        {**_SMALL, "q_len": 1, "head_dim": 256},
        {**_SMALL, "q_len": 32, "kv_heads": 4, "head_dim": mla_prefill.MEAN_WIDTH},
        {**_SMALL, "q_len": 160, "kv_heads": 4, "head_dim": mla_prefill.MEAN_WIDTH},
        {**_SMALL, "q_len": 1, "dtype": "int8"},
    ),
    npu_reference=_npu_reference,
    undocumented=_undocumented,
)
