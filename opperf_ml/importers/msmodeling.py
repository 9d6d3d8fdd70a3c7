"""msModeling's performance database, which has one CSV for each kernel type, named after it.

Beside its tensors, an attention kernel's row has `Runtime` columns, with the lengths of its
requests and the kernel's attributes.
"""

import re
from abc import abstractmethod
from collections.abc import Mapping
from enum import IntEnum
from itertools import pairwise

from opperf_ml.core.errors import DataError
from opperf_ml.data.tables.numerals import positive_time, whole_number
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.importers.cann import tensors
from opperf_ml.importers.cann.kernels import kernel_case
from opperf_ml.importers.cann.tensors import (
    UNFAMILIAR_LAYOUT,
    Call,
    CallCells,
    Tensor,
    clean,
    whole_numbers,
)
from opperf_ml.importers.row_reader import Case, Fields, RowReader, Skipped, skip_if_predicted

METHOD = "msmodeling"
COLLECTIVES = {  # From our kind to their kernel.
    "all_reduce": "hcom_allReduce_",
    "all_gather": "hcom_allGather_",
    "reduce_scatter": "hcom_reduceScatter_",
    "all_to_all": "hcom_alltoallv_",
}
SHARDED = ("all_gather", "reduce_scatter")  # Their message_bytes is one rank's share of the buffer.

# In the order that msModeling prefers them.
_DURATION_COLUMNS = ("average_duration_us", "profiling_average_duration_us", "duration_us")
_MESSAGE_COLUMNS = ("message_bytes", "num_devices", "topology_tier")
COLUMNS = {*_DURATION_COLUMNS, *_MESSAGE_COLUMNS, *tensors.KEYS}

_VERSIONS_FOLDER = re.compile(r"vllm(?P<vllm>.+)_torch(?P<torch>.+)_cann(?P<cann>.+)")
_NEVER_MEASURED = re.compile(r"[0.,]*|nan")
_SPARSE_INDICES_SLOT = 3  # Among the inputs of SparseFlashAttention.
_WIDEST_EXPANDED_MLA_HEAD = 128
_NO_CACHE_WRITE = "decode attention is the kernel alone, where our own rows include the cache write"

_Runtime = Mapping[str, str]  # The Runtime columns of a row, without that prefix.


class Tier(IntEnum):
    """The values of topology_tier, which says what links the ranks of a collective."""

    ACROSS_MACHINES = 0
    WITHIN_MACHINE = 1
    WITHIN_PACKAGE = 2


class Slot(IntEnum):
    """The places of the inputs of FusedInferAttentionScore. The sparse kernels start alike."""

    QUERY = 0
    KEY = 1
    VALUE = 2
    MASK = 4
    QUERY_LENGTHS = 5
    KV_LENGTHS = 6
    BLOCK_TABLE = 14
    QUERY_ROPE = 24
    KEY_ROPE = 25


# The values of its sparse_mode. By default there is a mask only if one is among the inputs.
DEFAULT_MODE = "0"
CAUSAL_MODE = "3"


def reader_for(sheet: Sheet) -> RowReader | None:
    """Return a reader if the sheet is one of msModeling's tables."""
    if not sheet.positions(_DURATION_COLUMNS):
        return None
    if sheet.has(*_MESSAGE_COLUMNS):
        return _CollectiveReader(sheet)
    if sheet.has("input_shapes"):
        return _KernelReader(sheet)
    return None


class _Reader(RowReader):
    """What all the tables share. The file's name gives the kernel, and its folder the software."""

    def __init__(self, sheet: Sheet) -> None:
        self._header = sheet.header
        self._kernel = re.split(r"\W", sheet.path.name)[0]
        versions = _VERSIONS_FOLDER.fullmatch(sheet.path.absolute().parent.name)
        self._software = versions.groupdict() if versions else {}
        self._duration_positions = sheet.positions(_DURATION_COLUMNS).values()
        self._mark = sheet.decimal_mark(self._duration_positions)
        self._source_position = sheet.find("source")

    def label(self, row: Row) -> str:
        return self._kernel

    def case(self, row: Row) -> Case:
        skip_if_predicted(row, self._source_position)
        return self._shape_case(row)._replace(software=self._software, kernel=self._kernel)

    def latency_us(self, row: Row) -> float:
        for position in self._duration_positions:
            if not _NEVER_MEASURED.fullmatch(clean(row[position]).lower()):
                return positive_time(row[position], self._mark, self._header[position])
        raise Skipped("a placeholder that was never measured")

    @abstractmethod
    def _shape_case(self, row: Row) -> Case:
        """Return the case as far as the row's own cells give it."""


class _CollectiveReader(_Reader):
    def __init__(self, sheet: Sheet) -> None:
        super().__init__(sheet)
        kinds = [kind for kind in COLLECTIVES if kind.replace("_", "") in self._kernel.lower()]
        self._kind = kinds[0] if kinds else None
        self._positions = sheet.positions(_MESSAGE_COLUMNS)

    def _shape_case(self, row: Row) -> Case:
        if self._kind is None:
            raise Skipped(
                "the file is not named after one of our collectives, as in hcom_allReduce_.csv"
            )
        size = self._number(row, "message_bytes")
        ranks = self._number(row, "num_devices")
        if self._number(row, "topology_tier") == Tier.ACROSS_MACHINES:
            raise Skipped("across machines, whose number is not recorded")
        if self._kind in SHARDED:
            size *= ranks
        return Case("collective", {"kind": self._kind, "bytes": size, "ranks": ranks}, METHOD)

    def _number(self, row: Row, key: str) -> int:
        return whole_number(row[self._positions[key]], self._mark, key)


