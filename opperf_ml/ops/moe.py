"""A mixture-of-experts layer on one device, from routed rows to combined output.

Each token is routed to `topk` experts, which makes a row for each. The experts are split over `ep`
devices, and this device's are the local ones. Routing is taken to be uniform.
"""

import math
from typing import NamedTuple

import numpy as np

from opperf_ml.compiled.dtypes import result_bytes, weight_bytes
from opperf_ml.compiled.jit import jitable
from opperf_ml.core.constants import assumed
from opperf_ml.core.fields import DTYPE, Shape, Size, sizes
from opperf_ml.core.rounding import ceil_div
from opperf_ml.hardware.profile import Chip, matrix_rate
from opperf_ml.ops import axes
from opperf_ml.ops.family import NO_RULE_BROKEN, Columns, Family, Prior, Rule, Weight
from opperf_ml.tiling.matmul import BLOCK
from opperf_ml.tiling.rounding import alignment, cdiv, round_up

_MATRICES = 3  # An expert's gate, up and down.

_TILE_ROWS = assumed(128.0, "Grouped products are taken to use MatMulV3's base tile.")
_TILE_COLUMNS = assumed(256.0, "Grouped products are taken to use MatMulV3's base tile.")
_INTERMEDIATE_STEP = assumed(64, "Kernels are taken to pad an expert's width to such a multiple.")
_ROUTING_IMBALANCE = assumed(0.1, "An expert's rows vary by this share, beyond what chance gives.")
_EXPERT_US = assumed(0.05, "A round cost of each local expert; a model fits its weight.")
_SCATTER_GAIN = assumed(
    10, "Routing that varies the active experts by a tenth is taken to double a row's noise."
)
_KERNELS_PER_CALL = assumed(
    4, "The host launches two grouped products, the activation and the weighted sum."
)

_TOPK_RULE = Rule("topk", "at most experts ({experts})")
_EP_RULE = Rule("ep", "at most experts ({experts})")
_RULES = (_TOPK_RULE, _EP_RULE)
_TOPK_TOO_LARGE = _RULES.index(_TOPK_RULE)
_EP_TOO_LARGE = _RULES.index(_EP_RULE)

_TOKENS = tuple(tokens for tokens in axes.EXPERT_TOKENS if tokens <= 32768)


class Moe(NamedTuple):
    tokens: float
    hidden: float
    intermediate: float
    experts: float
    topk: float
    ep: float
    dtype: float


class Terms(NamedTuple):
    cube_us: float  # The active experts' products, with their rows padded.
    weights_us: float  # The active experts' weights, read once.
    ideal_cube_us: float  # The products with no padding.
    weight_reload_us: float  # The weights, read again for each further tile of rows.
    local_rows_us: float  # This device's rows, read by its experts and written back.
    routed_rows_us: float  # Every routed row, combined into the tokens' output.
    activation_us: float  # Gate, up and their product, each written and read.
    k_loop_us: float  # A cycle for each element along k, in each wave of both products.
    experts_us: float  # Empirical: a fixed cost for each local expert, even an idle one.


class Features(NamedTuple):
    weights_over_l2: float  # Of the active experts.
    tokens: float
    hidden: float
    intermediate: float
    local_experts: float
    topk: float
    ep: float
    active_experts: float  # The local ones that are expected to get a row.
    rows_per_expert: float  # Of the active ones.
    tokens_per_local_expert: float
    routed_rows: float  # To all devices.
    waves: float  # Of both products together.
    intermediate_alignment: float  # The power of two that divides an expert's width.
    routing_scatter: float  # 1 if the active experts are always as many, and more as they vary.


class _Routing(NamedTuple):
    """What uniform routing is expected to give this device."""

    rows: float
    active_experts: float
    rows_per_expert: float
    row_tiles: float
    relative_variance: float  # Of the count of active experts.


@jitable
def broken_rule(shape: Moe) -> int:
    if shape.topk > shape.experts:
        return _TOPK_TOO_LARGE
    if shape.ep > shape.experts:
        return _EP_TOO_LARGE
    return NO_RULE_BROKEN


@jitable
def _active_experts(shape: Moe) -> float:
    """Count the local experts that are expected to get at least one token."""
    idle_chance = (1 - shape.topk / shape.experts) ** shape.tokens
    return shape.experts / shape.ep * (1 - idle_chance)


@jitable
def _tiles_per_expert(mean_rows: float) -> float:
    """Count an expert's expected tiles of rows.

    Row counts scatter about their mean, which rounds off each step of the staircase.
    """
    nearest_step = max(np.rint(mean_rows / _TILE_ROWS), 1.0)
    deviation = math.sqrt(mean_rows) + _ROUTING_IMBALANCE * mean_rows
    return nearest_step + 0.5 + 0.5 * math.tanh((mean_rows - nearest_step * _TILE_ROWS) / deviation)


@jitable
def _routing(shape: Moe) -> _Routing:
    rows = shape.tokens * shape.topk / shape.ep
    active = _active_experts(shape)
    idle_share = max(1 - active * shape.ep / shape.experts, 0.0)
    return _Routing(
        rows=rows,
        active_experts=active,
        rows_per_expert=rows / active,
        row_tiles=active * _tiles_per_expert(rows / active),
        relative_variance=idle_share * (1 - 1 / (shape.ep * shape.tokens)) / active,
    )


@jitable
def work(shape: Moe) -> tuple[float, float]:
    expert_size = _MATRICES * shape.hidden * shape.intermediate
    rows = shape.tokens * shape.topk / shape.ep
    weights = _active_experts(shape) * expert_size * weight_bytes(shape.dtype)
    activations = (rows + shape.tokens) * shape.hidden * result_bytes(shape.dtype)
    return 2 * rows * expert_size, weights + activations


