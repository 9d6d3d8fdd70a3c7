"""Bounding the attention kernels of a profile, which records no request's length.

A paged cache is a pool of blocks, and a block table has a row of block numbers for each request.
So the table's height is the batch, and its width limits the context.
"""

from typing import NamedTuple

from opperf_ml.core.rounding import ceil_div
from opperf_ml.importers.cann.bounds import Bounds, Surroundings
from opperf_ml.importers.cann.tensors import FLOAT_DTYPES, UNFAMILIAR_LAYOUT, Call, Tensor
from opperf_ml.importers.row_reader import Fields, Skipped

# Slots among the inputs of FusedInferAttentionScore. The other kernels start alike.
_QUERY = 0
_KEY = 1
_KV_LENGTHS = 6
_QUERY_ROPE = 24
_SPARSE_INDICES = 3  # Of SparseFlashAttention.

_WIDEST_HEAD = 256  # A wider query is MLA's latent one.
_MOST_DECODE_TOKENS = 16  # A request with more new tokens is a prompt, and no run of draft tokens.

_CONTEXT_GIVEN = "decoding requests attend to `context=` tokens, or to all that their blocks hold"
_CONTEXT_OPEN = (
    "context lengths are not recorded, so attention may have any that its block table and its"
    " cache hold; give `context=` for a closer judgement"
)
_PROMPTS_OPEN = "the lengths of prompts are not recorded, so attention may have any that fit"


class _Queries(NamedTuple):
    tokens: int
    heads: int
    head_dim: int


class _Keys(NamedTuple):
    """The requests' keys. The two lengths are the most that the tensors have room for."""

    batch: int
    heads: int
    longest: int
    longest_mean: int


def attention(call: Call, around: Surroundings) -> Bounds:
    """Bound a fused attention, which runs MLA if its queries are latent."""
    queries = _queries(call)
    rope = call.input(_QUERY_ROPE)
    if rope.dims and queries.head_dim > _WIDEST_HEAD:
        latent = {"kv_lora_rank": queries.head_dim, "rope_dim": rope.dims[-1]}
        return _bounds("mla", latent, call, around)
    if queries.head_dim > _WIDEST_HEAD:
        raise Skipped(UNFAMILIAR_LAYOUT)
    kv_heads = _keys(call, queries).heads
    if queries.heads % kv_heads:
        raise Skipped(UNFAMILIAR_LAYOUT)
    # In MLA's prefill only the keys have the RoPE part, so the mean width counts half of it.
    head_dim = queries.head_dim + (rope.dims[-1] // 2 if rope.dims else 0)
    return _bounds("attention", {"kv_heads": kv_heads, "head_dim": head_dim}, call, around)


def indexer(call: Call, around: Surroundings) -> Bounds:
    """Bound the scoring of keys, whose output lists the chosen ones."""
    fields = {"head_dim": _queries(call).head_dim, "topk": _last_size(call.output)}
    return _bounds("indexer", fields, call, around)


def sparse_attention(call: Call, around: Surroundings) -> Bounds:
    """Bound attention over the chosen keys."""
    fields = {"kind": "dsa", "topk": _last_size(call.input(_SPARSE_INDICES))}
    return _bounds("sparse_attention", fields, call, around)


def _bounds(op: str, own_fields: Fields, call: Call, around: Surroundings) -> Bounds:
    queries = _queries(call)
    keys = _keys(call, queries)
    key_dtype = call.input(_KEY).dtype
    dtype = key_dtype if key_dtype in FLOAT_DTYPES else "int8"
    lengths, assumed = _lengths(queries.tokens, keys, around.given.context)
    extremes = [
        {"batch": batch, "q_len": q_len, "kv_len": max(kv_len, q_len)}
        | {"heads": queries.heads, "dtype": dtype, **own_fields}
        for batch, q_len, kv_len in lengths
    ]
    return Bounds(op, extremes, assumed)


def _lengths(
    tokens: int, keys: _Keys, context: int | None
) -> tuple[list[tuple[int, int, int]], str]:
    """Return the extremes as (batch, q_len, kv_len), and what was assumed for them."""
    q_len = ceil_div(tokens, keys.batch)
    shortest = (keys.batch, q_len, q_len)
    longest = (keys.batch, q_len, keys.longest_mean)
    if tokens % keys.batch or q_len > _MOST_DECODE_TOKENS:
        one_long_prompt = (1, tokens, keys.longest)
        return [shortest, longest, one_long_prompt], _PROMPTS_OPEN
    if context:
        return [(keys.batch, q_len, min(context, keys.longest))], _CONTEXT_GIVEN
    return [shortest, longest], _CONTEXT_OPEN


def _queries(call: Call) -> _Queries:
    match call.input(_QUERY).dims:
        case (tokens, heads, head_dim):
            return _Queries(tokens, heads, head_dim)
        case (batch, 1, heads, head_dim) | (batch, heads, 1, head_dim):
            return _Queries(batch, heads, head_dim)
    # With several tokens on an axis of their own, no column says which axis is the heads'.
    raise Skipped(UNFAMILIAR_LAYOUT)


def _keys(call: Call, queries: _Queries) -> _Keys:
    tables = [tensor for tensor in call.inputs if tensor.dtype == "int32" and len(tensor.dims) == 2]
    key = call.input(_KEY)
    keys = _paged_keys(key, tables[0], queries) if tables else _packed_keys(call, queries)
    if not 0 < keys.batch <= queries.tokens:
        raise Skipped(UNFAMILIAR_LAYOUT)
    return keys


def _paged_keys(cache: Tensor, table: Tensor, queries: _Queries) -> _Keys:
    match cache.dims:
        case (blocks, block_tokens, width) if width % queries.head_dim == 0:
            heads = width // queries.head_dim
        case (blocks, first, second, _):  # In either order, a block has more tokens than heads.
            heads, block_tokens = sorted((first, second))
        case (blocks, heads, _, block_tokens, _):  # The blocked layout, NZ.
            pass
        case _:
            raise Skipped(UNFAMILIAR_LAYOUT)
    batch, request_blocks = table.dims
    batch = min(batch, queries.tokens)  # A captured graph may keep a taller table than it uses.
    longest = min(request_blocks, blocks) * block_tokens
    return _Keys(batch, heads, longest, min(longest, blocks * block_tokens // batch))


def _packed_keys(call: Call, queries: _Queries) -> _Keys:
    """Read keys that lie end to end, as those of whole prompts do."""
    match call.input(_KEY).dims, call.input(_KV_LENGTHS).dims:
        case (tokens, heads, queries.head_dim), (batch,):
            return _Keys(batch, heads, tokens, ceil_div(tokens, batch))
    raise Skipped(UNFAMILIAR_LAYOUT)


def _last_size(tensor: Tensor) -> int:
    if not tensor.dims:
        raise Skipped(UNFAMILIAR_LAYOUT)
    return tensor.dims[-1]
