"""Filling another tool's database from a model."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opperf_ml.core.errors import DataError, UsageError
from opperf_ml.data.formats.dense_grid import Columns, dense_grid
from opperf_ml.data.formats.sheet import open_sheet
from opperf_ml.data.formats.tally import PREDICTED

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
        for shape, latency_us, source in zip(shapes, self.latency_us.tolist(), self.source.tolist(), strict=True):
            yield dict(zip(self.columns, shape, strict=True)), latency_us, f"{PREDICTED} ({source})"


def predict_grids(
    estimate: Estimator, expressible: Mapping[str, Sequence[str]], op: str | None, dtype: str | None
) -> list[PredictedGrid]:
    """What the user named. What they left open is every op and dtype that the model was trained on."""
    if op and op not in expressible:
        raise UsageError(f"this format has no table for {op}; it takes {', '.join(expressible)}")
    wanted = [
        (name, each)
        for name, dtypes in expressible.items()
        for each in dtypes
        if op in (None, name) and (dtype in (None, each) or not each)
    ]
    if not wanted:
        raise UsageError(f"this format has no {dtype} rows for {op}; it takes {', '.join(expressible[op or 'gemm'])}")
    grids = [_predict(estimate, *each) for each in wanted]
    if trained := [grid for grid in grids if (grid.source == "model").any()]:
        return trained
    if not op:
        raise DataError("no model of this chip covers these grids; train one, or name an `op=` to export estimates")
    log.warning("the model has no measurements among these %s shapes, so every row is an estimate", op)
    return grids[:1]


def by_column(records: Sequence[Record]) -> list[tuple[str, list[Any]]]:
    return [(title, [record[title] for record in records]) for title in records[0]]


def check_replaceable(folder: Path, paths: Sequence[Path]) -> None:
    """Measurements cost device time, so an export replaces nothing but an earlier export."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; this format needs `out=` to be a folder")
    for path in paths:
        if path.exists() and not _is_ours(path):
            raise DataError(f"{path} holds rows that opperf-ml did not predict; export to another folder")


def _is_ours(path: Path) -> bool:
    with open_sheet(path, ["source"]) as sheet:
        source = sheet.find("source")
        return source is not None and all(PREDICTED in str(row[source]) for _, row in sheet.rows)


def _predict(estimate: Estimator, op: str, dtype: str) -> PredictedGrid:
    columns = dense_grid(op)
    fields = {name: column for name, column in columns.items() if name != "tp"}
    if dtype:
        fields["dtype"] = np.full(len(next(iter(columns.values()))), dtype)
    answers = estimate(op, fields)
    return PredictedGrid(op, dtype, columns, np.asarray(answers.predicted_us), np.asarray(answers.source))
