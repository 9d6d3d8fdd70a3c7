"""How a shape's dtype is held in torch, and how workloads quantise."""

import torch
from torch import Tensor

from opperf_ml.core.fields import Shape

FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
HALVES = ("bf16", "fp16")
INTEGERS = ("int8", "w8a8")
# The value of one unit of a quantised number, in standard deviations.
INT8_STEP = 1 / 32
INT4_STEP = 1 / 3


def activation_type(shape: Shape) -> torch.dtype:
    """The type of unquantised activations, which is bf16 for a quantised shape."""
    return FLOATS.get(shape["dtype"], torch.bfloat16)


def input_type(shape: Shape) -> torch.dtype:
    """The type that inputs arrive in. Only under `int8` are they already quantised."""
    return torch.int8 if shape["dtype"] == "int8" else activation_type(shape)


def element_bytes(shape: Shape) -> int:
    """The size of an element, taken as one byte for every quantised dtype."""
    return FLOATS[shape["dtype"]].itemsize if shape["dtype"] in FLOATS else 1


def quantise_rows(x: Tensor, dtype: torch.dtype = torch.int8) -> tuple[Tensor, Tensor]:
    """Quantise each row by a scale of its own, and return the values and fp32 scales [rows, 1]."""
    largest = 127.0 if dtype == torch.int8 else torch.finfo(dtype).max
    scales = x.abs().amax(-1, keepdim=True).float().clamp_min(1e-12) / largest
    scaled = x / scales
    if dtype == torch.int8:
        scaled.round_()
    return scaled.to(dtype), scales
