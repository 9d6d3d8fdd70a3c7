"""The published rules of CANN's MatMulV3 and QuantBatchMatmulV3 tilers, for A2 and A3 chips.

A core stages its operands in L1, feeds the cube from L0A and L0B, and accumulates in L0C. The rules
are those of `matmul_v3_base_tiling.cpp` and `quant_batch_matmul_v3_basic_tiling.cpp` in CANN's
ops-nn at e5c3fa93. Its tables of tuned shapes and its MatMulV2 tiler are closed, so this is a
source of features, not an exact tiling.
"""

import math
from typing import NamedTuple

from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import assumed, documented
from opperf_ml.hardware.profile import Chip
from opperf_ml.tiling.matmul import BLOCK, MatmulTiling, Product, tile_count
from opperf_ml.tiling.rounding import cdiv, round_down, round_up, whole_times

_ACCUMULATOR_BYTES = 4  # L0C holds fp32 or int32.


class Range(NamedTuple):
    """Both ends are included."""

    least: float
    most: float


# Tiles
_SHORT_SIDE = documented(128.0, "The base tile in CANN's matmul_v3_base_tiling.cpp is 128 by 256.")
_LONG_SIDE = documented(256.0, "The base tile in CANN's matmul_v3_base_tiling.cpp is 128 by 256.")
_LARGE_L0C_BYTES = documented(
    262144, "With an L0C of 256 KiB, CANN's matmul_v3_base_tiling.cpp takes a tile of 256 by 256."
)
_L0_OPERAND_BYTES = documented(
    32768, "CANN's platform files give L0A and L0B 64 KiB each, and both are double buffered."
)
_SMALL_TILE_BOUNDS = documented(
    ((128.0, 256.0), (128.0, 128.0), (64.0, 512.0)),
    "CANN's matmul_v3_base_tiling.cpp shrinks these tiles for a small product.",
)
_SMALL_TILE_BOUNDS_TRANS_B = documented(
    ((128.0, 256.0), (128.0, 128.0), (64.0, 64.0)),
    "CANN's matmul_v3_base_tiling.cpp shrinks these tiles for a small product with B transposed.",
)
_QUANTISED_DECODE_ROWS = assumed(
    64, "CANN's quantised product has a tile of its own for a decode, taken to be this many rows."
)
_QUANTISED_DECODE_STEP = documented(
    32, "CANN's quant_batch_matmul_v3_basic_tiling.cpp rounds a decode's tile width up to this."
)
_QUANTISED_DECODE_WIDTH = documented(
    Range(64.0, 256.0),
    "CANN's quant_batch_matmul_v3_basic_tiling.cpp keeps a decode's tile width within these.",
)

# Conversion from ND to NZ
_ALIGNED_ROW_BYTES = documented(
    256, "CANN's matmul_v3_base_tiling.cpp converts an operand whose rows are no multiple of this."
)
_EXEMPT_ROW_BYTES = documented(
    (32, 64, 96, 128, 160, 192, 224, 384),
    "CANN's matmul_v3_base_tiling.cpp reads rows of these lengths without a conversion.",
)
_LONGEST_ND_ROW = documented(
    65535, "CANN's matmul_v3_base_tiling.cpp converts an operand with longer rows, in elements."
)

# Templates, the special kernels that MatMulV3 keeps for some shapes
_SPLIT_K_DEPTH = documented(
    384.0, "CANN's matmul_v3_base_tiling.cpp splits k among cores in parts of this depth."
)
_VERY_DEEP_K = documented(
    27392, "From this depth, CANN's matmul_v3_base_tiling.cpp splits k in most layouts."
)
_GRADIENT_K = documented(
    Range(1000, 4608),
    "At these depths, CANN's matmul_v3_base_tiling.cpp splits k if only A is transposed.",
)
_RESIDENT_A_SIDES = documented(
    Range(6144, 65535),
    "CANN's matmul_v3_base_tiling.cpp keeps A in L1 and splits k only if k and n are within these.",
)
_RESIDENT_A_K = documented(
    Range(9216, 20480),
    "At these depths, CANN's matmul_v3_base_tiling.cpp keeps A in L1 even where n is wide.",
)
_RESIDENT_A_WIDE_N = documented(
    16384, "Below this n, CANN's matmul_v3_base_tiling.cpp keeps A in L1 at other depths too."
)
_RESIDENT_B_MOST_N = documented(
    384, "CANN's matmul_v3_base_tiling.cpp keeps B in L1 up to this n, and up to a k of 256."
)
_RESIDENT_B_TALLNESS = documented(
    16, "CANN's matmul_v3_base_tiling.cpp keeps B in L1 if m is over this many times k and n."
)


