"""What the exporters share: choosing the grids, predicting them, and writing them into a folder.

A grid is many shapes of one op at one dtype. An exporter states in `EXPRESSIBLE` the ops that its
format has a place for, and the dtypes of each. An op that has no dtype lists the empty string.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from opperf_ml.core.errors import DataError, UsageError
from opperf_ml.data.tables.sheet import open_sheet
from opperf_ml.data.tables.write import write_columns
from opperf_ml.exporters.dense_grid import dense_grid
from opperf_ml.importers.row_reader import PREDICTED
from opperf_ml.ops import FAMILIES
from opperf_ml.ops.family import Columns

log = logging.getLogger(__name__)

Record = dict[str, Any]  # One row, by the title of each column.
Expressible = Mapping[str, Sequence[str]]


class _Estimates(Protocol):
    @property
    def predicted_us(self) -> np.ndarray: ...

    @property
    def source(self) -> np.ndarray: ...


Estimator = Callable[[str, Columns], _Estimates]  # Such as `Predictor.estimate_many`.


@dataclass(frozen=True)
class PredictedGrid:
    """The shapes of one op at one dtype, with the latency and the source of each answer."""

    op: str
    dtype: str
    columns: Columns
    latency_us: np.ndarray
    source: np.ndarray

    def __iter__(self) -> Iterator[tuple[Record, float, str]]:
        """Yield each shape, its latency, and the text that marks its row as predicted."""
        rows = zip(*(column.tolist() for column in self.columns.values()), strict=True)
        answers = zip(rows, self.latency_us.tolist(), self.source.tolist(), strict=True)
        for row, latency_us, source in answers:
            shape = dict(zip(self.columns, row, strict=True))
            yield shape, latency_us, f"{PREDICTED} ({source})"

    @property
    def is_trained(self) -> bool:
        """Whether a model of this very chip answered for any of the shapes."""
        return bool((self.source == "model").any())


def wanted_grids(
    expressible: Expressible, op: str | None, dtype: str | None
) -> list[tuple[str, str]]:
    """Return each (op, dtype) of a format that fits the user's choice, where None fits any."""
    if op and op not in expressible:
        raise UsageError(f"this format has no table for {op}; it takes {', '.join(expressible)}")
    offered = []
    for name in [op] if op else expressible:
        offered += [(name, offered_dtype) for offered_dtype in expressible[name]]
    if dtype is None:
        return offered
    chosen = [(name, its_dtype) for name, its_dtype in offered if its_dtype in (dtype, "")]
    if not chosen:
        dtypes = ", ".join(its_dtype for _, its_dtype in offered)
        raise UsageError(f"this format has no {dtype} rows for {op}; it takes {dtypes}")
    return chosen


def predict_grid(estimate: Estimator, op: str, dtype: str, columns: Columns) -> PredictedGrid:
    """Predict some shapes. Columns that are not fields of the op are kept for the exporter."""
    fields = {name: column for name, column in columns.items() if name in FAMILIES[op].names}
    if dtype:
        any_column = next(iter(columns.values()))
        fields["dtype"] = np.full(len(any_column), dtype)
    answers = estimate(op, fields)
    return PredictedGrid(
        op=op,
        dtype=dtype,
        columns=columns,
        latency_us=np.asarray(answers.predicted_us),
        source=np.asarray(answers.source),
    )


def predict_grids(
    estimate: Estimator, expressible: Expressible, op: str | None, dtype: str | None
) -> list[PredictedGrid]:
    """Predict the dense grids that the user named.

    If they left the op or the dtype open, that means each one that this chip's model was trained
    on. The collectives come too, trained or not, since no LLM runs on two devices without them.
    """
    grids = [
        predict_grid(estimate, grid_op, grid_dtype, dense_grid(grid_op))
        for grid_op, grid_dtype in wanted_grids(expressible, op, dtype)
    ]
    if any(grid.is_trained for grid in grids):
        return [grid for grid in grids if grid.is_trained or FAMILIES[grid.op].across_devices]
    if not op:
        raise DataError(
            "no model of this chip covers these grids;"
            " train one, or name an `op=` to export estimates"
        )
    log.warning(
        "the model has no measurements among these %s shapes, so every row is an estimate", op
    )
    return grids[:1]  # A format lists the op's usual dtype first.


def write_merged(
    folder: Path,
    files: Mapping[Path, list[Record]],
    answer_columns: Collection[str],
    chip_column: str | None = None,
) -> dict[Path, int]:
    """Add records to files. Nothing is written until every file is known to take them.

    Measurements cost device time, so an export changes nothing but an earlier export.

    Args:
        folder: The folder that the user named.
        files: The new records of each file in it.
        answer_columns: A new record replaces an earlier one that differs from it only in these.
        chip_column: The column, if any, that names the chip. A file's rows must agree in it.

    Returns:
        The number of rows that each file now has.
    """
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; this format needs `out=` to be a folder")
    merged = {}
    for path, new_records in files.items():
        records = _earlier_export(path) + new_records
        if chip_column:
            _refuse_mixed_chips(path, records, chip_column)
        shape_columns = [title for title in new_records[0] if title not in answer_columns]
        merged[path] = _last_of_each(records, shape_columns)
    for path, records in merged.items():
        titles = files[path][0].keys()
        columns = [(title, [record.get(title) for record in records]) for title in titles]
        write_columns(path, columns)
    return {path: len(records) for path, records in merged.items()}


def _earlier_export(path: Path) -> list[Record]:
    """Return the records that a file already has, and refuse one that we did not write."""
    if not path.exists():
        return []
    with open_sheet(path, known=["source"]) as sheet:
        source_position = sheet.find("source")
        rows = [row for _, row in sheet.rows]
    if source_position is None or not all(PREDICTED in str(row[source_position]) for row in rows):
        raise DataError(
            f"{path} holds rows that opperf-ml did not predict; export to another folder"
        )
    return [dict(zip(sheet.header, row, strict=False)) for row in rows]


def _refuse_mixed_chips(path: Path, records: list[Record], chip_column: str) -> None:
    chips = {str(record[chip_column]) for record in records if chip_column in record}
    if len(chips) > 1:
        raise DataError(f"{path} would mix {' and '.join(sorted(chips))}; export to another folder")


def _last_of_each(records: list[Record], shape_columns: list[str]) -> list[Record]:
    """Keep the last record of each shape. They are compared as text, which is all that CSV has."""
    by_shape = {}
    for record in records:
        shape = tuple(str(record.get(title)) for title in shape_columns)
        by_shape[shape] = record
    return list(by_shape.values())
