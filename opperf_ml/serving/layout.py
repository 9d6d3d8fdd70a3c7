"""The records that compiled code reads. Every field is a double; those ending in `_at` hold addresses."""

from typing import NamedTuple

SOURCES = ("model", "extrapolated", "transferred", "analytical")
MODEL, EXTRAPOLATED, TRANSFERRED, ANALYTICAL = range(len(SOURCES))

MOST_FIELDS = 13
MOST_TERMS = 24
MOST_INPUTS = 32


class PackedFamily(NamedTuple):
    answer_at: float  # The engine's C function, so that other compiled code can reach it.
    kernel_at: float
    fields: float
    terms: float
    features: float
    ranged_feature: float  # Negative for none.
    chip_at: float
    allowed_at: float  # [2, fields]
    regimes_at: float  # PackedRegime records


class PackedRegime(NamedTuple):
    layers_at: float  # PackedLayer records
    layers: float
    source: float
    peak_flops_per_us: float
    range_at: float  # [2, fields + 1]
    grid_at: float  # [fields, MOST_GRID_VALUES]
    settings_at: float  # [fields], 1 where a field is an option rather than a size
    extra_scale: float
    slopes_at: float
    level: float
    least: float
    most: float
    thinness: float
    quantiles_at: float


class PackedLayer(NamedTuple):
    chip_at: float
    weights_at: float  # [3, terms]: overlapped, serial, gated
    floor_us: float
    launch_us: float
    host_us: float
    power: float
    negligible: float  # A term below this share of the largest cannot move the p-norm.
    cliff: float
    steepness: float
    cold: float  # 1 to charge the terms past the cliff, whatever the shape.
    origin_at: float
    projection_at: float
    swell: float
    centre_blocks: float
    centres_at: float  # As `vectors.kernel_sum` takes them.
    trees: float
    tree_columns_at: float
    thresholds_at: float
    leaves_at: float


# The exchange area of one call: the first slot says what is wanted, and the rest are results.
WANTED, TIME_US, FLOOR_US, SCALE, SOURCE, INPUTS = range(6)
EXCHANGE_SIZE = INPUTS + MOST_INPUTS // 2  # The inputs are single precision.
WANT_TIME, WANT_SCALE, WANT_ALL_BUT_TREES = range(3)
