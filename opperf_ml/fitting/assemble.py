"""Putting each regime's model together: its layers, its intervals and what it has measured."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opperf_ml.bundle.calibration import (
    HIGH_LEVEL,
    LEVELS,
    LOW_LEVEL,
    MOST_GRID_VALUES,
    Calibration,
)
from opperf_ml.bundle.regime import Layer, RegimeModel, fingerprints
from opperf_ml.core.constants import assumed
from opperf_ml.core.fields import Size
from opperf_ml.features import Description
from opperf_ml.fitting.conformal import GroupErrors, calibrate
from opperf_ml.fitting.folds import CrossValidation, side_by_side
from opperf_ml.fitting.groups import LEAST_CORRECTED_ROWS, Group, StartingPoint
from opperf_ml.fitting.judging import Judged
from opperf_ml.fitting.layers import fit_layer
from opperf_ml.fitting.tuning import Tuning
from opperf_ml.hardware import Hardware
from opperf_ml.ops import Family

_MOST_LAUNCHES = assumed(
    3, "Where nothing else is known, a call's kernels cost the device at most three launches."
)
_LEAST_ROWS_PER_GRID_VALUE = assumed(
    3,
    "Where most values of a size occur once or twice, the folds have already tested unseen ones, "
    "so that size does not count as measured on a coarse grid.",
)


class Assembly(NamedTuple):
    models: dict[str, RegimeModel]  # By the regime's name.
    # The interval around each row's out-of-fold prediction. It is 0 for a row that is not judged.
    low_us: np.ndarray
    high_us: np.ndarray


def assemble(validation: CrossValidation, tuning: Tuning, judged: Judged) -> Assembly:
    """Fit the final trees to all rows, and calibrate the intervals on the judged rows' errors."""
    regime_names = validation.start.family.regimes
    scored = _scored_rows(validation, judged)
    calibrated = calibrate(_group_errors(validation, tuning.predicted_us, scored))
    bounds_us = np.zeros((2, len(validation.rows)))
    by_regime: dict[int, dict[Group, RegimeModel]] = {}
    for group, layer in _fit_layers(validation, tuning).items():
        calibration, scales = calibrated[group]
        predicted_us = tuning.predicted_us[scored[group]]
        bounds_us[:, scored[group]] = _interval_us(predicted_us, calibration, scales)
        calibration = calibration.widened(judged.optimism.get(regime_names[group.regime], 1.0))
        by_group = by_regime.setdefault(group.regime, {})
        by_group[group] = _group_model(validation, group, layer, calibration)
    models = {
        regime_names[regime]: _regime_model(validation, regime, by_group)
        for regime, by_group in by_regime.items()
    }
    low_us, high_us = bounds_us
    return Assembly(models, low_us, high_us)


def _scored_rows(validation: CrossValidation, judged: Judged) -> dict[Group, np.ndarray]:
    """A mask of each group's judged rows. A small timing may have none, and then all count."""
    scored = {}
    for group, in_group in validation.members.items():
        fair = in_group & judged.rows
        scored[group] = fair if fair.any() else in_group
    return scored


def _group_errors(
    validation: CrossValidation, predicted_us: np.ndarray, scored: dict[Group, np.ndarray]
) -> dict[Group, GroupErrors]:
    errors = np.log(validation.rows.latency_us / predicted_us)
    return {
        group: GroupErrors(
            inputs=validation.whole[group].inputs,
            trend=validation.whole[group].trend_fit.trend,
            folds=validation.folds[in_group],
            errors=errors[in_group],
            judged=scored[group][in_group],
        )
        for group, in_group in validation.members.items()
    }


def _fit_layers(validation: CrossValidation, tuning: Tuning) -> dict[Group, Layer]:
    def layer_of(group: Group) -> Layer:
        smooth = validation.whole[group]
        return fit_layer(validation.start, smooth, tuning.chosen.settings, validation.seed)

    return dict(zip(validation.members, side_by_side(layer_of, validation.members), strict=True))


def _interval_us(
    predicted_us: np.ndarray, calibration: Calibration, scales: np.ndarray
) -> np.ndarray:
    """The low and the high end of each prediction's interval, as [2, rows]."""
    scores = np.interp([LOW_LEVEL, HIGH_LEVEL], LEVELS, calibration.quantiles)
    return predicted_us * np.exp(np.outer(scores, scales))


