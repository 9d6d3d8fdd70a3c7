"""Choosing each group's prior, and fitting its roofline from that.

The prior is the best roofline at hand: a base model's, or for a small regime one fitted to all
regimes together, or else the profile's. Where a regime has several timings, they first get a joint
roofline, and each then refits that to its own rows.
"""

from dataclasses import replace

import numpy as np

from opperf_ml.bundle.roofline import Roofline
from opperf_ml.core.constants import assumed, fitted
from opperf_ml.fitting.groups import SELF_SUFFICIENT_ROWS, Group, StartingPoint
from opperf_ml.fitting.roofline import Measured, fit_jointly, fit_roofline
from opperf_ml.fitting.roofline_loss import RooflinePrior
from opperf_ml.fitting.transfer import INHERITED_PRIOR_STRENGTH, Backbone, adapt

_POOLED_PRIOR_STRENGTH = fitted(
    2.0,
    "How much more firmly a roofline that was fitted to other regimes or timings is held than a "
    "profile's, chosen while the method was developed on the public tables.",
)
_ALWAYS_PAST_CLIFF = assumed(
    -8.0,
    "Inside a model, weights and caches come from memory at any size, so the cliff's prior lies "
    "below any real working set.",
)


def pooled_roofline(
    start: StartingPoint, members: dict[Group, np.ndarray], measured: Measured
) -> Roofline | None:
    """One roofline for all regimes, each under its main timing. None if no regime needs it."""
    main_rows: dict[int, np.ndarray] = {}
    for group, in_group in members.items():
        main_rows.setdefault(group.regime, in_group)
    masks = list(main_rows.values())
    if len(masks) < 2 or all(mask.sum() >= SELF_SUFFICIENT_ROWS for mask in masks):
        return None
    in_any = np.any(masks, axis=0)
    pooled = Measured(measured.shapes[in_any], measured.latency_us[in_any])
    prior = RooflinePrior(Roofline.analytical(start.family, start.hardware))
    return fit_roofline(start.family, pooled, prior)


def fit_backbones(
    start: StartingPoint, by_group: dict[Group, Measured], pooled: Roofline | None
) -> dict[Group, Backbone]:
    """The backbone of each group of one regime. The largest group comes first."""
    main = next(iter(by_group))
    base = start.bases.get(main.regime)
    prior = _regime_prior(start, main.regime, len(by_group[main].shapes), pooled)
    expected = _expected_rooflines(start, by_group, prior)
    backbones = {}
    for group, measured in by_group.items():
        if base:
            backbones[group] = adapt(start.family, base, measured, expected[group])
            continue
        leans_on_others = len(by_group) > 1 and len(measured.shapes) < SELF_SUFFICIENT_ROWS
        strength = _POOLED_PRIOR_STRENGTH if leans_on_others else prior.strength
        group_prior = RooflinePrior(expected[group], strength)
        backbones[group] = Backbone(fit_roofline(start.family, measured, group_prior))
    return backbones


def _regime_prior(
    start: StartingPoint, regime: int, rows: int, pooled: Roofline | None
) -> RooflinePrior:
    family = start.family
    if base := start.bases.get(regime):
        return RooflinePrior(base.layers[-1].roofline_today(family), INHERITED_PRIOR_STRENGTH)
    # One roofline for all variants would hide what is known to set them apart.
    variant_priors = [family.prior(start.hardware, variant) for variant in family.variants]
    variants_are_alike = all(prior is variant_priors[0] for prior in variant_priors)
    if pooled and rows < SELF_SUFFICIENT_ROWS and variants_are_alike:
        return RooflinePrior(pooled, _POOLED_PRIOR_STRENGTH)
    return RooflinePrior(Roofline.analytical(family, start.hardware, family.regimes[regime]))


def _expected_rooflines(
    start: StartingPoint, by_group: dict[Group, Measured], prior: RooflinePrior
) -> dict[Group, Roofline]:
    """The centre of each group's own prior."""
    if len(by_group) > 1:
        rooflines = fit_jointly(start.family, list(by_group.values()), prior)
    else:
        rooflines = [prior.roofline]
    expected = dict(zip(by_group, rooflines, strict=True))
    for group in by_group:
        if start.family.streams_cold and start.timings[group.timing].in_model:
            expected[group] = replace(expected[group], cliff=_ALWAYS_PAST_CLIFF)
    return expected
