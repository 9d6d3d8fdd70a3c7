"""Writing predicted tables for msModeling's performance database, one CSV for each kernel type.

A row describes one call of a CANN kernel by its tensors, so each shape is written as the call that
vLLM-Ascend would make for it.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opperf_ml.core.rounding import ceil_div, next_multiple
from opperf_ml.exporters.predicted import PredictedGrid, Record, write_merged
from opperf_ml.hardware import Hardware
from opperf_ml.importers.cann.tensors import NZ, NZ_BLOCK_ROWS, Call, Tensor
from opperf_ml.importers.cann.vector import PAD_ROWS_TO
from opperf_ml.importers.msmodeling import (
    CAUSAL_MODE,
    COLLECTIVES,
    DEFAULT_MODE,
    SHARDED,
    Slot,
    Tier,
)
from opperf_ml.ops import deepseek

# A row is one kernel. That rules out `moe` and `w8a8`, which are several.
EXPRESSIBLE = {
    "gemm": ("bf16", "fp16", "fp32", "int8"),
    "attention": ("bf16", "fp16"),
    "mla": ("bf16", "fp16"),
    "elementwise": ("bf16", "fp16", "fp32"),
    "collective": ("",),
}
NEXT_STEP = (
    "copy msModeling's op_mapping.yaml into {folder},"
    " and pass the folder as --profiling-database-path"
)

_KERNEL_DURATION = "Average Duration(us)"
_COLLECTIVE_DURATION = "Duration(us)"
_SOURCE = "Source"
_CHIP = "Predicted For"  # We add this column, as neither its folders nor its rows name the chip.

_VECTOR_CORE = "AI_VECTOR_CORE"
_INT8_NZ_BLOCK_COLUMNS = 32
_CACHE_BLOCK_TOKENS = 128
_ATTENTION_SLOTS = 31
_CAUSAL_MASK = Tensor((2048, 2048), "int8")  # It is this size whatever the lengths are.


class _Row(NamedTuple):
    """A row of a kernel's table, before its answer is added."""

    kernel: str
    cells: Record
    duration_column: str = _KERNEL_DURATION


def write(folder: Path, grids: Sequence[PredictedGrid], hardware: Hardware) -> dict[Path, int]:
    """Write the grids as tables in `folder`, and return the number of rows in each."""
    tables: dict[str, list[Record]] = defaultdict(list)
    for grid in grids:
        for shape, latency_us, source in grid:
            for row in _ROWS[grid.op](shape, grid.dtype, hardware):
                answer = {
                    row.duration_column: round(latency_us, 3),
                    _CHIP: hardware.name,
                    _SOURCE: source,
                }
                tables[row.kernel].append(row.cells | answer)
    return write_merged(
        folder,
        files={folder / f"{kernel}.csv": records for kernel, records in tables.items()},
        answer_columns=(_KERNEL_DURATION, _COLLECTIVE_DURATION, _SOURCE, _CHIP),
        chip_column=_CHIP,
    )


def _kernel_row(kernel: str, core: str, call: Call) -> _Row:
    return _Row(kernel, {"OP State": "dynamic", "Accelerator Core": core} | call.cells())


def _gemm(shape: Record, dtype: str, hardware: Hardware) -> list[_Row]:
    m = shape["m"]
    n = shape["n"]
    k = shape["k"]
    activations = Tensor((m, k), dtype)
    if dtype != "int8":
        call = Call([activations, Tensor((n, k), dtype)], [Tensor((m, n), dtype)])
        return [_kernel_row("MatMulV2", "AI_CORE", call)]
    blocks = (ceil_div(n, _INT8_NZ_BLOCK_COLUMNS), ceil_div(k, NZ_BLOCK_ROWS))
    weight = Tensor((*blocks, NZ_BLOCK_ROWS, _INT8_NZ_BLOCK_COLUMNS), dtype, NZ)
    scales = Tensor((n,), "fp32")
    call = Call([activations, weight, scales], [Tensor((m, n), "bf16")])
    return [_kernel_row("QuantBatchMatmulV3", "MIX_AIC", call)]


