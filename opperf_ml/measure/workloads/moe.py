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
    Bench,
    Case,
    Workload,
    activation_type,
    dtype_objection,
    element_bytes,
)
from opperf_ml.measure.workloads.grouped_gemm import expert_weights, npu_limits, npu_product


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
    counts[rng.choice(local, active, replace=False)] = 1 + rng.multinomial(rows - active, np.full(active, 1 / active))
    return Routing(counts.tolist(), rng.choice(shape["tokens"] * shape["topk"], rows, replace=False))


def _operands(bench: Bench, shape: Shape) -> Callable[[], tuple[Tensor, Tensor]]:
    experts, hidden, inner = _local_experts(shape), shape["hidden"], shape["intermediate"]
    return lambda: (
        expert_weights(bench, "up", shape, (experts, hidden, 2 * inner), hidden**-0.5),
        expert_weights(bench, "down", shape, (experts, inner, hidden), inner**-0.5),
    )


def _npu(bench: Bench, shape: Shape) -> Case:
    counts, slots = routing(shape)
    tokens, topk, hidden, inner = shape["tokens"], shape["topk"], shape["hidden"], shape["intermediate"]
    rows = bench.normal("rows", (len(slots), hidden), activation_type(shape))
    places = np.full(tokens * topk, -1)  # Routing marks a choice of another device's expert with -1.
    places[slots] = np.arange(len(slots))
    row_indices = bench.integers(places)
    shares = ((row_indices >= 0).to(rows.dtype) / topk).view(tokens, topk)
    up = npu_product(bench, shape, counts, 2 * inner, hidden**-0.5)
    down = npu_product(bench, shape, counts, hidden, inner**-0.5)

    def call(up_weights: Tensor, down_weights: Tensor) -> Tensor:
        outputs = down(bench.ops.npu_swiglu(up(rows, up_weights)), down_weights)
        if len(slots) < tokens * topk:
            local, outputs = outputs, outputs.new_zeros(tokens * topk, hidden)
            outputs[: len(slots)] = local
        return bench.ops.npu_moe_token_unpermute(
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
    in_one_kernel = "grouped_mm" in bench.abilities and shape["dtype"] == "bf16" and aligned and len(counts) < 1024

    def product(inputs: Tensor, weights: Tensor) -> Tensor:
        if in_one_kernel:
            return torch._grouped_mm(inputs, weights, offs=ends)
        pieces = inputs.split([count for _, count in active])
        return torch.cat([piece @ weights[expert] for piece, (expert, _) in zip(pieces, active, strict=True)])

    def call(up_weights: Tensor, down_weights: Tensor) -> Tensor:
        gate, value = product(rows, up_weights).chunk(2, dim=-1)
        outputs = product(functional.silu(gate) * value, down_weights)
        return rows.new_zeros(shape["tokens"], shape["hidden"]).index_add_(0, owners, outputs, alpha=1 / shape["topk"])

    return Case(call, _operands(bench, shape))


def _objection(bench: Bench, shape: Shape) -> str:
    if not bench.on_npu:
        return dtype_objection(shape, tuple(FLOATS))
    limit = npu_limits(_local_experts(shape), shape["hidden"], 2 * shape["intermediate"])
    return dtype_objection(shape, (*HALVES, "w8a8")) or limit


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    weights = 3 * _local_experts(shape) * shape["hidden"] * shape["intermediate"]
    combined = shape["tokens"] * shape["hidden"] * (1 + shape["topk"] * bench.on_npu)
    activations = _local_rows(shape) * (3 * shape["hidden"] + 4 * shape["intermediate"]) + combined
    return (weights + activations) * max(element_bytes(shape), 2)


_SMALL = {"tokens": 8, "hidden": 256, "intermediate": 128, "experts": 8, "topk": 2}

WORKLOAD = Workload(
    _npu,
    _portable,
    _objection,
    _memory_bytes,
    examples=({**_SMALL, "dtype": "bf16"}, {**_SMALL, "ep": 2, "dtype": "bf16"}, {**_SMALL, "ep": 2, "dtype": "w8a8"}),
)
