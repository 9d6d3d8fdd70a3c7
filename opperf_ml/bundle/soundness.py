"""Checking that a stored model is safe for compiled code, which has no bounds checks."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from opperf_ml.bundle.calibration import LEVELS, MOST_GRID_VALUES, Calibration
from opperf_ml.bundle.regime import Layer, RegimeModel
from opperf_ml.bundle.roofline import MEMORY_TERM, Roofline
from opperf_ml.bundle.trees import Trees
from opperf_ml.bundle.trend import Trend
from opperf_ml.compiled.vectors import DIMENSIONS, LANES, LEAVES, SPLITS
from opperf_ml.ops import Family


def is_sound(family: Family, model: RegimeModel) -> bool:
    """Say whether every array has the shape that compiled code expects, and is finite."""
    fields = len(family.fields)
    feature_ranges = list(model.feature_range.values())
    return (
        model.measured_range.shape == (2, fields)
        and model.grid.shape == (fields, MOST_GRID_VALUES)
        and all(np.shape(ends) == (2,) for ends in feature_ranges)
        and _are_finite(feature_ranges)
        and _are_finite([model.measured_range, model.grid])
        and _are_finite([model.most_fixed_us, model.bandwidth_share])
        and _is_sound_calibration(model.calibration, model.layers[-1].input_count)
        and all(_is_sound_layer(family, layer) for layer in model.layers)
    )


def _is_sound_calibration(calibration: Calibration, inputs: int) -> bool:
    return (
        calibration.slopes.shape == (inputs,)
        and calibration.quantiles.shape == LEVELS.shape
        and _are_finite(vars(calibration).values())
    )


def _is_sound_layer(family: Family, layer: Layer) -> bool:
    terms = len(layer.formulas.terms)
    return (
        MEMORY_TERM < terms <= len(family.all_terms)
        and len(layer.formulas.features) > 0
        and layer.input_count <= LANES
        and _is_sound_roofline(layer.roofline, terms)
        and _is_sound_trend(layer.trend, layer.input_count)
        and _are_sound_trees(layer.trees, layer.input_count)
    )


def _is_sound_roofline(roofline: Roofline, terms: int) -> bool:
    return (
        roofline.overlapped.shape == roofline.serial.shape == roofline.gated.shape == (terms,)
        and min(roofline.floor_us, roofline.launch_us, roofline.power) > 0
        and _are_finite(vars(roofline).values())
    )


def _is_sound_trend(trend: Trend, inputs: int) -> bool:
    centres = len(trend.weights)
    can_project = trend.origin.shape == (inputs,) and trend.projection.shape == (inputs, DIMENSIONS)
    return (
        (can_project or centres == 0)
        and trend.centres.shape == (centres, DIMENSIONS)
        and trend.weights.shape == (centres,)
        and _are_finite(vars(trend).values())
    )


def _are_sound_trees(trees: Trees, inputs: int) -> bool:
    count = len(trees.leaves)
    return (
        trees.columns.shape == trees.thresholds.shape == (count, SPLITS)
        and trees.leaves.shape == (count, LEAVES)
        and bool(((trees.columns >= 0) & (trees.columns < inputs)).all())
        and _are_finite(vars(trees).values())
    )


def _are_finite(values: Iterable[ArrayLike]) -> bool:
    return all(np.isfinite(value).all() for value in values)
