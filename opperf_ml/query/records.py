"""The records that compiled code reads, and the scratch area in which it answers.

Every field is a double, counts and flags included. One whose name ends in `_at` holds an address.
`pack` writes the records from the parts in `bundle`, which explain the fields that they share.
"""

from typing import Any, NamedTuple

from opperf_ml.bundle.roofline import DERIVED_FEATURES
from opperf_ml.compiled.jit import jitable
from opperf_ml.compiled.pointers import load
from opperf_ml.compiled.vectors import LANES
from opperf_ml.features import description_size
from opperf_ml.ops import FAMILIES

Pointer = Any  # A raw pointer, which exists only in compiled code and has no Python type.

# What stands behind an answer, from the most trusted to the least, and the code of each.
SOURCES = ("model", "extrapolated", "transferred", "analytical")
MODEL, EXTRAPOLATED, TRANSFERRED, ANALYTICAL = range(len(SOURCES))

# Scratch space is sized for the largest family.
MOST_FIELDS = max(len(family.fields) for family in FAMILIES.values())
MOST_TERMS = max(len(family.all_terms) for family in FAMILIES.values())
DESCRIPTION_SIZE = max(map(description_size, FAMILIES.values()))
MOST_INPUTS = LANES  # Of one layer. A family may have more features than any one layer reads.
_DERIVED_COUNT = len(DERIVED_FEATURES)


class PackedFamily(NamedTuple):
    """All that it takes to answer for one op on one chip."""

    answer_at: float  # `kernel.answer` as a C function, so that other compiled code can reach it.
    describe_at: float  # The family's C function that gives a shape's work terms and features.
    field_count: float
    chip_at: float  # The Chip record that a shape is first described with.
    allowed_at: float  # [2, fields]: the least and the greatest valid codes.
    is_setting_at: float  # [fields]: 1 where a field is a flag or an option, and 0 for a size.
    # int32 [regimes + 1]: where each regime's models start. The preferred one comes first.
    first_models_at: float
    models_at: float  # PackedModel records.
    analytical_at: float  # A PackedFamily with no measurements, to bridge chunks by; 0 for none.
    cache_bytes: float
    memory_rate: float
    # The amounts by which these causes widen an interval. See `widening`.
    outside_doubts_at: float  # [fields]
    gap_doubt: float
    bridge_doubt: float
    conversion_doubt: float


class PackedModel(NamedTuple):
    """One regime's model under one timing."""

    layers_at: float  # PackedLayer records.
    layer_count: float
    source: float
    peak_flops_per_us: float
    bandwidth_share: float  # 0 where bandwidth sets no floor.
    bridges_chunks: float  # 1 if `chunked_prefill` answers for chunks, which were not measured.
    range_at: float  # [2, fields]: the least and the greatest measured codes.
    ranged_count: float
    ranged_at: float  # RangedFeature records.
    grid_at: float  # [fields, MOST_GRID_VALUES]
    # How the last layer's roofline changes in serving timing.
    converts_to_serving: float  # 0 if it does not change.
    charges_cold: float  # 1 to charge the terms past the cliff, whatever the shape.
    streamed_at: float  # [terms]: 1 for those whose sum no answer may beat.
    serving_fixed_at: float  # A FixedCosts record, without the host's part.
    # What widens the interval of every shape. See `widening`.
    doubt: float
    lower_floor_doubt: float
    higher_floor_doubt: float
    # The model's `Calibration`.
    slopes_at: float
    level: float
    least: float
    most: float
    thinness: float
    least_distance: float
    quantiles_at: float


class RangedFeature(NamedTuple):
    """A feature that, like a field, makes an answer extrapolated outside its measured range."""

    input_index: float
    least: float
    most: float
    outside_doubt: float


class FixedCosts(NamedTuple):
    """The parts of a `Roofline` that do not grow with the shape."""

    floor_us: float
    launch_us: float
    host_us: float


class PackedLayer(NamedTuple):
    """A `Layer`: a roofline, and the trend and the trees that correct it."""

    chip_at: float
    term_count: float
    feature_count: float
    term_places_at: float  # int32 [terms]: where each lies in a shape's description.
    feature_places_at: float  # int32 [MOST_INPUTS]: likewise, padded with the last.
    # The roofline.
    weights_at: float  # [3, terms]: overlapped, serial and gated.
    fixed_at: float  # A FixedCosts record.
    power: float
    negligible_share: float  # A term below this share of the largest cannot move the p-norm.
    cliff: float
    steepness: float
    # The trend.
    origin_at: float
    projection_at: float
    envelope_slope: float
    centre_blocks: float  # A block has LANES centres.
    centres_at: float  # As `vectors.kernel_sum` takes them.
    # The trees.
    tree_count: float
    tree_columns_at: float
    thresholds_at: float
    leaves_at: float
    walkable_at: float  # The same trees, as `tree_walk` lays them out for one shape at a time.


@jitable
def last_layer(model: PackedModel) -> PackedLayer:
    """Load the layer whose roofline the model's answer starts from."""
    return load(PackedLayer, model.layers_at, int(model.layer_count) - 1)


@jitable
def input_count(layer: PackedLayer) -> int:
    """Count the inputs of a layer's corrections: its features, and those of its roofline."""
    return int(layer.feature_count) + _DERIVED_COUNT


# The *exchange* is an array of doubles through which `kernel.answer` talks to its caller. The
# caller fills the first slot, and the rest are results.
WANTED = 0  # One of the `WANT_` values below.
TIME_US = 1
FLOOR_US = 2  # No answer, at any quantile, is quicker than this.
SCALE = 3  # The model's own scale, which goes with its own quantiles.
LOW_WIDENING = 4  # What is added to that below the prediction. It goes with Laplace's quantiles.
HIGH_WIDENING = 5  # Likewise above the prediction.
SOURCE = 6
TREE_SHARE = 7  # The factor on the sum of the last layer's trees.
INPUTS = 8  # The last layer's inputs start here. They are single precision, so two fit a slot.
EXCHANGE_SIZE = INPUTS + MOST_INPUTS // 2

WANT_TIME = 0
WANT_INTERVAL = 1  # Also the scale, the widenings, and whether the shape is extrapolated.
WANT_ALL_BUT_TREES = 2  # The time without the last layer's trees, which a batch adds by itself.

INVALID = -1  # In place of a model's number, for a shape that is not allowed.
NEGLIGIBLE = 1e-8  # A part of a p-norm's sum that is smaller than this is not computed.
