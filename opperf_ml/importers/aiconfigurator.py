"""AIConfigurator's tables, such as `gemm_perf.parquet`. Their `latency` is in milliseconds."""

from collections.abc import Callable

from opperf_ml.core.errors import DataError
from opperf_ml.data.tables.numerals import positive_time, whole_number
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.importers.own_table import in_microseconds
from opperf_ml.importers.row_reader import (
    KERNEL_COLUMNS,
    Case,
    Fields,
    RowReader,
    Skipped,
    skip_if_across_machines,
    skip_if_predicted,
)

METHOD = "aiconfigurator"
EAGER_METHOD = "aiconfigurator-eager"  # Its times include the host's.
COLUMNS = {"framework", "version", "op_name", "kernel_source", "latency"}

# These two go from their names to ours.
DTYPES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "fp8": "fp8",
    "fp8_block": "fp8_block",
    "sq": "w8a8",
    "int8": "int8",
}
COLLECTIVES = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "alltoall": "all_to_all",
}
# A collective's message_size counts elements, and we take only those of 16 bits.
ELEMENT_BYTES = 2

_SIXTEEN_BIT_TYPES = ("half", "float16", "bfloat16")
_W4A16_EXPERTS = ("int4_wo", "w4a16_mxfp4")  # Both widen their weights to 16 bits as they go.
_NEAR_UNIFORM_ROUTING = ("uniform", "power_law_1.01")
_EIGHT_BIT_CACHE = (
    "attention over an 8-bit cache takes the cache's dtype, whatever the type of the arithmetic"
)


def reader_for(sheet: Sheet) -> RowReader | None:
    """Return a reader if the sheet is one of AIConfigurator's tables."""
    return _Reader(sheet) if sheet.has("framework", "version", "op_name", "latency") else None


class _Reader(RowReader):
    def __init__(self, sheet: Sheet) -> None:
        self._positions = sheet.positions(key for key in sheet.keys if key)
        self._mark = sheet.decimal_mark([self._positions["latency"]])
        self._kernel_keys = [key for key in KERNEL_COLUMNS if sheet.has(key)]

    def label(self, row: Row) -> str:
        return str(row[self._positions["op_name"]]).strip().lower()

    def case(self, row: Row) -> Case:
        skip_if_predicted(row, self._positions.get("source"))
        their_op = self.label(row)
        if their_op not in _OPS:
            raise Skipped("no op of ours matches")
        op, read_fields = _OPS[their_op]
        cells = _Cells(row, self._positions, self._mark)
        fields = read_fields(cells)
        library = "nccl" if cells.has("nccl_dtype") else cells.text("framework")
        kernel = " ".join(f"{key}={cells.text(key)}" for key in self._kernel_keys)
        has_eight_bit_cache = cells.has("kv_cache_dtype") and fields["dtype"] in ("fp8", "int8")
        return Case(
            op=op,
            fields=fields,
            method=EAGER_METHOD if "eager" in kernel else METHOD,
            software={library: cells.text("version")},
            assumed=_EIGHT_BIT_CACHE if has_eight_bit_cache else "",
            kernel=kernel,
        )

    def latency_us(self, row: Row) -> float:
        time_ms = positive_time(row[self._positions["latency"]], self._mark, "latency")
        return in_microseconds(time_ms, "latency_ms")


class _Cells:
    """One row, whose cells are read by the key of their column."""

    def __init__(self, row: Row, positions: dict[str, int], mark: str | None) -> None:
        self._row = row
        self._positions = positions
        self._mark = mark

    def has(self, key: str) -> bool:
        return key in self._positions

    def text(self, key: str) -> str:
        return str(self._cell(key)).strip().lower()

    def size(self, key: str, default: int | None = None) -> int:
        if default is not None and key not in self._positions:
            return default
        return whole_number(self._cell(key), self._mark, key)

    def dtype(self, key: str) -> str:
        their_dtype = self.text(key)
        if their_dtype not in DTYPES:
            raise Skipped(f"the data type {their_dtype:.30} is not one of ours")
        return DTYPES[their_dtype]

    def _cell(self, key: str) -> object:
        if key not in self._positions:
            raise DataError(f"the column {key} is missing")
        return self._row[self._positions[key]]


