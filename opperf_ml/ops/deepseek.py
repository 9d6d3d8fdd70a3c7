"""DeepSeek's attention layer: its sizes, its named shapes, and the stages around the attention."""

from opperf_ml.compiled.dtypes import weight_bytes
from opperf_ml.core.constants import documented
from opperf_ml.core.fields import Shape
from opperf_ml.ops.family import Record, Stage

KV_RANK = documented(512, "DeepSeek-V3's config.json gives it as kv_lora_rank.")
ROPE_DIM = documented(64, "DeepSeek-V3's config.json gives it as qk_rope_head_dim.")
INDEX_DIM = documented(128, "DeepSeek-V3.2's config.json gives it as index_head_dim.")
INDEX_TOPK = documented(2048, "DeepSeek-V3.2's config.json gives it as index_topk.")

# These are in the same files, but only the presets and `explain` read them.
HIDDEN = 7168
QUERY_RANK = 1536
NOPE_DIM = 128  # The part of a query head that RoPE leaves alone.
VALUE_DIM = 128
HEADS = 128
INDEX_HEADS = 64


def presets(heads: int = HEADS) -> dict[str, Shape]:
    """A long-context decode, without and with multi-token prediction."""
    decode = {"batch": 32, "q_len": 1, "kv_len": 65536, "heads": heads}
    return {"deepseek-decode": decode, "deepseek-mtp": decode | {"q_len": 2}}


def prolog(shape: Record, kv_rank: float = KV_RANK, rope_dim: float = ROPE_DIM) -> Stage:
    """The projections that make the queries, absorb the keys' weight into them, and make keys."""
    queries = QUERY_RANK * (HIDDEN + shape.heads * (NOPE_DIM + rope_dim))
    absorption = shape.heads * NOPE_DIM * kv_rank
    keys = HIDDEN * (kv_rank + rope_dim)
    return _projection("MLA prolog", shape, queries + absorption + keys)


def indexer_projections(shape: Record) -> Stage:
    """The projections that make the indexer's queries, its keys and its weight for each head."""
    queries = QUERY_RANK * INDEX_HEADS * INDEX_DIM
    keys_and_head_weights = HIDDEN * (INDEX_DIM + INDEX_HEADS)
    return _projection("indexer projections", shape, queries + keys_and_head_weights)


def output_projection(shape: Record, kv_rank: float = KV_RANK) -> Stage:
    """The projections from the latent output to each head's values, and on to the hidden size."""
    return _projection("output projection", shape, shape.heads * VALUE_DIM * (kv_rank + HIDDEN))


def _projection(name: str, shape: Record, weight_count: float) -> Stage:
    return Stage(
        name,
        flops=2 * shape.batch * shape.q_len * weight_count,
        bytes=weight_bytes(shape.dtype) * weight_count,
    )
