"""How far off an answer may be, compiled: the model's own calibration, and what widens it."""

import math
from typing import Any

from opperf_ml.bundle.calibration import LEAST_TAIL, LEVELS, MOST_GRID_VALUES, NEAR
from opperf_ml.bundle.roofline import DERIVED_FEATURES
from opperf_ml.compiled.jit import jitable
from opperf_ml.compiled.pointers import doubles, load
from opperf_ml.query import records as layout
from opperf_ml.query.records import PackedFamily, PackedLayer, PackedModel, RangedFeature
from opperf_ml.query.widening import FLOOR_US

MOST_SCALE = 0.7
_SETTING_DISTANCE = 1.5  # In choosing a timing, what a flag that it never measured counts as.
_MOSTLY_HOST = math.log(
    1 / 4
)  # What is left of a measured time below this is assumed rather than measured.
_DERIVED = len(DERIVED_FEATURES)
_STEPS = len(LEVELS) - 1


@jitable
def time_at(family: PackedFamily, number: int, exchange: Any, quantile: float) -> float:
    """The time at a quantile, from an exchange area filled under WANT_SCALE; for quantile 0, the prediction."""
    time_us = exchange[layout.TIME_US]
    if quantile > 0:
        quantiles = doubles(load(PackedModel, family.models_at, number).quantiles_at, 0)
        step = min(int(quantile * _STEPS), _STEPS - 1)
        between = quantile * _STEPS - step
        own = exchange[layout.SCALE] * (
            quantiles[step] * (1 - between) + quantiles[step + 1] * between
        )
        widening = exchange[layout.HIGH_WIDENING if quantile > 0.5 else layout.LOW_WIDENING]
        widened = widening * math.log(2 * max(min(quantile, 1 - quantile), LEAST_TAIL))
        time_us *= math.exp(math.copysign(math.sqrt(own * own + widened * widened), quantile - 0.5))
    return max(time_us, exchange[layout.FLOOR_US])


@jitable
def distance_outside(family: PackedFamily, model: PackedModel, codes: Any) -> float:
    """How far the shape is from the measured range, in natural logarithms summed over its fields."""
    distance = 0.0
    for index in range(int(family.fields)):
        apart = _apart(family, model, codes, index)
        distance += _SETTING_DISTANCE * apart if doubles(family.settings_at, 0)[index] else apart
    return distance


@jitable
def fill_interval(
    family: PackedFamily,
    model: PackedModel,
    codes: Any,
    inputs: Any,
    nearest: float,
    converted: float,
    exchange: Any,
) -> None:
    """`nearest` is the distance to the trend's nearest centre, and `converted` the log change to serving timing."""
    floor = math.log1p(FLOOR_US / exchange[layout.TIME_US])
    doubt = model.doubt + family.conversion * converted * converted
    if model.source != layout.ANALYTICAL:
        distance = 0.0
        for index in range(int(family.fields)):
            apart = _apart(family, model, codes, index)
            distance, doubt = distance + apart, doubt + apart * doubles(family.outside_at, 0)[index]
        for index in range(int(model.ranged)):
            ranged = load(RangedFeature, model.ranged_at, index)
            apart = max(
                ranged.least - inputs[int(ranged.input)],
                inputs[int(ranged.input)] - ranged.most,
                0.0,
            )
            distance, doubt = distance + apart, doubt + apart * ranged.outside
        doubt += family.gap * _distance_off_grid(family, model, codes)
        if distance > 0 or converted < _MOSTLY_HOST:
            exchange[layout.SOURCE] = max(model.source, layout.EXTRAPOLATED)
    exchange[layout.SCALE] = min(_own_scale(model, inputs, nearest), MOST_SCALE)
    exchange[layout.LOW_WIDENING] = min(
        math.sqrt(doubt + model.lower_floor_doubt * floor * floor), MOST_SCALE
    )
    exchange[layout.HIGH_WIDENING] = min(
        math.sqrt(doubt + model.higher_floor_doubt * floor * floor), MOST_SCALE
    )


@jitable
def _apart(family: PackedFamily, model: PackedModel, codes: Any, index: int) -> float:
    """One field's log distance from its measured range. A flag, or a size of zero, is 1 away."""
    code, ends = codes[index], doubles(model.range_at, index)
    edge = min(max(code, ends[0]), ends[int(family.fields)])
    if edge == code:
        return 0.0
    return (
        1.0
        if doubles(family.settings_at, 0)[index] or not edge * code
        else abs(math.log(code / edge))
    )


@jitable
def _own_scale(model: PackedModel, inputs: Any, nearest: float) -> float:
    slopes, level = doubles(model.slopes_at, 0), model.level
    for index in range(
        int(load(PackedLayer, model.layers_at, int(model.layers) - 1).features) + _DERIVED
    ):
        level += slopes[index] * inputs[index]
    thin = math.log(NEAR + max(nearest, model.least_distance))
    return math.exp(min(max(level, model.least), model.most) + model.thinness * thin)


@jitable
def _distance_off_grid(family: PackedFamily, model: PackedModel, codes: Any) -> float:
    """How far the sizes are from the nearest values of a coarse grid that they lie within."""
    ratio = 1.0
    for index in range(int(family.fields)):
        code, values = codes[index], doubles(model.grid_at, index * MOST_GRID_VALUES)
        if 0 < values[0] < code < values[MOST_GRID_VALUES - 1]:
            above = 1
            while values[above] < code:
                above += 1
            ratio *= min(values[above] / code, code / values[above - 1])
    return math.log(ratio)