class Buffering(NamedTuple):
    """What a core keeps in its buffers, in CANN's words. `explain` shows these names."""

    step_ka: float  # The L0 tiles of A that L1 holds along k.
    step_kb: float  # The same for B.
    l0c_buffers: float  # 2 if the accumulator is double buffered.
    a_full_load: bool  # A core's whole share of A stays in L1.
    b_full_load: bool  # The same for B.
    split_k_in_core: bool  # A core walks k in parts, and adds them up in memory.


@jitable
def _within(size: float, limits: Range) -> bool:
    return limits.least <= size <= limits.most


@jitable
def _needs_conversion(row_length: float, element_bytes: float) -> bool:
    if element_bytes >= 4:  # fp32 is mostly exempt.
        return False
    if row_length > _LONGEST_ND_ROW:
        return True
    row_bytes = int(row_length * element_bytes)
    return row_bytes % _ALIGNED_ROW_BYTES != 0 and row_bytes not in _EXEMPT_ROW_BYTES


@jitable
def converted_bytes(product: Product) -> float:
    """The bytes of ND operands that a separate pass first rewrites as NZ: the alignment cliff."""
    a_row_length = product.m if product.trans_a else product.k
    b_row_length = product.k if product.trans_b else product.n
    sides = 0.0
    if _needs_conversion(a_row_length, product.element_bytes):
        sides += product.m
    if not product.weight_nz and _needs_conversion(b_row_length, product.element_bytes):
        sides += product.n
    return product.batch * sides * product.k * product.element_bytes


@jitable
def _prefers_tall_tile(product: Product, chip: Chip) -> bool:
    if product.trans_a == product.trans_b or product.weight_nz:
        return product.trans_a and product.trans_b
    if min(product.m, product.n) < _SHORT_SIDE * chip.cores:
        return product.m > product.n
    tall_loads = product.m * cdiv(product.n, _SHORT_SIDE) + product.n * cdiv(product.m, _LONG_SIDE)
    wide_loads = product.m * cdiv(product.n, _LONG_SIDE) + product.n * cdiv(product.m, _SHORT_SIDE)
    return tall_loads < wide_loads


@jitable
def _base_tile(product: Product, chip: Chip) -> tuple[float, float]:
    """The rows and columns of the tile for a product that is large enough to fill the chip."""
    if chip.l0c_bytes >= _LARGE_L0C_BYTES:
        return _LONG_SIDE, _LONG_SIDE
    if _prefers_tall_tile(product, chip):
        return _LONG_SIDE, _SHORT_SIDE
    return _SHORT_SIDE, _LONG_SIDE


@jitable
def _small_tile(product: Product, chip: Chip) -> tuple[float, float]:
    """Shrink each allowed tile until the cores are busy, and take the one that loads least."""
    bounds = _SMALL_TILE_BOUNDS_TRANS_B if product.trans_b else _SMALL_TILE_BOUNDS
    best = (BLOCK, BLOCK)
    least_loads = math.inf
    for most_m, most_n in bounds:
        tile_rows = cdiv(product.m, most_m)
        waves = cdiv(tile_count(product, most_m, most_n), chip.cores)
        tile_columns = whole_times(waves * chip.cores, product.batch * tile_rows)
        tile_m = round_up(product.m / tile_rows, BLOCK)
        tile_n = round_up(product.n / tile_columns, BLOCK)
        loads = (tile_m + tile_n) * waves
        if loads < least_loads:
            best = (tile_m, tile_n)
            least_loads = loads
    return best


