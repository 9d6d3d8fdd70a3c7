"""Everything short of the trees: each group's roofline and trend, and what it inherits from another model.

A group is the rows of one regime under one timing. The timings of a regime first get a joint roofline. Each then
refits that to its own rows, and one that has few also learns its corrections from the others' residuals.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from opperf_ml.bundle.regime import Layer, RegimeModel
from opperf_ml.bundle.roofline import DERIVED_FEATURES, Roofline
from opperf_ml.bundle.timing import Timing
from opperf_ml.bundle.trend import Trend, distances
from opperf_ml.features import Description
from opperf_ml.fitting.roofline import fit_jointly, fit_roofline
from opperf_ml.fitting.trend import FittedTrend, fit_trend
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family

LEAST_CORRECTED_ROWS = 10  # Below this a group gets a roofline only.
_SELF_SUFFICIENT_ROWS = 150  # Below this a group leans on the others.
_MOST_BORROWED_ROWS = 200
_POOLED_PRIOR_STRENGTH = 2.0
INHERITED_PRIOR_STRENGTH = 4.0
_INHERITED_SHARES = (1.0, 0.75, 0.5, 0.25, 0.0)
_MOST_INHERITED_LAYERS = 2
_ALWAYS_PAST_CLIFF = -8.0


class Group(NamedTuple):
    regime: int
    timing: int


@dataclass(frozen=True)
class Smooth:
    inherited: tuple[Layer, ...]
    roofline: Roofline
    fitted: FittedTrend  # Its rows are those of `taught`.
    inputs: np.ndarray  # Of the group's own rows.
    taught: (
        np.ndarray
    )  # The same; or, behind a first column that marks them, with borrowed rows after them.
    residuals: np.ndarray  # Of `taught`: log latency less `base_log_us`.

    @property
    def borrows(self) -> bool:
        return len(self.taught) > len(self.inputs)

    def base_log_us(self, family: Family, shapes: Description) -> np.ndarray:
        return np.log(self.roofline.time_us(shapes)) + _inherited_correction(
            family, self.inherited, shapes
        )

    def predict_us(self, family: Family, shapes: Description) -> np.ndarray:
        return np.exp(
            self.base_log_us(family, shapes)
            + self.fitted.trend.predict(self.roofline.inputs(shapes))
        )


@dataclass(frozen=True)
class Start:
    """What a fit starts from."""

    family: Family
    hardware: Hardware
    bases: Mapping[int, RegimeModel] = field(default_factory=dict)  # By regime: models to adapt.
    timings: Sequence[Timing] = (Timing(""),)


class _Rows(NamedTuple):
    shapes: Description
    latency_us: np.ndarray


def groups(regimes: np.ndarray, timed_by: np.ndarray) -> dict[Group, np.ndarray]:
    """Which rows each group has. Within a regime, the largest comes first."""
    found = {
        Group(*pair): (regimes == pair[0]) & (timed_by == pair[1])
        for pair in np.unique(np.column_stack([regimes, timed_by]), axis=0).tolist()
    }
    return dict(sorted(found.items(), key=lambda item: (item[0].regime, -item[1].sum())))


def fit_smooth(
    start: Start, shapes: Description, latency_us: np.ndarray, timed_by: np.ndarray
) -> dict[Group, Smooth]:
    members, fits = groups(shapes.regimes, timed_by), dict[Group, Smooth]()
    rows = {group: _Rows(shapes[own], latency_us[own]) for group, own in members.items()}
    pooled = _pooled_roofline(start, members, _Rows(shapes, latency_us))
    for regime in dict.fromkeys(group.regime for group in rows):
        own = {group: each for group, each in rows.items() if group.regime == regime}
        fits |= _fit_trends(start.family, own, _fit_rooflines(start, own, pooled))
    return fits


def _pooled_roofline(
    start: Start, members: dict[Group, np.ndarray], rows: _Rows
) -> Roofline | None:
    """Of all regimes together, each under its main timing, if one of them is too small to stand alone."""
    main = {group.regime: own for group, own in reversed(members.items())}
    if len(main) < 2 or min(own.sum() for own in main.values()) >= _SELF_SUFFICIENT_ROWS:
        return None
    chosen, prior = (
        np.any(list(main.values()), axis=0),
        Roofline.analytical(start.family, start.hardware),
    )
    return fit_roofline(start.family, rows.shapes[chosen], rows.latency_us[chosen], prior)


def _fit_rooflines(
    start: Start, rows: dict[Group, _Rows], pooled: Roofline | None
) -> dict[Group, tuple[tuple[Layer, ...], Roofline]]:
    """For the groups of one regime: the inherited layers, and the roofline."""
    family, (first, main) = start.family, next(iter(rows.items()))
    regime, base = family.regimes[first.regime], start.bases.get(first.regime)
    # One roofline for all variants would hide what is known to set them apart.
    priors_differ = len({id(family.prior(start.hardware, each)) for each in family.variants}) > 1
    if base:
        prior, strength = base.layers[-1].roofline_today(family), INHERITED_PRIOR_STRENGTH
    elif pooled and len(main.shapes) < _SELF_SUFFICIENT_ROWS and not priors_differ:
        prior, strength = pooled, _POOLED_PRIOR_STRENGTH
    else:
        prior, strength = Roofline.analytical(family, start.hardware, regime), 1.0
    joint = fit_jointly(family, list(rows.values()), prior, strength) if len(rows) > 1 else [prior]
    fits = {}
    for (group, own), own_prior in zip(rows.items(), joint, strict=True):
        if family.streams_cold and start.timings[group.timing].in_model:
            own_prior = replace(own_prior, cliff=_ALWAYS_PAST_CLIFF)
        if base:
            fits[group] = _adapt(family, base, own, own_prior)
            continue
        leans = len(rows) > 1 and len(own.shapes) < _SELF_SUFFICIENT_ROWS
        own_strength = _POOLED_PRIOR_STRENGTH if leans else strength
        fits[group] = (), fit_roofline(family, *own, own_prior, prior_strength=own_strength)
    return fits


def _adapt(
    family: Family, base: RegimeModel, rows: _Rows, prior: Roofline
) -> tuple[tuple[Layer, ...], Roofline]:
    """Refit the base's roofline, and keep as much of its corrections as the new rows bear out."""
    layers = base.layers[-_MOST_INHERITED_LAYERS:]
    correction, fits = _inherited_correction(family, layers, rows.shapes), []
    for share in _INHERITED_SHARES:
        target_us = rows.latency_us / np.exp(share * correction)
        roofline = fit_roofline(
            family, rows.shapes, target_us, prior, starts=1, prior_strength=INHERITED_PRIOR_STRENGTH
        )
        fits.append(
            (np.abs(np.log(target_us / roofline.time_us(rows.shapes))).mean(), -share, roofline)
        )
    _, share, roofline = min(fits, key=lambda fit: fit[:2])
    return tuple(layer.scaled(-share) for layer in layers if share), roofline


