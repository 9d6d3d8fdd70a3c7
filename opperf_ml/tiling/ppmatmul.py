"""PpMatmul's tiling, bit for bit: 32-bit wraps and single-precision ties included.

The reference is `csrc/utils/common_tiling.h` in sgl-kernel-npu at f425bdf1, and the names are its
own: a tile is m0 rows by n0 columns, and a step of the K loop is k0 deep.
"""

from typing import NamedTuple

import numpy as np

from opperf_ml.compiled.jit import jitable
from opperf_ml.core import rounding
from opperf_ml.core.constants import documented

_ceil_div = jitable(rounding.ceil_div)
_next_multiple = jitable(rounding.next_multiple)

_U32 = 0xFFFFFFFF  # The reference's products wrap around.
_ACCUMULATOR_BYTES = 4
_BIAS_BYTES = 4
_PRUNING_MARGIN = 1.001  # Far wider than a cost's rounding error.

_BLOCK = documented(16, "sgl-kernel-npu's PpMatmul tiler rounds a side up to the cube's block.")
_INT8_BLOCK = documented(32, "sgl-kernel-npu's PpMatmul tiler rounds int8 along its rows to this.")
_SIDES = documented(
    (512, 256, 128, 64, 32, 16), "sgl-kernel-npu's PpMatmul tiler tries these sides of a tile."
)
_LONGEST_SIDE_BYTES = documented(512, "sgl-kernel-npu's PpMatmul tiler allows no longer side.")
_MOST_SCALED_COLUMNS = documented(
    256, "sgl-kernel-npu's PpMatmul tiler allows no wider tile with int8 scales or a bias."
)
_REBALANCED_SIDES_LIMIT = documented(
    512, "sgl-kernel-npu's PpMatmul tiler keeps a rebalanced tile's m0 + n0 below this."
)
_L1_BUDGET_BYTES = documented(262144, "sgl-kernel-npu's PpMatmul tiler fills this much of L1.")
_INT8_SCALE_BYTES = documented(6144, "sgl-kernel-npu's PpMatmul tiler keeps this for int8 scales.")
_COARSE_K_BYTES = documented(512, "sgl-kernel-npu's PpMatmul tiler rounds a deep k0 down to this.")
_FINE_K_BYTES = documented(32, "sgl-kernel-npu's PpMatmul tiler rounds a shallow k0 down to this.")
_DEEP_K0 = documented(512, "sgl-kernel-npu's PpMatmul tiler makes a deeper k0 a multiple of this.")
_L2_OVER_HBM = documented(
    5, "sgl-kernel-npu's PpMatmul tiler takes L2 to be this many times as fast as memory."
)


class PpProblem(NamedTuple):
    """`batch` products [m, k] x [k, n], and the chip that runs them."""

    batch: int
    m: int
    k: int
    n: int
    int8: bool  # Otherwise the inputs have 16 bits.
    trans_a: bool
    trans_b: bool
    with_bias: bool
    cores: int
    l2_bytes: int
    l0c_bytes: int


@jitable
def _inner_step(size: int) -> int:
    """The steps of the reference's 16 * 2^ceil(ln(blocks)), whose logarithm is the natural one."""
    if size <= 16:
        return 16
    if size <= 32:
        return 32
    if size <= 112:
        return 64
    if size <= 320:
        return 128
    return 256


@jitable
def _tile_cost(problem: PpProblem, m0: int, n0: int) -> np.float32:
    """The reference's price of a tile. Operands that spill out of L2 lower it, oddly."""
    columns = _ceil_div(problem.n, n0)
    active_cores = min((problem.batch * _ceil_div(problem.m, m0) * columns) & _U32, problem.cores)
    if active_cores < columns:
        span_m = m0
        span_n = problem.cores * n0
    else:
        span_m = active_cores // columns * m0
        span_n = problem.n
    # The reference counts two bytes to an element here, for int8 too.
    a_spill = _L2_OVER_HBM if (2 * span_m * problem.k) & _U32 > problem.l2_bytes else 1
    b_spill = _L2_OVER_HBM if (2 * span_n * problem.k) & _U32 > problem.l2_bytes else 1
    return np.float32(1 / (a_spill * n0)) + np.float32(1 / (b_spill * m0))


@jitable
def _greatest_spills(problem: PpProblem, longest_side: int) -> tuple[int, int]:
    """Bound the factors for A and for B that `_tile_cost` can reach with any tile."""
    if 2 * (problem.cores * longest_side) * problem.k > problem.l2_bytes:
        return _L2_OVER_HBM, _L2_OVER_HBM
    if 2 * problem.n * problem.k > problem.l2_bytes:
        return 1, _L2_OVER_HBM
    return 1, 1


