"""A gated MLP that every token goes through."""

from collections.abc import Iterator
from dataclasses import dataclass

from opperf_ml.llm.builder import OperatorBuilder
from opperf_ml.llm.layers.base import COLUMNS, ROWS, Mlp, SplitWidth
from opperf_ml.llm.operator import Operator
from opperf_ml.llm.quantization import DOWN, UP
from opperf_ml.llm.setup import Setup


@dataclass(frozen=True)
class DenseMlp(Mlp):
    intermediate: int
    bias: bool = False

    def operators(self, build: OperatorBuilder) -> Iterator[Operator]:
        yield from self.gated_products(build, "mlp", up=UP, down=DOWN)
        yield build.all_reduce()

    def gated_products(
        self, build: OperatorBuilder, name: str, *, up: str, down: str
    ) -> Iterator[Operator]:
        """All but the all-reduce. `up` and `down` say which of a checkpoint's matrices they are."""
        width = build.share(self.intermediate)
        yield from build.linear(f"{name} gate and up", up, 2 * width, build.hidden, bias=self.bias)
        tile = min(build.kernels.activation_tile or width, width)
        yield build.vector(f"{name} swiglu", "swiglu", tile, rows=width / tile)
        yield from build.linear(
            f"{name} down", down, build.hidden, width, after_norm=False, bias=self.bias
        )

    def check_split(self, tp: int, ep: int) -> None:
        """Any split is priced, with the width rounded up."""

    def split_widths(self, setup: Setup) -> Iterator[SplitWidth]:
        local = setup.share(self.intermediate)
        yield SplitWidth("an MLP", UP, ROWS, self.intermediate, local)
        yield SplitWidth("an MLP", DOWN, COLUMNS, self.intermediate, local)

    def describe(self) -> str:
        return f"a SwiGLU MLP of width {self.intermediate}"
