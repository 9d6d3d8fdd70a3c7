"""A mixture-of-experts layer, from routed rows to combined output. Routing is drawn once, outside the timing."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import (
    FLOATS,
    HALVES,
    INT8_STEP,
    Bench,
    Case,
    Workload,
    activation_type,
    dtype_objection,
    element_bytes,
)
from opperf_ml.measure.workloads.grouped_gemm import DYNAMIC, Experts, npu_limits


class Routing(NamedTuple):
    counts: list[int]  # Rows of each local expert.
    slots: np.ndarray  # For each row, in expert order, its place among the tokens x topk choices.


def _local_experts(shape: Shape) -> int:
    return int(-(-shape["experts"] // shape["ep"]))


def _local_rows(shape: Shape) -> int:
    return max(round(shape["tokens"] * shape["topk"] / shape["ep"]), 1)


def routing(shape: Shape) -> Routing:
    """Uniform routing with the expected numbers of rows and of active experts.

    A free draw would let a few tokens reach no local expert, or twice the usual number, and the time would follow.
    """
    rng = np.random.default_rng(0)
    local, rows = _local_experts(shape), _local_rows(shape)
    expected = local * (1 - (1 - shape["topk"] / shape["experts"]) ** shape["tokens"])
    active = min(max(round(expected), 1), rows)
    counts = np.zeros(local, dtype=int)
    counts[rng.choice(local, active, replace=False)] = 1 + rng.multinomial(
        rows - active, np.full(active, 1 / active)
    )
    return Routing(
        counts.tolist(), rng.choice(shape["tokens"] * shape["topk"], rows, replace=False)
    )


def _projections(shape: Shape) -> tuple[Experts, Experts]:
    counts, hidden, inner = routing(shape).counts, shape["hidden"], shape["intermediate"]
    up = Experts(shape, "up", counts, hidden, 2 * inner, hidden**-0.5)
    return up, Experts(shape, "down", counts, inner, hidden, inner**-0.5)


def _operands(bench: Bench, shape: Shape) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: tuple(each.weights(bench) for each in _projections(shape))


def _npu(bench: Bench, shape: Shape) -> Case:
    """As after vLLM-Ascend's routing: room for every choice's row, the local ones first, and already quantised."""
    (counts, slots), ops, choices = routing(shape), bench.ops, shape["tokens"] * shape["topk"]
    is_quantised, (up_experts, down_experts) = shape["dtype"] in DYNAMIC, _projections(shape)
    rows = bench.normal(
        "rows", (choices, shape["hidden"]), torch.int8 if is_quantised else activation_type(shape)
    )
    row_scales = bench.full((choices,), INT8_STEP) if is_quantised else None
    places = np.full(choices, -1)  # Routing marks a choice of another device's expert with -1.
    places[slots] = np.arange(len(slots))
    row_indices, ends = bench.integers(places), bench.integers(np.cumsum(counts), torch.int64)
    shares = ((row_indices >= 0).to(activation_type(shape)) / shape["topk"]).view(-1, shape["topk"])
    up, down = up_experts.on_npu(bench), down_experts.on_npu(bench)
    up_scales = bench.full((len(counts), up_experts.n), INT8_STEP * up_experts.scale)

    def activated(weights: Tensor) -> tuple[Tensor, Tensor | None]:
        if shape["dtype"] == "w8a8":
            fused = {"group_list": ends, "weight_scale": up_scales, "x_scale": row_scales}
            return ops.npu_grouped_matmul_swiglu_quant(x=rows, weight=weights, **fused)[:2]
        gated = ops.npu_swiglu(up(rows, weights, row_scales))
        return ops.npu_dynamic_quant(gated) if is_quantised else (gated, None)

    def call(up_weights: Tensor, down_weights: Tensor) -> Tensor:
        inner, scales = activated(up_weights)
        outputs = down(inner, down_weights, scales)
        return ops.npu_moe_token_unpermute(
            permuted_tokens=outputs, sorted_indices=torch.abs(row_indices), probs=shares
        )

    return Case(call, _operands(bench, shape))


def _portable(bench: Bench, shape: Shape) -> Case:
    counts, slots = routing(shape)
    rows = bench.normal("rows", (len(slots), shape["hidden"]), activation_type(shape))
    owners = bench.integers(slots // shape["topk"], torch.int64)
    ends = bench.integers(np.cumsum(counts))
    active = [(expert, count) for expert, count in enumerate(counts) if count]
    aligned = shape["hidden"] % 8 == shape["intermediate"] % 8 == 0
    in_one_kernel = (
        "grouped_mm" in bench.abilities
        and shape["dtype"] == "bf16"
        and aligned
        and len(counts) < 1024
    )

    def product(inputs: Tensor, weights: Tensor) -> Tensor:
        if in_one_kernel:
            return torch._grouped_mm(inputs, weights, offs=ends)
        pieces = inputs.split([count for _, count in active])
        return torch.cat(
            [piece @ weights[expert] for piece, (expert, _) in zip(pieces, active, strict=True)]
        )

    def call(up_weights: Tensor, down_weights: Tensor) -> Tensor:
        gate, value = product(rows, up_weights).chunk(2, dim=-1)
        outputs = product(functional.silu(gate) * value, down_weights)
        return rows.new_zeros(shape["tokens"], shape["hidden"]).index_add_(
            0, owners, outputs, alpha=1 / shape["topk"]
        )

    return Case(call, _operands(bench, shape))


def _objection(bench: Bench, shape: Shape) -> str:
    if not bench.on_npu:
        return dtype_objection(shape, tuple(FLOATS))
    hidden, inner = shape["hidden"], shape["intermediate"]
    limit = npu_limits(shape, _local_experts(shape), (hidden, 2 * inner), (inner, hidden))
    if shape["dtype"] == "w8a8" and inner > 5120:
        limit = limit or "the fused W8A8 kernel takes an intermediate up to 5120"
    return dtype_objection(shape, (*HALVES, *DYNAMIC)) or limit


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    weights = 3 * _local_experts(shape) * shape["hidden"] * shape["intermediate"]
    rows = shape["tokens"] * shape["topk"] if bench.on_npu else _local_rows(shape)
    activations = (
        rows * (3 * shape["hidden"] + 4 * shape["intermediate"]) + shape["tokens"] * shape["hidden"]
    )
    return (weights + activations) * max(element_bytes(shape), 2)


_SMALL = {"tokens": 8, "hidden": 256, "intermediate": 128, "experts": 8, "topk": 2}

WORKLOAD = Workload(
    _npu,
    _portable,
    _objection,
    _memory_bytes,
    examples=(
        {**_SMALL, "dtype": "bf16"},
        *({**_SMALL, "ep": 2, "dtype": each} for each in ("bf16", *DYNAMIC)),
    ),
)
