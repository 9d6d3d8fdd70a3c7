"""Predicted kernel tables for msModeling's performance database."""

from collections.abc import Sequence
from pathlib import Path

from opperf_ml.exporters.predicted import PredictedGrid, Record, write_merged
from opperf_ml.hardware import Hardware
from opperf_ml.importers.cann.tensors import Call, Tensor
from opperf_ml.importers.msmodeling import COLLECTIVES, QUERY_ROPE_SLOT, SHARDED
from opperf_ml.ops import deepseek

# A row is one kernel. That rules out `moe` and `w8a8`, which are several.
EXPRESSIBLE = {
    "gemm": ("bf16", "fp16", "fp32", "int8"),
    "attention": ("bf16", "fp16"),
    "mla": ("bf16", "fp16"),
    "elementwise": ("bf16", "fp16", "fp32"),
    "collective": ("",),
}
NEXT_STEP = "copy msModeling's op_mapping.yaml into {folder}, and pass the folder as --profiling-database-path"

_CHIP = "Predicted For"  # Its folders and rows do not say.
_BLOCK_TOKENS = 128
_ATTENTION_SLOTS = 31
_Kernel = tuple[str, Record]


def write(folder: Path, grids: Sequence[PredictedGrid], hardware: Hardware) -> dict[Path, int]:
    """Returns the number of rows in each file."""
    files: dict[Path, list[Record]] = {}
    for grid in grids:
        duration = "Duration(us)" if grid.op == "collective" else "Average Duration(us)"
        for shape, latency_us, mark in grid:
            for kernel, cells in _kernels(grid, shape, hardware):
                record = {
                    **cells,
                    duration: round(latency_us, 3),
                    _CHIP: hardware.name,
                    "Source": mark,
                }
                files.setdefault(folder / f"{kernel}.csv", []).append(record)
    return write_merged(
        folder, files, ("Duration(us)", "Average Duration(us)", "Source", _CHIP), alike=_CHIP
    )


def _kernels(grid: PredictedGrid, shape: Record, hardware: Hardware) -> list[_Kernel]:
    if grid.op == "collective":
        return [_collective(shape, hardware)]
    if shape.get("window"):  # Its rows have no place for one.
        return []
    return (
        _rope(shape, grid.dtype)
        if shape.get("kind") == "rope"
        else [_KERNELS[grid.op](shape, grid.dtype)]
    )


