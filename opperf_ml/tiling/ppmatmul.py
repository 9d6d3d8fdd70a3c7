"""PpMatmul tiling, bit for bit as sgl-kernel-npu computes it, 32-bit wraps and single-precision ties included."""

from typing import NamedTuple

import numpy as np

from opperf_ml.compiled.jit import jitable

_U32 = 0xFFFFFFFF
_L1_BUDGET_BYTES = 262144
_INT8_SCALE_BYTES = 6144
_L2_OVER_HBM = 5


class PpProblem(NamedTuple):
    batch: int
    m: int
    k: int
    n: int
    int8: bool
    trans_a: bool
    trans_b: bool
    with_bias: bool
    cores: int
    l2_bytes: int
    l0c_bytes: int


@jitable
def _cdiv(size: int, step: int) -> int:
    return (size + step - 1) // step


@jitable
def _inner_limit(size: int) -> int:
    """The reference rounds to 16 * 2^ceil(ln(blocks)), with the natural logarithm: these are its steps."""
    return (
        16
        if size <= 16
        else 32
        if size <= 32
        else 64
        if size <= 112
        else 128
        if size <= 320
        else 256
    )


@jitable
def _tile_cost(p: PpProblem, m0: int, n0: int) -> np.float32:
    columns = _cdiv(p.n, n0)
    active = min((p.batch * _cdiv(p.m, m0) * columns) & _U32, p.cores)
    span_m, span_n = (m0, p.cores * n0) if active < columns else (active // columns * m0, p.n)
    alpha = _L2_OVER_HBM if (2 * span_m * p.k) & _U32 > p.l2_bytes else 1
    beta = _L2_OVER_HBM if (2 * span_n * p.k) & _U32 > p.l2_bytes else 1
    return np.float32(1 / (alpha * n0)) + np.float32(1 / (beta * m0))


@jitable
def _base_tile(p: PpProblem) -> tuple[int, int]:
    widest = 512 if p.int8 else 256
    m_is_outer = p.m >= p.n
    outer_size, inner_size = (p.m, p.n) if m_is_outer else (p.n, p.m)
    outer_limit = min(_cdiv(outer_size, 16) * 16, widest)
    step = _inner_limit(inner_size)
    inner_limit = min(_cdiv(inner_size, step) * step, widest)
    # The reference walks up and keeps the first of equal costs. Walking down and keeping the last is the same,
    # and meets the good tiles first, so a bound can skip most of the rest.
    best, best_cost = (16, 16), np.float32(np.inf)
    a_spills = _L2_OVER_HBM if 2 * (p.cores * widest) * p.k > p.l2_bytes else 1
    b_spills = _L2_OVER_HBM if 2 * p.n * p.k > p.l2_bytes or a_spills > 1 else 1
    for outer in (512, 256, 128, 64, 32, 16):
        if outer > outer_limit:
            continue
        for inner in (512, 256, 128, 64, 32, 16):
            m0, n0 = (outer, inner) if m_is_outer else (inner, outer)
            if inner > inner_limit or 4 * m0 * n0 > p.l0c_bytes or (p.int8 and n0 > 256):
                continue
            if b_spills * m0 + a_spills * n0 > 1.001 * best_cost * (a_spills * n0 * b_spills * m0):
                break
            cost = _tile_cost(p, m0, n0)
            if cost <= best_cost:
                best, best_cost = (m0, n0), cost
    return best


@jitable
def _rebalance_single_row(p: PpProblem, n0: int) -> tuple[int, int]:
    m0 = _cdiv(p.m, 16) * 16
    widest = p.l0c_bytes // (4 * m0)
    if p.int8 or p.with_bias:
        widest = min(widest, 256)
    share = _cdiv(p.n, p.cores)
    width = _cdiv(_cdiv(share, _cdiv(share, widest)), 16) * 16
    return m0, width if 4 * m0 * width < p.l0c_bytes and m0 + width < 512 else n0


@jitable
def _k_depth(p: PpProblem, m0: int, n0: int) -> int:
    sides = m0 + n0
    if p.int8 and (p.trans_a or not p.trans_b):
        sides = (_cdiv(m0, 32) + _cdiv(n0, 32)) * 32
    budget = _L1_BUDGET_BYTES - (4 * n0 if p.with_bias else _INT8_SCALE_BYTES if p.int8 else 0)
    deepest = budget // (sides if p.int8 else 2 * sides)
    coarse, fine = (512, 32) if p.int8 else (256, 16)
    k0 = deepest & -(fine if deepest < coarse else coarse)
    return k0 & -512 if k0 > 512 else k0


@jitable
def pp_tile(p: PpProblem) -> tuple[int, int, int]:
    """(m0, n0, k0)."""
    m0, n0 = _base_tile(p)
    if p.m <= m0 and p.trans_b and ((p.batch * _cdiv(p.n, n0)) & _U32) % p.cores < p.cores // 4 * 3:
        m0, n0 = _rebalance_single_row(p, n0)
    return m0, n0, _k_depth(p, m0, n0)


def pp_loops(p: PpProblem) -> dict[str, int]:
    """The whole tiling but its key."""
    m0, n0, k0 = pp_tile(p)
    m_loop, n_loop = _cdiv(p.m, m0), _cdiv(p.n, n0)
    core_loop = (p.batch * m_loop * n_loop) & _U32
    block_dim = min(core_loop, p.cores)
    direction, count = _swizzle(p, m0, n0, block_dim)
    return {
        "m0": m0,
        "n0": n0,
        "k0": k0,
        "m_loop": m_loop,
        "n_loop": n_loop,
        "k_loop": _cdiv(p.k, k0),
        "core_loop": core_loop,
        "block_dim": block_dim,
        "swizzle_direction": direction,
        "swizzle_count": count,
    }


def _swizzle(p: PpProblem, m0: int, n0: int, block_dim: int) -> tuple[int, int]:
    """As in the reference, the direction is that of the last band width tried, not of the best."""
    direction, count, best = 0, 1, p.m * p.k + p.k * p.n
    for width in range(1, block_dim + 1):
        bands = _cdiv(block_dim, width)
        direction = int(width * n0 + p.m < m0 * bands + p.n)
        score = n0 * width + m0 * bands if direction else m0 * width + n0 * bands
        if score < best or (direction and score == best):
            best, count = score, width
    return direction, count
