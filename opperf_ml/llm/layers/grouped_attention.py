"""Grouped-query attention, in which several query heads share a head of keys and values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.errors import UsageError
from opperf_ml.llm.builder import OperatorBuilder
from opperf_ml.llm.layers.base import (
    COLUMNS,
    ROWS,
    Cache,
    Mixer,
    SplitWidth,
    SpreadAttention,
    check_heads_divide,
)
from opperf_ml.llm.operator import Operator
from opperf_ml.llm.quantization import MIXER_IN, MIXER_OUT
from opperf_ml.llm.setup import Setup


@dataclass(frozen=True)
class GroupedAttention(Mixer):
    heads: int
    kv_heads: int  # Replicated once tp exceeds them.
    head_dim: int
    rope_dim: int
    qk_norm: Literal["", "head", "layer"] = ""  # What queries and keys are normalised over.
    bias: bool = False
    window: int = 0  # 0 where a query sees every key.
    output_gate: bool = False

    def operators(self, build: OperatorBuilder) -> Iterator[Operator]:
        query_width = build.share(self.heads) * self.head_dim
        kv_width = 2 * build.share(self.kv_heads) * self.head_dim
        gate_width = query_width if self.output_gate else 0
        projected = query_width + gate_width + kv_width
        yield from build.linear("qkv projection", MIXER_IN, projected, build.hidden, bias=self.bias)
        yield from self._norms_and_rope(build)
        # A decode's measured attention already includes its cache write.
        yield build.copy("cache write", kv_width).for_requests(lambda load: load.new > 1)
        yield from self._attention(build)
        if self.output_gate:
            yield build.vector("output gate", "swiglu", query_width)
        yield from build.linear(
            "output projection", MIXER_OUT, build.hidden, query_width, after_norm=False
        )
        yield build.all_reduce()

    def cache(self, setup: Setup) -> Cache:
        elements = 2 * setup.share(self.kv_heads) * self.head_dim
        token_bytes = elements * DTYPES[setup.precision.cache].weight_bits // 8
        return Cache(token_bytes // setup.context_ranks, self.window)

    def check_split(self, tp: int, ep: int) -> None:
        check_heads_divide(tp, self.heads)
        if self.kv_heads % tp and tp % self.kv_heads:
            raise UsageError(
                f"tp is {tp}; it must be a divisor or a multiple of the model's"
                f" {self.kv_heads} KV heads"
            )

    def split_widths(self, setup: Setup) -> Iterator[SplitWidth]:
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        local_keys = setup.share(self.kv_heads) * self.head_dim
        yield SplitWidth("the queries", MIXER_IN, ROWS, queries, setup.share(queries))
        yield SplitWidth("the keys", MIXER_IN, ROWS, keys, local_keys)
        yield SplitWidth("attention's output", MIXER_OUT, COLUMNS, queries, setup.share(queries))

    def check_context_split(self, tp: int, dcp: int) -> None:
        """These are vLLM's conditions. Only ranks with copies of one KV head can share it out."""
        if self.window:
            super().check_context_split(tp, dcp)
        copies = max(tp // self.kv_heads, 1)
        if dcp > copies or (self.heads // self.kv_heads) % dcp:
            raise UsageError(
                f"dcp is {dcp}; with tp {tp} and {self.kv_heads} KV heads it must be at most"
                f" {copies}, and divide the {self.heads // self.kv_heads} query heads of a KV head"
            )

    def spread_attention(self, setup: Setup) -> SpreadAttention:
        width = setup.share(self.heads) * self.head_dim
        return SpreadAttention(("attention",), query_width=width, output_width=width)

    def describe(self) -> str:
        keys = f"a window of {self.window}" if self.window else "every key"
        return f"attention over {keys}, with {self.kv_heads} KV heads of {self.head_dim}"

    def _norms_and_rope(self, build: OperatorBuilder) -> Iterator[Operator]:
        query_heads = build.share(self.heads)
        key_heads = build.share(self.kv_heads)
        all_heads = query_heads + key_heads
        if self.qk_norm == "head" and self.head_dim == build.kernels.fused_qk_norm_head_dim:
            norm = build.vector("qk norm and rope", "rms_norm", self.head_dim, rows=all_heads)
            yield build.own_kernel("qk_norm_rope", all_heads * self.head_dim, like=norm)
            return
        if self.qk_norm:
            yield build.vector("q norm", "rms_norm", query_heads * self.head_dim)
            yield build.vector("k norm", "rms_norm", key_heads * self.head_dim)
        if self.qk_norm == "layer":  # Each rank holds only a part of the two variances.
            yield build.collective(
                "qk variance all-reduce", "all_reduce", 2, build.setup.tp, bits=32
            )
        rope = build.vector("rope", "rope", all_heads * self.rope_dim)
        if build.kernels.rotates_in_cache_write:
            rope = rope.for_requests(lambda load: load.new > 1)
        yield rope

    def _attention(self, build: OperatorBuilder) -> Iterator[Operator]:
        def attention_in(dtype: str) -> Operator:
            return build.attention(
                "window attention" if self.window else "attention",
                "attention",
                heads=build.share(self.heads),
                kv_heads=build.share(self.kv_heads),
                head_dim=self.head_dim,
                window=self.window,
                dtype=dtype,
            )

        precision = build.precision
        if build.kernels.prompts_attend_in_16_bits and precision.cache != precision.activations:
            yield attention_in(precision.cache).for_requests(build.is_decode)
            yield attention_in(precision.activations).for_requests(build.is_prompt)
        else:
            yield attention_in(precision.cache)
