"""One kernel that multiplies each expert's m rows by that expert's weight.

The groups' tiles share one pool of cores, as a batched product's do, so the terms and features
are GEMM's.
"""

from typing import NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import is_quantised
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.fields import DTYPE, Shape, sizes
from opperf_ml.hardware.profile import ASCEND, Chip
from opperf_ml.ops import axes, gemm
from opperf_ml.ops.family import Columns, Family

_GROUPS = (2, 4, 8, 16, 32, 64, 128, 256)


class GroupedGemm(NamedTuple):
    groups: float
    m: float  # The rows of each group.
    n: float
    k: float
    dtype: float


@jitable
def _as_batched(shape: GroupedGemm, weight_nz: bool) -> gemm.Gemm:
    weight_format = 1.0 if weight_nz else 0.0
    return gemm.Gemm(
        m=shape.m,
        n=shape.n,
        k=shape.k,
        dtype=shape.dtype,
        batch=shape.groups,
        trans_a=0.0,
        trans_b=0.0,  # The weights are [groups, k, n].
        bias=0.0,
        weight_format=weight_format,
    )


@jitable
def work(shape: GroupedGemm) -> tuple[float, float]:
    return gemm.work(_as_batched(shape, weight_nz=False))


@jitable
def describe(shape: GroupedGemm, chip: Chip) -> tuple[gemm.Terms, gemm.Features]:
    weight_nz = chip.vendor == ASCEND and is_quantised(shape.dtype)
    return gemm.describe(_as_batched(shape, weight_nz), chip)


def _grid(rng: np.random.Generator, count: int) -> Columns:
    return axes.draw(rng, count, groups=_GROUPS, m=axes.EXPERT_TOKENS, n=axes.WIDTHS, k=axes.WIDTHS)


def _weight_count(shape: Shape) -> int:
    return shape["groups"] * shape["n"] * shape["k"]


FAMILY = Family(
    name="grouped_gemm",
    fields=(*sizes("groups", "m", "n", "k"), DTYPE),
    record=GroupedGemm,
    work=work,
    describe=describe,
    all_terms=gemm.Terms._fields,
    all_features=gemm.Features._fields,
    weights=gemm.FAMILY.weights,
    grid=_grid,
    sweep="m",
    sweep_values=axes.EXPERT_TOKENS,
    priors=gemm.FAMILY.priors,
    tokens=("m",),
    ranged=gemm.FAMILY.ranged,
    streams_cold=True,
    streamed=gemm.FAMILY.streamed,
    weight_count=_weight_count,
)