def _gemm(cells: _Cells) -> Fields:
    return {
        "dtype": cells.dtype("gemm_dtype"),
        "m": cells.size("m"),
        "n": cells.size("n"),
        "k": cells.size("k"),
    }


def _decode_requests(cells: _Cells) -> Fields:
    """Read the fields that every kind of attention has. They are all that MLA needs."""
    return {
        "dtype": cells.dtype("kv_cache_dtype"),
        "batch": cells.size("batch_size"),
        "q_len": 1,
        "kv_len": cells.size("isl") + cells.size("step"),
        "heads": cells.size("num_heads"),
    }


def _decode_attention(cells: _Cells) -> Fields:
    if cells.size("beam_width", default=1) != 1:
        raise Skipped("beam search")
    return _decode_requests(cells) | {
        "kv_heads": cells.size("num_key_value_heads") or cells.size("num_heads"),
        "head_dim": cells.size("head_dim"),
        "window": cells.size("window_size", default=0),
    }


def _prefill_attention(cells: _Cells) -> Fields:
    return _decode_attention(cells) | {"q_len": cells.size("isl")}


def _moe(cells: _Cells) -> Fields:
    routing = cells.text("distribution")
    if routing not in _NEAR_UNIFORM_ROUTING:
        raise Skipped(f"routing is {routing:.30}, where ours is random and near uniform")
    has_4_bit_weights = cells.text("moe_dtype") in _W4A16_EXPERTS
    return {
        "dtype": "w4a16" if has_4_bit_weights else cells.dtype("moe_dtype"),
        "tokens": cells.size("num_tokens"),
        "hidden": cells.size("hidden_size"),
        "intermediate": cells.size("inter_size") / max(cells.size("moe_tp_size"), 1),
        "experts": cells.size("num_experts"),
        "topk": cells.size("topk"),
        "ep": cells.size("moe_ep_size"),
    }


def _collective(cells: _Cells) -> Fields:
    dtype_key = "allreduce_dtype" if cells.has("allreduce_dtype") else "nccl_dtype"
    if cells.text(dtype_key) not in _SIXTEEN_BIT_TYPES:
        raise Skipped("not 16-bit elements")
    ranks = cells.size("num_gpus")
    skip_if_across_machines(ranks)
    return {
        "kind": COLLECTIVES[cells.text("op_name")],
        "bytes": ELEMENT_BYTES * cells.size("message_size"),
        "ranks": ranks,
    }


def _linear_attention(cells: _Cells) -> Fields:
    if "delta_rule" not in cells.text("kernel_source"):
        raise Skipped("another kernel of the layer, such as its convolution")
    is_decode = cells.text("phase") == "generation"
    if not is_decode and cells.size("seq_len") == 1:
        raise Skipped("the prefill kernel on one token, which is a decode's shape")
    return {
        "dtype": "bf16",
        "batch": cells.size("batch_size"),
        "q_len": 1 if is_decode else cells.size("seq_len"),
        "key_heads": cells.size("num_k_heads"),
        "value_heads": cells.size("num_v_heads"),
        "key_dim": cells.size("head_k_dim"),
        "value_dim": cells.size("head_v_dim"),
    }


# From their op_name to our op, and to the function that reads its fields.
_OPS: dict[str, tuple[str, Callable[[_Cells], Fields]]] = {
    "gemm": ("gemm", _gemm),
    "context_attention": ("attention", _prefill_attention),
    "generation_attention": ("attention", _decode_attention),
    "mla_generation": ("mla", _decode_requests),
    "moe": ("moe", _moe),
    "gdn": ("linear_attention", _linear_attention),
}
_OPS |= dict.fromkeys(COLLECTIVES, ("collective", _collective))
