"""The published rules of CANN's MatMulV3 and QuantBatchMatmulV3 tilers, for A2 and A3 chips.

CANN's tuned-shape tables and its MatMulV2 tiler are closed, so this is a source of features, not an exact tiling.
"""

from typing import NamedTuple

from opperf_ml.compiled.jit import jitable
from opperf_ml.hardware.profile import Chip
from opperf_ml.tiling.plan import Plan, Product, make_plan
from opperf_ml.tiling.rounding import cdiv, round_down, round_up

_L0_OPERAND_BYTES = 32768  # Half of L0A or L0B, which are double buffered.
_SPLIT_K_DEPTH = 384.0
_VERY_DEEP_K = 27392


class Buffering(NamedTuple):
    step_ka: float  # L0 tiles of A held in L1 along k.
    step_kb: float
    l0c_buffers: float  # 2 if the accumulator is double buffered.
    a_full_load: bool  # A core's share of A stays in L1.
    b_full_load: bool
    split_k_in_core: bool


@jitable
def _needs_conversion(contiguous: float, element_bytes: float) -> bool:
    row_bytes = int(contiguous * element_bytes)
    exempt = row_bytes % 32 == 0 and (row_bytes < 256 or row_bytes == 384)
    return element_bytes < 4 and (contiguous > 65535 or not (row_bytes % 256 == 0 or exempt))


@jitable
def converted_bytes(p: Product) -> float:
    """The alignment cliff: an ND operand whose rows are not multiples of 256 bytes is first rewritten as NZ."""
    a = p.m if _needs_conversion(p.m if p.trans_a else p.k, p.element_bytes) else 0.0
    b = (
        p.n
        if not p.weight_nz and _needs_conversion(p.k if p.trans_b else p.n, p.element_bytes)
        else 0.0
    )
    return p.batch * (a + b) * p.k * p.element_bytes


@jitable
def _large_tile(p: Product, chip: Chip) -> tuple[float, float]:
    if chip.l0c_bytes >= 262144:
        return 256.0, 256.0
    tall = p.trans_a and p.trans_b
    if p.trans_a != p.trans_b and not p.weight_nz:
        full = 128 * chip.cores
        if p.m >= full and p.n >= full:
            tall = p.m * cdiv(p.n, 128) + p.n * cdiv(p.m, 256) < p.m * cdiv(p.n, 256) + p.n * cdiv(
                p.m, 128
            )
        else:
            tall = p.m > p.n
    return (256.0, 128.0) if tall else (128.0, 256.0)


@jitable
def _small_tile(p: Product, chip: Chip) -> tuple[float, float]:
    """Shrink each allowed tile until the cores are busy, and take the one that loads least."""
    best, least = (16.0, 16.0), 1e300
    for most_m, most_n in ((128.0, 256.0), (128.0, 128.0), (64.0, 64.0 if p.trans_b else 512.0)):
        rows = cdiv(p.m, most_m)
        tile_m = round_up(p.m / rows, 16)
        waves = cdiv(p.batch * rows * cdiv(p.n, most_n), chip.cores)
        columns = round_down(waves * chip.cores / (p.batch * rows), 1)
        tile_n = round_up(p.n / max(columns, 1.0), 16)
        if (tile_m + tile_n) * waves < least:
            best, least = (tile_m, tile_n), (tile_m + tile_n) * waves
    return best


@jitable
def _split_k_cores(p: Product, chip: Chip) -> float:
    few_tiles = p.batch * cdiv(p.m, 128) * cdiv(p.n, 128) < round_down(chip.cores / 2, 1)
    deep = p.k >= _SPLIT_K_DEPTH * chip.cores and (p.trans_a or not p.trans_b)
    gradient = p.trans_a and not p.trans_b and max(p.m, p.n) <= 256 and 1000 <= p.k <= 4608
    if p.element_bytes > 1 and few_tiles and (deep or gradient or p.k >= _VERY_DEEP_K):
        return min(chip.cores, cdiv(p.k, _SPLIT_K_DEPTH))
    return 1.0


@jitable
def cann_plan(p: Product, chip: Chip) -> Plan:
    tile_m, tile_n = _large_tile(p, chip)
    split_k = _split_k_cores(p, chip)
    if split_k > 1:
        tile_m, tile_n = min(round_up(p.m, 16), 128.0), min(round_up(p.n, 16), 128.0)
    elif p.element_bytes == 1 and p.weight_nz and p.m <= 64:
        tile_m, tile_n = round_up(p.m, 16), min(max(round_up(p.n / chip.cores, 32), 64.0), 256.0)
    elif p.m < 256 or p.n < 256 or p.batch * cdiv(p.m, tile_m) * cdiv(p.n, tile_n) < chip.cores:
        tile_m, tile_n = _small_tile(p, chip)
    if p.bias:
        tile_n = min(tile_n, 256.0)
    tile_k = max(round_down(_L0_OPERAND_BYTES / (p.element_bytes * max(tile_m, tile_n)), 16), 16.0)
    return make_plan(p, chip.cores, tile_m, tile_n, tile_k, split_k)


@jitable
def cann_buffering(p: Product, chip: Chip, plan: Plan) -> Buffering:
    """Each operand gets half of L1, double buffered."""
    slice_bytes = plan.tile_k * p.element_bytes
    step_ka = max(round_down(chip.l1_bytes / 4 / (plan.tile_m * slice_bytes), 1), 1.0)
    step_kb = max(round_down(chip.l1_bytes / 4 / (plan.tile_n * slice_bytes), 1), 1.0)
    wide = (
        min(p.k, p.n) >= 6144
        and max(p.k, p.n) < 65536
        and int(p.k) % 128 == 0
        and int(p.n) % 128 == 0
    )
    resident_a = (
        wide
        and not p.trans_a
        and not p.weight_nz
        and p.m <= 256
        and (9216 <= p.k <= 20480 or p.n < 16384)
    )
    return Buffering(
        step_ka,
        step_kb,
        2.0 if 8 * plan.tile_m * plan.tile_n <= chip.l0c_bytes else 1.0,
        p.m <= plan.tile_m and plan.tile_m * p.k * p.element_bytes <= chip.l1_bytes / 2,
        p.k <= 256 and p.m > 16 * max(p.k, p.n) and p.n <= 384,
        plan.split_k == 1 and (resident_a or p.k >= _VERY_DEEP_K),
    )