def _elementwise(shape: Record, dtype: str, hardware: Hardware) -> list[_Row]:
    if shape["kind"] == "rope":
        return _rope(shape, dtype)
    kernel, call = _vector_calls(shape["tokens"], shape["hidden"], dtype)[shape["kind"]]
    return [_kernel_row(kernel, _VECTOR_CORE, call)]


def _vector_calls(tokens: int, hidden: int, dtype: str) -> dict[str, tuple[str, Call]]:
    """Return the kernel and the call of each kind of `elementwise` but RoPE."""
    x = Tensor((tokens, hidden), dtype)
    norm_weight = Tensor((hidden,), dtype)
    inverse_rms = Tensor((tokens, 1), "fp32")
    gate_and_up = Tensor((tokens, 2 * hidden), dtype)
    quantised_and_scales = [Tensor(x.dims, "int8"), Tensor((tokens,), "fp32")]
    pad_widths_and_value = [Tensor((4,), "int32"), Tensor((), dtype)]
    padded = Tensor((next_multiple(tokens, PAD_ROWS_TO), hidden), dtype)
    return {
        "add": ("Add", Call([x, x], [x])),
        "mul": ("Mul", Call([x, x], [x])),
        "rms_norm": ("RmsNorm", Call([x, norm_weight], [x, inverse_rms])),
        "add_rms_norm": ("AddRmsNorm", Call([x, x, norm_weight], [x, inverse_rms, x])),
        "swiglu": ("SwiGlu", Call([gate_and_up], [x])),
        "softmax": ("SoftmaxV2", Call([x], [x])),
        "quant": ("DynamicQuant", Call([x], quantised_and_scales)),
        "pad": ("PadV3", Call([x, *pad_widths_and_value], [padded])),
    }


def _rope(shape: Record, dtype: str) -> list[_Row]:
    """Write two kernels, as msModeling looks up one or the other by vLLM-Ascend's version."""
    tokens = shape["tokens"]
    head_dim = shape["head_dim"]
    kv_heads = shape["kv_heads"]
    heads = shape["hidden"] // head_dim - kv_heads

    query = Tensor((tokens, heads, head_dim), dtype)
    key = Tensor((tokens, kv_heads, head_dim), dtype)
    triton_call = Call([query, key, Tensor((tokens, head_dim), dtype)], [query, key])

    # This kernel has a batch axis, and holds the keys before the queries.
    batched = [Tensor((1, *key.dims), dtype), Tensor((1, *query.dims), dtype)]
    cosines = sines = Tensor((1, tokens, 1, head_dim), dtype)
    cann_call = Call([*batched, cosines, sines], batched)
    return [
        _kernel_row("ApplyRotaryPosEmb", _VECTOR_CORE, cann_call),
        _kernel_row("_triton_rope", _VECTOR_CORE, triton_call),
    ]


def _attention(shape: Record, dtype: str, hardware: Hardware) -> list[_Row]:
    if shape.get("window"):  # Its rows have no place for one.
        return []
    batch = shape["batch"]
    q_len = shape["q_len"]
    query = Tensor((batch * q_len, shape["heads"], shape["head_dim"]), dtype)
    query_ends = [q_len * (request + 1) for request in range(batch)]
    inputs = {
        Slot.QUERY: query,
        Slot.MASK: _CAUSAL_MASK,
        Slot.QUERY_LENGTHS: Tensor((batch,), "int64"),
    }
    if q_len > 1:  # A prefill reads its own keys and values, and their lengths are running sums.
        keys = Tensor((batch * q_len, shape["kv_heads"], shape["head_dim"]), dtype)
        kv_lens = query_ends
    else:
        inputs[Slot.BLOCK_TABLE] = block_table = _block_table(shape)
        width = shape["kv_heads"] * shape["head_dim"]
        keys = Tensor((block_table.size, _CACHE_BLOCK_TOKENS, width), dtype)
        kv_lens = [shape["kv_len"]] * batch
    inputs |= {Slot.KEY: keys, Slot.VALUE: keys}
    row = _fused_attention(
        shape, inputs, query, layout="TND", mode=CAUSAL_MODE, query_ends=query_ends, kv_lens=kv_lens
    )
    return [row]


