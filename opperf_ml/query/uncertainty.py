"""How far off an answer may be. This is compiled.

An interval has two parts, which add in squares. One is the model's own scale, from its
`Calibration`. The other is the widening, whose square is the sum of the *doubts* in `widening`.
"""

import math

from opperf_ml.bundle.calibration import LEAST_TAIL, LEVELS, MOST_GRID_VALUES, NEAR
from opperf_ml.compiled.jit import jitable
from opperf_ml.compiled.pointers import doubles, floats, load
from opperf_ml.core.constants import assumed
from opperf_ml.query import records, widening
from opperf_ml.query.records import (
    PackedFamily,
    PackedModel,
    Pointer,
    RangedFeature,
    input_count,
    last_layer,
)

MOST_SCALE = assumed(
    0.7,
    "Neither a model's own scale nor its widening may exceed this mean absolute log error, at "
    "which a 90% interval already spans a factor of five each way.",
)
_SETTING_DISTANCE = assumed(
    1.5,
    "In choosing among a regime's timings, a flag or an option that one never measured counts as "
    "much as a size that is this far outside its range, in natural logarithms.",
)
_LEAST_DEVICE_SHARE = assumed(
    0.25,
    "Where serving timing leaves less than this share of a measured time, most of it was the "
    "host's, so the rest counts as extrapolated.",
)
_MOSTLY_HOST = math.log(_LEAST_DEVICE_SHARE)
_LEVEL_STEPS = len(LEVELS) - 1
_MEDIAN = 0.5


@jitable
def time_at(family: PackedFamily, number: int, exchange: Pointer, quantile: float) -> float:
    """Return the time at a quantile, from an exchange that model `number` filled.

    Quantile 0 stands for the prediction itself. Any other needs an exchange with the interval.
    """
    time_us = exchange[records.TIME_US]
    if quantile > 0:
        model = load(PackedModel, family.models_at, number)
        model_error = exchange[records.SCALE] * _model_quantile(model, quantile)
        side = records.HIGH_WIDENING if quantile > _MEDIAN else records.LOW_WIDENING
        tail = max(min(quantile, 1 - quantile), LEAST_TAIL)
        added_error = exchange[side] * math.log(2 * tail)  # Laplace's quantile, but for its sign.
        log_error = math.sqrt(model_error * model_error + added_error * added_error)
        time_us *= math.exp(math.copysign(log_error, quantile - _MEDIAN))
    return max(time_us, exchange[records.FLOOR_US])


@jitable
def _model_quantile(model: PackedModel, quantile: float) -> float:
    """Interpolate between the quantiles that the model stores."""
    quantiles = doubles(model.quantiles_at, 0)
    below = min(int(quantile * _LEVEL_STEPS), _LEVEL_STEPS - 1)
    fraction = quantile * _LEVEL_STEPS - below
    return quantiles[below] * (1 - fraction) + quantiles[below + 1] * fraction


@jitable
def distance_outside(family: PackedFamily, model: PackedModel, codes: Pointer) -> float:
    """Sum, over the fields, the shape's distance from the model's measured range."""
    is_setting = doubles(family.is_setting_at, 0)
    total = 0.0
    for index in range(int(family.field_count)):
        distance = _field_distance(family, model, codes, index)
        total += _SETTING_DISTANCE * distance if is_setting[index] else distance
    return total


@jitable
def fill_interval(
    family: PackedFamily,
    model: PackedModel,
    codes: Pointer,
    centre_distance: float,
    conversion: float,
    exchange: Pointer,
) -> None:
    """Add the scale and the widenings to an exchange that has its time and its inputs.

    This also marks the answer as extrapolated, if it is. `centre_distance` is the distance to the
    trend's nearest centre, and `conversion` is the log change from measured to serving timing.
    """
    inputs = floats(doubles(exchange, records.INPUTS), 0)
    doubt = model.doubt + family.conversion_doubt * conversion * conversion
    if model.source != records.ANALYTICAL:
        doubt, is_outside = _add_range_doubts(family, model, codes, inputs, doubt)
        doubt += family.gap_doubt * _distance_off_grid(family, model, codes)
        if is_outside or conversion < _MOSTLY_HOST:
            exchange[records.SOURCE] = max(model.source, records.EXTRAPOLATED)

    # Another team's launch cost matters the more, the shorter the time is.
    shortness = math.log1p(widening.FLOOR_US / exchange[records.TIME_US])
    low_doubt = doubt + model.lower_floor_doubt * shortness * shortness
    high_doubt = doubt + model.higher_floor_doubt * shortness * shortness
    exchange[records.SCALE] = min(_model_scale(model, inputs, centre_distance), MOST_SCALE)
    exchange[records.LOW_WIDENING] = min(math.sqrt(low_doubt), MOST_SCALE)
    exchange[records.HIGH_WIDENING] = min(math.sqrt(high_doubt), MOST_SCALE)


@jitable
def _add_range_doubts(
    family: PackedFamily, model: PackedModel, codes: Pointer, inputs: Pointer, doubt: float
) -> tuple[float, bool]:
    """Add to `doubt` for each field and feature outside its measured range. Say whether any is."""
    outside_doubts = doubles(family.outside_doubts_at, 0)
    total_distance = 0.0
    for index in range(int(family.field_count)):
        distance = _field_distance(family, model, codes, index)
        total_distance += distance
        doubt += distance * outside_doubts[index]
    for index in range(int(model.ranged_count)):
        feature = load(RangedFeature, model.ranged_at, index)
        value = inputs[int(feature.input_index)]
        distance = max(feature.least - value, value - feature.most, 0.0)
        total_distance += distance
        doubt += distance * feature.outside_doubt
    return doubt, total_distance > 0


@jitable
def _field_distance(family: PackedFamily, model: PackedModel, codes: Pointer, index: int) -> float:
    """Return one field's distance from its measured range, in natural logarithms.

    A setting has no logarithm, and nor has a size of zero, so those are 1 away.
    """
    least = doubles(model.range_at, 0)
    most = doubles(model.range_at, int(family.field_count))
    code = codes[index]
    nearest = min(max(code, least[index]), most[index])
    if nearest == code:
        return 0.0
    if doubles(family.is_setting_at, 0)[index] or nearest == 0 or code == 0:
        return 1.0
    return abs(math.log(code / nearest))


@jitable
def _model_scale(model: PackedModel, inputs: Pointer, centre_distance: float) -> float:
    """Compute the scale by the formula of `Calibration`."""
    slopes = doubles(model.slopes_at, 0)
    level = model.level
    for index in range(input_count(last_layer(model))):
        level += slopes[index] * inputs[index]
    level = min(max(level, model.least), model.most)
    log_distance = math.log(NEAR + max(centre_distance, model.least_distance))
    return math.exp(level + model.thinness * log_distance)


@jitable
def _distance_off_grid(family: PackedFamily, model: PackedModel, codes: Pointer) -> float:
    """Sum the log distance to the nearest measured value, for each size inside a coarse grid."""
    ratio = 1.0
    for index in range(int(family.field_count)):
        size = codes[index]
        grid = doubles(model.grid_at, index * MOST_GRID_VALUES)
        if 0 < grid[0] < size < grid[MOST_GRID_VALUES - 1]:
            above = 1
            while grid[above] < size:
                above += 1
            ratio *= min(grid[above] / size, size / grid[above - 1])
    return math.log(ratio)
