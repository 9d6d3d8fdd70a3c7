"""One shape to one answer, compiled. It mirrors the NumPy code in `model/`, and a test holds the two together."""

import math
from typing import Any

import numpy as np

from opperf_ml.bundle.roofline import (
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
from opperf_ml.compiled.jit import jitable
from opperf_ml.compiled.pointers import call, doubles, floats, integers, load, stack_doubles
from opperf_ml.compiled.vectors import (
    DEPTH,
    DIMENSIONS,
    LEAVES,
    SPLITS,
    kernel_sum,
    logarithms,
    project,
)
from opperf_ml.features import BYTES, FLOPS
from opperf_ml.query import records as layout
from opperf_ml.query.chunked_prefill import bridge, is_chunk
from opperf_ml.query.records import (
    DESCRIPTION_SIZE,
    MOST_INPUTS,
    MOST_TERMS,
    FixedCosts,
    PackedFamily,
    PackedLayer,
    PackedModel,
)
from opperf_ml.query.uncertainty import distance_outside, fill_interval

_ROOFLINE_PARTS = MOST_TERMS + 1  # With the floor.
_DERIVED = len(DERIVED_FEATURES)
_TREE_GROUP = 32
_NEGLIGIBLE_HOST = 1e-8 ** (1 / HOST_POWER)
_LEAST_BANDWIDTH_SHARE = 0.5
_OVERFLOW_RAMP = 0.05  # The bandwidth floor comes in over this share of the cache's size.


def answer(packed: Any, codes: Any, exchange: Any) -> int:
    """Fill the exchange area and return the number of the model that answered, or -1 if the shape is invalid."""
    family = load(PackedFamily, packed, 0)
    fields, allowed = int(family.fields), doubles(family.allowed_at, 0)
    for index in range(fields):
        if not (
            allowed[index] <= codes[index] <= allowed[fields + index]
            and codes[index] == np.floor(codes[index])
        ):
            return -1
    description = stack_doubles(DESCRIPTION_SIZE)
    regime = call(family.kernel_at, codes, family.chip_at, description)
    if regime < 0:
        return -1
    number, outside = _nearest_model(family, regime, codes)
    model = load(PackedModel, family.models_at, number)
    exchange[layout.FLOOR_US] = _least_us(family, model, description, outside)
    exchange[layout.SOURCE] = model.source
    if model.bridged and is_chunk(codes):
        bridge(packed, codes, exchange)
    else:
        _evaluate(family, model, codes, description, exchange)
    return number


@jitable
def _nearest_model(family: PackedFamily, regime: int, codes: Any) -> tuple[int, float]:
    """The regime's first model whose measured range holds the shape, or else the nearest; and how far that is."""
    firsts = integers(family.first_models_at, regime)
    nearest, least = 0, math.inf
    for number in range(firsts[0], firsts[1]):
        distance = distance_outside(family, load(PackedModel, family.models_at, number), codes)
        if distance < least:
            nearest, least = number, distance
        if not distance:
            break
    return nearest, least


@jitable
def _least_us(family: PackedFamily, model: PackedModel, description: Any, outside: float) -> float:
    """The time at peak arithmetic, or at full bandwidth where the cache cannot hold the working set."""
    least_us, overflow = (
        description[FLOPS] / model.peak_flops_per_us,
        description[BYTES] / family.cache_bytes - 1,
    )
    if overflow <= 0 or not model.bandwidth_share:
        return least_us
    rate = family.memory_rate * (1.0 if outside else model.bandwidth_share)
    return max(least_us, description[BYTES] / rate * min(overflow / _OVERFLOW_RAMP, 1.0))


@jitable
def _evaluate(
    family: PackedFamily, model: PackedModel, codes: Any, description: Any, exchange: Any
) -> None:
    inputs, chip_at, last = (
        floats(doubles(exchange, layout.INPUTS), 0),
        family.chip_at,
        int(model.layers) - 1,
    )
    correction = trees = measured_us = nearest = gate = 0.0
    for index in range(last + 1):
        layer = load(PackedLayer, model.layers_at, index)
        if layer.chip_at != chip_at:
            chip_at = layer.chip_at
            call(family.kernel_at, codes, chip_at, description)
        measured_us, gate = _fill_inputs(layer, description, inputs)
        trend, nearest = _trend(layer, inputs)
        correction, trees = correction + trees + trend, 0.0
        if index < last or exchange[layout.WANTED] != layout.WANT_ALL_BUT_TREES:
            trees = _trees(layer, inputs)
    time_us, share = measured_us, 1.0
    if model.converted:
        time_us, share = _as_serving(model, description, gate, measured_us, exchange)
    # The last trees are a factor of their own, as in a batch, so that both give the same bits.
    exchange[layout.TIME_US] = time_us * math.exp(share * correction) * math.exp(share * trees)
    exchange[layout.TREE_SHARE] = share
    if exchange[layout.WANTED] == layout.WANT_SCALE:
        fill_interval(
            family, model, codes, inputs, nearest, math.log(time_us / measured_us), exchange
        )


@jitable
def _as_serving(
    model: PackedModel, description: Any, gate: float, measured_us: float, exchange: Any
) -> tuple[float, float]:
    """The roofline inside a running model, and the share of the corrections that is the device's and not the host's."""
    layer, fixed = (
        load(PackedLayer, model.layers_at, int(model.layers) - 1),
        load(FixedCosts, model.fixed_at, 0),
    )
    places, streamed, streamed_us = (
        integers(layer.term_places_at, 0),
        doubles(model.streamed_at, 0),
        0.0,
    )
    for index in range(int(layer.terms)):
        streamed_us += streamed[index] * description[places[index]]
    exchange[layout.FLOOR_US] = max(exchange[layout.FLOOR_US], streamed_us)
    time_us = device_us = measured_us
    if model.fixed_at != layer.fixed_at:
        time_us = device_us = _roofline_us(layer, fixed, description, gate)
    if model.cold:
        time_us = _roofline_us(layer, fixed, description, 1.0)
        if (
            streamed_us
        ):  # Only the first read is sure to miss the cache, whereas past the cliff every one does.
            time_us = min(time_us, device_us + streamed_us / _LEAST_BANDWIDTH_SHARE)
        time_us = max(time_us, fixed.launch_us + streamed_us)
    return time_us, device_us / measured_us


@jitable
def _roofline_us(layer: PackedLayer, fixed: FixedCosts, description: Any, gate: float) -> float:
    count, places, scaled = (
        int(layer.terms),
        integers(layer.term_places_at, 0),
        stack_doubles(_ROOFLINE_PARTS),
    )
    overlapped, serial = doubles(layer.weights_at, 0), doubles(layer.weights_at, count)
    gated = doubles(layer.weights_at, 2 * count)
    largest, serial_us = fixed.floor_us, fixed.launch_us
    for index in range(count):
        term = description[places[index]] * (gate if gated[index] else 1.0)
        scaled[index] = term * overlapped[index]
        largest = max(largest, scaled[index])
        serial_us += term * serial[index]
    scaled[count] = fixed.floor_us
    total = 0.0
    for index in range(count + 1):
        if scaled[index] == largest:
            total += 1
        elif scaled[index] > layer.negligible * largest:
            total += (scaled[index] / largest) ** layer.power
    device_us = serial_us + largest * total ** (1 / layer.power)
    slower, faster = max(device_us, fixed.host_us), min(device_us, fixed.host_us)
    if faster < _NEGLIGIBLE_HOST * slower:
        return slower
    return slower * math.sqrt(math.sqrt(math.sqrt(1 + (faster / slower) ** HOST_POWER)))


@jitable
def _fill_inputs(layer: PackedLayer, description: Any, inputs: Any) -> tuple[float, float]:
    """Write the corrections' inputs. Return the roofline's time, and how far the shape is past the cliff."""
    terms, features = integers(layer.term_places_at, 0), integers(layer.feature_places_at, 0)
    for index in range(MOST_INPUTS):
        inputs[index] = description[features[index]]
    logarithms(inputs)
    fixed = load(FixedCosts, layer.fixed_at, 0)
    gate = cliff_gate(np.float64(inputs[CLIFF_FEATURE]), layer.cliff, layer.steepness)
    time_us, derived = (
        _roofline_us(layer, fixed, description, gate),
        floats(inputs, int(layer.features)),
    )
    derived[LOG_ROOFLINE] = math.log(time_us)
    derived[COMPUTE_SHARE] = description[terms[COMPUTE_TERM]] / time_us
    derived[MEMORY_SHARE] = description[terms[MEMORY_TERM]] / time_us
    derived[PAST_CLIFF] = gate
    derived[FIXED_SHARE] = max(fixed.launch_us + fixed.floor_us, fixed.host_us) / time_us
    return time_us, gate


@jitable
def _trend(layer: PackedLayer, inputs: Any) -> tuple[float, float]:
    """The trend's value, and the distance to its nearest centre."""
    if not layer.centre_blocks:
        return 0.0, 0.0
    origin, projection = floats(layer.origin_at, 0), floats(layer.projection_at, 0)
    point = floats(stack_doubles(DIMENSIONS), 0)
    project(inputs, int(layer.features) + _DERIVED, origin, projection, point)
    value, nearest = kernel_sum(point, floats(layer.centres_at, 0), int(layer.centre_blocks))
    return value * math.exp(
        layer.envelope_slope * inputs[int(layer.features) + FIXED_SHARE]
    ), nearest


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
