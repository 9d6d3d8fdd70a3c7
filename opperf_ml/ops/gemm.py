"""Matrix products: `batch` times [m, k] x [k, n]. The second operand is the weight.

"Cube" is Ascend's word for the matrix units, and stands here for a GPU's tensor cores too.
"""

from typing import Any, NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import activation_bytes, quantises_input, result_bytes, weight_bytes
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import assumed, fitted
from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.fields import DTYPE, Choice, Flag, Shape, Size, sizes
from opperf_ml.hardware.profile import ASCEND, ASCEND_950, Chip, Hardware, matrix_rate
from opperf_ml.ops import axes
from opperf_ml.ops.family import Columns, Family, Prior, Weight
from opperf_ml.tiling.cann import cann_buffering, cann_tiling, converted_bytes
from opperf_ml.tiling.gpu import gpu_tiling
from opperf_ml.tiling.matmul import BLOCK, BLOCK_DEPTH_BYTES, MatmulTiling, Product
from opperf_ml.tiling.ppmatmul import PpProblem, pp_loops, pp_tile
from opperf_ml.tiling.rounding import alignment, cdiv, round_up

_LOAD_BYTES_PER_CYCLE = assumed(
    64.0, "A round rate from L2 into one core. CANN's Ascend910B3.ini lists 110, with no unit."
)
_STEP_CYCLES = assumed(200.0, "A round cost of one turn of a loop; a model fits its weight.")
_CORE_START_US = assumed(10, "A round cost of starting every core; a model fits its weight.")
_QUANTISING_BYTES = assumed(
    5.0, "Quantising reads a 16-bit input twice, for its scale and its values, and writes 8 bits."
)
_GPU_PIPELINE_STEPS = assumed(4, "A GPU's kernel keeps a few steps of its K loop in flight.")
_GPU_VECTOR_LOAD_BYTES = assumed(16, "A GPU's widest load needs rows that are aligned to it.")
_SQUARE_SIDE = assumed(128.0, "The commonest tile in matrix libraries is 128 by 128.")
_WIDE_TILE_COLUMNS = assumed(256, "A kernel that does not shrink its tile keeps CANN's widest.")
_NARROW_COLUMNS_PER_CORE = fitted(
    32, "It was chosen, with the term `partial_block_us`, to fit measured products of few rows."
)
_CONFLICT_STRIDE_BYTES = fitted(
    32768, "It was chosen, with the term `stride_conflict_us`, to fit measured products."
)

# The `template` feature on Ascend: a label for each of MatMulV3's kinds of kernel.
_PLAIN = 1.0
_OPERAND_IN_L1 = 2.0
_SPLIT_K_IN_CORE = 4.0
_SPLIT_K_ACROSS_CORES = 8.0


class Gemm(NamedTuple):
    m: float
    n: float
    k: float
    dtype: float
    batch: float
    trans_a: float
    trans_b: float
    bias: float
    weight_format: float  # 0 for ND, which is row-major; 1 for NZ, the cube's blocked layout.


class Terms(NamedTuple):
    cube_us: float  # The arithmetic, in whole tiles and whole waves.
    memory_us: float  # Both operands read once, and the output written once.
    ideal_cube_us: float  # The arithmetic with no padding and no idle core.
    spill_us: float  # The share of the arithmetic whose data does not fit L2.
    l1_load_us: float  # The busiest core's loads from L2.
    k_loop_us: float  # The fixed cost of each step of the K loop.
    output_us: float  # Writing the output, once for each part of a split k.
    input_us: float  # Reading the activations, and quantising them if the dtype does.
    conversion_us: float  # Rewriting unaligned operands before the product.
    weight_stream_us: float  # Reading the weight from memory.
    # The rest were found by fitting, and each comment gives only a likely cause.
    weight_reload_us: float  # A second row of tiles fetches again a weight that L2 cannot hold.
    overflow_us: float  # Traffic goes to memory as the data grows from half of L2 to all of it.
    partial_block_us: float  # On ND weights, under a block of rows runs wide tiles on fewer cores.
    stride_conflict_us: float  # Rows a large power of two apart fall on the same memory channels.
    core_start_us: float  # Row-wise stages start one more core for each row, until all are busy.
    rows_us: float  # Those stages have a fixed cost for each row.
    square_waves_us: float  # A library may keep to the common square tile where our tiler does not.