def _fit_trends(
    family: Family,
    rows: dict[Group, _Rows],
    rooflines: dict[Group, tuple[tuple[Layer, ...], Roofline]],
) -> dict[Group, Smooth]:
    inputs, residuals, fits = {}, {}, {}
    for group, (shapes, latency_us) in rows.items():
        inherited, roofline = rooflines[group]
        inputs[group] = roofline.inputs(shapes)
        residuals[group] = np.log(latency_us / roofline.time_us(shapes)) - _inherited_correction(
            family, inherited, shapes
        )
    for group, own in inputs.items():
        taught, target, others = own, residuals[group], [other for other in rows if other != group]
        noisy = _noisy_columns(family)
        if len(own) < LEAST_CORRECTED_ROWS:
            fitted = FittedTrend(Trend.none(), np.zeros(len(own)), 0.0, np.zeros(len(own)))
        elif others and len(own) < _SELF_SUFFICIENT_ROWS:
            theirs = np.vstack([inputs[other] for other in others])
            near = _nearest(theirs, own)
            marks = np.repeat(np.array([0, 1], np.float32), [len(own), len(near)])
            taught = np.column_stack([marks, np.vstack([own, theirs[near]])])
            target = np.concatenate(
                [target, np.concatenate([residuals[other] for other in others])[near]]
            )
            fitted = fit_trend(taught, target, [0, *(column + 1 for column in noisy)])
            fitted = fitted._replace(trend=fitted.trend.with_first_input_zero())
        else:
            fitted = fit_trend(own, target, noisy)
        fits[group] = Smooth(*rooflines[group], fitted, own, taught, target)
    return fits


def _nearest(theirs: np.ndarray, own: np.ndarray) -> np.ndarray:
    spread = np.maximum(np.vstack([theirs, own]).std(axis=0), 0.1).astype(np.float64)
    return np.argsort(distances(theirs / spread, own / spread).min(axis=1), kind="stable")[
        :_MOST_BORROWED_ROWS
    ]


def _inherited_correction(
    family: Family, layers: tuple[Layer, ...], shapes: Description
) -> np.ndarray:
    return sum((layer.correction(family, shapes.codes) for layer in layers), np.zeros(len(shapes)))


def _noisy_columns(family: Family) -> list[int]:
    names = (*family.features, *DERIVED_FEATURES)
    return [names.index(name) for name in ("roofline", "fixed_share", *family.noisy)]
