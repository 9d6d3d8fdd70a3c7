"""Tiles and waves on a GPU, after the outline of AMD's Origami."""

from opperf_ml.compiled.jit import jitable
from opperf_ml.hardware.profile import Chip
from opperf_ml.tiling.plan import Plan, Product, make_plan
from opperf_ml.tiling.rounding import cdiv, round_down

_K_STEP_BYTES = 128.0
_LEAST_SPLIT_DEPTH = 512.0
_LOAD_BYTES_PER_CYCLE = 48.0


@jitable
def lds_bytes(m: float, n: float, k: float, element_bytes: float) -> float:
    return element_bytes * k * (m + n)


@jitable
def gpu_plan(p: Product, chip: Chip, flops_per_us: float) -> Plan:
    """Of the power-of-two tiles that fit the LDS twice over, the one whose waves end first."""
    tile_k = _K_STEP_BYTES / p.element_bytes
    us_per_mac = 2 * chip.cores / flops_per_us
    us_per_load = p.element_bytes / (_LOAD_BYTES_PER_CYCLE * chip.clock_mhz)
    most_splits = min(max(round_down(p.k / _LEAST_SPLIT_DEPTH, 1), 1.0), 8.0)
    best, least = (16.0, 32.0, 1.0), 1e300
    for tile_m in (16.0, 32.0, 64.0, 128.0, 256.0):
        if tile_m >= 2 * p.m and tile_m > 16:
            break
        for tile_n in (32.0, 64.0, 128.0, 256.0):
            too_big = (
                tile_m * tile_n * p.element_bytes > 65536
            )  # The accumulators must fit the registers.
            if too_big or 2 * lds_bytes(tile_m, tile_n, tile_k, p.element_bytes) > chip.l1_bytes:
                break
            tiles = p.batch * cdiv(p.m, tile_m) * cdiv(p.n, tile_n)
            split_k = min(max(round_down(chip.cores / tiles, 1), 1.0), most_splits)
            step_us = tile_m * tile_n * us_per_mac + 0.5 * (tile_m + tile_n) * us_per_load
            time_us = cdiv(tiles * split_k, chip.cores) * p.k / split_k * step_us + (split_k > 1)
            if time_us < least:
                best, least = (tile_m, tile_n, split_k), time_us
    return make_plan(p, chip.cores, best[0], best[1], tile_k, best[2])
