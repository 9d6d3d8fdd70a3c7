"""Matrix products: `batch` times [m, k] x [k, n]."""

from typing import Any, NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import activation_bytes, quantises_input, result_bytes, weight_bytes
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.fields import DTYPE, Choice, Flag, Shape, Size, sizes
from opperf_ml.hardware.profile import ASCEND, ASCEND_950, Chip, Hardware, matrix_rate
from opperf_ml.ops import axes
from opperf_ml.ops.family import Family, Prior, Weight
from opperf_ml.tiling.cann import cann_buffering, cann_plan, converted_bytes
from opperf_ml.tiling.gpu import gpu_plan
from opperf_ml.tiling.plan import Product
from opperf_ml.tiling.ppmatmul import PpProblem, pp_loops, pp_tile
from opperf_ml.tiling.rounding import alignment, cdiv, round_up

_LOAD_BYTES_PER_CYCLE = 64.0  # From L2 into one core.
_STEP_CYCLES = 200.0
_CONFLICT_STRIDE = 32768  # Bytes.


class Gemm(NamedTuple):
    m: float
    n: float
    k: float
    dtype: float
    batch: float
    trans_a: float
    trans_b: float
    bias: float
    weight_format: float


class Terms(NamedTuple):
    cube_us: float
    memory_us: float
    ideal_cube_us: float
    spill_us: float
    l1_load_us: float
    k_loop_us: float
    output_us: float
    input_us: float
    conversion_us: float
    weight_stream_us: float
    weight_reload_us: float
    overflow_us: float
    partial_block_us: float
    stride_conflict_us: float
    core_start_us: float
    rows_us: float
    square_waves_us: float


class Features(NamedTuple):
    weight_over_l2: float
    m: float
    n: float
    k: float
    batch: float
    bytes_over_l2: float
    output_elements: float
    intensity: float
    m0: float
    n0: float
    k0: float
    m_loop: float
    n_loop: float
    k_loop: float
    block_dim: float
    waves: float
    core_use: float
    square_core_use: float
    tail_fill: float
    template: float
    full_block: float
    m_alignment: float
    n_alignment: float
    k_alignment: float
    layout: float


@jitable
def work(s: Gemm) -> tuple[float, float]:
    operands = s.k * (activation_bytes(s.dtype) * s.m + weight_bytes(s.dtype) * s.n)
    moved = operands + result_bytes(s.dtype) * s.m * s.n
    return 2 * s.batch * s.m * s.n * s.k, s.batch * moved


@jitable
def _product(s: Gemm) -> Product:
    flags = s.trans_a > 0, s.trans_b > 0, s.weight_format > 0, s.bias > 0
    return Product(
        s.batch, s.m, s.n, s.k, activation_bytes(s.dtype), flags[0], flags[1], flags[2], flags[3]
    )


@jitable
def _pp_problem(p: Product, chip: Chip) -> PpProblem:
    return PpProblem(
        int(p.batch), int(p.m), int(p.k), int(p.n), p.element_bytes == 1, p.trans_a, p.trans_b, p.bias,
        int(chip.cores), int(chip.l2_bytes), int(chip.l0c_bytes),
    )  # fmt: skip


