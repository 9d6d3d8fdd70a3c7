"""DeepSeek-V4's attention, over a window of recent tokens and a compressed record of the rest.

One vector serves all the heads as both key and value. A compressor turns every `ratio` tokens into
one such vector. A query attends to its window, and to all the compressed keys or to those that an
indexer picks. The heads' outputs are narrowed in groups before they are projected.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from opperf_ml.core.constants import assumed, documented
from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.rounding import ceil_div
from opperf_ml.llm.builder import OperatorBuilder
from opperf_ml.llm.layers.base import Cache, Mixer, check_heads_divide
from opperf_ml.llm.layers.hyper_connections import hyper_connected
from opperf_ml.llm.layers.latent_attention import Indexer
from opperf_ml.llm.operator import Load, Operator
from opperf_ml.llm.quantization import INDEXER_QUERY, MIXER_IN, MIXER_OUT, QUERY_UP, STATIC_W8A8
from opperf_ml.llm.setup import Setup

_STATE_ELEMENT_BYTES = documented(4, "vLLM and vLLM-Ascend keep a compressor's state in fp32.")
_INDEX_ELEMENT_BYTES = documented(1, "The indexer's keys are fp8 in vLLM, and int8 in vLLM-Ascend.")
_DTYPES_WITH_PLAIN_OUTPUT = assumed(
    ("w8a8", STATIC_W8A8, "w4a8"),
    "Ascend's integer checkpoints are taken to leave both output projections in 16 bits, as the"
    " weights in two start-up logs imply.",
)


@dataclass(frozen=True)
class CompressedAttention(Mixer):
    heads: int
    head_dim: int
    rope_dim: int
    q_rank: int
    output_groups: int
    output_rank: int  # Of each group.
    window: int
    streams: int  # Of its hyper-connection.
    ratio: int = 0  # 0 where a query sees only its window.
    indexer: Indexer | None = None  # None where a query sees every compressed key.
    topk: int = 0

    def operators(self, build: OperatorBuilder) -> Iterator[Operator]:
        return hyper_connected(build, self.streams, self._attention_operators(build))

    def cache(self, setup: Setup) -> Cache:
        """Every tensor-parallel rank holds all of it. The window is counted as always full."""
        key_bytes = self.head_dim * DTYPES[setup.precision.cache].weight_bits // 8
        window_bytes = self.window * key_bytes
        if not self.ratio:
            return Cache(state_bytes=window_bytes)
        index_dim = self.indexer.head_dim if self.indexer else 0
        waiting_tokens = self._spans * self.ratio
        waiting_elements = waiting_tokens * self._compressor_width(self.head_dim + index_dim)
        return Cache(
            token_bytes=ceil_div(key_bytes + index_dim * _INDEX_ELEMENT_BYTES, self.ratio),
            state_bytes=window_bytes + waiting_elements * _STATE_ELEMENT_BYTES,
        )

    def check_split(self, tp: int, ep: int) -> None:
        check_heads_divide(tp, self.heads)
        check_heads_divide(tp, self.output_groups, "groups of attention heads (o_groups)")

    def describe(self) -> str:
        compressed = f" and keys compressed by {self.ratio}" if self.ratio else ""
        return f"attention over a window of {self.window}{compressed}"

    @property
    def _spans(self) -> int:
        """Where an indexer picks them, each compressed key also takes in the span before it."""
        return 2 if self.indexer else 1

    def _compressor_width(self, key_dim: int) -> int:
        """A token gives a value and a weight to each compressed key that it goes into."""
        return 2 * self._spans * key_dim

    def _attention_operators(self, build: OperatorBuilder) -> Iterator[Operator]:
        yield from self._projections(build)
        if self.ratio:
            yield from self._compressor(build, "compressor", self.head_dim)
        if self.indexer:
            yield from self._indexing(build, self.indexer)
        yield self._attention(build)
        yield build.vector("inverse rope", "rope", build.share(self.heads) * self.rope_dim)
        yield from self._output_projections(build)
        yield build.all_reduce()

    def _projections(self, build: OperatorBuilder) -> Iterator[Operator]:
        heads = build.share(self.heads)
        latent_width = self.q_rank + self.head_dim
        yield from build.linear("latent projection", MIXER_IN, latent_width, build.hidden)
        yield build.vector("q norm", "rms_norm", self.q_rank)
        yield from build.linear("q projection", QUERY_UP, heads * self.head_dim, self.q_rank)
        yield build.vector("q head norm", "rms_norm", self.head_dim, rows=heads)
        yield build.vector("kv norm", "rms_norm", self.head_dim)
        yield build.vector("rope", "rope", (heads + 1) * self.rope_dim)
        yield build.copy("cache write", self.head_dim)

    def _compressor(self, build: OperatorBuilder, name: str, key_dim: int) -> Iterator[Operator]:
        width = self._compressor_width(key_dim)
        yield build.product(f"{name} projection", width, build.hidden)
        yield build.vector(f"{name} pooling", "softmax", width, dtype="fp32")

    def _indexing(self, build: OperatorBuilder, indexer: Indexer) -> Iterator[Operator]:
        """Every device runs the whole indexer."""
        query_width = indexer.heads * indexer.head_dim
        yield from build.linear("indexer q projection", INDEXER_QUERY, query_width, self.q_rank)
        yield build.product("indexer head weights", indexer.heads, build.hidden)
        yield from self._compressor(build, "indexer compressor", indexer.head_dim)
        yield build.vector("indexer rope", "rope", indexer.heads * self.rope_dim)
        yield build.vector("indexer quantisation", "quant", query_width)
        has_fp8 = build.kernels.indexer_scores_in_fp8 and build.setup.hardware.fp8_tflops
        scoring = build.attention(
            "indexer",
            "indexer",
            heads=indexer.heads,
            head_dim=indexer.head_dim,
            topk=self.topk,
            dtype="fp8" if has_fp8 else build.precision.activations,
        )
        yield replace(scoring, sizing=lambda load: self._indexer_sizes(build, load))
        if not build.kernels.indexer_selects:
            yield self._key_selection(build)

    def _indexer_sizes(self, build: OperatorBuilder, load: Load) -> dict[str, np.ndarray]:
        """The op has no more queries than keys. So a prompt is `ratio` requests, each with that
        share of the queries, which makes as many pairs."""
        pieces = np.where(build.is_decode(load), 1, np.minimum(load.new, self.ratio))
        queries = load.new / pieces
        keys = np.maximum((load.cached + load.new) / self.ratio, queries)
        return {"batch": load.requests * pieces, "q_len": queries, "kv_len": keys}

    def _key_selection(self, build: OperatorBuilder) -> Operator:
        """Picking the best keys reads each token's scores as a softmax does."""
        selection = build.vector("indexer top-k", "softmax", 1, dtype="fp32")
        return replace(
            selection.for_requests(lambda load: self._compressed_keys(load) > self.topk),
            sizing=lambda load: {"tokens": load.tokens, "hidden": self._compressed_keys(load)},
        )

    def _compressed_keys(self, load: Load) -> np.ndarray:
        """Those that come before a request's middle query."""
        return (load.cached + load.new / 2) / self.ratio

    def _attention(self, build: OperatorBuilder) -> Operator:
        """Priced as DeepSeek-V3.2's sparse attention, over as many keys as a query sees."""
        attention = build.attention(
            f"attention, compressed by {self.ratio}" if self.ratio else "window attention",
            "sparse_attention",
            heads=build.share(self.heads),
            topk=self.window + self.topk,
            dtype=build.precision.cache,
        )
        if not self.ratio:
            return attention

        def sizing(load: Load) -> dict[str, np.ndarray]:
            compressed_keys = np.minimum(self._compressed_keys(load), self.topk or np.inf)
            return attention.sizing(load) | {"topk": self.window + compressed_keys}

        return replace(attention, sizing=sizing)

    def _output_projections(self, build: OperatorBuilder) -> Iterator[Operator]:
        """The groups' products are priced as one, which has the same weights and arithmetic."""
        group_width = self.heads * self.head_dim // self.output_groups
        narrowed = build.share(self.output_groups) * self.output_rank
        if build.precision.name in _DTYPES_WITH_PLAIN_OUTPUT:
            build = replace(build, precision=build.precision.unquantised())
        yield from build.linear(
            "grouped output projection", MIXER_OUT, narrowed, group_width, after_norm=False
        )
        yield from build.linear(
            "output projection", MIXER_OUT, build.hidden, narrowed, after_norm=False
        )
