"""Writing a predicted system for AIConfigurator: a description of the chip, and Parquet tables.

The folder looks like this, and the tables' `latency` is in milliseconds:

    ascend_910b2.yaml
    data/ascend_910b2/gemm/vllm/0.24.0/gemm_perf.parquet
    data/ascend_910b2/gemm/vllm/0.24.0/collection_meta.yaml
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opperf_ml.core import extras
from opperf_ml.core.files import replacing
from opperf_ml.exporters.predicted import PredictedGrid, Record, write_merged
from opperf_ml.hardware import Hardware
from opperf_ml.importers.aiconfigurator import COLLECTIVES, DTYPES, ELEMENT_BYTES

EXPRESSIBLE = {
    "gemm": ("bf16", "w8a8", "fp8", "fp8_block"),
    "attention": ("bf16", "fp8"),
    "mla": ("bf16", "fp8"),
    "moe": ("bf16", "fp8", "fp8_block"),
    "collective": ("",),
}

# AIConfigurator 0.12 answers only for the back ends and versions that it lists, so these are labels
# and no more.
_BACKEND = "vllm"
_VERSION = "0.24.0"
_NCCL_VERSION = "2.27.3"

NEXT_STEP = (
    "pass {folder} to AIConfigurator as a systems path,"
    f" with backend {_BACKEND} and version {_VERSION}"
)

# These are under the system's data folder.
_NCCL_TABLE = f"comm/nccl/{_NCCL_VERSION}/nccl_perf.parquet"
_CUSTOM_ALL_REDUCE_TABLE = f"comm/{_BACKEND}/{_VERSION}/custom_allreduce_perf.parquet"

_THEIR_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
_THEIR_COLLECTIVES = {ours: theirs for theirs, ours in COLLECTIVES.items()}
# Its reader takes the heads of one device, and expects them to be these divided by tp_size.
_MLA_HEADS = 128
# It learns whether a chip has fp8 from the version of its NVIDIA architecture.
_SM_WITH_FP8 = 90
_SM_WITHOUT_FP8 = 80
_US_PER_MS = 1e3
_US_PER_S = 1e6


class _Row(NamedTuple):
    """A shape as AIConfigurator has it. `table` is a path under the system's data folder."""

    table: str
    op_name: str
    cells: Record


def write(folder: Path, grids: Sequence[PredictedGrid], hardware: Hardware) -> dict[Path, int]:
    """Write the grids as a system in `folder`, and return the number of rows in each table."""
    extras.require("train", "writing AIConfigurator's tables", "pyarrow")
    system = hardware.name.replace("-", "_")
    tables = _tables(grids, hardware)
    files = {folder / "data" / system / table: records for table, records in tables.items()}
    row_counts = write_merged(folder, files, answer_columns=("latency", "source"))
    for table_folder in {path.parent for path in files}:
        _write_yaml(table_folder / "collection_meta.yaml", _collection_meta(table_folder))
    description = folder / f"{system}.yaml"
    if not description.exists():  # Users tune it by hand.
        _write_yaml(description, _system_description(system, hardware))
    return row_counts


def _tables(grids: Sequence[PredictedGrid], hardware: Hardware) -> dict[str, list[Record]]:
    """Return the records of each table."""
    tables: dict[str, list[Record]] = defaultdict(list)
    for grid in grids:
        their_dtype = _THEIR_DTYPES.get(grid.dtype, "")
        for shape, latency_us, source in grid:
            row = _ROWS[grid.op](shape, their_dtype)
            record = {
                "framework": _BACKEND.upper(),
                "version": _VERSION,
                "device": hardware.name,
                "op_name": row.op_name,
                "kernel_source": "default",
                **row.cells,
                "latency": latency_us / _US_PER_MS,
                "source": source,
            }
            tables[row.table].append(record)
    if all_reduces := _custom_all_reduces(tables.get(_NCCL_TABLE, [])):
        tables[_CUSTOM_ALL_REDUCE_TABLE] = all_reduces
    return tables


def _custom_all_reduces(nccl_records: list[Record]) -> list[Record]:
    """Copy the all-reduces to the table in which tensor parallelism looks for them."""
    return [
        record | {"allreduce_dtype": "bfloat16", "backend": "vllm_graph"}
        for record in nccl_records
        if record["op_name"] == "all_reduce"
    ]


def _table_path(folder: str, name: str) -> str:
    return f"{folder}/{_BACKEND}/{_VERSION}/{name}_perf.parquet"


def _gemm(shape: Record, dtype: str) -> _Row:
    cells = {"gemm_dtype": dtype, "m": shape["m"], "n": shape["n"], "k": shape["k"]}
    return _Row(_table_path("gemm", "gemm"), "gemm", cells)


