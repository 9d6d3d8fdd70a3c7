"""Cross-validation. Each fold refits every part, so that no part has seen the rows that it is scored on."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from sklearn.model_selection import KFold

from opperf_ml.features import Description
from opperf_ml.fitting import trees
from opperf_ml.fitting.smooth import LEAST_CORRECTED_ROWS, Smooth, fit_smooth
from opperf_ml.hardware import Hardware
from opperf_ml.hardware.host import host_profile
from opperf_ml.model.regime import Layer, RegimeModel
from opperf_ml.model.roofline import Roofline
from opperf_ml.ops import Family

FOLDS = 5

Settings = Mapping[str, float]
Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with ThreadPoolExecutor(min(host_profile().cores, FOLDS + 1)) as pool:
        return list(pool.map(work, items))


def final_layer(family: Family, hardware: Hardware, smooth: Smooth, settings: Settings, seed: int) -> Layer:
    layer = Layer(hardware, family.formulas, smooth.roofline, smooth.fitted.trend).scaled(settings["trend_share"])
    booster = boost_residual(smooth, settings, seed)
    return replace(layer, trees=trees.flatten(booster)) if booster else layer


def boost_residual(smooth: Smooth, settings: Settings, seed: int) -> "trees.xgboost.Booster | None":
    """The trees learn what the trend misses on rows that it has not seen, which is what it will miss in use."""
    if len(smooth.residuals) < LEAST_CORRECTED_ROWS:
        return None
    return trees.boost(
        smooth.inputs, smooth.residuals - settings["trend_share"] * smooth.fitted.left_out, settings, seed
    )


@dataclass(frozen=True)
class _Part:
    """One regime's rows in one fold, with all that does not depend on the settings."""

    rows: np.ndarray
    smooth: Smooth
    inputs: np.ndarray
    trend: np.ndarray


class CrossValidation:
    def __init__(
        self,
        family: Family,
        hardware: Hardware,
        shapes: Description,
        latency_us: np.ndarray,
        bases: Mapping[int, RegimeModel],
        seed: int,
    ) -> None:
        self._seed = seed
        self.folds = _assign_folds(shapes.regimes, seed)
        chosen = [self.folds != fold for fold in range(FOLDS + 1)]  # The last leaves nothing out.
        *fits, self.whole = side_by_side(
            lambda rows: fit_smooth(family, hardware, shapes[rows], latency_us[rows], bases), chosen
        )
        # A regime's only row has nothing to learn from when it is left out, and keeps the analytical answer.
        self.roofline_us = Roofline.analytical(family, hardware).time_us(shapes)
        self._base_log_us = np.log(self.roofline_us)
        self._parts = []
        for fold, fit in enumerate(fits):
            for number, smooth in fit.items():
                if len(rows := np.flatnonzero((self.folds == fold) & (shapes.regimes == number))):
                    inputs = smooth.roofline.inputs(shapes[rows])
                    self.roofline_us[rows] = smooth.roofline.time_us(shapes[rows])
                    self._base_log_us[rows] = smooth.base_log_us(family, shapes[rows])
                    self._parts.append(_Part(rows, smooth, inputs, smooth.fitted.trend.predict(inputs)))

    def predict_us(self, settings: Settings) -> np.ndarray:
        """Each row's prediction by the model that was fitted without its fold."""

        def correction(part: _Part) -> np.ndarray:
            booster = boost_residual(part.smooth, settings, self._seed)
            return settings["trend_share"] * part.trend + (booster.inplace_predict(part.inputs) if booster else 0)

        log_us = self._base_log_us.copy()
        for part, corrected in zip(self._parts, side_by_side(correction, self._parts), strict=True):
            log_us[part.rows] += corrected
        return np.exp(log_us)


def _assign_folds(regimes: np.ndarray, seed: int) -> np.ndarray:
    folds = np.empty(len(regimes), np.intp)
    for number in np.unique(regimes):
        rows = np.flatnonzero(regimes == number)
        if len(rows) < FOLDS:
            folds[rows] = (number + np.arange(len(rows))) % FOLDS
            continue
        for fold, (_, left_out) in enumerate(KFold(FOLDS, shuffle=True, random_state=seed).split(rows)):
            folds[rows[left_out]] = fold
    return folds
