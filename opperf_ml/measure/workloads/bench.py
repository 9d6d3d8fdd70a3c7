"""The bench: a device as a workload sees it, and the source of the workload's tensors.

On Ascend, ND is the plain layout of a tensor, and NZ the blocked one that its matrix units read.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from opperf_ml.measure.workloads.dtypes import INT8_STEP

FRACTAL_NZ = 29  # CANN's number for the NZ layout.
# Random values repeat after this many: a prime number of aligned pieces, so rows seldom repeat.
_NOISE_PERIOD = 512 * 509


class Communicator(NamedTuple):
    """The name of an HCCL communicator, and this worker's rank in it."""

    name: str
    rank: int


@dataclass(frozen=True)
class Bench:
    """A device to build cases on.

    Attributes:
        device: Its name in torch.
        ops: On an NPU, torch_npu or anything with its functions. It is None elsewhere.
        abilities: The optional things that the device and its software can do, by the names that
            `device.torch_devices` gives them.
        group: The process group of a collective.
        communicator: For MC2, a communicator that no other op uses.
    """

    device: str
    ops: Any = None
    abilities: frozenset[str] = frozenset()
    group: ProcessGroup | None = None
    communicator: Communicator | None = None

    @property
    def on_npu(self) -> bool:
        return self.ops is not None

    @property
    def on_cuda(self) -> bool:
        return self.device.startswith("cuda")

    def normal(
        self, name: str, size: Sequence[int], dtype: torch.dtype, scale: float = 1.0
    ) -> Tensor:
        """Make a tensor of finite, normally distributed values.

        Args:
            name: The values depend on this alone, so every device and dtype gets the same problem.
            size: The tensor's size.
            dtype: Its type. An int8 tensor holds the values in units of `INT8_STEP`.
            scale: The standard deviation.

        Returns:
            One block of values over and over, which is far quicker than drawing gigabytes.
        """
        count = math.prod(size)
        start = zlib.crc32(name.encode()) % _NOISE_PERIOD
        block = self._noise[start : start + min(count, _NOISE_PERIOD)] * scale
        if dtype == torch.int8:
            block = (block / INT8_STEP).round().clamp(-127, 127)
        block = block.to(dtype)

        values = torch.empty(tuple(size), dtype=dtype, device=self.device)
        flat = values.view(-1)
        in_whole_blocks = count - count % len(block)
        flat[:in_whole_blocks].view(-1, len(block)).copy_(block)
        if in_whole_blocks < count:
            flat[in_whole_blocks:].copy_(block[: count - in_whole_blocks])
        return values

    def full(self, size: Sequence[int], value: float, dtype: torch.dtype = torch.float32) -> Tensor:
        """Make a tensor that holds one value throughout."""
        return torch.full(tuple(size), value, dtype=dtype, device=self.device)

    def integers(
        self, values: Sequence[int] | np.ndarray | Tensor, dtype: torch.dtype = torch.int32
    ) -> Tensor:
        """Copy whole numbers from the host to the device."""
        return torch.as_tensor(values, dtype=dtype).to(self.device)

    def to_nz(self, weight: Tensor) -> Tensor:
        """Cast a weight to Ascend's NZ layout."""
        packed: Tensor = self.ops.npu_format_cast(weight, FRACTAL_NZ)
        # Some releases only warn, and hand back ND.
        if int(self.ops.get_npu_format(packed)) != FRACTAL_NZ:
            raise RuntimeError(
                "npu_format_cast did not give FRACTAL_NZ, so the time would be an ND weight's"
            )
        return packed

    @cached_property
    def _noise(self) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randn(2 * _NOISE_PERIOD, generator=generator).to(self.device)