class _KernelReader(_Reader):
    def __init__(self, sheet: Sheet) -> None:
        super().__init__(sheet)
        self._call_of = CallCells(sheet)
        runtime_keys = [key for key in sheet.keys if key.startswith("runtime_")]
        self._runtime_positions = sheet.positions(runtime_keys)
        self._attention_case = _ATTENTION_KERNELS.get(self._kernel.lower())

    def _shape_case(self, row: Row) -> Case:
        if self._attention_case:
            runtime = self._runtime(row)
            if runtime.get("actual_seq_lengths_kv_values"):
                call = self._call_of(row)
                return self._attention_case(call, runtime, _requests(call, runtime))
        return kernel_case(self._kernel, row, self._call_of, METHOD)

    def _runtime(self, row: Row) -> _Runtime:
        return {
            key.removeprefix("runtime_"): clean(row[position])
            for key, position in self._runtime_positions.items()
        }


def _requests(call: Call, runtime: _Runtime) -> Fields:
    """Return the fields that every kind of attention has, if the requests are all alike."""
    q_lens, kv_lens = _request_lengths(call, runtime)
    if len(q_lens) != len(kv_lens):
        raise DataError(f"it has {len(q_lens)} query lengths but {len(kv_lens)} KV lengths")
    if len(set(q_lens)) != 1 or len(set(kv_lens)) != 1:
        raise Skipped("a batch of unequal lengths")
    return {
        "batch": len(kv_lens),
        "q_len": q_lens[0],
        "kv_len": kv_lens[0],
        "heads": call.input(Slot.QUERY).dims[1],  # N is the second axis of both TND and BNSD.
        "dtype": call.input(Slot.KEY).dtype,
    }


def _request_lengths(call: Call, runtime: _Runtime) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the query length of each request, and the KV length of each.

    A layout's letters are its axes: all Tokens, Batch, Sequence, Number of heads, head Dimension.
    """
    query = call.input(Slot.QUERY).dims
    kv_lens = whole_numbers(runtime["actual_seq_lengths_kv_values"])
    layout = runtime.get("input_layout", "").upper()
    if layout.startswith("BNSD") and len(query) == 4:
        batch, _, q_len, _ = query
        return (q_len,) * batch, kv_lens
    if not (layout.startswith("TND") and len(query) == 3):
        raise Skipped(UNFAMILIAR_LAYOUT)
    tokens, _, _ = query
    q_lens = _differences(whole_numbers(runtime.get("actual_seq_lengths_values", "")))
    if sum(q_lens) != tokens:
        raise Skipped("query lengths are not recorded, or the batch is padded")
    # With no block table, the KV lengths are running sums too.
    if len(call.input(Slot.KEY).dims) == 3 and not call.input(Slot.BLOCK_TABLE).dims:
        kv_lens = _differences(kv_lens)
    return q_lens, kv_lens


def _differences(running_sums: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(end - start for start, end in pairwise((0, *running_sums)))


def _fused_attention(call: Call, runtime: _Runtime, requests: Fields) -> Case:
    """Read FusedInferAttentionScore, which runs MLA if its query has a separate RoPE part."""
    if call.input(Slot.QUERY_ROPE).dims:
        return _mla(call, runtime, requests)
    return _attention(call, runtime, requests)


def _mla(call: Call, runtime: _Runtime, requests: Fields) -> Case:
    head_dim = call.input(Slot.QUERY).dims[-1]
    if _attribute(runtime, "num_key_value_heads") != "1" or head_dim <= _WIDEST_EXPANDED_MLA_HEAD:
        raise Skipped("MLA with its keys expanded to every head")
    fields = requests | {"kv_lora_rank": head_dim, "rope_dim": call.input(Slot.QUERY_ROPE).dims[-1]}
    return Case("mla", fields, METHOD)


def _attention(call: Call, runtime: _Runtime, requests: Fields) -> Case:
    mode = _attribute(runtime, "sparse_mode")
    is_decode = requests["q_len"] == 1
    sees_every_key = mode == DEFAULT_MODE and (is_decode or not call.input(Slot.MASK).dims)
    if not (mode == CAUSAL_MODE or sees_every_key):
        raise Skipped("the window or the mask is not recorded")
    kv_heads = _attribute(runtime, "num_key_value_heads")
    fields = requests | {
        "kv_heads": requests["heads"] if kv_heads == "0" else kv_heads,
        "head_dim": call.input(Slot.QUERY).dims[-1],
        "causal": is_decode or mode == CAUSAL_MODE,
    }
    return Case("attention", fields, METHOD, assumed=_NO_CACHE_WRITE if is_decode else "")


def _indexer(call: Call, runtime: _Runtime, requests: Fields) -> Case:
    fields = requests | {"head_dim": call.input(Slot.QUERY).dims[-1], "topk": _topk(call.output)}
    return Case("indexer", fields, METHOD)


def _sparse_attention(call: Call, runtime: _Runtime, requests: Fields) -> Case:
    fields = requests | {"kind": "dsa", "topk": _topk(call.input(_SPARSE_INDICES_SLOT))}
    return Case("sparse_attention", fields, METHOD)


def _attribute(runtime: _Runtime, key: str) -> str:
    """Return a whole number as text, though a spreadsheet may have saved 3 as 3.0."""
    return runtime.get(key, "").removesuffix(".0")


def _topk(indices: Tensor) -> int:
    if not indices.dims:
        raise Skipped(UNFAMILIAR_LAYOUT)
    return indices.dims[-1]


# The kernels whose shapes can be read only with the Runtime columns.
_ATTENTION_KERNELS = {
    "fusedinferattentionscore": _fused_attention,
    "lightningindexer": _indexer,
    "sparseflashattention": _sparse_attention,
}
