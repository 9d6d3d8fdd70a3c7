"""One shape to one answer, compiled. It mirrors the NumPy code in `model/`, and a test holds the two together."""

import math
from typing import Any

import numpy as np

from opperf_ml.compiled.jit import jitable
from opperf_ml.compiled.pointers import call, doubles, floats, integers, load, stack_doubles
from opperf_ml.compiled.vectors import DEPTH, DIMENSIONS, LEAVES, SPLITS, kernel_sum, logarithms, project
from opperf_ml.features import FLOPS
from opperf_ml.model.intervals import (
    LEVELS,
    MOST_GRID_VALUES,
    NEAR,
    SCALE_PER_LOG_GAP,
    SCALE_PER_LOG_OUTSIDE,
    UNSEEN_SETTING_DISTANCE,
)
from opperf_ml.model.roofline import (
    CLIFF_FEATURE,
    COMPUTE_SHARE,
    COMPUTE_TERM,
    DERIVED_FEATURES,
    FIXED_SHARE,
    HOST_POWER,
    LOG_ROOFLINE,
    MEMORY_SHARE,
    MEMORY_TERM,
    PAST_CLIFF,
    cliff_gate,
)
from opperf_ml.serving import layout
from opperf_ml.serving.layout import DESCRIPTION_SIZE, MOST_INPUTS, MOST_TERMS, PackedFamily, PackedLayer, PackedRegime

_ROOFLINE_PARTS = MOST_TERMS + 1  # With the floor.
_DERIVED = len(DERIVED_FEATURES)
_STEPS = len(LEVELS) - 1
_TREE_GROUP = 32
_NEGLIGIBLE_HOST = 1e-8 ** (1 / HOST_POWER)
_MOST_SCALE = 1.0


def answer(packed: Any, codes: Any, exchange: Any) -> int:
    """Fill the exchange area and return the shape's regime, or -1 if the shape is invalid."""
    family = load(PackedFamily, packed, 0)
    fields, allowed = int(family.fields), doubles(family.allowed_at, 0)
    for index in range(fields):
        if not (allowed[index] <= codes[index] <= allowed[fields + index] and codes[index] == np.floor(codes[index])):
            return -1
    description, chip_at = stack_doubles(DESCRIPTION_SIZE), family.chip_at
    number = call(family.kernel_at, codes, chip_at, description)
    if number < 0:
        return -1
    regime = load(PackedRegime, family.regimes_at, number)
    inputs = floats(doubles(exchange, layout.INPUTS), 0)
    last = int(regime.layers) - 1
    correction = trees = time_us = nearest = 0.0
    for index in range(last + 1):
        layer = load(PackedLayer, regime.layers_at, index)
        if layer.chip_at != chip_at:
            chip_at = layer.chip_at
            call(family.kernel_at, codes, chip_at, description)
        time_us = _fill_inputs(layer, description, inputs)
        trend, nearest = _trend(layer, inputs)
        correction, trees = correction + trees + trend, 0.0
        if index < last or exchange[layout.WANTED] != layout.WANT_ALL_BUT_TREES:
            trees = _trees(layer, inputs)
    exchange[layout.FLOOR_US] = description[FLOPS] / regime.peak_flops_per_us
    # The last trees are a factor of their own, as in a batch, so that both give the same bits.
    exchange[layout.TIME_US] = time_us * math.exp(correction) * math.exp(trees)
    exchange[layout.SOURCE] = regime.source
    if exchange[layout.WANTED] == layout.WANT_SCALE:
        outside = _distance_outside(family, regime, codes, inputs) if regime.source != layout.ANALYTICAL else 0.0
        scale = _scale(regime, inputs, nearest) + regime.extra_scale + SCALE_PER_LOG_OUTSIDE * outside
        exchange[layout.SCALE] = min(scale + SCALE_PER_LOG_GAP * _distance_off_grid(family, regime, codes), _MOST_SCALE)
        if outside > 0:
            exchange[layout.SOURCE] = max(regime.source, layout.EXTRAPOLATED)
    return number


@jitable
def time_at(family: PackedFamily, number: int, exchange: Any, quantile: float) -> float:
    """The time at a quantile, from an exchange area filled under WANT_SCALE; for quantile 0, the prediction."""
    time_us = exchange[layout.TIME_US]
    if quantile > 0:
        quantiles = doubles(load(PackedRegime, family.regimes_at, number).quantiles_at, 0)
        step = min(int(quantile * _STEPS), _STEPS - 1)
        between = quantile * _STEPS - step
        time_us *= math.exp(exchange[layout.SCALE] * (quantiles[step] * (1 - between) + quantiles[step + 1] * between))
    return max(time_us, exchange[layout.FLOOR_US])


