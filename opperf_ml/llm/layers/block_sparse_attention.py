"""MiniMax-M3's grouped-query attention, over the blocks of keys that an indexer picks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from opperf_ml.core.dtypes import DTYPES
from opperf_ml.core.errors import UsageError
from opperf_ml.core.rounding import ceil_div
from opperf_ml.llm.builder import OperatorBuilder
from opperf_ml.llm.layers.base import Cache
from opperf_ml.llm.layers.grouped_attention import GroupedAttention
from opperf_ml.llm.layers.latent_attention import Indexer
from opperf_ml.llm.operator import Operator
from opperf_ml.llm.quantization import MIXER_IN
from opperf_ml.llm.setup import Setup


@dataclass(frozen=True, kw_only=True)
class BlockSparseAttention(GroupedAttention):
    indexer: Indexer  # Its heads are split as the KV heads are, and share one key.
    blocks: int  # That a query sees.
    block_tokens: int

    def operators(self, build: OperatorBuilder) -> Iterator[Operator]:
        """The chosen blocks are priced as a window of as many keys."""
        yield from self._indexing(build)
        windowed = replace(self, window=self.blocks * self.block_tokens)
        for operator in GroupedAttention.operators(windowed, build):
            is_attention = operator.family.name == "attention"
            yield replace(operator, name="block-sparse attention") if is_attention else operator

    def cache(self, setup: Setup) -> Cache:
        """Any block may be picked, so every key is kept."""
        keys_and_values = super().cache(setup)
        index_bytes = self.indexer.head_dim * DTYPES[setup.precision.activations].weight_bits // 8
        return keys_and_values._replace(token_bytes=keys_and_values.token_bytes + index_bytes)

    def check_context_split(self, tp: int, dcp: int) -> None:
        raise UsageError(
            f"context parallelism (dcp and pcp) is not covered for layers with {self.describe()}"
        )

    def describe(self) -> str:
        return f"attention over {self.blocks} chosen blocks of {self.block_tokens} keys"

    def _indexing(self, build: OperatorBuilder) -> Iterator[Operator]:
        heads = build.share(self.indexer.heads)
        width = self.indexer.head_dim
        yield from build.linear("indexer projection", MIXER_IN, (heads + 1) * width, build.hidden)
        yield build.vector("indexer norm", "rms_norm", width, rows=heads + 1)
        yield build.vector("indexer rope", "rope", (heads + 1) * self.rope_dim)
        yield build.copy("indexer cache write", width)
        # The `indexer` op is DeepSeek's kernel, for dozens of heads and single keys. Attention of
        # half the width has the bytes and the arithmetic of this one, which reads no values.
        yield build.attention(
            "indexer", "attention", heads=heads, kv_heads=1, head_dim=ceil_div(width, 2)
        )
