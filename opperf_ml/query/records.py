"""The records that compiled code reads. Every field is a double; those ending in `_at` hold addresses."""

from typing import NamedTuple

from opperf_ml.compiled.vectors import LANES
from opperf_ml.features import description_size
from opperf_ml.ops import FAMILIES

SOURCES = ("model", "extrapolated", "transferred", "analytical")
MODEL, EXTRAPOLATED, TRANSFERRED, ANALYTICAL = range(len(SOURCES))

# Scratch space is sized for the largest family.
MOST_FIELDS = max(len(family.fields) for family in FAMILIES.values())
MOST_TERMS = max(len(family.all_terms) for family in FAMILIES.values())
DESCRIPTION_SIZE = max(map(description_size, FAMILIES.values()))
MOST_INPUTS = LANES  # Of one layer. A family may have more features than any one layer reads.


class PackedFamily(NamedTuple):
    answer_at: float  # The engine's C function, so that other compiled code can reach it.
    kernel_at: float
    fields: float
    chip_at: float
    allowed_at: float  # [2, fields]
    settings_at: float  # [fields], 1 where a field is an option rather than a size
    first_models_at: (
        float  # [regimes + 1], int32: each regime's models are consecutive, the preferred one first
    )
    models_at: float  # PackedModel records
    analytical_at: float  # A PackedFamily with no measurements, to bridge by; 0 for none.
    cache_bytes: float
    memory_rate: float
    # What widens an interval. See `widening`.
    outside_at: float  # [fields]
    gap: float
    bridge: float
    conversion: float


class PackedModel(NamedTuple):
    """One regime under one timing."""

    layers_at: float  # PackedLayer records
    layers: float
    source: float
    peak_flops_per_us: float
    bandwidth_share: float  # 0 where bandwidth sets no floor.
    bridged: float
    range_at: float  # [2, fields]
    ranged: float
    ranged_at: float  # RangedFeature records
    grid_at: float  # [fields, MOST_GRID_VALUES]
    # How the last roofline changes in serving timing.
    converted: float  # 0 if it does not.
    cold: float  # 1 to charge the terms past the cliff, whatever the shape.
    streamed_at: float  # [terms], 1 for those that no answer may beat together
    fixed_at: float  # A FixedCosts record
    # The interval.
    doubt: float
    lower_floor_doubt: float
    higher_floor_doubt: float
    slopes_at: float
    level: float
    least: float
    most: float
    thinness: float
    least_distance: float
    quantiles_at: float


class RangedFeature(NamedTuple):
    input: float
    least: float
    most: float
    outside: float


class FixedCosts(NamedTuple):
    floor_us: float
    launch_us: float
    host_us: float


class PackedLayer(NamedTuple):
    chip_at: float
    terms: float
    features: float
    term_places_at: float  # [terms], int32: where the family's kernel writes each
    feature_places_at: float  # [MOST_INPUTS], int32, padded with the last
    weights_at: float  # [3, terms]: overlapped, serial, gated
    fixed_at: float  # A FixedCosts record
    power: float
    negligible: float  # A term below this share of the largest cannot move the p-norm.
    cliff: float
    steepness: float
    origin_at: float
    projection_at: float
    envelope_slope: float
    centre_blocks: float
    centres_at: float  # As `vectors.kernel_sum` takes them.
    trees: float
    tree_columns_at: float
    thresholds_at: float
    leaves_at: float


# The exchange area of one call: the first slot says what is wanted, and the rest are results.
# SCALE goes with the model's own quantiles, and the widenings with Laplace's. TREE_SHARE scales the last trees.
WANTED, TIME_US, FLOOR_US, SCALE, LOW_WIDENING, HIGH_WIDENING, SOURCE, TREE_SHARE, INPUTS = range(9)
EXCHANGE_SIZE = INPUTS + MOST_INPUTS // 2  # The inputs are single precision.
WANT_TIME, WANT_SCALE, WANT_ALL_BUT_TREES = range(3)