@jitable
def _expert_bytes(shape: Moe) -> float:
    return _MATRICES * shape.hidden * shape.intermediate * weight_bytes(shape.dtype)


@jitable
def _waves(shape: Moe, chip: Chip, routing: _Routing) -> tuple[float, float]:
    """Count the waves of the product with gate and up, and those of the product with down."""
    up_tiles = routing.row_tiles * cdiv(2 * shape.intermediate, _TILE_COLUMNS)
    down_tiles = routing.row_tiles * cdiv(shape.hidden, _TILE_COLUMNS)
    return cdiv(up_tiles, chip.cores), cdiv(down_tiles, chip.cores)


@jitable
def _padded_expert_size(shape: Moe) -> float:
    gate_and_up = round_up(2 * shape.intermediate, 2 * _INTERMEDIATE_STEP)
    down = round_up(shape.intermediate, _INTERMEDIATE_STEP)
    return shape.hidden * (gate_and_up + down)


@jitable
def _terms(shape: Moe, chip: Chip, routing: _Routing) -> Terms:
    flops, _ = work(shape)
    rate = matrix_rate(chip, shape.dtype)
    up_waves, down_waves = _waves(shape, chip, routing)
    active = routing.active_experts
    # An expert with few rows gets a smaller tile.
    padded_rows = min(
        routing.row_tiles * _TILE_ROWS, active * (2 * routing.rows_per_expert + BLOCK)
    )
    # Where few experts are expected, their count is skewed. Every prediction aims at the median.
    median_share = 1 / math.sqrt(1 + routing.relative_variance)
    reloads = median_share * (routing.row_tiles - active)
    element_us = result_bytes(shape.dtype) / chip.memory_rate
    return Terms(
        cube_us=median_share * 2 * padded_rows * _padded_expert_size(shape) / rate,
        weights_us=median_share * active * _expert_bytes(shape) / chip.memory_rate,
        ideal_cube_us=flops / rate,
        weight_reload_us=reloads * _expert_bytes(shape) / chip.memory_rate,
        local_rows_us=2 * routing.rows * shape.hidden * element_us,
        routed_rows_us=(shape.tokens * shape.topk + shape.tokens) * shape.hidden * element_us,
        activation_us=6 * routing.rows * shape.intermediate * element_us,
        k_loop_us=(up_waves * shape.hidden + down_waves * shape.intermediate) / chip.clock_mhz,
        experts_us=_EXPERT_US * shape.experts / shape.ep,
    )


@jitable
def describe(shape: Moe, chip: Chip) -> tuple[Terms, Features]:
    routing = _routing(shape)
    up_waves, down_waves = _waves(shape, chip, routing)
    features = Features(
        weights_over_l2=routing.active_experts * _expert_bytes(shape) / chip.l2_bytes,
        tokens=shape.tokens,
        hidden=shape.hidden,
        intermediate=shape.intermediate,
        local_experts=shape.experts / shape.ep,
        topk=shape.topk,
        ep=shape.ep,
        active_experts=routing.active_experts,
        rows_per_expert=routing.rows_per_expert,
        tokens_per_local_expert=shape.tokens * shape.ep / shape.experts,
        routed_rows=shape.tokens * shape.topk,
        waves=up_waves + down_waves,
        intermediate_alignment=alignment(shape.intermediate, 128),
        routing_scatter=1 + _SCATTER_GAIN * math.sqrt(routing.relative_variance),
    )
    return _terms(shape, chip, routing), features


def _grid(rng: np.random.Generator, count: int) -> Columns:
    return axes.draw(
        rng,
        count,
        tokens=_TOKENS,
        hidden=[width for width in axes.WIDTHS if 512 <= width <= 8192],
        intermediate=[width for width in axes.WIDTHS if width <= 14336],
        experts=(8, 16, 32, 64, 128, 256, 384),
        topk=(1, 2, 4, 6, 8),
        ep=(1, 2, 4, 8, 16, 32),
    )


def _weight_count(shape: Shape) -> int:
    local_experts = ceil_div(shape["experts"], shape["ep"])
    return _MATRICES * local_experts * shape["hidden"] * shape["intermediate"]


_WEIGHTS = assumed(
    {
        "cube_us": Weight(1, limit="compute"),
        "weights_us": Weight(1, limit="memory"),
        "ideal_cube_us": Weight(0),
        "weight_reload_us": Weight(0),
        "local_rows_us": Weight(0, serial=0.5, limit="memory"),
        "routed_rows_us": Weight(0, serial=1, limit="memory"),
        "activation_us": Weight(0, serial=0.5, limit="memory"),
        "k_loop_us": Weight(0),
        "experts_us": Weight(0, empirical=True),
    },
    "Until it is measured, the layer overlaps its products with reading their weights, and moves"
    " its rows in kernels of their own.",
)
_PRIORS = assumed({"ascend": {"": Prior(launch_us=25)}}, "It runs five kernels, at 5 us each.")

FAMILY = Family(
    name="moe",
    fields=(*sizes("tokens", "hidden", "intermediate", "experts", "topk"), Size("ep", 1), DTYPE),
    record=Moe,
    work=work,
    describe=describe,
    all_terms=Terms._fields,
    all_features=Features._fields,
    weights=_WEIGHTS,
    grid=_grid,
    sweep="tokens",
    sweep_values=_TOKENS,
    rules=_RULES,
    broken_rule=broken_rule,
    priors=_PRIORS,
    tokens=("tokens",),
    noisy=("routing_scatter",),
    ranged=("intermediate_alignment",),
    streams_cold=True,
    kernels_per_call=_KERNELS_PER_CALL,
    weight_count=_weight_count,
)