class Features(NamedTuple):
    weight_over_l2: float
    m: float
    n: float
    k: float
    batch: float
    bytes_over_l2: float  # Of operands and output together.
    output_elements: float  # Of one product.
    intensity: float  # FLOPs per byte.
    m0: float  # The tile's rows: PpMatmul's on Ascend, and the wave model's elsewhere.
    n0: float  # Its columns.
    k0: float  # Its depth.
    m_loop: float  # Such tiles along m.
    n_loop: float  # Such tiles along n.
    k_loop: float  # Such steps along k.
    block_dim: float  # The cores that those tiles occupy.
    waves: float  # Of CANN's rules on Ascend, and of the wave model elsewhere.
    core_use: float  # The share of the waves' places that hold a task.
    square_core_use: float  # The same, for the common square tile.
    tail_fill: float  # The share of the tiles' area that is not padding.
    template: float  # The kind of kernel on Ascend; the parts of a split k elsewhere.
    full_block: float  # 2 if m fills a block of the cube, and otherwise 1.
    m_alignment: float  # The power of two that divides m, up to a block.
    n_alignment: float  # The same for n, up to a wide tile.
    k_alignment: float  # The same for k, up to 128; it rises again at strides of 8192 and 16384.
    layout: float  # A label for the transposes, the weight's format and the bias.


class _Kernel(NamedTuple):
    """How the vendor's library is expected to run a product."""

    tiling: MatmulTiling
    feature_tile: tuple[float, float, float]  # (m0, n0, k0)
    step_depth: float  # How much of k a core loads at once.
    template: float
    converted_bytes: float


@jitable
def work(shape: Gemm) -> tuple[float, float]:
    operand_rows = activation_bytes(shape.dtype) * shape.m + weight_bytes(shape.dtype) * shape.n
    moved = shape.k * operand_rows + result_bytes(shape.dtype) * shape.m * shape.n
    return 2 * shape.batch * shape.m * shape.n * shape.k, shape.batch * moved


@jitable
def _bytes_of_weights(shape: Gemm) -> float:
    return shape.batch * shape.n * shape.k * weight_bytes(shape.dtype)


@jitable
def _bytes_of_inputs(shape: Gemm) -> float:
    if quantises_input(shape.dtype):
        return shape.batch * shape.m * shape.k * _QUANTISING_BYTES
    return shape.batch * shape.m * shape.k * activation_bytes(shape.dtype)


@jitable
def _square_waves(shape: Gemm, chip: Chip) -> float:
    tiles = shape.batch * cdiv(shape.m, _SQUARE_SIDE) * cdiv(shape.n, _SQUARE_SIDE)
    return cdiv(tiles, chip.cores)


@jitable
def _ramp(value: float) -> float:
    """Rise from 0 to 1 as `value` goes from 1 to 2."""
    return min(max(value - 1, 0.0), 1.0)


@jitable
def _product(shape: Gemm) -> Product:
    return Product(
        batch=shape.batch,
        m=shape.m,
        n=shape.n,
        k=shape.k,
        element_bytes=max(activation_bytes(shape.dtype), 1.0),  # No tiler here knows 4 bits.
        trans_a=shape.trans_a > 0,
        trans_b=shape.trans_b > 0,
        weight_nz=shape.weight_format > 0,
        bias=shape.bias > 0,
    )


@jitable
def _pp_problem(product: Product, chip: Chip) -> PpProblem:
    return PpProblem(
        batch=int(product.batch),
        m=int(product.m),
        k=int(product.k),
        n=int(product.n),
        int8=product.element_bytes == 1,
        trans_a=product.trans_a,
        trans_b=product.trans_b,
        with_bias=product.bias,
        cores=int(chip.cores),
        l2_bytes=int(chip.l2_bytes),
        l0c_bytes=int(chip.l0c_bytes),
    )


@jitable
def _ascend_kernel(shape: Gemm, chip: Chip) -> _Kernel:
    product = _product(shape)
    tiling = cann_tiling(product, chip)
    buffering = cann_buffering(product, chip, tiling)
    m0, n0, k0 = pp_tile(_pp_problem(product, chip))
    if tiling.split_k > 1:
        template = _SPLIT_K_ACROSS_CORES
    elif buffering.split_k_in_core:
        template = _SPLIT_K_IN_CORE
    elif buffering.a_full_load or buffering.b_full_load:
        template = _OPERAND_IN_L1
    else:
        template = _PLAIN
    return _Kernel(
        tiling=tiling,
        feature_tile=(float(m0), float(n0), float(k0)),
        step_depth=tiling.tile_k * min(buffering.step_ka, buffering.step_kb),
        template=template,
        converted_bytes=converted_bytes(product),
    )


