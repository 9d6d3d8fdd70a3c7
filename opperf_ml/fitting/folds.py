"""Cross-validation. Each fold refits every part, so that no part has seen the rows that it is scored on."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from sklearn.model_selection import KFold

from opperf_ml.bundle.regime import Layer
from opperf_ml.bundle.roofline import Roofline
from opperf_ml.data.rows import Rows
from opperf_ml.features import Description
from opperf_ml.fitting import trees
from opperf_ml.fitting.smooth import LEAST_CORRECTED_ROWS, Smooth, Start, fit_smooth, groups
from opperf_ml.hardware.host import host_profile

FOLDS = 5

Settings = Mapping[str, float]
Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with ThreadPoolExecutor(min(host_profile().cores, FOLDS + 1)) as pool:
        return list(pool.map(work, items))


def final_layer(start: Start, smooth: Smooth, settings: Settings, seed: int) -> Layer:
    layer = Layer(start.hardware, start.family.formulas, smooth.roofline, smooth.fitted.trend)
    layer, booster = layer.scaled(settings["trend_share"]), boost_residual(smooth, settings, seed)
    if not booster:
        return layer
    flat = trees.flatten(booster)
    return replace(layer, trees=flat.with_first_input_zero() if smooth.borrows else flat)


def boost_residual(smooth: Smooth, settings: Settings, seed: int) -> "trees.xgboost.Booster | None":
    """The trees learn what the trend misses on rows that it has not seen, which is what it will miss in use."""
    if len(smooth.residuals) < LEAST_CORRECTED_ROWS:
        return None
    target = smooth.residuals - settings["trend_share"] * smooth.fitted.left_out
    return trees.boost(smooth.taught, target, settings, seed)


@dataclass(frozen=True)
class _Part:
    """One group's rows in one fold, with all that does not depend on the settings."""

    rows: np.ndarray
    smooth: Smooth
    inputs: np.ndarray  # As the booster takes them.
    trend: np.ndarray


class CrossValidation:
    def __init__(self, start: Start, shapes: Description, rows: Rows, seed: int) -> None:
        self._seed, family = seed, start.family
        self.folds = _assign_folds(shapes, seed)
        chosen = [self.folds != fold for fold in range(FOLDS + 1)]  # The last leaves nothing out.
        *fits, self.whole = side_by_side(
            lambda kept: fit_smooth(
                start, shapes[kept], rows.latency_us[kept], rows.timed_by[kept]
            ),
            chosen,
        )
        # A regime's only row has nothing to learn from when it is left out, and keeps the analytical answer.
        self.roofline_us = Roofline.analytical(family, start.hardware).time_us(shapes)
        self._base_log_us = np.log(self.roofline_us)
        self._parts = []
        for fold, fit in enumerate(fits):
            for group, own in groups(shapes.regimes, rows.timed_by).items():
                smooth = fit.get(group) or next(
                    (fit[other] for other in fit if other.regime == group.regime), None
                )
                if smooth and len(out := np.flatnonzero((self.folds == fold) & own)):
                    inputs = smooth.roofline.inputs(shapes[out])
                    self.roofline_us[out] = smooth.roofline.time_us(shapes[out])
                    self._base_log_us[out] = smooth.base_log_us(family, shapes[out])
                    marked = np.pad(inputs, ((0, 0), (1, 0))) if smooth.borrows else inputs
                    self._parts.append(
                        _Part(out, smooth, marked, smooth.fitted.trend.predict(inputs))
                    )

    def predict_us(self, settings: Settings) -> np.ndarray:
        """Each row's prediction by the model that was fitted without its fold."""

        def correction(part: _Part) -> np.ndarray:
            booster = boost_residual(part.smooth, settings, self._seed)
            return settings["trend_share"] * part.trend + (
                booster.inplace_predict(part.inputs) if booster else 0
            )

        log_us = self._base_log_us.copy()
        for part, corrected in zip(self._parts, side_by_side(correction, self._parts), strict=True):
            log_us[part.rows] += corrected
        return np.exp(log_us)


def _assign_folds(shapes: Description, seed: int) -> np.ndarray:
    """By shape, so that no timing's row of a shape helps to predict another's."""
    firsts: dict[bytes, int] = {}
    twin_of = np.array(
        [firsts.setdefault(bytes(codes), row) for row, codes in enumerate(shapes.codes)]
    )
    folds, distinct = np.empty(len(shapes), np.intp), twin_of == np.arange(len(shapes))
    for number in np.unique(shapes.regimes):
        rows = np.flatnonzero((shapes.regimes == number) & distinct)
        if len(rows) < FOLDS:
            folds[rows] = (number + np.arange(len(rows))) % FOLDS
            continue
        for fold, (_, left_out) in enumerate(
            KFold(FOLDS, shuffle=True, random_state=seed).split(rows)
        ):
            folds[rows[left_out]] = fold
    return folds[twin_of]
