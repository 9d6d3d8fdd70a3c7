"""What a workload is, and the bench that supplies its tensors."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.fields import Shape

FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
HALVES = ("bf16", "fp16")
INTEGERS = ("int8", "w8a8")
INT8_STEP = 1 / 32  # The value of one int8 unit, in standard deviations.
INT4_STEP = 1 / 3
FRACTAL_NZ = 29

_PERIOD = 512 * 509  # A prime number of aligned pieces, so rows seldom repeat.


@dataclass(frozen=True)
class Case:
    """One shape, ready to run as `call(*operands())`."""

    call: Callable[..., Any]
    operands: Callable[
        [], tuple[Tensor, ...]
    ]  # A fresh set of what a cold cache must not hold: weights, or KV.
    result: Callable[[Any], Tensor] = lambda output: (
        output
    )  # The output, in a form that every device shares.


Builder = Callable[["Bench", Shape], Case]


@dataclass(frozen=True)
class Workload:
    npu: Builder
    portable: Builder
    objection: Callable[
        ["Bench", Shape], str
    ]  # Why the device cannot run a shape; empty if it can.
    memory_bytes: Callable[["Bench", Shape], float]  # Peak, with one set of operands.
    examples: tuple[Shape, ...]  # Tiny shapes that between them take every path.
    tolerance: float = 0.03  # Relative error allowed in 16 bits, against the CPU in fp32.
    npu_reference: Builder | None = None  # Where `portable` does not compute what `npu` does.
    # Names a case that its kernel is not documented to take, so that it is probed apart from the rest of its regime.
    undocumented: Callable[["Bench", Shape], str] = lambda bench, shape: ""

    def allowed_error(self, shape: Shape) -> float:
        return self.tolerance * {4: 10, 8: 2}.get(DTYPES[shape.get("dtype", "bf16")].weight_bits, 1)

    def build(self, bench: "Bench", shape: Shape) -> Case:
        return (self.npu if bench.on_npu else self.portable)(bench, shape)


@dataclass(frozen=True)
class Bench:
    """A device to build on. `ops` is torch_npu, or anything with its functions."""

    device: str
    ops: Any = None
    abilities: frozenset[str] = frozenset()
    group: Any = None  # The process group of a collective.
    communicator: tuple[str, int] = (
        "",
        0,
    )  # For MC2: the name of an HCCL communicator of its own, and our rank.

    @property
    def on_npu(self) -> bool:
        return self.ops is not None

    @property
    def on_cuda(self) -> bool:
        return self.device.startswith("cuda")

    @cached_property
    def _noise(self) -> Tensor:
        return torch.randn(2 * _PERIOD, generator=torch.Generator().manual_seed(0)).to(self.device)

    def normal(
        self, name: str, size: Sequence[int], dtype: torch.dtype, scale: float = 1.0
    ) -> Tensor:
        """Finite random values that depend only on the name, so every device and dtype gets the same problem.

        int8 holds them in units of INT8_STEP. One block is repeated, which is far quicker than drawing gigabytes.
        """
        count, start = math.prod(size), zlib.crc32(name.encode()) % _PERIOD
        block = self._noise[start : start + min(count, _PERIOD)] * scale
        block = ((block / INT8_STEP).round().clamp(-127, 127) if dtype == torch.int8 else block).to(
            dtype
        )
        values = torch.empty(tuple(size), dtype=dtype, device=self.device)
        flat, whole = values.view(-1), count - count % len(block)
        flat[:whole].view(-1, len(block)).copy_(block)
        if whole < count:
            flat[whole:].copy_(block[: count - whole])
        return values

    def full(self, size: Sequence[int], value: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.full(tuple(size), value, dtype=dtype, device=self.device)

    def integers(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.as_tensor(values, dtype=dtype).to(self.device)

    def to_nz(self, weight: Tensor) -> Tensor:
        packed: Tensor = self.ops.npu_format_cast(weight, FRACTAL_NZ)
        if (
            int(self.ops.get_npu_format(packed)) != FRACTAL_NZ
        ):  # Some releases only warn, and hand back ND.
            raise RuntimeError(
                "npu_format_cast did not give FRACTAL_NZ, so the time would be an ND weight's"
            )
        return packed


def activation_type(shape: Shape) -> torch.dtype:
    return FLOATS.get(shape["dtype"], torch.bfloat16)


def element_bytes(shape: Shape) -> int:
    return FLOATS[shape["dtype"]].itemsize if shape["dtype"] in FLOATS else 1


def dtype_objection(shape: Shape, allowed: Sequence[str]) -> str:
    return (
        "" if shape["dtype"] in allowed else f"this device runs the op in {', '.join(allowed)} only"
    )


def first_broken(limits: dict[str, bool]) -> str:
    """The first limit, of limits that map to whether they hold, that does not."""
    return next((limit for limit, holds in limits.items() if not holds), "")


def quantise_rows(x: Tensor, dtype: torch.dtype = torch.int8) -> tuple[Tensor, Tensor]:
    """Dynamic per-token quantisation: the values, and fp32 scales [rows, 1]."""
    largest = 127.0 if dtype == torch.int8 else torch.finfo(dtype).max
    scales = x.abs().amax(-1, keepdim=True).float().clamp_min(1e-12) / largest
    scaled = x / scales
    return (scaled.round_() if dtype == torch.int8 else scaled).to(dtype), scales
