"""A mixture-of-experts layer, from routed rows to combined output.

Each token makes `topk` choices of expert. A choice of a local expert, which is one on this device,
becomes a row. Routing is drawn once, outside the timing.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from opperf_ml.core.fields import Shape
from opperf_ml.core.rounding import ceil_div
from opperf_ml.measure.workloads import grouped_gemm
from opperf_ml.measure.workloads.bench import Bench
from opperf_ml.measure.workloads.dtypes import (
    FLOATS,
    HALVES,
    INT8_STEP,
    activation_type,
    element_bytes,
)
from opperf_ml.measure.workloads.grouped_gemm import DYNAMIC_DTYPES, Projection
from opperf_ml.measure.workloads.workload import Case, Workload, dtype_objection


class Routing(NamedTuple):
    """Which choices reach the local experts.

    Attributes:
        counts: The number of rows of each local expert.
        choices: For each row, in the experts' order, its index among the tokens x topk choices.
    """

    counts: list[int]
    choices: np.ndarray


def draw_routing(shape: Shape) -> Routing:
    """Draw a uniform routing that has the expected numbers of rows and of active experts.

    A free draw would let a few tokens reach no local expert, or twice the usual number, and the
    time would follow.
    """
    rng = np.random.default_rng(0)
    experts = _local_experts(shape)
    rows = _local_rows(shape)
    idle_chance = (1 - shape["topk"] / shape["experts"]) ** shape["tokens"]
    active = min(max(round(experts * (1 - idle_chance)), 1), rows)
    further_rows = rng.multinomial(rows - active, np.full(active, 1 / active))
    counts = np.zeros(experts, dtype=int)
    counts[rng.choice(experts, active, replace=False)] = 1 + further_rows
    choices = rng.choice(shape["tokens"] * shape["topk"], rows, replace=False)
    return Routing(counts.tolist(), choices)


def _local_experts(shape: Shape) -> int:
    return ceil_div(shape["experts"], shape["ep"])


def _local_rows(shape: Shape) -> int:
    return max(round(shape["tokens"] * shape["topk"] / shape["ep"]), 1)


def _up_and_down(shape: Shape, routing: Routing) -> tuple[Projection, Projection]:
    """The experts' two projections. The first gives both the gate and the value of SwiGLU."""

    def projection(name: str, k: int, n: int) -> Projection:
        return Projection(
            name=name, dtype=shape["dtype"], counts=routing.counts, k=k, n=n, scale=k**-0.5
        )

    up = projection("up", k=shape["hidden"], n=2 * shape["intermediate"])
    down = projection("down", k=shape["intermediate"], n=shape["hidden"])
    return up, down