def _requests(shape: Record, dtype: str) -> Record:
    return {
        "kv_cache_dtype": dtype,
        "batch_size": shape["batch"],
        "isl": shape["q_len"],
        "step": shape["kv_len"] - shape["q_len"],
        "num_heads": shape["heads"],
    }


def _attention(shape: Record, dtype: str) -> _Row:
    op_name = "generation_attention" if shape["q_len"] == 1 else "context_attention"
    cells = _requests(shape, dtype) | {
        "num_key_value_heads": shape["kv_heads"],
        "head_dim": shape["head_dim"],
        "attn_dtype": "bfloat16",
        "beam_width": 1,
        "window_size": shape.get("window", 0),
    }
    return _Row(_table_path("attention", op_name), op_name, cells)


def _mla(shape: Record, dtype: str) -> _Row:
    cells = _requests(shape, dtype) | {
        "mla_dtype": "bfloat16",
        "tp_size": _MLA_HEADS // shape["heads"],
    }
    return _Row(_table_path("mla", "generation_mla"), "mla_generation", cells)


def _moe(shape: Record, dtype: str) -> _Row:
    cells = {
        "moe_dtype": dtype,
        "num_tokens": shape["tokens"],
        "hidden_size": shape["hidden"],
        "inter_size": shape["intermediate"] * shape["tp"],
        "topk": shape["topk"],
        "num_experts": shape["experts"],
        "moe_tp_size": shape["tp"],
        "moe_ep_size": shape["ep"],
        "distribution": "uniform",
    }
    return _Row(_table_path("moe", "moe"), "moe", cells)


def _collective(shape: Record, dtype: str) -> _Row:
    cells = {
        "nccl_dtype": "half",
        "num_gpus": shape["ranks"],
        "message_size": shape["bytes"] // ELEMENT_BYTES,
    }
    return _Row(_NCCL_TABLE, _THEIR_COLLECTIVES[shape["kind"]], cells)


_ROWS: dict[str, Callable[[Record, str], _Row]] = {
    "gemm": _gemm,
    "attention": _attention,
    "mla": _mla,
    "moe": _moe,
    "collective": _collective,
}


def _collection_meta(table_folder: Path) -> Record:
    """Describe the tables of a folder whose path ends in FRAMEWORK/VERSION."""
    tables = sorted(table_folder.glob("*.parquet"))
    return {
        "schema_version": 1,
        "provenance": "legacy",
        "runtime": {"framework": table_folder.parent.name, "version": table_folder.name},
        "tables": {table.stem: {"status": "complete"} for table in tables},
    }


def _system_description(system: str, hardware: Hardware) -> Record:
    """Describe the chip and its machine, in bytes, FLOPs and seconds."""
    chip = hardware.chip()
    return {
        "data_dir": f"data/{system}",
        "gpu": {
            "mem_bw": round(chip.memory_rate * _US_PER_S),
            "mem_bw_empirical_scaling_factor": hardware.memory_efficiency,
            "mem_empirical_constant_latency": hardware.vector_launch_us / _US_PER_S,
            "mem_capacity": round(hardware.memory_gib * 2**30),
            "bfloat16_tc_flops": round(chip.fp16_rate * _US_PER_S),
            "int8_tc_flops": round(chip.int8_rate * _US_PER_S),
            "fp8_tc_flops": round(chip.int8_rate * _US_PER_S),
            "sm_version": _SM_WITH_FP8 if hardware.fp8_tflops else _SM_WITHOUT_FP8,
        },
        "node": {
            "num_gpus_per_node": hardware.node_devices,
            "inter_node_bw": round(chip.network_rate * _US_PER_S),
            "intra_node_bw": round(chip.link_rate * _US_PER_S),
            "p2p_latency": hardware.link_latency_us / _US_PER_S,
        },
        "misc": {
            "nccl_mem": dict.fromkeys((1, 2, 4, 8), 0),
            "other_mem": 0,
            "nccl_version": _NCCL_VERSION,
        },
    }


def _write_yaml(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as scratch:
        scratch.write_text("".join(_yaml_lines(content)), encoding="utf-8")


def _yaml_lines(content: Mapping[Any, Any], indent: str = "") -> Iterator[str]:
    for key, value in content.items():
        if isinstance(value, Mapping):
            yield f"{indent}{key}:\n"
            yield from _yaml_lines(value, indent + "  ")
        elif isinstance(value, float):
            yield f"{indent}{key}: {value:.9f}\n"  # PyYAML would read 2e-06 as text.
        else:
            yield f"{indent}{key}: {json.dumps(value)}\n"
