"""AIConfigurator's tables, such as `gemm_perf.parquet`. Their `latency` is in milliseconds."""

from collections.abc import Callable
from typing import Any

from opperf_ml.core.errors import DataError
from opperf_ml.data.tables.numerals import positive_time, whole_number
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.importers.own_table import KERNEL_COLUMNS, in_microseconds
from opperf_ml.importers.tally import Case, Layout, Skipped, refusing_predictions

METHOD = "aiconfigurator"
COLUMNS = {"framework", "version", "op_name", "kernel_source", "latency"}
DTYPES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "fp8": "fp8",
    "fp8_block": "fp8_block",
    "sq": "w8a8",
    "int8": "int8",
}
COLLECTIVES = {name: name for name in ("all_reduce", "all_gather", "reduce_scatter")} | {
    "alltoall": "all_to_all"
}

_SIXTEEN_BITS = ("half", "float16", "bfloat16")
_RANDOM_ROUTING = ("uniform", "power_law_1.01")
_FP8_CACHE = (
    "attention over an 8-bit cache takes the cache's dtype, whatever the type of the arithmetic"
)


class _Cells:
    def __init__(self, positions: dict[str, int], mark: str | None, row: Row) -> None:
        self._positions, self._mark, self._row = positions, mark, row

    def has(self, key: str) -> bool:
        return key in self._positions

    def text(self, key: str) -> str:
        return str(self._cell(key)).strip().lower()

    def size(self, key: str, default: int | None = None) -> int:
        if default is not None and key not in self._positions:
            return default
        return whole_number(self._cell(key), self._mark, key)

    def dtype(self, key: str) -> str:
        if self.text(key) not in DTYPES:
            raise Skipped(f"the data type {self.text(key):.30} is not one of ours")
        return DTYPES[self.text(key)]

    def _cell(self, key: str) -> Any:
        if key not in self._positions:
            raise DataError(f"the column {key} is missing")
        return self._row[self._positions[key]]


def layout(sheet: Sheet) -> Layout | None:
    if not sheet.has("framework", "version", "op_name", "latency"):
        return None
    positions = sheet.positions(filter(None, sheet.keys))
    mark = sheet.decimal_mark([positions["latency"]])

    def label(row: Row) -> str:
        return str(row[positions["op_name"]]).strip().lower()

    def case(row: Row) -> Case:
        cells, name = _Cells(positions, mark, row), label(row)
        if name not in _CONVERTERS:
            raise Skipped("no op of ours matches")
        op, convert = _CONVERTERS[name]
        fields = convert(cells)
        software = {
            "nccl" if sheet.has("nccl_dtype") else cells.text("framework"): cells.text("version")
        }
        kernel = " ".join(f"{key}={cells.text(key)}" for key in KERNEL_COLUMNS if key in positions)
        method = (
            "aiconfigurator-eager" if "eager" in kernel else METHOD
        )  # That one holds the host's time.
        is_mixed = sheet.has("kv_cache_dtype") and fields["dtype"] in ("fp8", "int8")
        return Case(
            op, fields, method, software, assumed=_FP8_CACHE if is_mixed else "", kernel=kernel
        )

    def latency_us(row: Row) -> float:
        return in_microseconds(
            positive_time(row[positions["latency"]], mark, "latency"), "latency_ms"
        )

    return Layout(label, refusing_predictions(sheet, case), latency_us)


def _gemm(cells: _Cells) -> dict[str, Any]:
    return {"dtype": cells.dtype("gemm_dtype"), **{name: cells.size(name) for name in "mnk"}}


def _mla(cells: _Cells) -> dict[str, Any]:
    return {
        "dtype": cells.dtype("kv_cache_dtype"),
        "batch": cells.size("batch_size"),
        "q_len": 1,
        "kv_len": cells.size("isl") + cells.size("step"),
        "heads": cells.size("num_heads"),
    }


def _decode(cells: _Cells) -> dict[str, Any]:
    if cells.size("beam_width", 1) != 1:
        raise Skipped("beam search")
    return {
        **_mla(cells),
        "kv_heads": cells.size("num_key_value_heads") or cells.size("num_heads"),
        "head_dim": cells.size("head_dim"),
        "window": cells.size("window_size", 0),
    }


def _prefill(cells: _Cells) -> dict[str, Any]:
    return {**_decode(cells), "q_len": cells.size("isl")}


def _moe(cells: _Cells) -> dict[str, Any]:
    if cells.text("distribution") not in _RANDOM_ROUTING:
        raise Skipped(
            f"routing is {cells.text('distribution'):.30}, where ours is random and near uniform"
        )
    return {
        "dtype": cells.dtype("moe_dtype"),
        "tokens": cells.size("num_tokens"),
        "hidden": cells.size("hidden_size"),
        "intermediate": cells.size("inter_size") / max(cells.size("moe_tp_size"), 1),
        "experts": cells.size("num_experts"),
        "topk": cells.size("topk"),
        "ep": cells.size("moe_ep_size"),
    }


def _collective(cells: _Cells) -> dict[str, Any]:
    if (
        cells.text("allreduce_dtype" if cells.has("allreduce_dtype") else "nccl_dtype")
        not in _SIXTEEN_BITS
    ):
        raise Skipped("not 16-bit elements")
    if cells.size("num_gpus") > 8:
        raise Skipped("more than 8 ranks, on a number of machines that is not recorded")
    kind = COLLECTIVES[cells.text("op_name")]
    return {"kind": kind, "bytes": 2 * cells.size("message_size"), "ranks": cells.size("num_gpus")}


def _linear_attention(cells: _Cells) -> dict[str, Any]:
    if "delta_rule" not in cells.text("kernel_source"):
        raise Skipped("another kernel of the layer, such as its convolution")
    if cells.text("phase") != "generation" and cells.size("seq_len") == 1:
        raise Skipped("the prefill kernel on one token, which is a decode's shape")
    return {
        "dtype": "bf16",
        "batch": cells.size("batch_size"),
        "q_len": 1 if cells.text("phase") == "generation" else cells.size("seq_len"),
        "key_heads": cells.size("num_k_heads"),
        "value_heads": cells.size("num_v_heads"),
        "key_dim": cells.size("head_k_dim"),
        "value_dim": cells.size("head_v_dim"),
    }


_CONVERTERS: dict[str, tuple[str, Callable[[_Cells], dict[str, Any]]]] = {
    "gemm": ("gemm", _gemm),
    "context_attention": ("attention", _prefill),
    "generation_attention": ("attention", _decode),
    "mla_generation": ("mla", _mla),
    "moe": ("moe", _moe),
    "gdn": ("linear_attention", _linear_attention),
    **dict.fromkeys(COLLECTIVES, ("collective", _collective)),
}
