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
    regimes_at: float  # PackedRegime records


class PackedRegime(NamedTuple):
    layers_at: float  # PackedLayer records
    layers: float
    source: float
    peak_flops_per_us: float
    range_at: float  # [2, fields + 1]
    ranged_input: float  # Negative for none.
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
    terms: float
    features: float
    term_places_at: float  # [terms], int32: where the family's kernel writes each
    feature_places_at: float  # [MOST_INPUTS], int32, padded with the last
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
    envelope_slope: float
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
