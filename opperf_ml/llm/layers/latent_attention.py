"""DeepSeek's latent attention (MLA), which caches one narrow vector for all the heads.

It has two forms. The absorbed one folds the keys' matrix into the queries and attends over the
latent vectors. The expanded one turns them back into each head's keys and values. With an indexer,
a query attends only to the `topk` keys that the indexer picks (DSA).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.rounding import ceil_div
from opperf_ml.llm.builder import OperatorBuilder
from opperf_ml.llm.drivers import EACH_REQUEST
from opperf_ml.llm.layers.base import (
    COLUMNS,
    ROWS,
    Cache,
    Mixer,
    SplitWidth,
    SpreadAttention,
    check_heads_divide,
)
from opperf_ml.llm.operator import Load, Operator
from opperf_ml.llm.quantization import INDEXER_QUERY, MIXER_IN, MIXER_OUT, QUERY_UP
from opperf_ml.llm.setup import Setup


@dataclass(frozen=True)
class Indexer:
    heads: int
    head_dim: int


@dataclass(frozen=True)
class LatentAttention(Mixer):
    heads: int
    q_rank: int  # 0 where queries are projected directly.
    kv_rank: int
    nope_dim: int  # The part of a head's key that has no rotary embedding.
    rope_dim: int
    value_dim: int
    topk: int = 0  # 0 where a query sees every key.
    indexer: Indexer | None = None  # None too where it reuses an earlier layer's choice of keys.

    @property
    def cached_dim(self) -> int:
        return self.kv_rank + self.rope_dim

    @property
    def _query_matrix(self) -> str:
        return QUERY_UP if self.q_rank else MIXER_IN

    def operators(self, build: OperatorBuilder) -> Iterator[Operator]:
        yield from self._projections(build)
        yield from self._cache_write(build)
        if self.topk:
            yield from self._sparse_attention(build)
        else:
            yield from self._dense_attention(build)
        values = build.share(self.heads) * self.value_dim
        yield from build.linear(
            "output projection", MIXER_OUT, build.hidden, values, after_norm=False
        )
        yield build.all_reduce()

    def cache(self, setup: Setup) -> Cache:
        """Only context parallelism shares it out, and even then not the indexer's keys."""
        token_bits = self.cached_dim * DTYPES[setup.precision.cache].weight_bits
        token_bits //= setup.context_ranks
        if self.indexer:
            token_bits += self.indexer.head_dim * DTYPES[_indexer_dtype(setup)].weight_bits
        return Cache(token_bytes=token_bits // 8)

    def check_split(self, tp: int, ep: int) -> None:
        check_heads_divide(tp, self.heads)

    def split_widths(self, setup: Setup) -> Iterator[SplitWidth]:
        queries = self.heads * (self.nope_dim + self.rope_dim)
        values = self.heads * self.value_dim
        yield SplitWidth("the queries", self._query_matrix, ROWS, queries, setup.share(queries))
        yield SplitWidth("attention's output", MIXER_OUT, COLUMNS, values, setup.share(values))

    def check_context_split(self, tp: int, dcp: int) -> None:
        """Every rank would otherwise hold the same cache, so any of them can share it out."""

    def spread_attention(self, setup: Setup) -> SpreadAttention:
        heads = setup.share(self.heads)
        return SpreadAttention(
            ops=("mla", "sparse_attention", "attention"),
            query_width=heads * self.cached_dim,
            output_width=heads * self.kv_rank,
        )

    def describe(self) -> str:
        keys = f"the {self.topk} keys that an indexer picks from all" if self.topk else "every key"
        return f"latent attention of rank {self.kv_rank} over {keys}"

    def _projections(self, build: OperatorBuilder) -> Iterator[Operator]:
        heads = build.share(self.heads)
        latent_width = self.q_rank + self.cached_dim
        yield from build.linear("latent projection", MIXER_IN, latent_width, build.hidden)
        if self.q_rank:
            yield build.vector("q norm", "rms_norm", self.q_rank)
        query_width = heads * (self.nope_dim + self.rope_dim)
        yield from build.linear(
            "q projection", self._query_matrix, query_width, self.q_rank or build.hidden
        )
        yield build.vector("rope", "rope", (heads + 1) * self.rope_dim)

    def _cache_write(self, build: OperatorBuilder) -> Iterator[Operator]:
        if build.kernels.fuses_latent_cache_write:
            norm = build.vector("kv norm, rope and cache write", "rms_norm", self.cached_dim)
            yield build.own_kernel("kv_norm_rope", self.cached_dim, like=norm)
        else:
            yield build.vector("kv norm", "rms_norm", self.kv_rank)
            yield build.copy("cache write", self.cached_dim)

    def _sparse_attention(self, build: OperatorBuilder) -> Iterator[Operator]:
        """This is always absorbed."""
        yield self._query_absorption(build)
        if self.indexer:
            yield from self._indexing(build, self.indexer)
        yield build.attention(
            "sparse attention",
            "sparse_attention",
            heads=self._kernel_heads(build),
            topk=self.topk,
            dtype=build.precision.cache,
        )
        yield self._value_expansion(build)

    def _dense_attention(self, build: OperatorBuilder) -> Iterator[Operator]:
        for operator in self._absorbed(build):
            yield operator.for_requests(lambda load: self._is_absorbed(build, load))
        for operator in self._expanded(build):
            yield operator.for_requests(lambda load: ~self._is_absorbed(build, load))

    def _is_absorbed(self, build: OperatorBuilder, load: Load) -> np.ndarray:
        """Decodes are absorbed. Unless the backend says otherwise, so is a prompt for which that
        is less arithmetic."""
        if build.kernels.absorbs_only_decodes:
            return build.is_decode(load)
        spared = load.cached * self.kv_rank * (self.nope_dim + self.value_dim)
        pairs = load.new * (load.cached + load.new / 2)
        added = pairs * (2 * self.kv_rank - self.nope_dim - self.value_dim)
        return build.is_decode(load) | (added < spared)

    def _absorbed(self, build: OperatorBuilder) -> Iterator[Operator]:
        yield self._query_absorption(build)
        yield build.attention(
            "latent attention",
            "mla",
            heads=self._kernel_heads(build),
            kv_lora_rank=self.kv_rank,
            rope_dim=self.rope_dim,
            dtype=build.precision.cache,
        )
        yield self._value_expansion(build)

    def _expanded(self, build: OperatorBuilder) -> Iterator[Operator]:
        heads = build.share(self.heads)
        key_dim = self.nope_dim + self.rope_dim
        expanded_width = heads * (self.nope_dim + self.value_dim)
        yield replace(
            build.product("kv expansion", expanded_width, self.kv_rank),
            sizing=lambda load: {"m": _context_tokens(load)},
            owns_weights=False,
        )
        if not build.kernels.takes_rotary_keys_apart:
            yield replace(
                build.copy("key assembly", heads * key_dim),
                sizing=lambda load: {"tokens": _context_tokens(load)},
            )
        # Keys are wider than values. Their mean width gives the same arithmetic and bytes.
        mean_dim = ceil_div(key_dim + self.value_dim, 2)
        yield build.attention(
            "prefill attention", "attention", heads=heads, kv_heads=heads, head_dim=mean_dim
        )

    def _query_absorption(self, build: OperatorBuilder) -> Operator:
        heads = build.share(self.heads)
        return build.product("q absorption", self.kv_rank, self.nope_dim, batch=heads)

    def _value_expansion(self, build: OperatorBuilder) -> Operator:
        heads = build.share(self.heads)
        return build.product("v expansion", self.value_dim, self.kv_rank, batch=heads)

    def _kernel_heads(self, build: OperatorBuilder) -> int:
        heads = build.share(self.heads)
        next_power_of_two = 1 << (heads - 1).bit_length()
        return next_power_of_two if build.kernels.pads_latent_heads else heads

    def _indexing(self, build: OperatorBuilder, indexer: Indexer) -> Iterator[Operator]:
        """Every device runs the whole indexer."""
        heads = indexer.heads
        width = indexer.head_dim
        dtype = _indexer_dtype(build.setup)
        query_input = self.q_rank or build.hidden
        yield from build.linear("indexer q projection", INDEXER_QUERY, heads * width, query_input)
        yield build.product("indexer k projection and head weights", width + heads, build.hidden)
        yield build.vector("indexer k norm", "rms_norm", width)
        yield build.vector("indexer rope", "rope", (heads + 1) * self.rope_dim)
        yield build.copy("indexer cache write", width)
        if dtype != build.precision.activations:
            yield build.vector("indexer quantisation", "quant", (heads + 1) * width)
        yield build.attention(
            "indexer", "indexer", heads=heads, head_dim=width, topk=self.topk, dtype=dtype
        )
        if not build.kernels.indexer_selects:
            yield _key_selection(build)


def _key_selection(build: OperatorBuilder) -> Operator:
    """Picking the best keys reads each token's scores as a softmax does."""
    return replace(
        build.vector("indexer top-k", "softmax", 1, dtype="fp32"),
        driver=EACH_REQUEST,
        sizing=lambda load: {"tokens": load.tokens, "hidden": load.cached + load.new / 2},
    )


def _indexer_dtype(setup: Setup) -> str:
    if setup.backend.kernels.indexer_scores_in_fp8 and setup.hardware.fp8_tflops:
        return "fp8"
    return setup.precision.cache


def _context_tokens(load: Load) -> np.ndarray:
    return load.requests * (load.new + load.cached)
