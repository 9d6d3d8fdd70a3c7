"""The matrix product that the CANN and GPU tilers take, and the tiling that they return."""

from typing import NamedTuple

from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import documented
from opperf_ml.tiling.rounding import cdiv

BLOCK = documented(16.0, "Ascend's cube unit multiplies blocks of 16 rows by 16 columns.")
BLOCK_DEPTH_BYTES = documented(32.0, "A block of Ascend's NZ layout is 16 rows of 32 bytes.")


class Product(NamedTuple):
    """`batch` products A[m, k] x B[k, n]."""

    batch: float
    m: float
    n: float
    k: float
    element_bytes: float
    trans_a: bool  # A is stored as [k, m].
    trans_b: bool  # B is stored as [n, k], as a linear layer's weight is.
    weight_nz: bool  # B is in NZ, the cube's own blocked layout, and not row-major (ND).
    bias: bool


class MatmulTiling(NamedTuple):
    """How a product is cut up. `explain` shows these names."""

    tile_m: float
    tile_n: float
    tile_k: float  # The depth of one step of the K loop.
    split_k: float  # The cores that share one output tile.
    tasks: float
    waves: float


@jitable
def tile_count(product: Product, tile_m: float, tile_n: float) -> float:
    """How many tiles of this size cover the outputs."""
    return product.batch * cdiv(product.m, tile_m) * cdiv(product.n, tile_n)