@jitable
def describe(s: Gemm, chip: Chip) -> tuple[Terms, Features]:
    p = _product(s)
    rate = matrix_rate(chip, s.dtype)
    flops, moved = work(s)
    weights = s.batch * s.n * s.k * weight_bytes(s.dtype)
    input_bytes = (
        s.batch * s.m * s.k * (5.0 if quantises_input(s.dtype) else p.element_bytes)
    )  # Quantising reads twice.
    output_bytes = s.batch * s.m * s.n * result_bytes(s.dtype)
    if chip.vendor == ASCEND:
        plan = cann_plan(p, chip)
        buffers = cann_buffering(p, chip, plan)
        pp = pp_tile(_pp_problem(p, chip))
        m0, n0, k0 = float(pp[0]), float(pp[1]), float(pp[2])
        step_depth = plan.tile_k * min(buffers.step_ka, buffers.step_kb)
        resident = buffers.a_full_load or buffers.b_full_load
        template = (
            8.0
            if plan.split_k > 1
            else 4.0
            if buffers.split_k_in_core
            else 2.0
            if resident
            else 1.0
        )
        converted = converted_bytes(p)
    else:
        plan = gpu_plan(p, chip, rate)
        m0, n0, k0 = plan.tile_m, plan.tile_n, plan.tile_k
        step_depth, template = 4 * k0, plan.split_k
        # Rows that are not multiples of 16 bytes rule out vector loads.
        converted = (input_bytes + weights) * (alignment(s.k * p.element_bytes, 16) < 16)
    depth = round_up(s.k / plan.split_k, 32 / p.element_bytes)
    m_loop, n_loop = cdiv(s.m, m0), cdiv(s.n, n0)
    load_rate = _LOAD_BYTES_PER_CYCLE * chip.clock_mhz
    load_us = plan.waves * (plan.tile_m + plan.tile_n) * depth * p.element_bytes / load_rate
    wide_tile_us = 256 * depth * p.element_bytes / load_rate
    square_tiles = s.batch * cdiv(s.m, 128.0) * cdiv(s.n, 128.0)
    square_waves = cdiv(square_tiles, chip.cores)
    terms = Terms(
        cube_us=plan.waves * chip.cores * 2 * plan.tile_m * plan.tile_n * depth / rate,
        memory_us=moved / chip.memory_rate,
        ideal_cube_us=flops / rate,
        spill_us=flops / rate * max(1 - chip.l2_bytes / moved, 0.0),
        l1_load_us=load_us,
        k_loop_us=plan.waves * cdiv(depth, step_depth) * _STEP_CYCLES / chip.clock_mhz,
        output_us=output_bytes * plan.split_k / chip.memory_rate,
        input_us=input_bytes / chip.memory_rate,
        conversion_us=2 * converted / chip.memory_rate,
        weight_stream_us=weights / chip.memory_rate,
        # The rest are empirical: they were found by fitting, and each comment is only a likely cause.
        # A second row of tiles fetches a weight again that the cache cannot hold.
        weight_reload_us=weights / chip.memory_rate * min(max(s.m / 128 - 1, 0.0), 1.0),
        overflow_us=moved / chip.memory_rate * min(max(2 * moved / chip.l2_bytes - 1, 0.0), 1.0),
        # With ND weights, fewer rows than one block run a kernel with wide tiles, and so on fewer cores.
        partial_block_us=(s.m < 16)
        * (s.n > 32 * chip.cores)
        * (1 - s.weight_format)
        * wide_tile_us,
        # Rows a large power of two apart fall on the same memory channels.
        stride_conflict_us=(alignment(s.k * p.element_bytes, _CONFLICT_STRIDE) == _CONFLICT_STRIDE)
        * wide_tile_us,
        # Starting a core takes time, and row-wise stages start one more for each row until all are busy.
        core_start_us=10 * s.m / (s.m + chip.vector_cores),
        rows_us=s.batch * s.m / chip.vector_cores * _STEP_CYCLES / chip.clock_mhz,
        # A library may keep to the common 128 x 128 tile where the plan would not.
        square_waves_us=square_waves * chip.cores * 2 * min(s.m, 128.0) * 128 * s.k / rate,
    )
    features = Features(
        m=s.m,
        n=s.n,
        k=s.k,
        batch=s.batch,
        weight_over_l2=weights / chip.l2_bytes,
        bytes_over_l2=moved / chip.l2_bytes,
        output_elements=s.m * s.n,
        intensity=flops / moved,
        m0=m0,
        n0=n0,
        k0=k0,
        m_loop=m_loop,
        n_loop=n_loop,
        k_loop=cdiv(s.k, k0),
        block_dim=min(s.batch * m_loop * n_loop, chip.cores),
        waves=plan.waves,
        core_use=plan.tasks / (plan.waves * chip.cores),
        square_core_use=s.batch
        * cdiv(s.n, 128.0)
        * max(s.m / 128, 1.0)
        / (square_waves * chip.cores),
        tail_fill=s.m * s.n / (round_up(s.m, plan.tile_m) * round_up(s.n, plan.tile_n)),
        template=template,
        full_block=1.0 + (s.m >= 16),
        m_alignment=alignment(s.m, 16),
        n_alignment=alignment(s.n, 256),
        k_alignment=max(alignment(s.k, 16384) / 4096, 1.0) * alignment(s.k, 128),
        layout=1 + s.trans_a + 2 * s.trans_b + 4 * s.weight_format + 0.5 * s.bias,
    )
    return terms, features


