"""Sublayers with a norm after them as well as before, as in Gemma and the dense GLM-4.

They also have what Gemma 4 adds: normalised values, caches that later layers share, and an
embedding of its own for each layer.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from opperf_ml.llm.builder import OperatorBuilder
from opperf_ml.llm.layers.base import Cache
from opperf_ml.llm.layers.dense_mlp import DenseMlp
from opperf_ml.llm.layers.experts import Experts
from opperf_ml.llm.layers.grouped_attention import GroupedAttention
from opperf_ml.llm.operator import Operator
from opperf_ml.llm.setup import Setup

_NORMS_OF_BRANCHES = 4  # Before the router and the experts, and after the experts and the MLP.


@dataclass(frozen=True)
class SandwichAttention(GroupedAttention):
    value_norm: bool = False
    shares_cache: bool = False  # Whether it reads an earlier layer's keys and values.

    def operators(self, build: OperatorBuilder) -> Iterator[Operator]:
        """vLLM projects keys and values even in a layer that then shares another's."""
        for operator in super().operators(build):
            if operator.name != "cache write":
                yield operator
            elif not self.shares_cache:
                yield from self._value_norm(build)
                yield operator
        yield _output_norm(build)

    def cache(self, setup: Setup) -> Cache:
        return Cache() if self.shares_cache else super().cache(setup)

    def _value_norm(self, build: OperatorBuilder) -> Iterator[Operator]:
        if self.value_norm:
            yield build.vector("v norm", "rms_norm", build.share(self.kv_heads) * self.head_dim)


@dataclass(frozen=True)
class SandwichMlp(DenseMlp):
    embedding_width: int = 0  # Of the layer's own embedding; 0 if it has none.

    def operators(self, build: OperatorBuilder) -> Iterator[Operator]:
        yield from super().operators(build)
        yield _output_norm(build)
        yield from _layer_embedding(build, self.embedding_width)


@dataclass(frozen=True)
class SandwichExperts(Experts):
    """The dense MLP that runs beside the experts is their shared expert."""

    embedding_width: int = 0

    def operators(self, build: OperatorBuilder) -> Iterator[Operator]:
        yield from super().operators(build)
        for _ in range(_NORMS_OF_BRANCHES):
            yield build.vector("branch norm", "rms_norm", build.hidden)
        yield _output_norm(build)
        yield from _layer_embedding(build, self.embedding_width)


def _output_norm(build: OperatorBuilder) -> Operator:
    return build.vector("output norm", "rms_norm", build.hidden)


def _layer_embedding(build: OperatorBuilder, width: int) -> Iterator[Operator]:
    """The first product is this layer's part of one that runs before all the layers."""
    if not width:
        return
    yield build.product("layer embedding input", build.share(width), build.hidden)
    yield build.product("layer embedding gate", width, build.hidden)
    yield build.vector("layer embedding gating", "swiglu", width)
    yield build.product("layer embedding projection", build.hidden, width)
    yield build.vector("layer embedding norm", "add_rms_norm", build.hidden)