def _group_model(
    validation: CrossValidation, group: Group, layer: Layer, calibration: Calibration
) -> RegimeModel:
    start = validation.start
    rows = validation.rows[validation.members[group]]
    shapes = validation.shapes[validation.members[group]]
    return RegimeModel(
        layers=(*validation.whole[group].backbone.inherited, layer),
        calibration=calibration,
        measured_range=np.array([rows.codes.min(axis=0), rows.codes.max(axis=0)]),
        grid=_coarse_grid(start.family, rows.codes),
        feature_range=_feature_range(start.family, shapes),
        timing=start.timings[group.timing],
        bandwidth_share=_bandwidth_share(start.hardware, shapes, rows.latency_us),
        has_chunks=_has_chunks(start.family, rows.codes),
    )


def _regime_model(
    validation: CrossValidation, regime: int, by_group: dict[Group, RegimeModel]
) -> RegimeModel:
    """The model of the preferred timing, with those of the others as its alternatives."""
    start = validation.start
    largest, *smaller = by_group
    # A timing of a few rows has had its say in the joint roofline, and answers nothing.
    answering = {largest: by_group[largest]}
    for group in smaller:
        if validation.members[group].sum() >= LEAST_CORRECTED_ROWS:
            answering[group] = by_group[group]
    most_fixed_us = _most_fixed_us(start, regime, answering)
    preferred, *alternatives = (
        replace(answering[group], most_fixed_us=most_fixed_us) for group in sorted(answering)
    )

    codes = validation.rows.codes[validation.shapes.regimes == regime]
    seen = np.unique(fingerprints(start.family, codes))
    model = replace(preferred, alternatives=tuple(alternatives), seen=seen)
    if base := start.bases.get(regime):
        return replace(model, inherited=base.lineage())
    return model


def _most_fixed_us(start: StartingPoint, regime: int, by_group: dict[Group, RegimeModel]) -> float:
    """How much of a call's fixed cost may be the device's, where a timing includes host time.

    It is the least of an assumed cost and those that the timings without host time show.
    """
    family = start.family
    hardware = start.hardware
    launch_us = hardware.vector_launch_us if family.on_vector_units else hardware.launch_us
    prior = family.prior(hardware, family.regime_parts[family.regimes[regime]].variant)
    limits_us = [max(prior.launch_us, _MOST_LAUNCHES * launch_us)]
    for group, model in by_group.items():
        if not start.timings[group.timing].host:
            roofline = model.layers[-1].roofline
            limits_us.append(max(roofline.launch_us + roofline.floor_us, roofline.host_us))
    return min(limits_us)


def _coarse_grid(family: Family, codes: np.ndarray) -> np.ndarray:
    """The values of each size that was measured at only a few. Other fields have zeros."""
    most_values = min(MOST_GRID_VALUES, len(codes) / _LEAST_ROWS_PER_GRID_VALUE)
    grid = np.zeros((len(family.fields), MOST_GRID_VALUES))
    for column, field in enumerate(family.fields):
        values = np.unique(codes[:, column])
        if isinstance(field, Size) and len(values) <= most_values:
            grid[column] = np.pad(values, (0, MOST_GRID_VALUES - len(values)), "edge")
    return grid


def _feature_range(family: Family, shapes: Description) -> dict[str, list[float]]:
    ranges = {}
    for name in family.ranged:
        values = shapes.features[:, family.features.index(name)]
        ranges[name] = [float(values.min()), float(values.max())]
    return ranges


def _bandwidth_share(hardware: Hardware, shapes: Description, latency_us: np.ndarray) -> float:
    """The greatest share of the memory bandwidth that a row reached, and at least 1.

    Rows can beat the bandwidth where their bytes are only an expectation, or partly stay cached.
    """
    chip = hardware.chip()
    shares = shapes.bytes / latency_us / chip.memory_rate
    return float(shares[shapes.bytes > chip.l2_bytes].max(initial=1.0))


def _has_chunks(family: Family, codes: np.ndarray) -> bool:
    """Whether enough rows have several new tokens over a cached prefix to learn from."""
    if not family.chunked:
        return False
    q_len = codes[:, family.names.index("q_len")]
    kv_len = codes[:, family.names.index("kv_len")]
    is_chunk = (q_len > 1) & (q_len < kv_len)
    return bool(is_chunk.sum() >= LEAST_CORRECTED_ROWS)