def _tiling(s: Gemm, chip: Chip) -> dict[str, Any]:
    p = _product(s)
    if chip.vendor != ASCEND:
        return {"wave model": gpu_plan(p, chip, matrix_rate(chip, s.dtype))._asdict()}
    plan = cann_plan(p, chip)
    cann = (
        plan._asdict()
        | cann_buffering(p, chip, plan)._asdict()
        | {"converted_bytes": converted_bytes(p)}
    )
    return {"PpMatmul": pp_loops(_pp_problem(p, chip)), "CANN rules": cann}


def _layout(shape: Shape, hardware: Hardware) -> Shape:
    """vLLM-Ascend keeps quantised weights as [k, n] in NZ; every other weight is a linear layer's [n, k]."""
    packed = hardware.vendor == "ascend" and DTYPES[shape["dtype"]].quantised
    return {"trans_b": not packed, "weight_format": "nz" if packed else "nd"}


def _grid(rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    return axes.draw(rng, count, m=axes.GEMM_ROWS, n=axes.WIDTHS, k=axes.WIDTHS)


def weight_count(shape: Shape) -> int:
    return shape["batch"] * shape["n"] * shape["k"]


FAMILY = Family(
    weight_count=weight_count,
    name="gemm",
    fields=(
        *sizes("m", "n", "k"),
        DTYPE,
        Size("batch", 1),
        Flag("trans_a", False),
        Flag("trans_b"),
        Flag("bias", False),
        Choice("weight_format", options=("nd", "nz"), spellings={"fractal_nz": "nz"}),
    ),
    record=Gemm,
    work=work,
    describe=describe,
    all_terms=Terms._fields,
    all_features=Features._fields,
    weights={
        "cube_us": Weight(1, limit="compute"),
        "memory_us": Weight(1, limit="memory"),
        "ideal_cube_us": Weight(0),
        "spill_us": Weight(0, empirical=True),
        "l1_load_us": Weight(0.7),
        "k_loop_us": Weight(0),
        "output_us": Weight(0),
        "input_us": Weight(0),
        "conversion_us": Weight(0, 0.5),
        "weight_stream_us": Weight(0, past_cliff=True),
        "weight_reload_us": Weight(0, past_cliff=True, empirical=True),
        "overflow_us": Weight(1, empirical=True),
        "partial_block_us": Weight(0, empirical=True),
        "stride_conflict_us": Weight(0, empirical=True),
        "core_start_us": Weight(0, empirical=True),
        "rows_us": Weight(0, empirical=True),
        "square_waves_us": Weight(0, empirical=True),
    },
    grid=_grid,
    sweep="m",
    sweep_values=axes.GEMM_ROWS,
    tokens=("m",),
    ranged=("n_alignment", "k_alignment"),
    fills_every_core=True,
    paddable=("m", "n", "k"),
    streams_cold=True,
    streamed=("weight_stream_us",),
    priors={
        ASCEND_950: {"": Prior(weights={"conversion_us": Weight(0)})}
    },  # It shows no alignment cliff.
    derived_defaults=_layout,
    tiling=_tiling,
)
