"""What an op family provides so that its shapes can be measured."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import Bench

Operands = tuple[Tensor, ...]

# How much further off a result may be with quantised weights, by their bits.
_TOLERANCE_FACTORS = {4: 10, 8: 2}


def unchanged(output: Tensor) -> Tensor:
    return output


@dataclass(frozen=True)
class Case:
    """One shape on one device, ready to run as `call(*operands())`.

    Attributes:
        call: Does the work that is timed, and nothing else. It may be captured in a graph.
        operands: Makes a fresh set of what a cold cache must not hold: weights, or a KV cache.
            Any other input is made once, and `call` closes over it.
        result: Turns what `call` returns into one tensor, laid out alike on every device. It is
            used only to check the result, so it is not timed.
    """

    call: Callable[..., Any]
    operands: Callable[[], Operands]
    result: Callable[[Any], Tensor] = unchanged

    def run_once(self) -> Tensor:
        """Call the case on fresh operands, and return its result."""
        return self.result(self.call(*self.operands()))


Builder = Callable[[Bench, Shape], Case]


def _always_documented(bench: Bench, shape: Shape) -> str:
    return ""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """How to run the shapes of one op family. The first five attributes are required.

    A function here takes the `Bench` of a device and a complete shape, except `known_result`.

    Attributes:
        npu: Builds the `Case` that is timed on Ascend, from the torch_npu calls in `bench.ops`.
        portable: Builds the case that is timed on a GPU or the CPU, in plain torch. Run on the
            CPU in fp32, it also gives the result that `doctor` checks a device against.
        objection: Says why the device cannot run the shape, or returns "" if it can.
        memory_bytes: Estimates the peak memory with one set of operands. It is also asked about
            shapes that have an objection.
        examples: Tiny shapes that between them take every path, for `doctor` and the tests. They
            may leave out fields that have a default.
        tolerance: The relative error that is allowed in 16 bits.
        npu_reference: Builds the case that `npu` is checked against, where `portable` does not
            compute the same thing.
        known_result: Gives a shape's right result, where one CPU cannot run the case.
        undocumented: Names what the kernel is not documented to take about the shape, or returns
            "". Such shapes are probed apart, so their failure rules out no others.

    Example:
        >>> import torch
        >>> def build(bench, shape):
        ...     def operands():
        ...         return (bench.normal("x", (shape["size"],), torch.float32),)
        ...     return Case(call=torch.relu, operands=operands)
        >>> WORKLOAD = Workload(
        ...     npu=build,
        ...     portable=build,
        ...     objection=lambda bench, shape: "",
        ...     memory_bytes=lambda bench, shape: 8 * shape["size"],
        ...     examples=({"size": 16},),
        ... )
        >>> WORKLOAD.build(Bench("cpu"), {"size": 16}).run_once().shape
        torch.Size([16])
    """

    npu: Builder
    portable: Builder
    objection: Callable[[Bench, Shape], str]
    memory_bytes: Callable[[Bench, Shape], float]
    examples: tuple[Shape, ...]
    tolerance: float = 0.03
    npu_reference: Builder | None = None
    known_result: Callable[[Shape], Tensor] | None = None
    undocumented: Callable[[Bench, Shape], str] = _always_documented

    def build(self, bench: Bench, shape: Shape) -> Case:
        """Build the case that is timed on this bench."""
        return self.npu(bench, shape) if bench.on_npu else self.portable(bench, shape)

    def expected_result(self, bench: Bench, shape: Shape) -> Tensor:
        """What the case on this bench should give, worked out on the CPU in fp32."""
        if self.known_result:
            return self.known_result(shape)
        build = self.npu_reference if bench.on_npu and self.npu_reference else self.portable
        return build(Bench("cpu"), {**shape, "dtype": "fp32"}).run_once().float().cpu()

    def allowed_error(self, shape: Shape) -> float:
        """The relative error that is allowed in the shape's dtype."""
        weight_bits = DTYPES[shape.get("dtype", "bf16")].weight_bits
        return self.tolerance * _TOLERANCE_FACTORS.get(weight_bits, 1)


def dtype_objection(shape: Shape, allowed: Collection[str]) -> str:
    """The objection to a shape whose dtype is not among those allowed, or else ""."""
    if shape["dtype"] in allowed:
        return ""
    return f"this device runs the op in {', '.join(allowed)} only"
