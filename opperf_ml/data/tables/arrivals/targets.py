"""A request's own targets for TTFT and TPOT, where a log has columns for them."""

import math
from array import array

import numpy as np

from opperf_ml.data.tables.arrivals.cells import is_missing
from opperf_ml.data.tables.arrivals.layouts import TPOT_TARGET_UNITS_US, TTFT_TARGET_UNITS_US
from opperf_ml.data.tables.numerals import positive_time
from opperf_ml.data.tables.sheet import Row, Sheet


class TargetReader:
    """Gathers each request's two targets. One that is blank is infinite."""

    def __init__(self, sheet: Sheet, mark: str | None) -> None:
        self._header = sheet.header
        self._mark = mark
        self._columns = [_find(sheet, TTFT_TARGET_UNITS_US), _find(sheet, TPOT_TARGET_UNITS_US)]
        self._has_targets = any(self._columns)
        self._targets_us = array("d")

    def add(self, row: Row) -> None:
        if self._has_targets:
            self._targets_us.extend(self._target_us(row, column) for column in self._columns)

    def in_order(self, order: np.ndarray) -> np.ndarray | None:
        if not self._has_targets:
            return None
        return np.array(self._targets_us).reshape(-1, 2)[order]

    def _target_us(self, row: Row, column: tuple[int, float] | None) -> float:
        if column is None:
            return math.inf
        position, unit_us = column
        if is_missing(row[position]):
            return math.inf
        return unit_us * positive_time(row[position], self._mark, self._header[position])


def _find(sheet: Sheet, units_us: dict[str, float]) -> tuple[int, float] | None:
    """The position and the unit of the first of these columns that the sheet has."""
    for key, unit_us in units_us.items():
        position = sheet.find(key)
        if position is not None:
            return position, unit_us
    return None
