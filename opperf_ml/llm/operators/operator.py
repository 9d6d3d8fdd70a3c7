"""One operator of a step, and how a batch sizes it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.fields import Shape
from opperf_ml.llm.deployment import Deployment
from opperf_ml.llm.drivers import EACH_REQUEST, TOKENS
from opperf_ml.llm.precision import Precision, kernel_type
from opperf_ml.llm.quantization import STATIC
from opperf_ml.ops import FAMILIES, Family


class Load(NamedTuple):
    """Uniform batches, as arrays. For an operator that one count drives, that count is `requests`, and `new` is 1."""

    requests: np.ndarray
    new: np.ndarray
    cached: np.ndarray

    @classmethod
    def counted(cls, count: Any) -> "Load":
        count = np.atleast_1d(np.asarray(count, np.float64))
        return cls(count, np.ones_like(count), np.zeros_like(count))

    @property
    def tokens(self) -> np.ndarray:
        return self.requests * self.new


Sizing = Callable[[Load], dict[str, np.ndarray]]
Condition = Callable[[Load], np.ndarray]


@dataclass(frozen=True)
class Operator:
    name: str
    family: Family
    shape: Shape  # Complete. `sizing` replaces some of its fields, and the time is in proportion to the first.
    calls: int
    sizing: Sizing
    driver: int = TOKENS
    runs: Condition | None = None  # None for always.
    fixed_us: float = (
        0.0  # If given, a call takes no less than this and the time to move its bytes.
    )
    owns_weights: bool = True  # False where it reads another operator's.
    no_slower_than: tuple["Operator", ...] = ()  # Each does all of its work and more.

    def where(self, runs: Condition, driver: int | None = None) -> "Operator":
        return replace(self, runs=runs, driver=self.driver if driver is None else driver)

    def sized(self, load: Load) -> tuple[np.ndarray, np.ndarray]:
        """The shapes' codes, and how many calls each is worth: 0 where it does not run, more than 1 where a size is
        too large for its field."""
        codes, worth = (
            np.tile(self.family.encode([self.shape]), (len(load.requests), 1)),
            np.ones(len(load.requests)),
        )
        for place, (name, size) in enumerate(self.sizing(load).items()):
            column, wanted = self.family.names.index(name), np.maximum(np.ceil(size), 1)
            codes[:, column] = np.minimum(wanted, self.family.fields[column].codes[1])
            worth = worth if place else wanted / codes[:, column]
        return codes, np.where(
            (load.requests > 0) & (self.runs(load) if self.runs else True), worth, 0.0
        )


@dataclass(frozen=True)
class Maker:
    """Makes the operators of `layers` like layers."""

    on: Deployment
    precision: Precision
    layers: int

    def is_decode(self, load: Load) -> np.ndarray:
        return load.new <= self.on.decode_tokens

    def linear(
        self, name: str, kind: str, n: int, k: int, *, after_norm: bool = True, **more: Any
    ) -> Iterator[Operator]:
        """One for each type that this kind of layer has."""
        for dtype, layers in self.precision.split(kind, self.layers):
            own = replace(self, layers=layers)
            if dtype == STATIC and not after_norm:
                yield own.kernel(own.vector(f"{name} quantisation", "quant", k), "static_quant", k)
            yield own.product(name, n, k, dtype=kernel_type(dtype), **more)

    def product(self, name: str, n: int, k: int, **more: Any) -> Operator:
        shape = {"m": 1, "n": n, "k": k, "dtype": self.precision.activations, **more}
        return self.operator(name, "gemm", lambda load: {"m": load.tokens}, **shape)

    def vector(
        self, name: str, kind: str, width: int, rows: float = 1, dtype: str | None = None
    ) -> Operator:
        """`rows` is for each token."""
        shape = {
            "kind": kind,
            "tokens": 1,
            "hidden": width,
            "dtype": dtype or self.precision.activations,
        }
        return self.operator(
            name, "elementwise", lambda load: {"tokens": load.tokens * rows}, **shape
        )

    def kernel(self, like: Operator, kind: str, width: int, rows: float = 1) -> Operator:
        """A vector kernel of this kind if the deployment prices that, and otherwise a like op."""
        return self.vector(like.name, kind, width, rows) if kind in self.on.kernels else like

    def copy(self, name: str, width: int, rows: float = 1) -> Operator:
        """Priced as a sum that moves as many bytes."""
        return self.vector(name, "add", -(-2 * width // 3), rows)

    def collective(
        self, name: str, kind: str, width: float, ranks: int, *, spanning: int = 0, bits: int = 0
    ) -> Operator:
        """`width` is the elements of each token. `spanning` is how many devices the ranks are spread among."""
        nodes = min(-(-(spanning or ranks) // self.on.hardware.node_devices), ranks)
        token_bytes = width * (bits or DTYPES[self.precision.activations].result_bits) / 8
        shape = {"kind": kind, "bytes": 1, "ranks": ranks, "nodes": nodes}
        made = self.operator(
            name, "collective", lambda load: {"bytes": load.tokens * token_bytes}, **shape
        )
        return made if ranks > 1 else replace(made, calls=0)

    def attend(self, name: str, op: str, **sizes: Any) -> Operator:
        shape = {"batch": 1, "q_len": 1, "kv_len": 1, "dtype": self.precision.activations, **sizes}
        return replace(self.operator(name, op, _requests, **shape), driver=EACH_REQUEST)

    def operator(self, name: str, op: str, sizing: Sizing, /, **shape: Any) -> Operator:
        return Operator(
            name, FAMILIES[op], FAMILIES[op].shape(shape, self.on.hardware), self.layers, sizing
        )


def _requests(load: Load) -> dict[str, np.ndarray]:
    return {"batch": load.requests, "q_len": load.new, "kv_len": load.new + load.cached}
