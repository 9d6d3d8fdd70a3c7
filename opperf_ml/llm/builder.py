"""The words in which a kind of layer lists its operators."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.fields import Shape
from opperf_ml.core.rounding import ceil_div
from opperf_ml.llm.backends import Kernels
from opperf_ml.llm.drivers import EACH_REQUEST
from opperf_ml.llm.operator import Load, Operator, Sizing
from opperf_ml.llm.precision import Precision, kernel_dtype
from opperf_ml.llm.quantization import STATIC_W8A8, Storage
from opperf_ml.llm.setup import Setup
from opperf_ml.ops import FAMILIES


@dataclass(frozen=True)
class OperatorBuilder:
    """Makes one device's operators for some like layers. Each is called once in every layer."""

    setup: Setup
    precision: Precision  # The setup's, except in a draft model that is not quantised.
    hidden: int
    layers: int = 1
    layer_index: int = 0  # Of one of those layers. All of them are quantised alike.

    @property
    def kernels(self) -> Kernels:
        return self.setup.backend.kernels

    def share(self, size: int) -> int:
        """One device's part of a dimension that tensor parallelism splits."""
        return self.setup.share(size)

    def for_layers(self, layers: int) -> "OperatorBuilder":
        return replace(self, layers=layers)

    def storage(self, matrix: str) -> Storage:
        return self.precision.storage(matrix, self.layer_index)

    def is_decode(self, load: Load) -> np.ndarray:
        return load.new <= self.setup.decode_tokens

    def is_prompt(self, load: Load) -> np.ndarray:
        return ~self.is_decode(load)

    def linear(
        self, name: str, matrix: str, n: int, k: int, *, after_norm: bool = True, bias: bool = False
    ) -> Iterator[Operator]:
        """A product with a `matrix` of weights that the checkpoint may quantise.

        A norm just before it can quantise its input on the way out.
        """
        storage = self.storage(matrix)
        if storage.dtype == STATIC_W8A8 and not after_norm:
            quantisation = self.vector(f"{name} quantisation", "quant", k)
            yield self.own_kernel("static_quant", k, like=quantisation)
        product = self.product(name, n, k, dtype=kernel_dtype(storage.dtype), bias=bias)
        yield replace(product, overhead_bits=storage.scale_bits)

    def product(self, name: str, n: int, k: int, **fields: Any) -> Operator:
        """A product of every token with weights, by default in the activations' type."""
        shape = {"m": 1, "n": n, "k": k, "dtype": self.precision.activations, **fields}
        return self.operator(name, "gemm", shape, lambda load: {"m": load.tokens})

    def vector(
        self, name: str, kind: str, width: int, rows: float = 1, dtype: str | None = None
    ) -> Operator:
        """An elementwise kernel over so many `rows` for each token."""
        dtype = dtype or self.precision.activations
        shape = {"kind": kind, "tokens": 1, "hidden": width, "dtype": dtype}
        return self.operator(
            name, "elementwise", shape, lambda load: {"tokens": load.tokens * rows}
        )

    def own_kernel(self, kind: str, width: int, rows: float = 1, *, like: Operator) -> Operator:
        """A fused vector kernel of the backend's. Until that is measured, a `like` op stands in."""
        if kind in self.setup.measured_kernels:
            return self.vector(like.name, kind, width, rows)
        return like

    def copy(self, name: str, width: int, rows: float = 1) -> Operator:
        """Priced as a sum that moves as many bytes: a copy touches two tensors, a sum three."""
        return self.vector(name, "add", ceil_div(2 * width, 3), rows)

    def collective(
        self, name: str, kind: str, width: float, ranks: int, *, spanning: int = 0, bits: int = 0
    ) -> Operator:
        """An exchange of `width` elements for each token.

        `spanning` is how many devices the ranks are spread among, where they are not neighbours.
        """
        nodes = ceil_div(spanning or ranks, self.setup.hardware.node_devices)
        token_bytes = width * (bits or DTYPES[self.precision.activations].result_bits) / 8
        shape = {"kind": kind, "bytes": 1, "ranks": ranks, "nodes": min(nodes, ranks)}
        exchange = self.operator(
            name, "collective", shape, lambda load: {"bytes": load.tokens * token_bytes}
        )
        return exchange if ranks > 1 else replace(exchange, calls=0)

    def all_reduce(self, name: str = "all-reduce") -> Operator:
        """The sum of the tensor-parallel ranks' outputs."""
        return self.collective(name, "all_reduce", self.hidden, self.setup.tp)

    def attention(self, name: str, op: str, **fields: Any) -> Operator:
        """An op of a family whose shapes have `batch`, `q_len` and `kv_len`."""
        shape = {"batch": 1, "q_len": 1, "kv_len": 1, "dtype": self.precision.activations, **fields}
        return replace(self.operator(name, op, shape, _attention_sizes), driver=EACH_REQUEST)

    def operator(self, name: str, op: str, shape: Shape, sizing: Sizing) -> Operator:
        """An op of any family. `sizing` gives the fields of `shape` that a batch sets."""
        family = FAMILIES[op]
        return Operator(name, family, family.shape(shape, self.setup.hardware), self.layers, sizing)


def _attention_sizes(load: Load) -> dict[str, np.ndarray]:
    return {"batch": load.requests, "q_len": load.new, "kv_len": load.new + load.cached}
