"""Cross-validation. Each fold refits every part, so that none has seen the rows it is scored on.

Rooflines and trends have no settings, so they are fitted once. Only the trees are fitted again for
each choice of settings.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from sklearn.model_selection import KFold

from opperf_ml.bundle.roofline import Roofline
from opperf_ml.core.constants import assumed
from opperf_ml.data.rows import Rows
from opperf_ml.features import Description
from opperf_ml.fitting.groups import Group, StartingPoint, group_members
from opperf_ml.fitting.layers import LayerSettings, boost_remainder
from opperf_ml.fitting.smooth import SmoothFit, fit_smooth
from opperf_ml.hardware.host import host_profile
from opperf_ml.ops import Family

FOLDS = assumed(5, "Five folds are the customary balance between time and rows left to fit on.")

Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map over threads. There are enough for every fold and the fit to all rows."""
    with ThreadPoolExecutor(min(host_profile().cores, FOLDS + 1)) as pool:
        return list(pool.map(work, items))


@dataclass(frozen=True)
class _LeftOut:
    """One group's rows in one fold, with all that does not depend on the settings."""

    rows: np.ndarray  # Indexes into all of the rows.
    smooth: SmoothFit  # Fitted without them.
    tree_inputs: np.ndarray
    trend: np.ndarray  # The trend's whole correction of each.


class CrossValidation:
    """A training's rows in folds, with the smooth fits that leave out each fold.

    Attributes:
        members: A mask of each group's rows.
        folds: Each row's fold.
        whole: Each group's fit to all of its rows.
        roofline_us: Each row's prediction by the roofline that was fitted without its fold.
    """

    def __init__(self, start: StartingPoint, shapes: Description, rows: Rows, seed: int) -> None:
        self.start = start
        self.shapes = shapes
        self.rows = rows
        self.seed = seed
        self.members = group_members(shapes.regimes, rows.timed_by)
        self.folds = _assign_folds(start.family, shapes, seed)
        # No row is in the last of these folds, so its fit leaves nothing out.
        *fold_fits, self.whole = side_by_side(self._fit_without, range(FOLDS + 1))

        # A regime's only row has nothing to learn from when it is left out, and keeps this answer.
        self.roofline_us = Roofline.analytical(start.family, start.hardware).time_us(shapes)
        self._backbone_log_us = np.log(self.roofline_us)
        self._left_out: list[_LeftOut] = []
        for fold, fits in enumerate(fold_fits):
            for group, in_group in self.members.items():
                smooth = _fit_for(group, fits)
                left_out = np.flatnonzero((self.folds == fold) & in_group)
                if smooth and len(left_out):
                    self._predict_smoothly(left_out, smooth)

    def predict_us(self, settings: LayerSettings) -> np.ndarray:
        """Each row's prediction by the model that was fitted without its fold."""

        def correction_of(left_out: _LeftOut) -> np.ndarray:
            by_trend = settings["trend_share"] * left_out.trend
            booster = boost_remainder(left_out.smooth, settings, self.seed)
            if booster is None:
                return by_trend
            return by_trend + booster.inplace_predict(left_out.tree_inputs)

        corrections = side_by_side(correction_of, self._left_out)
        log_us = self._backbone_log_us.copy()
        for left_out, correction in zip(self._left_out, corrections, strict=True):
            log_us[left_out.rows] += correction
        return np.exp(log_us)

    def _fit_without(self, fold: int) -> dict[Group, SmoothFit]:
        kept = self.folds != fold
        rows = self.rows[kept]
        return fit_smooth(self.start, self.shapes[kept], rows.latency_us, rows.timed_by)

    def _predict_smoothly(self, rows: np.ndarray, smooth: SmoothFit) -> None:
        """Record what a fit that has not seen these rows makes of them."""
        shapes = self.shapes[rows]
        inputs = smooth.roofline.inputs(shapes)
        self.roofline_us[rows] = smooth.roofline.time_us(shapes)
        self._backbone_log_us[rows] = smooth.backbone.log_us(self.start.family, shapes)
        trend = smooth.trend_fit.trend.predict(inputs)
        self._left_out.append(_LeftOut(rows, smooth, smooth.like_examples(inputs), trend))


def _fit_for(group: Group, fits: dict[Group, SmoothFit]) -> SmoothFit | None:
    """The group's fit; or, if all its rows were left out, that of its regime's largest group."""
    if group in fits:
        return fits[group]
    return next((fit for other, fit in fits.items() if other.regime == group.regime), None)


def _assign_folds(family: Family, shapes: Description, seed: int) -> np.ndarray:
    """Each row's fold. Rows of one shape share it, so that no timing or variant helps another."""
    first_row_of = _first_rows(shapes.codes[:, ~np.isin(family.names, family.tunable)])
    if not first_row_of.any():  # One shape's variants are all there is to learn from.
        first_row_of = _first_rows(shapes.codes)
    is_first = first_row_of == np.arange(len(shapes))
    folds = np.empty(len(shapes), np.intp)
    for regime in np.unique(shapes.regimes):
        rows = np.flatnonzero((shapes.regimes == regime) & is_first)
        if len(rows) < FOLDS:
            folds[rows] = (regime + np.arange(len(rows))) % FOLDS
            continue
        splits = KFold(FOLDS, shuffle=True, random_state=seed).split(rows)
        for fold, (_, left_out) in enumerate(splits):
            folds[rows[left_out]] = fold
    return folds[first_row_of]


def _first_rows(codes: np.ndarray) -> np.ndarray:
    """For each row, the first row that has the same shape."""
    firsts: dict[bytes, int] = {}
    return np.array([firsts.setdefault(bytes(shape), row) for row, shape in enumerate(codes)])
