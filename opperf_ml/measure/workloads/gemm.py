"""A linear layer, or a batched product.

`w8a8` and `fp8` include quantising the activations, and `int8` does not. On Ascend, `int8` is the
product of static W8A8, whose activations have one fixed scale.
"""

import torch
from torch import Tensor
from torch.nn import functional

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import Bench
from opperf_ml.measure.workloads.dtypes import (
    FLOATS,
    INT8_STEP,
    INTEGERS,
    activation_type,
    element_bytes,
    input_type,
    quantise_rows,
)
from opperf_ml.measure.workloads.workload import Case, Workload, dtype_objection

# What an input or output element of a quantised product takes, with its intermediate forms.
_NPU_QUANTISED_BYTES = 4
_PORTABLE_QUANTISED_BYTES = 10


def _matrix(
    bench: Bench, shape: Shape, name: str, size: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    """One matrix, or a batch of them if the product is batched."""
    return bench.normal(name, (shape["batch"], *size) if shape["batch"] > 1 else size, dtype)


def _activations(bench: Bench, shape: Shape) -> Tensor:
    """The left operand, [m, k]. Under `trans_a` it is a view of a stored [k, m]."""
    if shape["trans_a"]:
        return _matrix(bench, shape, "x", (shape["k"], shape["m"]), input_type(shape)).mT
    return _matrix(bench, shape, "x", (shape["m"], shape["k"]), input_type(shape))


def _bias(bench: Bench, shape: Shape) -> Tensor | None:
    if not shape["bias"]:
        return None
    return bench.normal("bias", (shape["n"],), activation_type(shape), scale=shape["k"] ** 0.5)


def _weight(bench: Bench, shape: Shape, dtype: torch.dtype) -> Tensor:
    """The weight as it is stored: [n, k] under `trans_b`, or else [k, n]."""
    size = (shape["n"], shape["k"]) if shape["trans_b"] else (shape["k"], shape["n"])
    weight = _matrix(bench, shape, "weight", size, dtype)
    return bench.to_nz(weight) if bench.on_npu and shape["weight_format"] == "nz" else weight


def _floating(bench: Bench, shape: Shape) -> Case:
    """An unquantised product, which is the same call on every device."""
    x = _activations(bench, shape)
    bias = _bias(bench, shape)

    def call(weight: Tensor) -> Tensor:
        if shape["batch"] > 1:
            right = weight.mT if shape["trans_b"] else weight
            return torch.bmm(x, right) if bias is None else torch.baddbmm(bias, x, right)
        if shape["trans_b"]:
            return functional.linear(x, weight, bias)
        return torch.mm(x, weight) if bias is None else torch.addmm(bias, x, weight)

    return Case(call, operands=lambda: (_weight(bench, shape, x.dtype),))


def _npu(bench: Bench, shape: Shape) -> Case:
    if shape["dtype"] in FLOATS:
        return _floating(bench, shape)
    x = _activations(bench, shape)
    bias = _bias(bench, shape)
    is_static = shape["dtype"] == "int8"
    if is_static:
        scales = bench.full((shape["n"],), INT8_STEP**2)
        bias = _integer_bias(bench, shape, bias)
    else:
        scales = bench.full((shape["n"],), INT8_STEP, torch.bfloat16)

    def call(weight: Tensor) -> Tensor:
        rows, row_scales = (x, None) if is_static else bench.ops.npu_dynamic_quant(x)
        right = weight.mT if shape["trans_b"] else weight
        return bench.ops.npu_quant_matmul(
            rows, right, scales, pertoken_scale=row_scales, bias=bias, output_dtype=torch.bfloat16
        )

    return Case(call, operands=lambda: (_weight(bench, shape, torch.int8),))


def _integer_bias(bench: Bench, shape: Shape, bias: Tensor | None) -> Tensor:
    """Static W8A8's bias. It is always there, because it holds the activations' zero point."""
    if bias is None:
        return bench.full((shape["n"],), 0, torch.int32)
    return (bias.float() / INT8_STEP**2).int()


def _portable(bench: Bench, shape: Shape) -> Case:
    if shape["dtype"] in FLOATS:
        return _floating(bench, shape)
    x = _activations(bench, shape)
    bias = _bias(bench, shape)
    is_static = shape["dtype"] == "int8"
    is_fp8 = shape["dtype"] == "fp8"
    stored_type = torch.float8_e4m3fn if is_fp8 else torch.int8
    weight_scales = bench.full((1, shape["n"]), 1.0 if is_fp8 else INT8_STEP)
    static_scales = bench.full((shape["m"], 1), INT8_STEP)

    def call(weight: Tensor) -> Tensor:
        rows, row_scales = (x, static_scales) if is_static else quantise_rows(x, stored_type)
        right = weight.mT if shape["trans_b"] else weight
        if is_fp8:
            return torch._scaled_mm(
                rows, right, row_scales, weight_scales, bias=bias, out_dtype=torch.bfloat16
            )
        product = (torch._int_mm(rows, right) * row_scales).mul_(weight_scales)
        if bias is not None:
            product.add_(bias)
        return product.to(torch.bfloat16)

    return Case(call, operands=lambda: (_weight(bench, shape, stored_type),))


def _objection(bench: Bench, shape: Shape) -> str:
    dtypes = [*FLOATS, *INTEGERS]
    if "fp8" in bench.abilities:
        dtypes.append("fp8")
    if shape["dtype"] not in dtypes:
        return dtype_objection(shape, dtypes)
    is_nz = shape["weight_format"] == "nz"
    if is_nz and not bench.on_npu:
        return "NZ weights exist on Ascend only"
    if is_nz and shape["dtype"] == "fp32":
        return "NZ weights are not fp32"
    return "" if shape["dtype"] in FLOATS else _quantised_objection(bench, shape)


def _quantised_objection(bench: Bench, shape: Shape) -> str:
    n = shape["n"]
    k = shape["k"]
    if shape["batch"] > 1 or shape["trans_a"]:
        return "quantised products take neither batch nor trans_a"
    if bench.on_npu:
        if max(n, k) > 65535:
            return "npu_quant_matmul takes n and k up to 65535"
    elif shape["dtype"] == "fp8":
        if not shape["trans_b"] or n % 16 or k % 16:
            return "fp8 takes trans_b, with n and k multiples of 16"
    elif bench.on_cuda and (not shape["trans_b"] or shape["m"] <= 16 or n % 8 or k % 8):
        return "torch's int8 product takes trans_b, m above 16, and n and k multiples of 8"
    return ""


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    weight_bytes = shape["n"] * shape["k"] * element_bytes(shape)
    if shape["weight_format"] == "nz":
        weight_bytes *= 2  # A cast holds both forms.
    if shape["dtype"] in FLOATS:
        bytes_per_activation = element_bytes(shape)
    else:
        bytes_per_activation = _NPU_QUANTISED_BYTES if bench.on_npu else _PORTABLE_QUANTISED_BYTES
    activations = shape["m"] * (shape["n"] + shape["k"])
    return shape["batch"] * (weight_bytes + activations * bytes_per_activation)


_SMALL = {"m": 32, "n": 256, "k": 128}

WORKLOAD = Workload(
    npu=_npu,
    portable=_portable,
    objection=_objection,
    memory_bytes=_memory_bytes,
    examples=(
        {**_SMALL, "dtype": "bf16"},
        {**_SMALL, "dtype": "fp16", "batch": 2, "trans_a": True, "trans_b": False, "bias": True},
        {**_SMALL, "dtype": "w8a8"},
        {**_SMALL, "dtype": "int8", "bias": True},
        {**_SMALL, "dtype": "fp8"},
    ),
)
