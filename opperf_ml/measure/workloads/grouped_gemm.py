"""Each expert's rows times that expert's weight, in one kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import Bench
from opperf_ml.measure.workloads.dtypes import (
    FLOATS,
    HALVES,
    INT4_STEP,
    INT8_STEP,
    INTEGERS,
    activation_type,
    element_bytes,
    input_type,
)
from opperf_ml.measure.workloads.workload import Case, Workload, dtype_objection

DYNAMIC_DTYPES = ("w8a8", "w4a8")  # Their activations are quantised row by row.

# The values of npu_grouped_matmul's `group_list_type`.
_RUNNING_SUMS = 0
_COUNTS = 1
_INT4_OFFSET = 8  # The W4A8 kernel takes this off each activation.

# Takes the rows, the weights, and the rows' scales if they are quantised.
GroupedProduct = Callable[[Tensor, Tensor, Tensor | None], Tensor]


@dataclass(frozen=True, kw_only=True)
class Projection:
    """One projection of every expert, from width `k` to width `n`.

    Attributes:
        name: Decides the weights' random values.
        dtype: The shape's dtype.
        counts: The number of rows that each expert gets.
        scale: The weights' standard deviation.
    """

    name: str
    dtype: str
    counts: Sequence[int]
    k: int
    n: int
    scale: float = 1.0

    def weights(self, bench: Bench) -> Tensor:
        """Make the weights, [experts, k, n].

        Quantised ones are NZ, and leave `scale` to the product. An int32 holds eight int4.
        """
        if self.dtype in FLOATS:
            return bench.normal(self.name, self._size, FLOATS[self.dtype], self.scale)
        if self.dtype != "w4a8":
            return bench.to_nz(bench.normal(self.name, self._size, torch.int8))
        nibbles = self._int4_weights(bench)
        two_to_a_byte = (nibbles[..., 0::2] & 0xF) | (nibbles[..., 1::2] << 4)
        return bench.to_nz(two_to_a_byte).view(torch.int32)

    def npu_product(self, bench: Bench) -> GroupedProduct:
        """Make the function that projects rows on Ascend. Rows past the counts are not computed."""
        arguments = {
            "split_item": 2,
            "group_type": 0,
            # A single group must be given as a running sum.
            "group_list_type": _COUNTS if len(self.counts) > 1 else _RUNNING_SUMS,
            "group_list": bench.integers(self.counts, torch.int64),
            **self._dequantising_arguments(bench),
        }

        def product(rows: Tensor, weights: Tensor, row_scales: Tensor | None) -> Tensor:
            if row_scales is None:
                return bench.ops.npu_grouped_matmul(x=[rows], weight=[weights], **arguments)[0]
            return bench.ops.npu_grouped_matmul(
                x=[rows],
                weight=[weights],
                per_token_scale=[row_scales],
                output_dtype=torch.bfloat16,
                **arguments,
            )[0]

        return product

    @property
    def _size(self) -> tuple[int, int, int]:
        return len(self.counts), self.k, self.n

    def _dequantising_arguments(self, bench: Bench) -> dict[str, list[Tensor]]:
        experts = len(self.counts)
        if self.dtype in FLOATS:
            return {}
        if self.dtype != "w4a8":
            return {
                "scale": [bench.full((experts, self.n), INT8_STEP * self.scale, torch.bfloat16)]
            }
        step = INT4_STEP * self.scale
        # A scale is given as its fp32 bits, in the low half of an int64.
        scales = bench.full((experts, 1, self.n), step).view(torch.int32).long()
        # The bias makes up for the offset that the kernel takes off the activations.
        bias = _INT4_OFFSET * step * self._int4_weights(bench).sum(1, dtype=torch.float32)
        return {"scale": [scales], "bias": [bias]}

    def _int4_weights(self, bench: Bench) -> Tensor:
        """The 4-bit weights, one to each int8."""
        return bench.normal(self.name, self._size, torch.int8, INT8_STEP / INT4_STEP).clamp_(-8, 7)


def npu_objection(dtype: str, groups: int, weight_sizes: Sequence[tuple[int, int]]) -> str:
    """Why npu_grouped_matmul cannot take weights of these (k, n), or "" if it can."""
    if groups > 1024:
        return "npu_grouped_matmul takes up to 1024 groups"
    if any(max(k, n) >= 65536 for k, n in weight_sizes):
        return "npu_grouped_matmul takes widths below 65536"
    n_alignment = 64 if dtype == "w4a8" else 32
    if dtype not in FLOATS and any(k % 16 or n % n_alignment for k, n in weight_sizes):
        return "NZ experts take k a multiple of 16, and n of 32 (64 in 4 bits)"
    return ""


def _projection(shape: Shape) -> Projection:
    counts = [shape["m"]] * shape["groups"]
    return Projection(
        name="weight", dtype=shape["dtype"], counts=counts, k=shape["k"], n=shape["n"]
    )


def _npu(bench: Bench, shape: Shape) -> Case:
    projection = _projection(shape)
    x = bench.normal("x", (shape["groups"] * shape["m"], shape["k"]), input_type(shape))
    product = projection.npu_product(bench)
    is_dynamic = shape["dtype"] in DYNAMIC_DTYPES
    static_scales = bench.full((len(x),), INT8_STEP) if shape["dtype"] == "int8" else None

    def call(weights: Tensor) -> Tensor:
        rows, row_scales = bench.ops.npu_dynamic_quant(x) if is_dynamic else (x, static_scales)
        return product(rows, weights, row_scales)

    return Case(call, operands=lambda: (projection.weights(bench),))


def _portable(bench: Bench, shape: Shape) -> Case:
    projection = _projection(shape)
    x = bench.normal("x", (shape["groups"], shape["m"], shape["k"]), activation_type(shape))

    def call(weights: Tensor) -> Tensor:
        return torch.bmm(x, weights).flatten(0, 1)

    return Case(call, operands=lambda: (projection.weights(bench),))


def _objection(bench: Bench, shape: Shape) -> str:
    if not bench.on_npu:
        return dtype_objection(shape, FLOATS)
    kernel_objection = npu_objection(shape["dtype"], shape["groups"], [(shape["k"], shape["n"])])
    return dtype_objection(shape, (*HALVES, "int8", *DYNAMIC_DTYPES)) or kernel_objection


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    bytes_per_element = max(element_bytes(shape), 2)  # An int8 weight is held twice during a cast.
    activations = shape["m"] * (shape["n"] + shape["k"])
    if shape["dtype"] not in FLOATS:
        activations *= 1.5  # They are held in 8 bits as well as in 16.
    return shape["groups"] * (shape["n"] * shape["k"] + activations) * bytes_per_element


WORKLOAD = Workload(
    npu=_npu,
    portable=_portable,
    objection=_objection,
    memory_bytes=_memory_bytes,
    examples=tuple(
        {"groups": 4, "m": 16, "n": 256, "k": 128, "dtype": dtype}
        for dtype in ("bf16", *INTEGERS, "w4a8")
    ),
)
