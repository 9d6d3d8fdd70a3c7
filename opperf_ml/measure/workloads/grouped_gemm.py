"""Each expert's rows times that expert's weight, in one kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import (
    FLOATS,
    HALVES,
    INT4_STEP,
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

DYNAMIC = ("w8a8", "w4a8")  # Their activations are quantised row by row.


class Experts(NamedTuple):
    """One projection of each expert."""

    shape: Shape
    name: str
    counts: Sequence[int]  # Rows of each.
    k: int
    n: int
    scale: float = 1.0

    def weights(self, bench: Bench) -> Tensor:
        """[experts, k, n]. Quantised ones are NZ, and leave `scale` to the product. An int32 holds eight int4."""
        size = len(self.counts), self.k, self.n
        if self.shape["dtype"] in FLOATS:
            return bench.normal(self.name, size, activation_type(self.shape), self.scale)
        if self.shape["dtype"] != "w4a8":
            return bench.to_nz(bench.normal(self.name, size, torch.int8))
        nibbles = self._nibbles(bench)
        return bench.to_nz((nibbles[..., 0::2] & 15) | (nibbles[..., 1::2] << 4)).view(torch.int32)

    def on_npu(self, bench: Bench) -> Callable[..., Tensor]:
        """(rows, weights, the rows' scales if they are quantised) -> rows. Rows past the counts are not computed."""
        experts, as_counts = (
            len(self.counts),
            len(self.counts) > 1,
        )  # A single group must be given as a running sum.
        options: dict[str, Any] = {
            "split_item": 2,
            "group_type": 0,
            "group_list_type": int(as_counts),
        }
        options["group_list"] = bench.integers(self.counts, torch.int64)
        if (
            self.shape["dtype"] == "w4a8"
        ):  # The kernel takes 8 off each activation, and the bias makes up for that.
            step = INT4_STEP * self.scale
            options["scale"] = [bench.full((experts, 1, self.n), step).view(torch.int32).long()]
            options["bias"] = [8 * step * self._nibbles(bench).sum(1, dtype=torch.float32)]
        elif self.shape["dtype"] not in FLOATS:
            options["scale"] = [
                bench.full((experts, self.n), INT8_STEP * self.scale, torch.bfloat16)
            ]

        def product(rows: Tensor, weights: Tensor, scales: Tensor | None = None) -> Tensor:
            scaling = (
                {}
                if scales is None
                else {"per_token_scale": [scales], "output_dtype": torch.bfloat16}
            )
            return bench.ops.npu_grouped_matmul(x=[rows], weight=[weights], **scaling, **options)[0]

        return product

    def _nibbles(self, bench: Bench) -> Tensor:
        size = len(self.counts), self.k, self.n
        return bench.normal(self.name, size, torch.int8, INT8_STEP / INT4_STEP).clamp_(-8, 7)


def npu_limits(shape: Shape, groups: int, *projections: tuple[int, int]) -> str:
    """Each projection is (k, n)."""
    is_aligned = all(
        k % 16 == 0 and n % (64 if shape["dtype"] == "w4a8" else 32) == 0 for k, n in projections
    )
    return first_broken(
        {
            "npu_grouped_matmul takes up to 1024 groups": groups <= 1024,
            "npu_grouped_matmul takes widths below 65536": max(map(max, projections)) < 65536,
            "NZ experts take k a multiple of 16, and n of 32 (64 in 4 bits)": shape["dtype"]
            in FLOATS
            or is_aligned,
        }
    )


def _experts(shape: Shape) -> Experts:
    return Experts(shape, "weight", [shape["m"]] * shape["groups"], shape["k"], shape["n"])


def _npu(bench: Bench, shape: Shape) -> Case:
    dtype, experts = (
        torch.int8 if shape["dtype"] == "int8" else activation_type(shape),
        _experts(shape),
    )
    rows, product = (
        bench.normal("x", (shape["groups"] * shape["m"], shape["k"]), dtype),
        experts.on_npu(bench),
    )
    given_scales = bench.full((len(rows),), INT8_STEP) if dtype == torch.int8 else None

    def call(weights: Tensor) -> Tensor:
        inputs, scales = (
            bench.ops.npu_dynamic_quant(rows) if shape["dtype"] in DYNAMIC else (rows, given_scales)
        )
        return product(inputs, weights, scales)

    return Case(call, lambda: (experts.weights(bench),))


def _portable(bench: Bench, shape: Shape) -> Case:
    rows = bench.normal("x", (shape["groups"], shape["m"], shape["k"]), activation_type(shape))
    return Case(
        lambda weights: torch.bmm(rows, weights).flatten(0, 1),
        lambda: (_experts(shape).weights(bench),),
    )


def _objection(bench: Bench, shape: Shape) -> str:
    if not bench.on_npu:
        return dtype_objection(shape, tuple(FLOATS))
    return dtype_objection(shape, (*HALVES, "int8", *DYNAMIC)) or npu_limits(
        shape, shape["groups"], (shape["k"], shape["n"])
    )


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    size = max(element_bytes(shape), 2)  # An int8 weight is held twice while it is cast.
    activations = shape["m"] * (shape["n"] + shape["k"]) * (1 if shape["dtype"] in FLOATS else 1.5)
    return shape["groups"] * (shape["n"] * shape["k"] + activations) * size


WORKLOAD = Workload(
    _npu,
    _portable,
    _objection,
    _memory_bytes,
    examples=tuple(
        {"groups": 4, "m": 16, "n": 256, "k": 128, "dtype": dtype}
        for dtype in ("bf16", *INTEGERS, "w4a8")
    ),
)
