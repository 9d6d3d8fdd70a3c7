"""One kernel that multiplies each expert's m rows by that expert's weight."""

from typing import NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import is_quantised
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.fields import DTYPE, sizes
from opperf_ml.hardware.profile import ASCEND, Chip
from opperf_ml.ops import axes, gemm
from opperf_ml.ops.family import Family
from opperf_ml.ops.gemm import Gemm
from opperf_ml.ops.gemm import describe as describe_gemm
from opperf_ml.ops.gemm import work as gemm_work


class GroupedGemm(NamedTuple):
    groups: float
    m: float
    n: float
    k: float
    dtype: float


@jitable
def _as_batched(s: GroupedGemm, weight_nz: bool) -> Gemm:
    """The groups' tiles share one pool of cores, as a batched product's do. Weights are [groups, k, n]."""
    return Gemm(s.m, s.n, s.k, s.dtype, s.groups, 0.0, 0.0, 0.0, 1.0 if weight_nz else 0.0)


@jitable
def work(s: GroupedGemm) -> tuple[float, float]:
    return gemm_work(_as_batched(s, False))


@jitable
def describe(s: GroupedGemm, chip: Chip) -> tuple[gemm.Terms, gemm.Features]:
    return describe_gemm(_as_batched(s, chip.vendor == ASCEND and is_quantised(s.dtype)), chip)


def _grid(rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    groups = (2, 4, 8, 16, 32, 64, 128, 256)
    return axes.draw(rng, count, groups=groups, m=axes.EXPERT_TOKENS, n=axes.WIDTHS, k=axes.WIDTHS)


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
    tokens=("m",),
    ranged=gemm.FAMILY.ranged,
    priors=gemm.FAMILY.priors,
    streams_cold=True,
    streamed=gemm.FAMILY.streamed,
)