@jitable
def _gpu_kernel(shape: Gemm, chip: Chip) -> _Kernel:
    product = _product(shape)
    tiling = gpu_tiling(product, chip, matrix_rate(chip, shape.dtype))
    has_vector_loads = int(shape.k * product.element_bytes) % _GPU_VECTOR_LOAD_BYTES == 0
    operand_bytes = _bytes_of_inputs(shape) + _bytes_of_weights(shape)
    return _Kernel(
        tiling=tiling,
        feature_tile=(tiling.tile_m, tiling.tile_n, tiling.tile_k),
        step_depth=_GPU_PIPELINE_STEPS * tiling.tile_k,
        template=tiling.split_k,
        converted_bytes=0.0 if has_vector_loads else operand_bytes,
    )


@jitable
def _slow_kernel_terms(shape: Gemm, chip: Chip, depth: float) -> tuple[float, float]:
    """Return `partial_block_us` and `stride_conflict_us`: each the loads of one wide tile, or 0."""
    element_bytes = activation_bytes(shape.dtype)
    load_rate = _LOAD_BYTES_PER_CYCLE * chip.clock_mhz
    wide_tile_us = _WIDE_TILE_COLUMNS * depth * element_bytes / load_rate
    is_wide = shape.n > _NARROW_COLUMNS_PER_CORE * chip.cores
    partial_block = shape.m < BLOCK and is_wide and not shape.weight_format
    stride_conflict = int(shape.k * element_bytes) % _CONFLICT_STRIDE_BYTES == 0
    return wide_tile_us if partial_block else 0.0, wide_tile_us if stride_conflict else 0.0


@jitable
def _terms(shape: Gemm, chip: Chip, kernel: _Kernel) -> Terms:
    tiling = kernel.tiling
    flops, moved = work(shape)
    rate = matrix_rate(chip, shape.dtype)
    load_rate = _LOAD_BYTES_PER_CYCLE * chip.clock_mhz
    element_bytes = activation_bytes(shape.dtype)
    depth = round_up(shape.k / tiling.split_k, BLOCK_DEPTH_BYTES / element_bytes)

    output_bytes = shape.batch * shape.m * shape.n * result_bytes(shape.dtype)
    weight_stream_us = _bytes_of_weights(shape) / chip.memory_rate
    partial_block_us, stride_conflict_us = _slow_kernel_terms(shape, chip, depth)
    square_rows = _square_waves(shape, chip) * chip.cores * min(shape.m, _SQUARE_SIDE)
    return Terms(
        cube_us=tiling.waves * chip.cores * 2 * tiling.tile_m * tiling.tile_n * depth / rate,
        memory_us=moved / chip.memory_rate,
        ideal_cube_us=flops / rate,
        spill_us=flops / rate * max(1 - chip.l2_bytes / moved, 0.0),
        l1_load_us=(
            tiling.waves * (tiling.tile_m + tiling.tile_n) * depth * element_bytes / load_rate
        ),
        k_loop_us=tiling.waves * cdiv(depth, kernel.step_depth) * _STEP_CYCLES / chip.clock_mhz,
        output_us=output_bytes * tiling.split_k / chip.memory_rate,
        input_us=_bytes_of_inputs(shape) / chip.memory_rate,
        conversion_us=2 * kernel.converted_bytes / chip.memory_rate,
        weight_stream_us=weight_stream_us,
        weight_reload_us=weight_stream_us * _ramp(shape.m / _SQUARE_SIDE),
        overflow_us=moved / chip.memory_rate * _ramp(2 * moved / chip.l2_bytes),
        partial_block_us=partial_block_us,
        stride_conflict_us=stride_conflict_us,
        core_start_us=_CORE_START_US * shape.m / (shape.m + chip.vector_cores),
        rows_us=shape.batch * shape.m / chip.vector_cores * _STEP_CYCLES / chip.clock_mhz,
        square_waves_us=2 * square_rows * _SQUARE_SIDE * shape.k / rate,
    )


