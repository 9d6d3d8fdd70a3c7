"""From one shape to one answer, compiled.

This mirrors the NumPy code in `bundle`, and a test holds the two together. `records` explains the
*exchange*. A shape's *description* is what its family writes for it: its FLOPs and bytes, its work
terms and its features.
"""

import math

import numpy as np

from opperf_ml.bundle.roofline import (
    CLIFF_FEATURE,
    COMPUTE_SHARE,
    COMPUTE_TERM,
    FIXED_SHARE,
    HOST_POWER,
    LOG_ROOFLINE,
    MEMORY_SHARE,
    MEMORY_TERM,
    PAST_CLIFF,
    cliff_gate,
)
from opperf_ml.compiled.jit import jitable
from opperf_ml.compiled.pointers import call, doubles, floats, integers, load, stack_doubles
from opperf_ml.compiled.tree_walk import walk_trees
from opperf_ml.compiled.vectors import DIMENSIONS, kernel_sum, logarithms, project
from opperf_ml.core.constants import assumed
from opperf_ml.features import BYTES, FLOPS
from opperf_ml.query import records
from opperf_ml.query.chunked_prefill import bridge, is_chunk
from opperf_ml.query.records import (
    DESCRIPTION_SIZE,
    MOST_INPUTS,
    MOST_TERMS,
    FixedCosts,
    PackedFamily,
    PackedLayer,
    PackedModel,
    Pointer,
    input_count,
    last_layer,
)
from opperf_ml.query.uncertainty import distance_outside, fill_interval

_LEAST_BANDWIDTH_SHARE = assumed(
    0.5,
    "In serving timing, a cold read of weights or cache is taken to reach at least this share of "
    "the memory's bandwidth, which limits what a cold cache can add to a warm time.",
)
_OVERFLOW_RAMP = assumed(
    0.05,
    "The bandwidth floor comes in gradually, while the working set outgrows the cache by this "
    "share of its size, so that answers do not jump there.",
)
_OVERLAPPING_PARTS = MOST_TERMS + 1  # With the roofline's floor.
_NEGLIGIBLE_HOST_SHARE = records.NEGLIGIBLE ** (1 / HOST_POWER)
_FULLY_PAST_CLIFF = 1.0


def answer(packed: Pointer, codes: Pointer, exchange: Pointer) -> int:
    """Fill the exchange for one shape. Return the number of the model that answered, or INVALID."""
    family = load(PackedFamily, packed, 0)
    if not _are_allowed(family, codes):
        return records.INVALID
    description = stack_doubles(DESCRIPTION_SIZE)
    regime = call(family.describe_at, codes, family.chip_at, description)
    if regime < 0:  # The shape breaks a rule between its fields.
        return records.INVALID
    number, distance = _nearest_model(family, regime, codes)
    model = load(PackedModel, family.models_at, number)
    exchange[records.FLOOR_US] = _least_us(family, model, description, distance)
    exchange[records.SOURCE] = model.source
    if model.bridges_chunks and is_chunk(codes):
        bridge(packed, codes, exchange)
    else:
        _evaluate(family, model, codes, description, exchange)
    return number


@jitable
def _are_allowed(family: PackedFamily, codes: Pointer) -> bool:
    """Say whether every code is a whole number within its field's limits. NaN is not."""
    field_count = int(family.field_count)
    least = doubles(family.allowed_at, 0)
    most = doubles(family.allowed_at, field_count)
    for index in range(field_count):
        code = codes[index]
        if not (least[index] <= code <= most[index] and code == np.floor(code)):
            return False
    return True


@jitable
def _nearest_model(family: PackedFamily, regime: int, codes: Pointer) -> tuple[int, float]:
    """Pick the regime's first model whose measured range holds the shape, or else the nearest.

    Return its number, and how far outside its range the shape is.
    """
    first_models = integers(family.first_models_at, 0)
    nearest = 0
    least_distance = math.inf
    for number in range(first_models[regime], first_models[regime + 1]):
        distance = distance_outside(family, load(PackedModel, family.models_at, number), codes)
        if distance < least_distance:
            nearest = number
            least_distance = distance
        if distance == 0:
            break
    return nearest, least_distance


