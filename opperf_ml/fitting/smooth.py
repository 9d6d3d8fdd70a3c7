"""The smooth part of each group's model: its roofline and its trend, without the trees.

It is quick to fit and has no settings to tune, so the sampler and the learning curve use it alone.

A group with few rows also learns its corrections from the residuals of its regime's other timings.
A first column of the inputs marks those borrowed rows with 1, so that the trend and the trees can
learn how the timings differ. The stored model is the one for a mark of 0.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opperf_ml.bundle.roofline import DERIVED_FEATURES, Roofline
from opperf_ml.bundle.trend import distances
from opperf_ml.core.constants import assumed
from opperf_ml.features import Description
from opperf_ml.fitting.backbones import fit_backbones, pooled_roofline
from opperf_ml.fitting.groups import (
    LEAST_CORRECTED_ROWS,
    SELF_SUFFICIENT_ROWS,
    Group,
    StartingPoint,
    group_members,
)
from opperf_ml.fitting.roofline import Measured
from opperf_ml.fitting.transfer import Backbone
from opperf_ml.fitting.trend import LEAST_SPREAD, FittedTrend, fit_trend
from opperf_ml.ops import Family

_MOST_BORROWED_ROWS = assumed(
    200, "The 200 nearest rows of other timings are about as many as a group needs to stand alone."
)
_MARK_COLUMN = 0


class Examples(NamedTuple):
    """What corrections learn from."""

    inputs: np.ndarray
    residuals: np.ndarray  # The logarithm of each measured time over its backbone's.


@dataclass(frozen=True)
class SmoothFit:
    """One group's backbone and trend.

    Attributes:
        backbone: The roofline, and the corrections that a base model passed on.
        trend_fit: The trend. Its arrays have a value for each of the `examples`.
        inputs: The inputs of the group's own rows.
        examples: The group's own rows. If it borrows, they are marked, and borrowed ones follow.
    """

    backbone: Backbone
    trend_fit: FittedTrend
    inputs: np.ndarray
    examples: Examples

    @property
    def roofline(self) -> Roofline:
        return self.backbone.roofline

    @property
    def borrows(self) -> bool:
        return len(self.examples.inputs) > len(self.inputs)

    def like_examples(self, inputs: np.ndarray) -> np.ndarray:
        """New rows' inputs with the columns of the examples: marked as its own, if it borrows."""
        return np.insert(inputs, _MARK_COLUMN, 0, axis=1) if self.borrows else inputs

    def predict_us(self, family: Family, shapes: Description) -> np.ndarray:
        correction = self.trend_fit.trend.predict(self.roofline.inputs(shapes))
        return np.exp(self.backbone.log_us(family, shapes) + correction)


def fit_smooth(
    start: StartingPoint, shapes: Description, latency_us: np.ndarray, timed_by: np.ndarray
) -> dict[Group, SmoothFit]:
    """Fit every group that has rows. `timed_by` holds each row's index into the timings."""
    members = group_members(shapes.regimes, timed_by)
    pooled = pooled_roofline(start, members, Measured(shapes, latency_us))
    by_regime: dict[int, dict[Group, Measured]] = {}
    for group, in_group in members.items():
        by_group = by_regime.setdefault(group.regime, {})
        by_group[group] = Measured(shapes[in_group], latency_us[in_group])
    fits: dict[Group, SmoothFit] = {}
    for by_group in by_regime.values():
        fits |= _fit_regime(start, by_group, pooled)
    return fits


def fit_one_timing(
    start: StartingPoint, shapes: Description, latency_us: np.ndarray
) -> dict[int, SmoothFit]:
    """Fit rows that were all timed alike. The fits are by the regime's number."""
    fits = fit_smooth(start, shapes, latency_us, timed_by=np.zeros(len(shapes), np.intp))
    return {group.regime: fit for group, fit in fits.items()}


def _fit_regime(
    start: StartingPoint, by_group: dict[Group, Measured], pooled: Roofline | None
) -> dict[Group, SmoothFit]:
    backbones = fit_backbones(start, by_group, pooled)
    examples = {
        group: Examples(
            inputs=backbones[group].roofline.inputs(measured.shapes),
            residuals=backbones[group].residuals(start.family, measured),
        )
        for group, measured in by_group.items()
    }
    fits = {}
    for group in by_group:
        lenders = [examples[other] for other in by_group if other != group]
        fits[group] = _fit_group(start.family, backbones[group], examples[group], lenders)
    return fits


def _fit_group(
    family: Family, backbone: Backbone, examples: Examples, lenders: list[Examples]
) -> SmoothFit:
    inputs = examples.inputs
    noisy_columns = _noisy_columns(family)
    if len(inputs) < LEAST_CORRECTED_ROWS:
        trend_fit = FittedTrend.none(len(inputs))
    elif lenders and len(inputs) < SELF_SUFFICIENT_ROWS:
        examples = _with_borrowed_rows(examples, lenders)
        noisy_columns = [_MARK_COLUMN, *(column + 1 for column in noisy_columns)]
        marked_fit = fit_trend(examples.inputs, examples.residuals, noisy_columns)
        trend_fit = marked_fit._replace(trend=marked_fit.trend.with_first_input_zero())
    else:
        trend_fit = fit_trend(inputs, examples.residuals, noisy_columns)
    return SmoothFit(backbone, trend_fit, inputs, examples)


def _with_borrowed_rows(borrower: Examples, lenders: list[Examples]) -> Examples:
    """The borrower's rows and then the lenders' nearest ones, behind a column that marks those."""
    inputs = np.vstack([lender.inputs for lender in lenders])
    residuals = np.concatenate([lender.residuals for lender in lenders])
    borrowed = _nearest_first(inputs, borrower.inputs)[:_MOST_BORROWED_ROWS]
    marks = np.repeat(np.array([0, 1], np.float32), [len(borrower.inputs), len(borrowed)])
    return Examples(
        inputs=np.column_stack([marks, np.vstack([borrower.inputs, inputs[borrowed]])]),
        residuals=np.concatenate([borrower.residuals, residuals[borrowed]]),
    )


def _nearest_first(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The rows of `inputs`, in order of their distance to the nearest of the `targets`."""
    spread = np.maximum(np.vstack([inputs, targets]).std(axis=0), LEAST_SPREAD).astype(np.float64)
    gaps = distances(inputs / spread, targets / spread).min(axis=1)
    return np.argsort(gaps, kind="stable")


def _noisy_columns(family: Family) -> list[int]:
    """The inputs that are expected to say how much a measurement scatters."""
    names = (*family.features, *DERIVED_FEATURES)
    return [names.index(name) for name in ("roofline", "fixed_share", *family.noisy)]
