"""Filling another tool's database from a model."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.core.errors import DataError, UsageError
from opperf_ml.data.tables.sheet import open_sheet
from opperf_ml.data.tables.write import write_columns
from opperf_ml.exporters.dense_grid import Columns, dense_grid
from opperf_ml.importers.tally import PREDICTED
from opperf_ml.ops import FAMILIES

log = logging.getLogger(__name__)

Record = dict[str, Any]
Estimator = Callable[[str, Columns], Any]  # `Predictor.estimate_many`


@dataclass(frozen=True)
class PredictedGrid:
    """One op at one dtype."""

    op: str
    dtype: str  # Empty for `collective`.
    columns: Columns
    latency_us: np.ndarray
    source: np.ndarray

    def __iter__(self) -> Iterator[tuple[Record, float, str]]:
        """Each shape, its latency and its mark."""
        shapes = zip(*(column.tolist() for column in self.columns.values()), strict=True)
        for shape, latency_us, source in zip(
            shapes, self.latency_us.tolist(), self.source.tolist(), strict=True
        ):
            yield dict(zip(self.columns, shape, strict=True)), latency_us, f"{PREDICTED} ({source})"


def predict_grids(
    estimate: Estimator, expressible: Mapping[str, Sequence[str]], op: str | None, dtype: str | None
) -> list[PredictedGrid]:
    """What the user named. What they left open is every op and dtype that the model was trained on, and the
    collectives, without which no model runs on two devices."""
    grids = [
        predict_grid(estimate, name, each, dense_grid(name))
        for name, each in wanted(expressible, op, dtype)
    ]
    trained = [grid for grid in grids if (grid.source == "model").any()]
    if trained:
        return [
            grid
            for grid in grids
            if grid.op == "collective" or any(grid is each for each in trained)
        ]
    if not op:
        raise DataError(
            "no model of this chip covers these grids; train one, or name an `op=` to export estimates"
        )
    log.warning(
        "the model has no measurements among these %s shapes, so every row is an estimate", op
    )
    return grids[:1]


def wanted(
    expressible: Mapping[str, Sequence[str]], op: str | None, dtype: str | None
) -> list[tuple[str, str]]:
    if op and op not in expressible:
        raise UsageError(f"this format has no table for {op}; it takes {', '.join(expressible)}")
    pairs = [
        (name, each)
        for name, dtypes in expressible.items()
        for each in dtypes
        if op in (None, name)
    ]
    if not (pairs := [(name, each) for name, each in pairs if dtype in (None, each) or not each]):
        raise UsageError(
            f"this format has no {dtype} rows for {op}; it takes {', '.join(expressible[op or 'gemm'])}"
        )
    return pairs


def write_merged(
    folder: Path, files: Mapping[Path, list[Record]], answers: Collection[str], alike: str = ""
) -> dict[Path, int]:
    """Add the records to each file, in place of those that differ only in `answers`. Returns each file's rows.

    Measurements cost device time, so an export changes nothing but an earlier export. A file's rows must agree in
    the column `alike`.
    """
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; this format needs `out=` to be a folder")
    merged = {}
    for path, records in files.items():
        titles = [title for title in records[0] if title not in answers]
        both = [*_earlier(path), *records] if path.exists() else records
        if len(values := {str(each[alike]) for each in both if alike in each}) > 1:
            raise DataError(
                f"{path} would mix {' and '.join(sorted(values))}; export to another folder"
            )
        merged[path] = list(
            {tuple(str(each.get(title)) for title in titles): each for each in both}.values()
        )
    for path, records in merged.items():
        write_columns(
            path, [(title, [record.get(title) for record in records]) for title in files[path][0]]
        )
    return {path: len(records) for path, records in merged.items()}


def _earlier(path: Path) -> list[Record]:
    with open_sheet(path, ["source"]) as sheet:
        source, rows = sheet.find("source"), [row for _, row in sheet.rows]
        if source is None or not all(PREDICTED in str(row[source]) for row in rows):
            raise DataError(
                f"{path} holds rows that opperf-ml did not predict; export to another folder"
            )
        return [dict(zip(sheet.header, row, strict=False)) for row in rows]


def predict_grid(estimate: Estimator, op: str, dtype: str, columns: Columns) -> PredictedGrid:
    fields = {name: column for name, column in columns.items() if name in FAMILIES[op].names}
    if dtype:
        fields["dtype"] = np.full(len(next(iter(columns.values()))), dtype)
    answers = estimate(op, fields)
    return PredictedGrid(
        op, dtype, columns, np.asarray(answers.predicted_us), np.asarray(answers.source)
    )
