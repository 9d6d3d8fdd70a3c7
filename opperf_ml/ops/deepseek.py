"""DeepSeek's attention layer, stage by stage, and its named shapes."""

from typing import Any

from opperf_ml.compiled.dtypes import weight_bytes
from opperf_ml.core.fields import Shape
from opperf_ml.ops.family import Stage

HIDDEN = 7168
QUERY_RANK = 1536
KV_RANK = 512
ROPE_DIM = 64
NOPE_DIM = 128
VALUE_DIM = 128
INDEX_HEADS = 64
INDEX_DIM = 128


def presets(heads: int = 128) -> dict[str, Shape]:
    decode = {"batch": 32, "q_len": 1, "kv_len": 65536, "heads": heads}
    return {"deepseek-decode": decode, "deepseek-mtp": {**decode, "q_len": 2}}


def prolog(s: Any, kv_rank: float = KV_RANK, rope_dim: float = ROPE_DIM) -> Stage:
    weights = QUERY_RANK * (HIDDEN + s.heads * (NOPE_DIM + rope_dim)) + s.heads * NOPE_DIM * kv_rank
    return _projection("MLA prolog", s, weights + HIDDEN * (kv_rank + rope_dim))


def indexer_projections(s: Any) -> Stage:
    return _projection(
        "indexer projections",
        s,
        QUERY_RANK * INDEX_HEADS * INDEX_DIM + HIDDEN * (INDEX_DIM + INDEX_HEADS),
    )


def output_projection(s: Any, kv_rank: float = KV_RANK) -> Stage:
    return _projection("output projection", s, s.heads * VALUE_DIM * (kv_rank + HIDDEN))


def _projection(name: str, s: Any, weights: float) -> Stage:
    return Stage(name, 2 * s.batch * s.q_len * weights, weight_bytes(s.dtype) * weights)
