"""A mixture-of-experts layer, from routed rows to combined output."""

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
from opperf_ml.ops.family import Family, Prior, Rule, Weight
from opperf_ml.tiling.rounding import alignment, cdiv, round_up

_TILE_ROWS = 128.0
_TILE_COLUMNS = 256.0


class Moe(NamedTuple):
    tokens: float
    hidden: float
    intermediate: float
    experts: float
    topk: float
    ep: float
    dtype: float


class Terms(NamedTuple):
    cube_us: float
    weights_us: float
    ideal_cube_us: float
    weight_reload_us: float
    local_rows_us: float
    routed_rows_us: float
    activation_us: float
    k_loop_us: float
    experts_us: float


class Features(NamedTuple):
    weights_over_l2: float
    tokens: float
    hidden: float
    intermediate: float
    local_experts: float
    topk: float
    ep: float
    active_experts: float
    rows_per_expert: float
    tokens_per_local_expert: float
    routed_rows: float
    waves: float
    intermediate_alignment: float
    routing_scatter: float


@jitable
def broken_rule(s: Moe) -> int:
    return 0 if s.topk > s.experts else 1 if s.ep > s.experts else -1


@jitable
def _active_experts(s: Moe) -> float:
    """Local experts that get at least one token, when routing is uniform."""
    return s.experts / s.ep * (1 - (1 - s.topk / s.experts) ** s.tokens)


@jitable
def _tiles_per_expert(mean_rows: float) -> float:
    """Expected row tiles: row counts scatter about their mean, which rounds off each step of the staircase."""
    nearest = max(np.rint(mean_rows / _TILE_ROWS), 1.0)
    deviation = math.sqrt(mean_rows) + 0.1 * mean_rows
    return nearest + 0.5 + 0.5 * math.tanh((mean_rows - nearest * _TILE_ROWS) / deviation)


@jitable
def work(s: Moe) -> tuple[float, float]:
    expert = 3 * s.hidden * s.intermediate
    rows = s.tokens * s.topk / s.ep
    moved = _active_experts(s) * expert * weight_bytes(s.dtype) + (
        rows + s.tokens
    ) * s.hidden * result_bytes(s.dtype)
    return 2 * rows * expert, moved


@jitable
def describe(s: Moe, chip: Chip) -> tuple[Terms, Features]:
    rate = matrix_rate(chip, s.dtype)
    routed = s.tokens * s.topk
    rows = routed / s.ep
    active = _active_experts(s)
    rows_each = rows / active
    row_tiles = active * _tiles_per_expert(rows_each)
    padded_expert = s.hidden * (round_up(2 * s.intermediate, 128) + round_up(s.intermediate, 64))
    expert_bytes = 3 * s.hidden * s.intermediate * weight_bytes(s.dtype)
    row_us = result_bytes(s.dtype) / chip.memory_rate
    up_waves = cdiv(row_tiles * cdiv(2 * s.intermediate, _TILE_COLUMNS), chip.cores)
    down_waves = cdiv(row_tiles * cdiv(s.hidden, _TILE_COLUMNS), chip.cores)
    # Where few experts are expected, their count is skewed. Like every prediction, this aims at the median.
    idle_share = max(1 - active * s.ep / s.experts, 0.0)
    relative_variance = idle_share * (1 - 1 / (s.ep * s.tokens)) / active
    median_share = 1 / math.sqrt(1 + relative_variance)
    terms = Terms(
        cube_us=median_share
        * 2
        * min(row_tiles * _TILE_ROWS, active * (2 * rows_each + 16))
        * padded_expert
        / rate,
        weights_us=median_share * active * expert_bytes / chip.memory_rate,
        ideal_cube_us=work(s)[0] / rate,
        weight_reload_us=median_share * (row_tiles - active) * expert_bytes / chip.memory_rate,
        local_rows_us=2 * rows * s.hidden * row_us,
        routed_rows_us=(routed + s.tokens) * s.hidden * row_us,
        activation_us=6 * rows * s.intermediate * row_us,
        k_loop_us=(up_waves * s.hidden + down_waves * s.intermediate) / chip.clock_mhz,
        experts_us=0.05 * s.experts / s.ep,
    )
    features = Features(
        tokens=s.tokens,
        hidden=s.hidden,
        intermediate=s.intermediate,
        local_experts=s.experts / s.ep,
        topk=s.topk,
        ep=s.ep,
        active_experts=active,
        rows_per_expert=rows_each,
        tokens_per_local_expert=s.tokens * s.ep / s.experts,
        routed_rows=routed,
        weights_over_l2=active * expert_bytes / chip.l2_bytes,
        waves=up_waves + down_waves,
        intermediate_alignment=alignment(s.intermediate, 128),
        routing_scatter=1 + 10 * math.sqrt(relative_variance),
    )
    return terms, features


def _grid(rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    return axes.draw(
        rng,
        count,
        tokens=axes.EXPERT_TOKENS[:-1],
        hidden=[width for width in axes.WIDTHS if 512 <= width <= 8192],
        intermediate=[width for width in axes.WIDTHS if width <= 14336],
        experts=(8, 16, 32, 64, 128, 256, 384),
        topk=(1, 2, 4, 6, 8),
        ep=(1, 2, 4, 8, 16, 32),
    )


_KERNELS_PER_CALL = assumed(4, "Two grouped products, the activation and the weighted sum.")


def weight_count(shape: Shape) -> int:
    """The gate, up and down matrices of one device's experts."""
    local_experts = ceil_div(shape["experts"], shape["ep"])
    return 3 * local_experts * shape["hidden"] * shape["intermediate"]


FAMILY = Family(
    weight_count=weight_count,
    kernels_per_call=_KERNELS_PER_CALL,
    name="moe",
    fields=(*sizes("tokens", "hidden", "intermediate", "experts", "topk"), Size("ep", 1), DTYPE),
    record=Moe,
    work=work,
    describe=describe,
    all_terms=Terms._fields,
    all_features=Features._fields,
    weights={
        "cube_us": Weight(1, limit="compute"),
        "weights_us": Weight(1, limit="memory"),
        "ideal_cube_us": Weight(0),
        "weight_reload_us": Weight(0),
        "local_rows_us": Weight(0, 0.5, "memory"),
        "routed_rows_us": Weight(0, 1, "memory"),
        "activation_us": Weight(0, 0.5, "memory"),
        "k_loop_us": Weight(0),
        "experts_us": Weight(0, empirical=True),
    },
    grid=_grid,
    sweep="tokens",
    sweep_values=axes.EXPERT_TOKENS[:-1],
    tokens=("tokens",),
    noisy=("routing_scatter",),
    ranged=("intermediate_alignment",),
    streams_cold=True,
    priors={"ascend": {"": Prior(launch_us=25)}},  # Five kernels.
    rules=(Rule("topk", "at most experts ({experts})"), Rule("ep", "at most experts ({experts})")),
    broken_rule=broken_rule,
)
