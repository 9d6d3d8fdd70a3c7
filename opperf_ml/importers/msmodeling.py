"""msModeling's performance database: one CSV per kernel type, named after it."""

import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

from opperf_ml.core.errors import DataError
from opperf_ml.data.tables.numerals import positive_time, whole_number
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.importers.cann import tensors
from opperf_ml.importers.cann.kernels import kernel_case
from opperf_ml.importers.cann.tensors import Call, CallCells, clean, whole_numbers
from opperf_ml.importers.tally import Case, Layout, Skipped, refusing_predictions

METHOD = "msmodeling"
COLLECTIVES = {
    "all_reduce": "hcom_allReduce_",
    "all_gather": "hcom_allGather_",
    "reduce_scatter": "hcom_reduceScatter_",
    "all_to_all": "hcom_alltoallv_",
}
SHARDED = ("all_gather", "reduce_scatter")  # Their message_bytes is one rank's share of the buffer.
QUERY_ROPE_SLOT = 24

_DURATIONS = (
    "average_duration_us",
    "profiling_average_duration_us",
    "duration_us",
)  # As msModeling prefers them.
_MESSAGE = ("message_bytes", "num_devices", "topology_tier")
COLUMNS = {*_DURATIONS, *_MESSAGE, *tensors.KEYS}


def layout(sheet: Sheet) -> Layout | None:
    durations = sheet.positions(_DURATIONS).values()
    if not durations or not (sheet.has("input_shapes") or sheet.has(*_MESSAGE)):
        return None
    kernel = re.split(r"\W", sheet.path.name)[0]
    mark = sheet.decimal_mark(durations)
    versions = re.fullmatch(r"vllm(.+)_torch(.+)_cann(.+)", sheet.path.absolute().parent.name)
    software = (
        dict(zip(("vllm", "torch", "cann"), versions.groups(), strict=True)) if versions else {}
    )
    convert = _collectives(sheet, kernel, mark) if sheet.has(*_MESSAGE) else _kernels(sheet, kernel)

    def latency_us(row: Row) -> float:
        for position in durations:
            if not re.fullmatch(r"[0.,]*|nan", clean(row[position]).lower()):
                return positive_time(row[position], mark, sheet.header[position])
        raise Skipped("a placeholder that was never measured")

    case = refusing_predictions(
        sheet, lambda row: convert(row)._replace(software=software, kernel=kernel)
    )
    return Layout(lambda row: kernel, case, latency_us)


def _collectives(sheet: Sheet, kernel: str, mark: str | None) -> Callable[[Row], Case]:
    kinds = [kind for kind in COLLECTIVES if kind.replace("_", "") in kernel.lower()]
    positions = sheet.positions(_MESSAGE)

    def case(row: Row) -> Case:
        if not kinds:
            raise Skipped(
                "the file is not named after one of our collectives, as in hcom_allReduce_.csv"
            )
        size, ranks, tier = (
            whole_number(row[position], mark, key) for key, position in positions.items()
        )
        if tier == 0:
            raise Skipped("across machines, whose number is not recorded")
        fields = {
            "kind": kinds[0],
            "bytes": size * ranks if kinds[0] in SHARDED else size,
            "ranks": ranks,
        }
        return Case("collective", fields, METHOD)

    return case


def _kernels(sheet: Sheet, kernel: str) -> Callable[[Row], Case]:
    call_of = CallCells(sheet)
    runtime = sheet.positions(key for key in sheet.keys if key.startswith("runtime_"))
    convert = _ATTENTION_KERNELS.get(kernel.lower())

    def case(row: Row) -> Case:
        recorded = {
            key.removeprefix("runtime_"): clean(row[position]) for key, position in runtime.items()
        }
        if not convert or not recorded.get("actual_seq_lengths_kv_values"):
            return kernel_case(kernel, row, call_of, METHOD)
        call = call_of(row)
        return convert(call, recorded, {**_requests(call, recorded), "dtype": call.input(1).dtype})

    return case


def _requests(call: Call, runtime: Mapping[str, str]) -> dict[str, Any]:
    """The batch, if its requests are all alike."""
    query, lengths = call.input(0).dims, whole_numbers(runtime["actual_seq_lengths_kv_values"])
    layout = runtime.get("input_layout", "").upper()
    if layout.startswith("TND") and len(query) == 3:
        queries = _differences(whole_numbers(runtime.get("actual_seq_lengths_values", "")))
        if sum(queries) != query[0]:
            raise Skipped("query lengths are not recorded, or the batch is padded")
        if (
            len(call.input(1).dims) == 3 and not call.input(14).dims
        ):  # With no block table, these are running sums.
            lengths = _differences(lengths)
    elif layout.startswith("BNSD") and len(query) == 4:
        queries = (query[2],) * query[0]
    else:
        raise Skipped("an unfamiliar tensor layout")
    if len(queries) != len(lengths):
        raise DataError(f"it has {len(queries)} query lengths but {len(lengths)} KV lengths")
    if len(set(queries)) != 1 or len(set(lengths)) != 1:
        raise Skipped("a batch of unequal lengths")
    return {"batch": len(lengths), "q_len": queries[0], "kv_len": lengths[0], "heads": query[1]}


def _differences(ends: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(end - start for start, end in pairwise((0, *ends)))


def _attention(call: Call, runtime: Mapping[str, str], fields: dict[str, Any]) -> Case:
    size, rope = call.input(0).dims[-1], call.input(QUERY_ROPE_SLOT).dims
    mode, kv_heads = (
        runtime.get(key, "").removesuffix(".0") for key in ("sparse_mode", "num_key_value_heads")
    )
    if rope:
        if kv_heads != "1" or size <= 128:
            raise Skipped("MLA with its keys expanded to every head")
        return Case("mla", {**fields, "kv_lora_rank": size, "rope_dim": rope[-1]}, METHOD)
    is_decode = fields["q_len"] == 1
    if not (mode == "3" or (mode == "0" and (is_decode or not call.input(4).dims))):
        raise Skipped("the window or the mask is not recorded")
    fields |= {"kv_heads": fields["heads"] if kv_heads == "0" else kv_heads, "head_dim": size}
    assumed = (
        "decode attention is the kernel alone, where our own rows include the cache write"
        if is_decode
        else ""
    )
    return Case(
        "attention", {**fields, "causal": is_decode or mode == "3"}, METHOD, assumed=assumed
    )


def _indexer(call: Call, runtime: Mapping[str, str], fields: dict[str, Any]) -> Case:
    return Case(
        "indexer",
        {**fields, "head_dim": call.input(0).dims[-1], "topk": _topk(call.outputs[0].dims)},
        METHOD,
    )


def _sparse_attention(call: Call, runtime: Mapping[str, str], fields: dict[str, Any]) -> Case:
    return Case(
        "sparse_attention", {**fields, "kind": "dsa", "topk": _topk(call.input(3).dims)}, METHOD
    )


def _topk(indices: tuple[int, ...]) -> int:
    if not indices:
        raise Skipped("an unfamiliar tensor layout")
    return indices[-1]


_ATTENTION_KERNELS = {
    "fusedinferattentionscore": _attention,
    "lightningindexer": _indexer,
    "sparseflashattention": _sparse_attention,
}
