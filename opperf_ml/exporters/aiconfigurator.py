"""A predicted system for AIConfigurator: its description, and Parquet tables in milliseconds."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from opperf_ml.core import extras
from opperf_ml.core.files import replacing
from opperf_ml.exporters.predicted import PredictedGrid, Record, write_merged
from opperf_ml.hardware import Hardware
from opperf_ml.importers.aiconfigurator import COLLECTIVES, DTYPES

EXPRESSIBLE = {
    "gemm": ("bf16", "w8a8", "fp8", "fp8_block"),
    "attention": ("bf16", "fp8"),
    "mla": ("bf16", "fp8"),
    "moe": ("bf16", "fp8", "fp8_block"),
    "collective": ("",),
}
NEXT_STEP = (
    "pass {folder} to AIConfigurator as a systems path, with backend vllm and version 0.24.0"
)

# AIConfigurator 0.12 answers for listed back ends and versions only, so these are labels and no more.
_BACKEND, _VERSION, _NCCL_VERSION = "vllm", "0.24.0", "2.27.3"
_NCCL_PLACE = f"comm/nccl/{_NCCL_VERSION}"
_QUANT_MODES = {ours: theirs for theirs, ours in DTYPES.items()}
_NCCL_NAMES = {ours: theirs for theirs, ours in COLLECTIVES.items()}
_Row = tuple[str, str, Record]  # The table's name, the op's name, and the cells.


def write(folder: Path, grids: Sequence[PredictedGrid], hardware: Hardware) -> dict[Path, int]:
    """Returns the number of rows in each file."""
    extras.require("train", "writing AIConfigurator's tables", "pyarrow")
    system = hardware.name.replace("-", "_")
    files: dict[Path, list[Record]] = {}
    for grid in grids:
        place = _NCCL_PLACE if grid.op == "collective" else f"{grid.op}/{_BACKEND}/{_VERSION}"
        tables: dict[str, list[Record]] = {}
        for shape, latency_us, mark in grid:
            table, op_name, cells = _ROWS[grid.op](shape, _QUANT_MODES.get(grid.dtype, ""))
            labels = {
                "framework": _BACKEND.upper(),
                "version": _VERSION,
                "device": hardware.name,
                "op_name": op_name,
            }
            record = {
                **labels,
                "kernel_source": "default",
                **cells,
                "latency": latency_us / 1e3,
                "source": mark,
            }
            tables.setdefault(table, []).append(record)
        for table, records in tables.items():
            files.setdefault(folder / "data" / system / place / f"{table}_perf.parquet", []).extend(
                records
            )
    _add_custom_all_reduce(files, folder / "data" / system)
    written = write_merged(folder, files, ("latency", "source"))
    for place_folder in {path.parent for path in files}:
        _write_yaml(place_folder / "collection_meta.yaml", _collection(place_folder))
    if not (description := folder / f"{system}.yaml").exists():  # Users tune it by hand.
        _write_yaml(description, _system(system, hardware))
    return written


def _add_custom_all_reduce(files: dict[Path, list[Record]], data: Path) -> None:
    """Tensor parallelism asks this table, not NCCL's, for its all-reduce."""
    if records := files.get(data / _NCCL_PLACE / "nccl_perf.parquet"):
        files[data / "comm" / _BACKEND / _VERSION / "custom_allreduce_perf.parquet"] = [
            {**record, "allreduce_dtype": "bfloat16", "backend": "vllm_graph"}
            for record in records
            if record["op_name"] == "all_reduce"
        ]