@jitable
def _least_us(
    family: PackedFamily, model: PackedModel, description: Pointer, distance: float
) -> float:
    """Return the time at peak arithmetic, or at full bandwidth if the cache cannot hold the work.

    A model's own rows may beat the profile's bandwidth, but that holds only within its measured
    range, where `distance` is 0.
    """
    arithmetic_us = description[FLOPS] / model.peak_flops_per_us
    overflow = description[BYTES] / family.cache_bytes - 1
    if overflow <= 0 or not model.bandwidth_share:
        return arithmetic_us
    bytes_per_us = family.memory_rate * (1.0 if distance else model.bandwidth_share)
    memory_us = description[BYTES] / bytes_per_us * min(overflow / _OVERFLOW_RAMP, 1.0)
    return max(arithmetic_us, memory_us)


@jitable
def _evaluate(
    family: PackedFamily,
    model: PackedModel,
    codes: Pointer,
    description: Pointer,
    exchange: Pointer,
) -> None:
    """Write the model's time to the exchange, and its interval if that is wanted."""
    inputs = floats(doubles(exchange, records.INPUTS), 0)
    described_for = family.chip_at
    last = int(model.layer_count) - 1
    correction = 0.0
    # The loop leaves the last layer's values in these.
    measured_us = gate = centre_distance = trees = 0.0
    for index in range(last + 1):
        layer = load(PackedLayer, model.layers_at, index)
        if layer.chip_at != described_for:
            described_for = layer.chip_at
            call(family.describe_at, codes, layer.chip_at, description)
        measured_us, gate = _fill_inputs(layer, description, inputs)
        trend, centre_distance = _trend(layer, inputs)
        correction = correction + trees + trend  # These trees are the previous layer's.
        trees = 0.0
        if index < last or exchange[records.WANTED] != records.WANT_ALL_BUT_TREES:
            trees = walk_trees(inputs, int(layer.walkable_at), int(layer.tree_count))

    time_us = measured_us
    share = 1.0
    if model.converts_to_serving:
        time_us, share = _as_serving(model, description, gate, measured_us, exchange)
    # The last trees are a factor of their own, as in a batch, so that both give the same bits.
    exchange[records.TIME_US] = time_us * math.exp(share * correction) * math.exp(share * trees)
    exchange[records.TREE_SHARE] = share
    if exchange[records.WANTED] == records.WANT_INTERVAL:
        conversion = math.log(time_us / measured_us)
        fill_interval(family, model, codes, centre_distance, conversion, exchange)


@jitable
def _as_serving(
    model: PackedModel, description: Pointer, gate: float, measured_us: float, exchange: Pointer
) -> tuple[float, float]:
    """Convert the roofline's time to serving timing, and raise the exchange's floor to suit.

    Return that time, and the share of the corrections that is the device's and not the host's.
    """
    layer = last_layer(model)
    fixed = load(FixedCosts, model.serving_fixed_at, 0)
    streamed_us = _streamed_us(model, layer, description)
    exchange[records.FLOOR_US] = max(exchange[records.FLOOR_US], streamed_us)

    device_us = measured_us
    has_host_time = model.serving_fixed_at != layer.fixed_at
    if has_host_time:
        device_us = _roofline_us(layer, fixed, description, gate)
    time_us = device_us
    if model.charges_cold:
        time_us = _roofline_us(layer, fixed, description, _FULLY_PAST_CLIFF)
        if streamed_us:
            # Only the first read is sure to miss the cache, whereas past the cliff every one does.
            time_us = min(time_us, device_us + streamed_us / _LEAST_BANDWIDTH_SHARE)
        time_us = max(time_us, fixed.launch_us + streamed_us)
    return time_us, device_us / measured_us


@jitable
def _streamed_us(model: PackedModel, layer: PackedLayer, description: Pointer) -> float:
    """Return the time to read the op's weights or cache once, at full bandwidth."""
    term_places = integers(layer.term_places_at, 0)
    is_streamed = doubles(model.streamed_at, 0)
    total_us = 0.0
    for index in range(int(layer.term_count)):
        total_us += is_streamed[index] * description[term_places[index]]
    return total_us


