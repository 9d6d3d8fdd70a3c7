"""The CSVs of aiconfigurator-npu: event timings of whole vLLM-Ascend layer calls.

They look like msModeling's, but a script wrote their formats, and `Quant Type` says what really ran.
"""

from collections.abc import Mapping
from typing import Any

from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import column_key
from opperf_ml.data.tables.numerals import plain_number, positive_time
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.importers.cann.tensors import CallCells, clean
from opperf_ml.importers.tally import Case, Layout, Skipped

METHOD = "aiconfigurator-npu"
_MOE = {
    "num_tokens": "tokens",
    "hidden_size": "hidden",
    "intermediate_size": "intermediate",
    "num_experts": "experts",
    "topk": "topk",
    "ep_size": "ep",
}
_ATTENTION = {
    "batch": "batch",
    "seq_len": "kv_len",
    "num_heads": "heads",
    "num_kv_heads": "kv_heads",
    "head_size": "head_dim",
}
COLUMNS = {*_MOE, *_ATTENTION, "quant_type", "op_type", "average_duration_us"}


def layout(sheet: Sheet) -> Layout | None:
    duration, variant = sheet.find("average_duration_us"), sheet.find("quant_type", "op_type")
    if duration is None or variant is None or not (sheet.has("quant_type") or sheet.has("seq_len")):
        return None
    call_of, mark = CallCells(sheet), sheet.decimal_mark([duration])
    op, names = ("attention", _ATTENTION) if sheet.has("seq_len") else ("moe", _MOE)
    positions = sheet.positions(names)
    if not positions:
        op = "gemm"
    elif missing := [name for name in names if name not in positions]:
        raise DataError(
            f"{sheet.path} looks like aiconfigurator-npu's {op} table, but lacks {', '.join(missing)}"
        )

    def fields(row: Row) -> Mapping[str, Any]:
        sizes = {
            names[key]: plain_number(row[position], mark, key)
            for key, position in positions.items()
        }
        if op == "attention":
            return _attention(sizes, column_key(clean(row[variant])), call_of(row).input(0).dtype)
        if op == "gemm":
            x, weight = (call_of(row).input(slot).dims for slot in (0, 1))
            if len(x) != 2 or len(weight) != 2 or x[1] != weight[1]:
                raise DataError(f"the input shapes are {x} and {weight}; they must be m,k;n,k")
            sizes = {"m": x[0], "n": weight[0], "k": x[1]}
        return {**sizes, "dtype": row[variant]}

    return Layout(
        label=lambda row: op,
        case=lambda row: Case(op, fields(row), METHOD),
        latency_us=lambda row: positive_time(row[duration], mark, sheet.header[duration]),
    )


def _attention(sizes: dict[str, Any], phase: str, dtype: str) -> dict[str, Any]:
    if phase not in ("attention_context", "attention_generation"):
        raise Skipped("an unknown Op Type")
    return {
        **sizes,
        "q_len": sizes["kv_len"] if phase == "attention_context" else 1,
        "kv_heads": sizes["heads"]
        if clean(sizes["kv_heads"]) in ("0", "0.0")
        else sizes["kv_heads"],
        "dtype": dtype,
    }
