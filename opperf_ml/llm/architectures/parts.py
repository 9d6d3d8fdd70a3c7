"""What decides a step's work, whichever config it was read from: a list of blocks, each a mixer and an MLP."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GroupedAttention:
    heads: int
    kv_heads: int
    head_dim: int
    rope_dim: int
    qk_norm: str = ""  # What queries and keys are normalised over: "head", "layer" or nothing.
    bias: bool = False
    window: int = 0
    output_gate: bool = False


@dataclass(frozen=True)
class Indexer:
    heads: int
    head_dim: int


@dataclass(frozen=True)
class LatentAttention:
    heads: int
    q_rank: int  # 0 where queries are projected directly.
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    topk: int = 0  # 0 where a query sees every key.
    indexer: Indexer | None = None  # None too where it reuses an earlier layer's choice of keys.


@dataclass(frozen=True)
class LinearAttention:
    key_heads: int
    heads: int  # Of values.
    key_dim: int
    value_dim: int
    convolution: int  # Its length in tokens.

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim


@dataclass(frozen=True)
class DenseMlp:
    intermediate: int
    bias: bool = False


@dataclass(frozen=True)
class Experts:
    count: int
    topk: int
    intermediate: int
    shared_intermediate: int = 0
    shared_gate: bool = False


Mixer = GroupedAttention | LatentAttention | LinearAttention
Mlp = DenseMlp | Experts


@dataclass(frozen=True)
class Block:
    count: int
    mixer: Mixer
    mlp: Mlp


@dataclass(frozen=True)
class Architecture:
    hidden: int
    heads: int
    vocabulary: int
    blocks: tuple[Block, ...]
    tied_embeddings: bool
    has_mtp: bool  # A multi-token prediction layer, which can draft.
    assumptions: tuple[str, ...] = ()  # Made where the architecture is only approximated.

    @property
    def layers(self) -> int:
        return sum(block.count for block in self.blocks)

    @property
    def experts(self) -> Experts | None:
        return next((block.mlp for block in self.blocks if isinstance(block.mlp, Experts)), None)
