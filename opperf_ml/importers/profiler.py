"""Ascend profiles: torch_npu's `kernel_details.csv`, and msprof's `op_summary_*.csv`."""

from operator import itemgetter

from opperf_ml.core.errors import DataError
from opperf_ml.data.tables.numerals import positive_time
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.importers.cann import kernels, tensors
from opperf_ml.importers.cann.tensors import CallCells, clean
from opperf_ml.importers.row_reader import Case, RowReader, Skipped, skip_if_across_machines

METHOD = "profiler"

# Each as kernel_details.csv and as op_summary_*.csv call it.
_TYPE_COLUMNS = ("type", "op_type")
_DURATION_COLUMNS = ("duration_us", "task_duration_us")
COLUMNS = {*_TYPE_COLUMNS, *_DURATION_COLUMNS, *tensors.KEYS, "name", "op_name"}

# Only the sheet that `profiler_db` makes has these.
_MESSAGE_COLUMNS = ("message_bytes", "ranks")
_COLLECTIVES = {
    "hcom_allreduce": "all_reduce",
    "hcom_allgather": "all_gather",
    "hcom_reducescatter": "reduce_scatter",
}
_WAITING_INCLUDED = "a collective's time includes waiting for the other ranks"


def reader_for(sheet: Sheet) -> RowReader | None:
    """Return a reader if the sheet is a profile. One without shapes is refused."""
    type_position = sheet.find(*_TYPE_COLUMNS)
    duration_position = sheet.find(*_DURATION_COLUMNS)
    if type_position is None or duration_position is None:
        return None
    if not sheet.has("input_shapes"):
        raise DataError(
            f"{sheet.path} is a profile without shapes (Level0). Profile again with"
            " experimental_config=_ExperimentalConfig(profiler_level=ProfilerLevel.Level1,"
            " aic_metrics=AiCMetrics.PipeUtilization)"
        )
    return ProfileReader(sheet, type_position, duration_position)


class ProfileReader(RowReader):
    """Reads the rows of a profile.

    Attributes:
        call: Gives a row's tensors.
        cells: Picks out the cells that say what a row ran.
    """

    def __init__(self, sheet: Sheet, type_position: int, duration_position: int) -> None:
        self._type_position = type_position
        self._duration_position = duration_position
        self._duration_title = sheet.header[duration_position]
        self.call = CallCells(sheet)
        self._hf32_position = sheet.find("hf32_eligible")
        self._message_positions = sheet.positions(_MESSAGE_COLUMNS)
        self._mark = sheet.decimal_mark([duration_position])

        case_positions = sheet.positions([*tensors.KEYS, "hf32_eligible", *_MESSAGE_COLUMNS])
        self.cells = itemgetter(type_position, *case_positions.values())
        self.case_cells = self.cells
        cores_position = sheet.find("block_num", "block_dim")
        if cores_position is not None:
            self.cores = lambda row: clean(row[cores_position])

    def label(self, row: Row) -> str:
        return clean(row[self._type_position]) or "N/A"

    def case(self, row: Row) -> Case:
        kernel = clean(row[self._type_position])
        if self._message_positions and kernels.is_collective(kernel):
            case = self._collective(kernel, row)
        else:
            case = kernels.kernel_case(kernel, row, self.call, METHOD)
        if kernels.is_product(kernel) and case.fields["dtype"] == "fp32" and self._is_hf32(row):
            raise Skipped("computed in HF32, not fp32")
        return case._replace(kernel=kernel)

    def latency_us(self, row: Row) -> float:
        return positive_time(row[self._duration_position], self._mark, self._duration_title)

    def _is_hf32(self, row: Row) -> bool:
        return self._hf32_position is not None and clean(row[self._hf32_position]).upper() == "YES"

    def _collective(self, kernel: str, row: Row) -> Case:
        kind = _COLLECTIVES.get(kernel.lower().strip("_"))
        if kind is None:
            raise Skipped(kernels.NO_MATCHING_OP)
        message = {key: row[position] for key, position in self._message_positions.items()}
        if not (message.get("message_bytes") and message.get("ranks")):
            raise Skipped(kernels.NO_MESSAGE_SIZES)
        ranks = int(message["ranks"])
        skip_if_across_machines(ranks)
        size = int(message["message_bytes"])
        if kind != "all_reduce":
            size *= ranks  # It was what one rank gives to a gather, or gets from a scatter.
        fields = {"kind": kind, "bytes": size, "ranks": message["ranks"]}
        return Case("collective", fields, METHOD, assumed=_WAITING_INCLUDED)