@jitable
def _features(shape: Gemm, chip: Chip, kernel: _Kernel) -> Features:
    tiling = kernel.tiling
    flops, moved = work(shape)
    m0, n0, k0 = kernel.feature_tile
    m_loop = cdiv(shape.m, m0)
    n_loop = cdiv(shape.n, n0)
    square_tiles = shape.batch * cdiv(shape.n, _SQUARE_SIDE) * max(shape.m / _SQUARE_SIDE, 1.0)
    padded_area = round_up(shape.m, tiling.tile_m) * round_up(shape.n, tiling.tile_n)
    full_block = 2.0 if shape.m >= BLOCK else 1.0
    return Features(
        weight_over_l2=_bytes_of_weights(shape) / chip.l2_bytes,
        m=shape.m,
        n=shape.n,
        k=shape.k,
        batch=shape.batch,
        bytes_over_l2=moved / chip.l2_bytes,
        output_elements=shape.m * shape.n,
        intensity=flops / moved,
        m0=m0,
        n0=n0,
        k0=k0,
        m_loop=m_loop,
        n_loop=n_loop,
        k_loop=cdiv(shape.k, k0),
        block_dim=min(shape.batch * m_loop * n_loop, chip.cores),
        waves=tiling.waves,
        core_use=tiling.tasks / (tiling.waves * chip.cores),
        square_core_use=square_tiles / (_square_waves(shape, chip) * chip.cores),
        tail_fill=shape.m * shape.n / padded_area,
        template=kernel.template,
        full_block=full_block,
        m_alignment=alignment(shape.m, int(BLOCK)),
        n_alignment=alignment(shape.n, _WIDE_TILE_COLUMNS),
        k_alignment=max(alignment(shape.k, 16384) / 4096, 1.0) * alignment(shape.k, 128),
        layout=1 + shape.trans_a + 2 * shape.trans_b + 4 * shape.weight_format + 0.5 * shape.bias,
    )


@jitable
def describe(shape: Gemm, chip: Chip) -> tuple[Terms, Features]:
    kernel = _ascend_kernel(shape, chip) if chip.vendor == ASCEND else _gpu_kernel(shape, chip)
    return _terms(shape, chip, kernel), _features(shape, chip, kernel)


def _tiling(shape: Gemm, chip: Chip) -> dict[str, Any]:
    product = _product(shape)
    if chip.vendor != ASCEND:
        return {"wave model": gpu_tiling(product, chip, matrix_rate(chip, shape.dtype))._asdict()}
    tiling = cann_tiling(product, chip)
    rules = tiling._asdict() | cann_buffering(product, chip, tiling)._asdict()
    rules["converted_bytes"] = converted_bytes(product)
    return {"PpMatmul": pp_loops(_pp_problem(product, chip)), "CANN rules": rules}


def _weight_layout(shape: Shape, hardware: Hardware) -> Shape:
    """vLLM-Ascend keeps quantised weights as [k, n] in NZ. Any other is a linear layer's [n, k]."""
    if hardware.vendor == "ascend" and DTYPES[shape["dtype"]].quantised:
        return {"trans_b": False, "weight_format": "nz"}
    return {"trans_b": True, "weight_format": "nd"}


def _grid(rng: np.random.Generator, count: int) -> Columns:
    return axes.draw(rng, count, m=axes.GEMM_ROWS, n=axes.WIDTHS, k=axes.WIDTHS)


def _weight_count(shape: Shape) -> int:
    return shape["batch"] * shape["n"] * shape["k"]


_WEIGHTS = assumed(
    {
        "cube_us": Weight(1, limit="compute"),
        "memory_us": Weight(1, limit="memory"),
        "ideal_cube_us": Weight(0),
        "spill_us": Weight(0, empirical=True),
        "l1_load_us": Weight(0.7),
        "k_loop_us": Weight(0),
        "output_us": Weight(0),
        "input_us": Weight(0),
        "conversion_us": Weight(0, serial=0.5),
        "weight_stream_us": Weight(0, past_cliff=True),
        "weight_reload_us": Weight(0, past_cliff=True, empirical=True),
        "overflow_us": Weight(1, empirical=True),
        "partial_block_us": Weight(0, empirical=True),
        "stride_conflict_us": Weight(0, empirical=True),
        "core_start_us": Weight(0, empirical=True),
        "rows_us": Weight(0, empirical=True),
        "square_waves_us": Weight(0, empirical=True),
    },
    "Until it is measured, a product takes the longest of its arithmetic, its traffic and its"
    " loads from L2, after any conversion.",
)
_PRIORS = fitted(
    {ASCEND_950: {"": Prior(weights={"conversion_us": Weight(0)})}},
    "Measurements of the Ascend 950 show no alignment cliff.",
)

FAMILY = Family(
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
    weights=_WEIGHTS,
    grid=_grid,
    sweep="m",
    sweep_values=axes.GEMM_ROWS,
    derived_defaults=_weight_layout,
    priors=_PRIORS,
    tokens=("m",),
    ranged=("n_alignment", "k_alignment"),
    fills_every_core=True,
    paddable=("m", "n", "k"),
    streams_cold=True,
    streamed=("weight_stream_us",),
    weight_count=_weight_count,
    tiling=_tiling,
)
