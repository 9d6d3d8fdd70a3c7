"""The CSVs of aiconfigurator-npu, which hold event timings of whole vLLM-Ascend layer calls.

They look like msModeling's. But a script wrote the formats of their tensors, and only `Quant Type`
says what really ran.
"""

from abc import abstractmethod
from collections.abc import Mapping

from opperf_ml.core.errors import DataError
from opperf_ml.core.fields import column_key
from opperf_ml.data.tables.numerals import plain_number, positive_time
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.importers.cann.tensors import CallCells, clean
from opperf_ml.importers.row_reader import Case, Fields, RowReader, Skipped

METHOD = "aiconfigurator-npu"

# These two go from their columns to our fields.
_MOE_SIZES = {
    "num_tokens": "tokens",
    "hidden_size": "hidden",
    "intermediate_size": "intermediate",
    "num_experts": "experts",
    "topk": "topk",
    "ep_size": "ep",
}
_ATTENTION_SIZES = {
    "batch": "batch",
    "seq_len": "kv_len",
    "num_heads": "heads",
    "num_kv_heads": "kv_heads",
    "head_size": "head_dim",
}
COLUMNS = {*_MOE_SIZES, *_ATTENTION_SIZES, "quant_type", "op_type", "average_duration_us"}

_PREFILL = "attention_context"
_DECODE = "attention_generation"


def reader_for(sheet: Sheet) -> RowReader | None:
    """Return a reader if the sheet is one of aiconfigurator-npu's three tables."""
    duration_position = sheet.find("average_duration_us")
    type_position = sheet.find("quant_type", "op_type")
    if duration_position is None or type_position is None:
        return None
    if sheet.has("seq_len"):
        return _AttentionReader(sheet, duration_position, type_position)
    if not sheet.has("quant_type"):
        return None
    if any(sheet.has(key) for key in _MOE_SIZES):
        return _MoeReader(sheet, duration_position, type_position)
    return _GemmReader(sheet, duration_position, type_position)


class _Reader(RowReader):
    """What the three tables share. Their type column is `Quant Type`, or attention's `Op Type`."""

    op: str
    size_columns: Mapping[str, str] = {}

    def __init__(self, sheet: Sheet, duration_position: int, type_position: int) -> None:
        self._duration_position = duration_position
        self._duration_title = sheet.header[duration_position]
        self._type_position = type_position
        self._call_of = CallCells(sheet)
        self._mark = sheet.decimal_mark([duration_position])
        self._size_positions = sheet.positions(self.size_columns)
        if missing := [key for key in self.size_columns if not sheet.has(key)]:
            raise DataError(
                f"{sheet.path} looks like aiconfigurator-npu's {self.op} table,"
                f" but lacks {', '.join(missing)}"
            )

    def label(self, row: Row) -> str:
        return self.op

    def case(self, row: Row) -> Case:
        return Case(self.op, self._fields(row), METHOD)

    def latency_us(self, row: Row) -> float:
        return positive_time(row[self._duration_position], self._mark, self._duration_title)

    @abstractmethod
    def _fields(self, row: Row) -> Fields:
        """Return the shape of the row."""

    def _sizes(self, row: Row) -> Fields:
        return {
            self.size_columns[key]: plain_number(row[position], self._mark, key)
            for key, position in self._size_positions.items()
        }


class _GemmReader(_Reader):
    op = "gemm"

    def _fields(self, row: Row) -> Fields:
        call = self._call_of(row)
        activations = call.input(0).dims
        weight = call.input(1).dims
        if len(activations) != 2 or len(weight) != 2 or activations[1] != weight[1]:
            raise DataError(
                f"the input shapes are {activations} and {weight}; they must be m,k;n,k"
            )
        m, k = activations
        n, _ = weight
        return {"m": m, "n": n, "k": k, "dtype": row[self._type_position]}


class _MoeReader(_Reader):
    op = "moe"
    size_columns = _MOE_SIZES

    def _fields(self, row: Row) -> Fields:
        return self._sizes(row) | {"dtype": row[self._type_position]}


class _AttentionReader(_Reader):
    op = "attention"
    size_columns = _ATTENTION_SIZES

    def _fields(self, row: Row) -> Fields:
        fields = self._sizes(row)
        dtype = self._call_of(row).input(0).dtype
        phase = column_key(clean(row[self._type_position]))
        if phase not in (_PREFILL, _DECODE):
            raise Skipped("an unknown Op Type")
        if clean(fields["kv_heads"]) in ("0", "0.0"):  # Every head has its own keys and values.
            fields["kv_heads"] = fields["heads"]
        return fields | {"q_len": fields["kv_len"] if phase == _PREFILL else 1, "dtype": dtype}