def _mla(shape: Record, dtype: str, hardware: Hardware) -> list[_Row]:
    batch = shape["batch"]
    heads = shape["heads"]
    block_table = _block_table(shape)
    latents = Tensor((block_table.size, 1, _CACHE_BLOCK_TOKENS, deepseek.KV_RANK), dtype)
    inputs = {
        Slot.QUERY: Tensor((batch, heads, 1, deepseek.KV_RANK), dtype),
        Slot.KEY: latents,
        Slot.VALUE: latents,
        Slot.BLOCK_TABLE: block_table,
        Slot.QUERY_ROPE: Tensor((batch, heads, 1, deepseek.ROPE_DIM), dtype),
        Slot.KEY_ROPE: Tensor((block_table.size, 1, _CACHE_BLOCK_TOKENS, deepseek.ROPE_DIM), dtype),
    }
    row = _fused_attention(
        shape | {"kv_heads": 1},
        inputs,
        output=Tensor((heads, batch, 1, deepseek.KV_RANK), dtype),
        layout="BNSD_NBSD",
        mode=DEFAULT_MODE,
        query_ends=[],
        kv_lens=[shape["kv_len"]] * batch,
    )
    return [row]


def _block_table(shape: Record) -> Tensor:
    """Return the table of a paged cache, which has an entry for each block of each request."""
    return Tensor((shape["batch"], ceil_div(shape["kv_len"], _CACHE_BLOCK_TOKENS)), "int32")


def _fused_attention(
    shape: Record,
    inputs: Mapping[Slot, Tensor],
    output: Tensor,
    *,
    layout: str,
    mode: str,
    query_ends: list[int],
    kv_lens: list[int],
) -> _Row:
    slots = [Tensor()] * _ATTENTION_SLOTS
    slots[Slot.KV_LENGTHS] = Tensor((shape["batch"],), "int64")
    for slot, tensor in inputs.items():
        slots[slot] = tensor
    row = _kernel_row("FusedInferAttentionScore", "MIX_AIC", Call(slots, [output]))
    runtime = {
        "Runtime actual_seq_lengths_values": ",".join(map(str, query_ends)),
        "Runtime actual_seq_lengths_kv_values": ",".join(map(str, kv_lens)),
        "Runtime avg_seq_len": shape["kv_len"],
        "Runtime batch_size": shape["batch"],
        "Runtime num_heads": shape["heads"],
        "Runtime num_key_value_heads": shape["kv_heads"],
        "Runtime sparse_mode": mode,
        "Runtime input_layout": layout,
        "Runtime block_size": _CACHE_BLOCK_TOKENS if Slot.BLOCK_TABLE in inputs else 0,
    }
    return _Row(row.kernel, row.cells | runtime)


def _collective(shape: Record, dtype: str, hardware: Hardware) -> list[_Row]:
    ranks = shape["ranks"]
    cells = {
        "message_bytes": shape["bytes"] // ranks if shape["kind"] in SHARDED else shape["bytes"],
        "num_devices": ranks,
        "dtype": "DT_BF16",
        "topology_tier": _tier(ranks, shape.get("nodes", 1), hardware).value,
    }
    return [_Row(COLLECTIVES[shape["kind"]], cells, _COLLECTIVE_DURATION)]


def _tier(ranks: int, nodes: int, hardware: Hardware) -> Tier:
    if nodes > 1:
        return Tier.ACROSS_MACHINES
    if 1 < ranks <= hardware.dies_per_package:
        return Tier.WITHIN_PACKAGE
    return Tier.WITHIN_MACHINE


# For each op, the function that gives the rows of one shape at one dtype.
_ROWS: dict[str, Callable[[Record, str, Hardware], list[_Row]]] = {
    "gemm": _gemm,
    "attention": _attention,
    "mla": _mla,
    "elementwise": _elementwise,
    "collective": _collective,
}