@jitable
def _roofline_us(layer: PackedLayer, fixed: FixedCosts, description: Pointer, gate: float) -> float:
    """Compute `Roofline.time_us`, with these fixed costs and this far past the cliff."""
    count = int(layer.term_count)
    term_places = integers(layer.term_places_at, 0)
    overlapped = doubles(layer.weights_at, 0)
    serial = doubles(layer.weights_at, count)
    gated = doubles(layer.weights_at, 2 * count)

    overlapping_us = stack_doubles(_OVERLAPPING_PARTS)
    overlapping_us[count] = fixed.floor_us
    largest_us = fixed.floor_us
    serial_us = fixed.launch_us
    for index in range(count):
        term_us = description[term_places[index]] * (gate if gated[index] else 1.0)
        overlapping_us[index] = term_us * overlapped[index]
        largest_us = max(largest_us, overlapping_us[index])
        serial_us += term_us * serial[index]
    device_us = serial_us + _p_norm(layer, overlapping_us, count + 1, largest_us)
    return _soft_maximum(device_us, fixed.host_us)


@jitable
def _p_norm(layer: PackedLayer, parts: Pointer, count: int, largest: float) -> float:
    """Take the layer's p-norm of `parts`. Powers are slow, so it takes only those that matter."""
    total = 0.0
    for index in range(count):
        if parts[index] == largest:
            total += 1
        elif parts[index] > layer.negligible_share * largest:
            total += (parts[index] / largest) ** layer.power
    return largest * total ** (1 / layer.power)


@jitable
def _soft_maximum(device_us: float, host_us: float) -> float:
    slower_us = max(device_us, host_us)
    faster_us = min(device_us, host_us)
    if faster_us < _NEGLIGIBLE_HOST_SHARE * slower_us:
        return slower_us
    return slower_us * math.sqrt(math.sqrt(math.sqrt(1 + (faster_us / slower_us) ** HOST_POWER)))


@jitable
def _fill_inputs(layer: PackedLayer, description: Pointer, inputs: Pointer) -> tuple[float, float]:
    """Write `Roofline.inputs`. Return the roofline's time, and how far it is past the cliff."""
    feature_places = integers(layer.feature_places_at, 0)
    for index in range(MOST_INPUTS):
        inputs[index] = description[feature_places[index]]
    logarithms(inputs)

    fixed = load(FixedCosts, layer.fixed_at, 0)
    gate = cliff_gate(np.float64(inputs[CLIFF_FEATURE]), layer.cliff, layer.steepness)
    time_us = _roofline_us(layer, fixed, description, gate)

    term_places = integers(layer.term_places_at, 0)
    derived = floats(inputs, int(layer.feature_count))
    derived[LOG_ROOFLINE] = math.log(time_us)
    derived[COMPUTE_SHARE] = description[term_places[COMPUTE_TERM]] / time_us
    derived[MEMORY_SHARE] = description[term_places[MEMORY_TERM]] / time_us
    derived[PAST_CLIFF] = gate
    derived[FIXED_SHARE] = max(fixed.launch_us + fixed.floor_us, fixed.host_us) / time_us
    return time_us, gate


@jitable
def _trend(layer: PackedLayer, inputs: Pointer) -> tuple[float, float]:
    """Return `Trend.predict`, and the distance to the trend's nearest centre."""
    if not layer.centre_blocks:
        return 0.0, 0.0
    origin = floats(layer.origin_at, 0)
    projection = floats(layer.projection_at, 0)
    point = floats(stack_doubles(DIMENSIONS), 0)
    project(inputs, input_count(layer), origin, projection, point)
    value, distance = kernel_sum(point, floats(layer.centres_at, 0), int(layer.centre_blocks))
    fixed_share = inputs[int(layer.feature_count) + FIXED_SHARE]
    return value * math.exp(layer.envelope_slope * fixed_share), distance
