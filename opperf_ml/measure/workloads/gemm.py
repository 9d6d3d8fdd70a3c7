"""A linear layer, or a batched product. `w8a8` and `fp8` include quantising the activations; `int8` does not.

On Ascend, `int8` is static W8A8's product, whose activations have one fixed scale.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import (
    FLOATS,
    INT8_STEP,
    INTEGERS,
    Bench,
    Case,
    Workload,
    activation_type,
    dtype_objection,
    element_bytes,
    first_broken,
    quantise_rows,
)


def _matrix(
    bench: Bench, name: str, shape: Shape, size: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    return bench.normal(name, (shape["batch"], *size) if shape["batch"] > 1 else size, dtype)


def _inputs(bench: Bench, shape: Shape) -> tuple[Tensor, Tensor | None]:
    dtype = torch.int8 if shape["dtype"] == "int8" else activation_type(shape)
    m, k = shape["m"], shape["k"]
    x = (
        _matrix(bench, "x", shape, (k, m), dtype).mT
        if shape["trans_a"]
        else _matrix(bench, "x", shape, (m, k), dtype)
    )
    return x, bench.normal("bias", (shape["n"],), activation_type(shape), k**0.5) if shape[
        "bias"
    ] else None


def _weight(bench: Bench, shape: Shape, dtype: torch.dtype) -> tuple[Tensor]:
    """As stored: [n, k] if it is to be transposed, else [k, n]."""
    n, k = shape["n"], shape["k"]
    weight = _matrix(bench, "weight", shape, (n, k) if shape["trans_b"] else (k, n), dtype)
    return (bench.to_nz(weight) if bench.on_npu and shape["weight_format"] == "nz" else weight,)


def _floating(bench: Bench, shape: Shape) -> Case:
    x, bias = _inputs(bench, shape)

    def call(weight: Tensor) -> Tensor:
        if shape["batch"] > 1:
            right = weight.mT if shape["trans_b"] else weight
            return torch.bmm(x, right) if bias is None else torch.baddbmm(bias, x, right)
        if shape["trans_b"]:
            return functional.linear(x, weight, bias)
        return torch.mm(x, weight) if bias is None else torch.addmm(bias, x, weight)

    return Case(call, lambda: _weight(bench, shape, x.dtype))


def _npu(bench: Bench, shape: Shape) -> Case:
    if shape["dtype"] in FLOATS:
        return _floating(bench, shape)
    (x, bias), is_static = _inputs(bench, shape), shape["dtype"] == "int8"
    if (
        is_static
    ):  # Its bias is an integer, and is always there, because it holds the activations' zero point.
        scales = bench.full((shape["n"],), INT8_STEP**2)
        bias = (
            bench.full((shape["n"],), 0, torch.int32)
            if bias is None
            else (bias.float() / INT8_STEP**2).int()
        )
    else:
        scales = bench.full((shape["n"],), INT8_STEP, torch.bfloat16)

    def call(weight: Tensor) -> Any:
        rows, token_scales = (x, None) if is_static else bench.ops.npu_dynamic_quant(x)
        right = weight.mT if shape["trans_b"] else weight
        return bench.ops.npu_quant_matmul(
            rows, right, scales, pertoken_scale=token_scales, bias=bias, output_dtype=torch.bfloat16
        )

    return Case(call, lambda: _weight(bench, shape, torch.int8))


def _portable(bench: Bench, shape: Shape) -> Case:
    if shape["dtype"] in FLOATS:
        return _floating(bench, shape)
    x, bias = _inputs(bench, shape)
    stored = torch.float8_e4m3fn if shape["dtype"] == "fp8" else torch.int8
    weight_scales = bench.full((1, shape["n"]), 1.0 if shape["dtype"] == "fp8" else INT8_STEP)
    given_scales = bench.full((shape["m"], 1), INT8_STEP)

    def call(weight: Tensor) -> Tensor:
        rows, scales = (x, given_scales) if shape["dtype"] == "int8" else quantise_rows(x, stored)
        right = weight.mT if shape["trans_b"] else weight
        if shape["dtype"] == "fp8":
            return torch._scaled_mm(
                rows, right, scales, weight_scales, bias=bias, out_dtype=torch.bfloat16
            )
        product = (torch._int_mm(rows, right) * scales).mul_(weight_scales)
        return (product if bias is None else product.add_(bias)).to(torch.bfloat16)

    return Case(call, lambda: _weight(bench, shape, stored))


def _objection(bench: Bench, shape: Shape) -> str:
    m, n, k = shape["m"], shape["n"], shape["k"]
    limits = {"NZ weights exist on Ascend only": bench.on_npu or shape["weight_format"] == "nd"}
    if shape["dtype"] in FLOATS:
        limits["NZ weights are not fp32"] = (
            shape["weight_format"] == "nd" or shape["dtype"] != "fp32"
        )
        return first_broken(limits)
    limits["quantised products take neither batch nor trans_a"] = (
        shape["batch"] == 1 and not shape["trans_a"]
    )
    if bench.on_npu:
        limits["npu_quant_matmul takes n and k up to 65535"] = max(n, k) <= 65535
    elif shape["dtype"] == "fp8":
        limits["fp8 takes trans_b, with n and k multiples of 16"] = (
            shape["trans_b"] and n % 16 == k % 16 == 0
        )
    elif bench.on_cuda:
        limits["torch's int8 product takes trans_b, m above 16, and n and k multiples of 8"] = (
            shape["trans_b"] and m > 16 and n % 8 == k % 8 == 0
        )
    return dtype_objection(
        shape, (*FLOATS, *INTEGERS, *({"fp8"} & bench.abilities))
    ) or first_broken(limits)


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    m, n, k = shape["m"], shape["n"], shape["k"]
    weight = (
        n * k * element_bytes(shape) * (2 if shape["weight_format"] == "nz" else 1)
    )  # A cast holds both forms.
    per_activation = element_bytes(shape) if shape["dtype"] in FLOATS else 4 if bench.on_npu else 10
    return shape["batch"] * (weight + m * (n + k) * per_activation)


_SMALL = {"m": 32, "n": 256, "k": 128}

WORKLOAD = Workload(
    _npu,
    _portable,
    _objection,
    _memory_bytes,
    examples=(
        {**_SMALL, "dtype": "bf16"},
        {**_SMALL, "dtype": "fp16", "batch": 2, "trans_a": True, "trans_b": False, "bias": True},
        {**_SMALL, "dtype": "w8a8"},
        {**_SMALL, "dtype": "int8", "bias": True},
        {**_SMALL, "dtype": "fp8"},
    ),
)