@jitable
def _split_k_cores(product: Product, chip: Chip) -> float:
    """How many cores share a tile. Only an unquantised product that leaves half idle is split."""
    few_tiles = tile_count(product, _SHORT_SIDE, _SHORT_SIDE) < round_down(chip.cores / 2, 1)
    if product.element_bytes <= 1 or not few_tiles:
        return 1.0
    only_trans_a = product.trans_a and not product.trans_b
    only_trans_b = product.trans_b and not product.trans_a
    deep = product.k >= _SPLIT_K_DEPTH * chip.cores and not only_trans_b
    small_output = max(product.m, product.n) <= _LONG_SIDE
    gradient = only_trans_a and small_output and _within(product.k, _GRADIENT_K)
    if deep or gradient or product.k >= _VERY_DEEP_K:
        return min(chip.cores, cdiv(product.k, _SPLIT_K_DEPTH))
    return 1.0


@jitable
def cann_tiling(product: Product, chip: Chip) -> MatmulTiling:
    """Choose the tile, and how many cores share it."""
    tile_m, tile_n = _base_tile(product, chip)
    split_k = _split_k_cores(product, chip)
    quantised_nz = product.element_bytes == 1 and product.weight_nz
    if split_k > 1:
        tile_m = min(round_up(product.m, BLOCK), _SHORT_SIDE)
        tile_n = min(round_up(product.n, BLOCK), _SHORT_SIDE)
    elif quantised_nz and product.m <= _QUANTISED_DECODE_ROWS:
        share = round_up(product.n / chip.cores, _QUANTISED_DECODE_STEP)
        tile_m = round_up(product.m, BLOCK)
        tile_n = min(max(share, _QUANTISED_DECODE_WIDTH.least), _QUANTISED_DECODE_WIDTH.most)
    elif min(product.m, product.n) < _LONG_SIDE or tile_count(product, tile_m, tile_n) < chip.cores:
        tile_m, tile_n = _small_tile(product, chip)
    if product.bias:
        tile_n = min(tile_n, _LONG_SIDE)
    deepest = _L0_OPERAND_BYTES / (product.element_bytes * max(tile_m, tile_n))
    tile_k = whole_times(deepest, BLOCK) * BLOCK
    tasks = tile_count(product, tile_m, tile_n) * split_k
    return MatmulTiling(tile_m, tile_n, tile_k, split_k, tasks, waves=cdiv(tasks, chip.cores))


@jitable
def _splits_k_around_resident_a(product: Product) -> bool:
    """Whether the template applies that keeps a few rows of A in L1, against a large ND weight."""
    if product.trans_a or product.weight_nz or product.m > _LONG_SIDE:
        return False
    for side in (product.k, product.n):
        if not _within(side, _RESIDENT_A_SIDES) or int(side) % int(_SHORT_SIDE):
            return False
    return _within(product.k, _RESIDENT_A_K) or product.n < _RESIDENT_A_WIDE_N


@jitable
def cann_buffering(product: Product, chip: Chip, tiling: MatmulTiling) -> Buffering:
    """Work out what a core keeps in its buffers. Each operand gets half of L1, double buffered."""
    operand_bytes = chip.l1_bytes / 2
    buffer_bytes = operand_bytes / 2
    slice_bytes = tiling.tile_k * product.element_bytes
    accumulator_bytes = _ACCUMULATOR_BYTES * tiling.tile_m * tiling.tile_n
    a_fits = tiling.tile_m * product.k * product.element_bytes <= operand_bytes
    b_fits = product.k <= _LONG_SIDE and product.n <= _RESIDENT_B_MOST_N
    deep = _splits_k_around_resident_a(product) or product.k >= _VERY_DEEP_K
    return Buffering(
        step_ka=whole_times(buffer_bytes, tiling.tile_m * slice_bytes),
        step_kb=whole_times(buffer_bytes, tiling.tile_n * slice_bytes),
        l0c_buffers=2.0 if 2 * accumulator_bytes <= chip.l0c_bytes else 1.0,
        a_full_load=a_fits and product.m <= tiling.tile_m,
        b_full_load=b_fits and product.m > _RESIDENT_B_TALLNESS * max(product.k, product.n),
        split_k_in_core=deep and tiling.split_k == 1,
    )
