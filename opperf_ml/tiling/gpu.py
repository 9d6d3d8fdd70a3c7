"""Tiles and waves on a GPU, after the outline of AMD's Origami.

The LDS is a core's own fast memory, which NVIDIA calls shared memory.
"""

import math

from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import assumed
from opperf_ml.hardware.profile import Chip
from opperf_ml.tiling.matmul import MatmulTiling, Product, tile_count
from opperf_ml.tiling.rounding import cdiv, whole_times

_TILE_ROWS = assumed((16.0, 32.0, 64.0, 128.0, 256.0), "GPU libraries favour powers of two.")
_TILE_COLUMNS = assumed((32.0, 64.0, 128.0, 256.0), "GPU libraries favour powers of two.")
_K_STEP_BYTES = assumed(128.0, "A step of the K loop reads one cache line of each row.")
_MOST_TILE_BYTES = assumed(65536, "A tile's accumulators must fit the registers.")
_LOAD_BYTES_PER_CYCLE = assumed(48.0, "A plausible rate from L2 into one core; it ranks the tiles.")
_EXPOSED_LOAD_SHARE = assumed(0.5, "Arithmetic is taken to hide half of a step's loads.")
_LEAST_SPLIT_DEPTH = assumed(512.0, "A shallower part of k would not repay its reduction.")
_MOST_SPLITS = assumed(8.0, "More parts of k would not repay their reduction.")
_REDUCTION_US = assumed(1.0, "Adding up the parts of a split k is one short kernel.")


@jitable
def _fits_a_core(product: Product, chip: Chip, tile_m: float, tile_n: float) -> bool:
    """Whether the tile fits the registers, and a step's operands fit the LDS twice over."""
    if tile_m * tile_n * product.element_bytes > _MOST_TILE_BYTES:
        return False
    return 2 * _K_STEP_BYTES * (tile_m + tile_n) <= chip.l1_bytes


@jitable
def gpu_tiling(product: Product, chip: Chip, flops_per_us: float) -> MatmulTiling:
    """Choose, of the tiles that fit a core, the one whose waves end first."""
    us_per_multiply_add = 2 * chip.cores / flops_per_us
    us_per_load = product.element_bytes / (_LOAD_BYTES_PER_CYCLE * chip.clock_mhz)
    most_splits = min(whole_times(product.k, _LEAST_SPLIT_DEPTH), _MOST_SPLITS)
    best = (_TILE_ROWS[0], _TILE_COLUMNS[0], 1.0)
    least_us = math.inf
    for tile_m in _TILE_ROWS:
        if tile_m >= 2 * product.m and tile_m > _TILE_ROWS[0]:
            break  # The last one already held every row.
        for tile_n in _TILE_COLUMNS:
            if not _fits_a_core(product, chip, tile_m, tile_n):
                break
            tiles = tile_count(product, tile_m, tile_n)
            split_k = min(whole_times(chip.cores, tiles), most_splits)
            step_us = tile_m * tile_n * us_per_multiply_add
            step_us += _EXPOSED_LOAD_SHARE * (tile_m + tile_n) * us_per_load
            time_us = cdiv(tiles * split_k, chip.cores) * product.k / split_k * step_us
            if split_k > 1:
                time_us += _REDUCTION_US
            if time_us < least_us:
                best = (tile_m, tile_n, split_k)
                least_us = time_us
    tile_m, tile_n, split_k = best
    tile_k = _K_STEP_BYTES / product.element_bytes
    tasks = tile_count(product, tile_m, tile_n) * split_k
    return MatmulTiling(tile_m, tile_n, tile_k, split_k, tasks, waves=cdiv(tasks, chip.cores))