def _write_yaml(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as scratch:
        scratch.write_text("".join(_yaml_lines(content)), encoding="utf-8")


def _yaml_lines(content: Mapping[Any, Any], indent: str = "") -> Iterator[str]:
    for key, value in content.items():
        if isinstance(value, Mapping):
            yield f"{indent}{key}:\n"
            yield from _yaml_lines(value, indent + "  ")
        else:  # PyYAML would read 2e-06 as text.
            yield f"{indent}{key}: {f'{value:.9f}' if isinstance(value, float) else json.dumps(value)}\n"


def _collection(folder: Path) -> Record:
    return {
        "schema_version": 1,
        "provenance": "legacy",
        "runtime": {"framework": folder.parent.name, "version": folder.name},
        "tables": {path.stem: {"status": "complete"} for path in sorted(folder.glob("*.parquet"))},
    }


def _system(system: str, hardware: Hardware) -> Record:
    chip = hardware.chip()
    return {
        "data_dir": f"data/{system}",
        "gpu": {
            "mem_bw": round(chip.memory_rate * 1e6),
            "mem_bw_empirical_scaling_factor": hardware.memory_efficiency,
            "mem_empirical_constant_latency": hardware.vector_launch_us / 1e6,
            "mem_capacity": round(hardware.memory_gib * 2**30),
            "bfloat16_tc_flops": round(chip.fp16_rate * 1e6),
            "int8_tc_flops": round(chip.int8_rate * 1e6),
            "fp8_tc_flops": round(chip.int8_rate * 1e6),
            "sm_version": 90
            if hardware.fp8_tflops
            else 80,  # How it learns whether the chip has fp8.
        },
        "node": {
            "num_gpus_per_node": hardware.node_devices,
            "inter_node_bw": round(chip.network_rate * 1e6),
            "intra_node_bw": round(chip.link_rate * 1e6),
            "p2p_latency": hardware.link_latency_us / 1e6,
        },
        "misc": {
            "nccl_mem": dict.fromkeys((1, 2, 4, 8), 0),
            "other_mem": 0,
            "nccl_version": _NCCL_VERSION,
        },
    }


def _gemm(shape: Record, mode: str) -> _Row:
    return "gemm", "gemm", {"gemm_dtype": mode, "m": shape["m"], "n": shape["n"], "k": shape["k"]}


def _requests(shape: Record, mode: str) -> Record:
    return {
        "kv_cache_dtype": mode,
        "batch_size": shape["batch"],
        "isl": shape["q_len"],
        "step": shape["kv_len"] - shape["q_len"],
        "num_heads": shape["heads"],
    }


def _attention(shape: Record, mode: str) -> _Row:
    name = "generation_attention" if shape["q_len"] == 1 else "context_attention"
    heads = {"num_key_value_heads": shape["kv_heads"], "head_dim": shape["head_dim"]}
    return (
        name,
        name,
        {
            **_requests(shape, mode),
            **heads,
            "attn_dtype": "bfloat16",
            "beam_width": 1,
            "window_size": shape.get("window", 0),
        },
    )


def _mla(shape: Record, mode: str) -> _Row:
    # Its reader expects the heads of one device, and their product with tp_size to be the model's 128.
    cells = {**_requests(shape, mode), "mla_dtype": "bfloat16", "tp_size": 128 // shape["heads"]}
    return "generation_mla", "mla_generation", cells


def _moe(shape: Record, mode: str) -> _Row:
    cells = {
        "moe_dtype": mode,
        "num_tokens": shape["tokens"],
        "hidden_size": shape["hidden"],
        "inter_size": shape["intermediate"] * shape["tp"],
        "topk": shape["topk"],
        "num_experts": shape["experts"],
        "moe_tp_size": shape["tp"],
        "moe_ep_size": shape["ep"],
        "distribution": "uniform",
    }
    return "moe", "moe", cells


def _collective(shape: Record, mode: str) -> _Row:
    cells = {"nccl_dtype": "half", "num_gpus": shape["ranks"], "message_size": shape["bytes"] // 2}
    return "nccl", _NCCL_NAMES[shape["kind"]], cells


_ROWS = {
    "gemm": _gemm,
    "attention": _attention,
    "mla": _mla,
    "moe": _moe,
    "collective": _collective,
}
