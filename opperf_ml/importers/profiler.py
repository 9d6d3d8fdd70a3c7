"""Ascend profiles: torch_npu's `kernel_details.csv` and msprof's `op_summary_*.csv`."""

from operator import itemgetter
from typing import Any

from opperf_ml.core.errors import DataError
from opperf_ml.data.tables.numerals import positive_time
from opperf_ml.data.tables.sheet import Row, Sheet
from opperf_ml.importers.cann import tensors
from opperf_ml.importers.cann.kernels import kernel_case
from opperf_ml.importers.cann.tensors import CallCells, clean
from opperf_ml.importers.tally import Case, Layout, Skipped

METHOD = "profiler"
_TYPE, _DURATION = ("type", "op_type"), ("duration_us", "task_duration_us")
_COLLECTIVES = {
    f"hcom_{kind.replace('_', '')}": kind for kind in ("all_reduce", "all_gather", "reduce_scatter")
}
COLUMNS = {*_TYPE, *_DURATION, *tensors.KEYS, "name", "op_name"}


def layout(sheet: Sheet) -> Layout | None:
    kernel, duration = sheet.find(*_TYPE), sheet.find(*_DURATION)
    if kernel is None or duration is None:
        return None
    if not sheet.has("input_shapes"):
        raise DataError(
            f"{sheet.path} is a profile without shapes (Level0). Profile again with experimental_config="
            "_ExperimentalConfig(profiler_level=ProfilerLevel.Level1, aic_metrics=AiCMetrics.PipeUtilization)"
        )
    call_of, hf32 = CallCells(sheet), sheet.positions(["hf32_eligible"]).values()
    message, blocks = (
        sheet.positions(["message_bytes", "ranks"]).values(),
        sheet.find("block_num", "block_dim"),
    )
    mark = sheet.decimal_mark([duration])

    def case(row: Row) -> Case:
        if message and clean(row[kernel]).lower().startswith("hcom"):
            found = _collective(clean(row[kernel]), *(row[position] for position in message))
        else:
            found = kernel_case(clean(row[kernel]), row, call_of, METHOD)
        if (
            found.op == "gemm"
            and found.fields["dtype"] == "fp32"
            and any(clean(row[i]).upper() == "YES" for i in hf32)
        ):
            raise Skipped("computed in HF32, not fp32")
        return found._replace(kernel=clean(row[kernel]))

    return Layout(
        label=lambda row: clean(row[kernel]) or "N/A",
        case=case,
        latency_us=lambda row: positive_time(row[duration], mark, sheet.header[duration]),
        identity=itemgetter(kernel, *call_of.positions.values(), *hf32, *message),
        cores=None if blocks is None else lambda row: clean(row[blocks]),
    )


def _collective(kernel: str, size: Any, ranks: Any) -> Case:
    """`size` is what one rank gives to a gather, or gets from a scatter."""
    if not (kind := _COLLECTIVES.get(kernel.lower().strip("_"))):
        raise Skipped("no op of ours matches the kernel")
    if not (size and ranks):
        raise Skipped("message sizes and ranks are not recorded")
    if int(ranks) > 8:
        raise Skipped("more than 8 ranks, on a number of machines that is not recorded")
    fields = {
        "kind": kind,
        "bytes": int(size) * (1 if kind == "all_reduce" else int(ranks)),
        "ranks": ranks,
    }
    return Case(
        "collective",
        fields,
        METHOD,
        assumed="a collective's time includes waiting for the other ranks",
    )
