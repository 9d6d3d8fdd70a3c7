"""Each expert's rows times that expert's weight, in one kernel."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import (
    FLOATS,
    HALVES,
    INT8_STEP,
    INTEGERS,
    Bench,
    Case,
    Workload,
    activation_type,
    dtype_objection,
    element_bytes,
    first_broken,
)


def expert_weights(bench: Bench, name: str, shape: Shape, size: tuple[int, int, int], scale: float = 1.0) -> Tensor:
    """[groups, k, n]. Quantised ones are NZ, and leave `scale` to the product."""
    if shape["dtype"] in FLOATS:
        return bench.normal(name, size, activation_type(shape), scale)
    return bench.to_nz(bench.normal(name, size, torch.int8))


def npu_product(
    bench: Bench, shape: Shape, counts: Sequence[int], n: int, scale: float = 1.0
) -> Callable[[Tensor, Tensor], Tensor]:
    """(rows, weights) -> rows. Under `w8a8` it quantises the rows first."""
    as_counts = len(counts) > 1  # A single group must be given as a running sum.
    groups = bench.integers(list(counts if as_counts else accumulate(counts)), torch.int64)
    grouping = {"split_item": 2, "group_type": 0, "group_list_type": int(as_counts), "group_list": groups}
    if shape["dtype"] in FLOATS:
        return lambda rows, weights: bench.ops.npu_grouped_matmul(x=[rows], weight=[weights], **grouping)[0]
    weight_scales = bench.full((len(counts), n), INT8_STEP * scale, torch.bfloat16)
    given_scales = bench.full((sum(counts),), INT8_STEP)

    def quantised(rows: Tensor, weights: Tensor) -> Tensor:
        rows, scales = (rows, given_scales) if rows.dtype == torch.int8 else bench.ops.npu_dynamic_quant(rows)
        scaling = {"scale": [weight_scales], "per_token_scale": [scales], "output_dtype": torch.bfloat16}
        return bench.ops.npu_grouped_matmul(x=[rows], weight=[weights], **scaling, **grouping)[0]

    return quantised


def npu_limits(groups: int, *widths: int) -> str:
    return first_broken(
        {
            "npu_grouped_matmul takes up to 1024 groups": groups <= 1024,
            "npu_grouped_matmul takes widths below 65536": max(widths) < 65536,
        }
    )


def _operands(bench: Bench, shape: Shape) -> Callable[[], tuple[Tensor]]:
    return lambda: (expert_weights(bench, "weight", shape, (shape["groups"], shape["k"], shape["n"])),)


def _npu(bench: Bench, shape: Shape) -> Case:
    dtype = torch.int8 if shape["dtype"] == "int8" else activation_type(shape)
    rows = bench.normal("x", (shape["groups"] * shape["m"], shape["k"]), dtype)
    product = npu_product(bench, shape, [shape["m"]] * shape["groups"], shape["n"])
    return Case(lambda weights: product(rows, weights), _operands(bench, shape))


def _portable(bench: Bench, shape: Shape) -> Case:
    rows = bench.normal("x", (shape["groups"], shape["m"], shape["k"]), activation_type(shape))
    return Case(lambda weights: torch.bmm(rows, weights).flatten(0, 1), _operands(bench, shape))


def _objection(bench: Bench, shape: Shape) -> str:
    if not bench.on_npu:
        return dtype_objection(shape, tuple(FLOATS))
    return dtype_objection(shape, HALVES + INTEGERS) or npu_limits(shape["groups"], shape["n"], shape["k"])


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    size = max(element_bytes(shape), 2)  # An int8 weight is held twice while it is cast.
    activations = shape["m"] * (shape["n"] + shape["k"]) * (1.5 if shape["dtype"] in INTEGERS else 1)
    return shape["groups"] * (shape["n"] * shape["k"] + activations) * size


WORKLOAD = Workload(
    _npu,
    _portable,
    _objection,
    _memory_bytes,
    examples=tuple({"groups": 4, "m": 16, "n": 256, "k": 128, "dtype": dtype} for dtype in ("bf16", *INTEGERS)),
)
