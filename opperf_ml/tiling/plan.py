"""The problem that every matrix tiler takes, and the plan that each returns."""

from typing import NamedTuple

from opperf_ml.compiled.jit import jitable
from opperf_ml.tiling.rounding import cdiv


class Product(NamedTuple):
    """`batch` products [m, k] x [k, n]."""

    batch: float
    m: float
    n: float
    k: float
    element_bytes: float
    trans_a: bool
    trans_b: bool
    weight_nz: bool
    bias: bool


class Plan(NamedTuple):
    tile_m: float
    tile_n: float
    tile_k: float  # Depth of one step of the K loop.
    split_k: float  # Cores that share one output tile.
    tasks: float
    waves: float


@jitable
def make_plan(
    p: Product, cores: float, tile_m: float, tile_n: float, tile_k: float, split_k: float
) -> Plan:
    tasks = p.batch * cdiv(p.m, tile_m) * cdiv(p.n, tile_n) * split_k
    return Plan(tile_m, tile_n, tile_k, split_k, tasks, cdiv(tasks, cores))
