"""What decides a step's work, whichever config it was read from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GroupedAttention:
    kv_heads: int
    head_dim: int
    rope_dim: int
    qk_norm: bool
    bias: bool
    window: int
    window_layers: int


@dataclass(frozen=True)
class LatentAttention:
    q_rank: int  # 0 where queries are projected directly.
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    index_heads: int  # 0 without sparse attention.
    index_dim: int
    index_topk: int


@dataclass(frozen=True)
class Experts:
    layers: int
    count: int
    topk: int
    intermediate: int
    shared_intermediate: int
    shared_gate: bool


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    heads: int
    intermediate: int
    mlp_bias: bool
    vocabulary: int
    attention: GroupedAttention | LatentAttention
    experts: Experts | None