def _kernel(name: str, core: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> _Kernel:
    return name, {"OP State": "dynamic", "Accelerator Core": core, **Call(inputs, outputs).cells()}


def _gemm(shape: Record, dtype: str) -> _Kernel:
    m, n, k = shape["m"], shape["n"], shape["k"]
    x = Tensor((m, k), dtype)
    if dtype != "int8":
        return _kernel("MatMulV2", "AI_CORE", [x, Tensor((n, k), dtype)], [Tensor((m, n), dtype)])
    inputs = [
        x,
        Tensor((-(-n // 32), -(-k // 16), 16, 32), dtype, "FRACTAL_NZ"),
        Tensor((n,), "fp32"),
    ]
    return _kernel("QuantBatchMatmulV3", "MIX_AIC", inputs, [Tensor((m, n), "bf16")])


def _elementwise(shape: Record, dtype: str) -> _Kernel:
    tokens, hidden = shape["tokens"], shape["hidden"]
    x, gamma, scales = (
        Tensor((tokens, hidden), dtype),
        Tensor((hidden,), dtype),
        Tensor((tokens, 1), "fp32"),
    )
    name, inputs, outputs = {
        "add": ("Add", [x, x], [x]),
        "mul": ("Mul", [x, x], [x]),
        "rms_norm": ("RmsNorm", [x, gamma], [x, scales]),
        "add_rms_norm": ("AddRmsNorm", [x, x, gamma], [x, scales, x]),
        "swiglu": ("SwiGlu", [Tensor((tokens, 2 * hidden), dtype)], [x]),
        "softmax": ("SoftmaxV2", [x], [x]),
        "quant": ("DynamicQuant", [x], [Tensor(x.dims, "int8"), Tensor((tokens,), "fp32")]),
        "pad": (
            "PadV3",
            [x, Tensor((4,), "int32"), Tensor((), dtype)],
            [Tensor((-(-tokens // 16) * 16, hidden), dtype)],
        ),
    }[shape["kind"]]
    return _kernel(name, "AI_VECTOR_CORE", inputs, outputs)


def _rope(shape: Record, dtype: str) -> list[_Kernel]:
    """It looks up one name or the other, by the version of vLLM-Ascend. The first holds the keys before the queries."""
    tokens, kv_heads, size = shape["tokens"], shape["kv_heads"], shape["head_dim"]
    packed = [
        Tensor((tokens, heads, size), dtype)
        for heads in (shape["hidden"] // size - kv_heads, kv_heads)
    ]
    batched, angles = (
        [Tensor((1, *each.dims), dtype) for each in packed[::-1]],
        Tensor((1, tokens, 1, size), dtype),
    )
    return [
        _kernel("ApplyRotaryPosEmb", "AI_VECTOR_CORE", [*batched, angles, angles], batched),
        _kernel("_triton_rope", "AI_VECTOR_CORE", [*packed, Tensor((tokens, size), dtype)], packed),
    ]


def _attention(shape: Record, dtype: str) -> _Kernel:
    batch, q_len, kv_heads, size = (
        shape["batch"],
        shape["q_len"],
        shape["kv_heads"],
        shape["head_dim"],
    )
    query = Tensor((batch * q_len, shape["heads"], size), dtype)
    slots = {0: query, 4: Tensor((2048, 2048), "int8"), 5: Tensor((batch,), "int64")}
    ends = [q_len * (request + 1) for request in range(batch)]
    if q_len > 1:
        slots |= dict.fromkeys((1, 2), Tensor((batch * q_len, kv_heads, size), dtype))
        return _fused_attention(shape, slots, query, "TND", 3, ends, ends)
    blocks = -(-shape["kv_len"] // _BLOCK_TOKENS)
    slots |= dict.fromkeys((1, 2), Tensor((batch * blocks, _BLOCK_TOKENS, kv_heads * size), dtype))
    slots[14] = Tensor((batch, blocks), "int32")
    return _fused_attention(shape, slots, query, "TND", 3, ends, [shape["kv_len"]] * batch)


def _mla(shape: Record, dtype: str) -> _Kernel:
    batch, heads, blocks = shape["batch"], shape["heads"], -(-shape["kv_len"] // _BLOCK_TOKENS)
    rank, rope = deepseek.KV_RANK, deepseek.ROPE_DIM
    slots = {
        0: Tensor((batch, heads, 1, rank), dtype),
        **dict.fromkeys((1, 2), Tensor((batch * blocks, 1, _BLOCK_TOKENS, rank), dtype)),
        14: Tensor((batch, blocks), "int32"),
        QUERY_ROPE_SLOT: Tensor((batch, heads, 1, rope), dtype),
        QUERY_ROPE_SLOT + 1: Tensor((batch * blocks, 1, _BLOCK_TOKENS, rope), dtype),
    }
    output = Tensor((heads, batch, 1, rank), dtype)
    return _fused_attention(
        {**shape, "kv_heads": 1}, slots, output, "BNSD_NBSD", 0, [], [shape["kv_len"]] * batch
    )


def _fused_attention(
    shape: Record,
    slots: dict[int, Tensor],
    output: Tensor,
    layout: str,
    mode: int,
    ends: list[int],
    lengths: list[int],
) -> _Kernel:
    slots = {**slots, 6: Tensor((shape["batch"],), "int64")}
    inputs = [slots.get(slot, Tensor()) for slot in range(_ATTENTION_SLOTS)]
    name, cells = _kernel("FusedInferAttentionScore", "MIX_AIC", inputs, [output])
    runtime = {
        "actual_seq_lengths_values": ",".join(map(str, ends)),
        "actual_seq_lengths_kv_values": ",".join(map(str, lengths)),
        "avg_seq_len": shape["kv_len"],
        "batch_size": shape["batch"],
        "num_heads": shape["heads"],
        "num_key_value_heads": shape["kv_heads"],
        "sparse_mode": mode,
        "input_layout": layout,
        "block_size": _BLOCK_TOKENS if 14 in slots else 0,
    }
    return name, cells | {f"Runtime {key}": value for key, value in runtime.items()}


def _collective(shape: Record, hardware: Hardware) -> _Kernel:
    """Its tiers are across machines, within one, and on an A3 between the two dies of a card."""
    ranks = shape["ranks"]
    tier = (
        0 if shape.get("nodes", 1) > 1 else 2 if ranks == 2 and hardware.generation == "A3" else 1
    )
    return COLLECTIVES[shape["kind"]], {
        "message_bytes": shape["bytes"] // ranks if shape["kind"] in SHARDED else shape["bytes"],
        "num_devices": ranks,
        "dtype": "DT_BF16",
        "topology_tier": tier,
    }


_KERNELS = {"gemm": _gemm, "attention": _attention, "mla": _mla, "elementwise": _elementwise}