def _npu(bench: Bench, shape: Shape) -> Case:
    ops = bench.ops
    routing = draw_routing(shape)
    up, down = _up_and_down(shape, routing)
    routed = _npu_routed(bench, shape, routing)
    project_up = up.npu_product(bench)
    project_down = down.npu_product(bench)
    up_scales = bench.full((len(routing.counts), up.n), INT8_STEP * up.scale)

    def up_and_swiglu(weights: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the intermediate rows, and their scales if they are quantised."""
        if shape["dtype"] == "w8a8":
            rows, row_scales, _ = ops.npu_grouped_matmul_swiglu_quant(
                x=routed.rows,
                weight=weights,
                group_list=routed.expert_ends,
                weight_scale=up_scales,
                x_scale=routed.row_scales,
            )
            return rows, row_scales
        gated = ops.npu_swiglu(project_up(routed.rows, weights, routed.row_scales))
        return ops.npu_dynamic_quant(gated) if shape["dtype"] in DYNAMIC_DTYPES else (gated, None)

    def call(up_weights: Tensor, down_weights: Tensor) -> Tensor:
        intermediate, scales = up_and_swiglu(up_weights)
        return ops.npu_moe_token_unpermute(
            permuted_tokens=project_down(intermediate, down_weights, scales),
            sorted_indices=torch.abs(routed.row_of_choice),
            probs=routed.shares,
        )

    return Case(call, operands=lambda: (up.weights(bench), down.weights(bench)))


class _Routed(NamedTuple):
    """What vLLM-Ascend's routing hands to the experts.

    Attributes:
        rows: Room for every choice's row, the local ones first, and already quantised.
        row_scales: Their scales, if they are quantised.
        row_of_choice: Each choice's row, or -1 if its expert is on another device.
        expert_ends: Where each expert's rows end.
        shares: Each choice's weight in its token's output, [tokens, topk].
    """

    rows: Tensor
    row_scales: Tensor | None
    row_of_choice: Tensor
    expert_ends: Tensor
    shares: Tensor


def _npu_routed(bench: Bench, shape: Shape, routing: Routing) -> _Routed:
    choice_count = shape["tokens"] * shape["topk"]
    is_quantised = shape["dtype"] in DYNAMIC_DTYPES
    row_type = torch.int8 if is_quantised else activation_type(shape)
    rows = bench.normal("rows", (choice_count, shape["hidden"]), row_type)
    row_scales = bench.full((choice_count,), INT8_STEP) if is_quantised else None
    row_numbers = np.full(choice_count, -1)
    row_numbers[routing.choices] = np.arange(len(routing.choices))
    row_of_choice = bench.integers(row_numbers)
    expert_ends = bench.integers(np.cumsum(routing.counts), torch.int64)
    shares = (row_of_choice >= 0).to(activation_type(shape)) / shape["topk"]
    return _Routed(rows, row_scales, row_of_choice, expert_ends, shares.view(-1, shape["topk"]))


def _portable(bench: Bench, shape: Shape) -> Case:
    routing = draw_routing(shape)
    up, down = _up_and_down(shape, routing)
    rows = bench.normal("rows", (len(routing.choices), shape["hidden"]), activation_type(shape))
    token_of_row = bench.integers(routing.choices // shape["topk"], torch.int64)
    product = _portable_product(bench, shape, routing)

    def call(up_weights: Tensor, down_weights: Tensor) -> Tensor:
        gate, value = product(rows, up_weights).chunk(2, dim=-1)
        outputs = product(functional.silu(gate) * value, down_weights)
        combined = rows.new_zeros(shape["tokens"], shape["hidden"])
        return combined.index_add_(0, token_of_row, outputs, alpha=1 / shape["topk"])

    return Case(call, operands=lambda: (up.weights(bench), down.weights(bench)))


def _portable_product(
    bench: Bench, shape: Shape, routing: Routing
) -> Callable[[Tensor, Tensor], Tensor]:
    """Make the function that multiplies each expert's rows by that expert's weight."""
    expert_ends = bench.integers(np.cumsum(routing.counts))
    active_experts = [expert for expert, count in enumerate(routing.counts) if count]
    active_counts = [count for count in routing.counts if count]

    def in_one_kernel(rows: Tensor, weights: Tensor) -> Tensor:
        return torch._grouped_mm(rows, weights, offs=expert_ends)

    def expert_by_expert(rows: Tensor, weights: Tensor) -> Tensor:
        by_expert = zip(active_experts, rows.split(active_counts), strict=True)
        return torch.cat([expert_rows @ weights[expert] for expert, expert_rows in by_expert])

    suits_one_kernel = (
        "grouped_mm" in bench.abilities
        and shape["dtype"] == "bf16"
        and shape["hidden"] % 8 == 0
        and shape["intermediate"] % 8 == 0
        and len(routing.counts) < 1024
    )
    return in_one_kernel if suits_one_kernel else expert_by_expert


def _objection(bench: Bench, shape: Shape) -> str:
    if not bench.on_npu:
        return dtype_objection(shape, FLOATS)
    return dtype_objection(shape, (*HALVES, *DYNAMIC_DTYPES)) or _npu_objection(shape)


def _npu_objection(shape: Shape) -> str:
    hidden = shape["hidden"]
    intermediate = shape["intermediate"]
    weight_sizes = [(hidden, 2 * intermediate), (intermediate, hidden)]
    objection = grouped_gemm.npu_objection(shape["dtype"], _local_experts(shape), weight_sizes)
    if not objection and shape["dtype"] == "w8a8" and intermediate > 5120:
        return "the fused W8A8 kernel takes an intermediate up to 5120"
    return objection


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    weights = 3 * _local_experts(shape) * shape["hidden"] * shape["intermediate"]
    rows = shape["tokens"] * shape["topk"] if bench.on_npu else _local_rows(shape)
    activations = rows * (3 * shape["hidden"] + 4 * shape["intermediate"])
    output = shape["tokens"] * shape["hidden"]
    return (weights + activations + output) * max(element_bytes(shape), 2)


_SMALL = {"tokens": 8, "hidden": 256, "intermediate": 128, "experts": 8, "topk": 2}

WORKLOAD = Workload(
    npu=_npu,
    portable=_portable,
    objection=_objection,
    memory_bytes=_memory_bytes,
    examples=(
        {**_SMALL, "dtype": "bf16"},
        {**_SMALL, "ep": 2, "dtype": "bf16"},
        {**_SMALL, "ep": 2, "dtype": "w8a8"},
        {**_SMALL, "ep": 2, "dtype": "w4a8"},
    ),
)