@jitable
def _roofline_us(layer: PackedLayer, description: Any, gate: float) -> float:
    count, places, scaled = int(layer.terms), integers(layer.term_places_at, 0), stack_doubles(_ROOFLINE_PARTS)
    overlapped, serial = doubles(layer.weights_at, 0), doubles(layer.weights_at, count)
    gated = doubles(layer.weights_at, 2 * count)
    largest, serial_us = layer.floor_us, layer.launch_us
    for index in range(count):
        term = description[places[index]] * (gate if gated[index] else 1.0)
        scaled[index] = term * overlapped[index]
        largest = max(largest, scaled[index])
        serial_us += term * serial[index]
    scaled[count] = layer.floor_us
    total = 0.0
    for index in range(count + 1):
        if scaled[index] == largest:
            total += 1
        elif scaled[index] > layer.negligible * largest:
            total += (scaled[index] / largest) ** layer.power
    device_us = serial_us + largest * total ** (1 / layer.power)
    slower, faster = max(device_us, layer.host_us), min(device_us, layer.host_us)
    if faster < _NEGLIGIBLE_HOST * slower:
        return slower
    return slower * math.sqrt(math.sqrt(math.sqrt(1 + (faster / slower) ** HOST_POWER)))


@jitable
def _fill_inputs(layer: PackedLayer, description: Any, inputs: Any) -> float:
    """Write the corrections' inputs, and return the roofline's time."""
    terms, features = integers(layer.term_places_at, 0), integers(layer.feature_places_at, 0)
    for index in range(MOST_INPUTS):
        inputs[index] = description[features[index]]
    logarithms(inputs)
    gate = cliff_gate(np.float64(inputs[CLIFF_FEATURE]), layer.cliff, layer.steepness)
    time_us, derived = _roofline_us(layer, description, gate), floats(inputs, int(layer.features))
    derived[LOG_ROOFLINE] = math.log(time_us)
    derived[COMPUTE_SHARE] = description[terms[COMPUTE_TERM]] / time_us
    derived[MEMORY_SHARE] = description[terms[MEMORY_TERM]] / time_us
    derived[PAST_CLIFF] = gate
    derived[FIXED_SHARE] = max(layer.launch_us + layer.floor_us, layer.host_us) / time_us
    return _roofline_us(layer, description, 1.0) if layer.cold else time_us


@jitable
def _trend(layer: PackedLayer, inputs: Any) -> tuple[float, float]:
    """The trend's value, and the distance to its nearest centre."""
    if not layer.centre_blocks:
        return 0.0, 0.0
    origin, projection = floats(layer.origin_at, 0), floats(layer.projection_at, 0)
    point = floats(stack_doubles(DIMENSIONS), 0)
    project(inputs, int(layer.features) + _DERIVED, origin, projection, point)
    value, nearest = kernel_sum(point, floats(layer.centres_at, 0), int(layer.centre_blocks))
    return value * math.exp(layer.envelope_slope * inputs[int(layer.features) + FIXED_SHARE]), nearest


@jitable
def _trees(layer: PackedLayer, inputs: Any) -> float:
    """A group of trees goes down one level at a time, so that their loads overlap rather than wait on each other."""
    columns, thresholds = integers(layer.tree_columns_at, 0), floats(layer.thresholds_at, 0)
    leaves, nodes = floats(layer.leaves_at, 0), integers(stack_doubles(_TREE_GROUP), 0)
    total = np.float32(0)
    for first in range(0, int(layer.trees), _TREE_GROUP):
        group = min(_TREE_GROUP, int(layer.trees) - first)
        for tree in range(group):
            nodes[tree] = 0
        for _ in range(DEPTH):
            for tree in range(group):
                split = (first + tree) * SPLITS + nodes[tree]
                nodes[tree] = 2 * nodes[tree] + 1 + (inputs[columns[split]] >= thresholds[split])
        for tree in range(group):
            total += leaves[(first + tree) * LEAVES + nodes[tree] - SPLITS]
    return np.float64(total)


@jitable
def _scale(regime: PackedRegime, inputs: Any, nearest: float) -> float:
    slopes, level = doubles(regime.slopes_at, 0), regime.level
    last = load(PackedLayer, regime.layers_at, int(regime.layers) - 1)
    for index in range(int(last.features) + _DERIVED):
        level += slopes[index] * inputs[index]
    return math.exp(min(max(level, regime.least), regime.most) + regime.thinness * math.log(NEAR + nearest))


@jitable
def _distance_off_grid(family: PackedFamily, regime: PackedRegime, codes: Any) -> float:
    """How far the sizes are from the nearest values of a coarse grid that they lie within."""
    ratio = 1.0
    for index in range(int(family.fields)):
        code, values = codes[index], doubles(regime.grid_at, index * MOST_GRID_VALUES)
        if 0 < values[0] < code < values[MOST_GRID_VALUES - 1]:
            above = 1
            while values[above] < code:
                above += 1
            ratio *= min(values[above] / code, code / values[above - 1])
    return math.log(ratio)


@jitable
def _distance_outside(family: PackedFamily, regime: PackedRegime, codes: Any, inputs: Any) -> float:
    """How far the shape is from the measured range, in natural logarithms summed over its fields."""
    fields, is_setting = int(family.fields), doubles(regime.settings_at, 0)
    least, most = doubles(regime.range_at, 0), doubles(regime.range_at, fields + 1)
    distance = 0.0
    for index in range(fields):
        code = codes[index]
        edge = min(max(code, least[index]), most[index])
        if edge != code:
            distance += UNSEEN_SETTING_DISTANCE if is_setting[index] or not edge * code else abs(math.log(code / edge))
    if regime.ranged_input >= 0:
        value = inputs[int(regime.ranged_input)]
        distance += max(least[fields] - value, value - most[fields], 0.0)
    return distance