@jitable
def _base_tile(problem: PpProblem) -> tuple[int, int]:
    """Find the cheapest (m0, n0). The outer axis is the longer of m and n.

    The reference walks up and keeps the first of equal costs. Walking down and keeping the last is
    the same, and meets the good tiles first, so a bound can skip most of the rest.
    """
    longest_side = _LONGEST_SIDE_BYTES if problem.int8 else _LONGEST_SIDE_BYTES // 2
    inner_size = min(problem.m, problem.n)
    outer_limit = min(_next_multiple(max(problem.m, problem.n), _BLOCK), longest_side)
    inner_limit = min(_next_multiple(inner_size, _inner_step(inner_size)), longest_side)
    a_spill, b_spill = _greatest_spills(problem, longest_side)
    best = (_BLOCK, _BLOCK)
    best_cost = np.float32(np.inf)
    for outer in _SIDES:
        if outer > outer_limit:
            continue
        for inner in _SIDES:
            m0 = outer if problem.m >= problem.n else inner
            n0 = inner if problem.m >= problem.n else outer
            if inner > inner_limit or _ACCUMULATOR_BYTES * m0 * n0 > problem.l0c_bytes:
                continue
            if problem.int8 and n0 > _MOST_SCALED_COLUMNS:
                continue
            # The least that this tile can cost, multiplied out to save the divisions.
            denominator = a_spill * n0 * b_spill * m0
            if b_spill * m0 + a_spill * n0 > _PRUNING_MARGIN * best_cost * denominator:
                break
            cost = _tile_cost(problem, m0, n0)
            if cost <= best_cost:
                best = (m0, n0)
                best_cost = cost
    return best


@jitable
def _rebalance_single_row(problem: PpProblem, n0: int) -> tuple[int, int]:
    """Recut one row of tiles, so that every core gets the same number of them."""
    m0 = _next_multiple(problem.m, _BLOCK)
    widest = problem.l0c_bytes // (_ACCUMULATOR_BYTES * m0)
    if problem.int8 or problem.with_bias:
        widest = min(widest, _MOST_SCALED_COLUMNS)
    share = _ceil_div(problem.n, problem.cores)
    pieces = _ceil_div(share, widest)
    width = _next_multiple(_ceil_div(share, pieces), _BLOCK)
    if _ACCUMULATOR_BYTES * m0 * width < problem.l0c_bytes and m0 + width < _REBALANCED_SIDES_LIMIT:
        return m0, width
    return m0, n0


@jitable
def _k_depth(problem: PpProblem, m0: int, n0: int) -> int:
    """Find the deepest k0 whose slices of A and B fit the budget of L1."""
    sides = m0 + n0
    if problem.int8 and (problem.trans_a or not problem.trans_b):
        sides = _next_multiple(m0, _INT8_BLOCK) + _next_multiple(n0, _INT8_BLOCK)
    budget_bytes = _L1_BUDGET_BYTES
    if problem.with_bias:
        budget_bytes -= _BIAS_BYTES * n0
    elif problem.int8:
        budget_bytes -= _INT8_SCALE_BYTES
    # All the steps are powers of two, so a mask rounds down to them, faster than a division.
    depth_bytes = budget_bytes // sides
    depth_bytes &= -(_FINE_K_BYTES if depth_bytes < _COARSE_K_BYTES else _COARSE_K_BYTES)
    k0 = depth_bytes if problem.int8 else depth_bytes // 2
    return k0 & -_DEEP_K0 if k0 > _DEEP_K0 else k0


@jitable
def pp_tile(problem: PpProblem) -> tuple[int, int, int]:
    """Return (m0, n0, k0)."""
    m0, n0 = _base_tile(problem)
    if problem.m <= m0 and problem.trans_b:
        last_wave = ((problem.batch * _ceil_div(problem.n, n0)) & _U32) % problem.cores
        if last_wave < problem.cores // 4 * 3:
            m0, n0 = _rebalance_single_row(problem, n0)
    return m0, n0, _k_depth(problem, m0, n0)


def pp_loops(problem: PpProblem) -> dict[str, int]:
    """Return every attribute of a `PpTiling` but its key."""
    m0, n0, k0 = pp_tile(problem)
    m_loop = _ceil_div(problem.m, m0)
    n_loop = _ceil_div(problem.n, n0)
    core_loop = (problem.batch * m_loop * n_loop) & _U32
    block_dim = min(core_loop, problem.cores)
    direction, count = _swizzle(problem, m0, n0, block_dim)
    return {
        "m0": m0,
        "n0": n0,
        "k0": k0,
        "m_loop": m_loop,
        "n_loop": n_loop,
        "k_loop": _ceil_div(problem.k, k0),
        "core_loop": core_loop,
        "block_dim": block_dim,
        "swizzle_direction": direction,
        "swizzle_count": count,
    }


def _swizzle(problem: PpProblem, m0: int, n0: int, block_dim: int) -> tuple[int, int]:
    """Choose the direction and the width of the bands of tiles in which a wave loads least.

    As in the reference, the direction is that of the last width tried, not of the best.
    """
    in_columns = False
    best_width = 1
    least_loads = problem.m * problem.k + problem.k * problem.n
    for width in range(1, block_dim + 1):
        length = _ceil_div(block_dim, width)
        in_columns = width * n0 + problem.m < m0 * length + problem.n
        loads = n0 * width + m0 * length if in_columns else m0 * width + n0 * length
        if loads < least_loads or (in_columns and loads == least_loads):
            least_loads = loads
            best_width = width
    return int(in_columns), best_width
