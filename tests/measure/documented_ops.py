"""The torch_npu ops in plain torch, as their documentation describes them.

They assert what torch_npu's shape functions let through, and show that the Ascend workloads pose
the same problems as the portable ones, which `doctor` relies on. They say nothing of what a real
kernel does. Every name here that holds "npu" is an op.
"""

import itertools

import torch
from torch.nn import functional

from opperf_ml.core.rounding import ceil_div

ND = 2
FRACTAL_NZ = 29
PAGE_TOKENS = 128
# The values of `sparse_mode`.
NO_MASK = 0
CAUSAL = 3
BAND = 4
ANY_AGE = 2**30


# Formats and products


def npu_format_cast(weight, acl_format):
    assert weight.is_contiguous()
    packed = weight.clone()
    packed.acl_format = acl_format
    return packed


def get_npu_format(tensor):
    return getattr(tensor, "acl_format", ND)


def npu_dynamic_quant(x):
    scales = x.float().abs().amax(-1) / 127
    return (x / scales[:, None]).round().to(torch.int8), scales


def npu_quant_matmul(x, weight, scale, *, pertoken_scale, bias, output_dtype):
    assert x.dtype == weight.dtype == torch.int8
    assert get_npu_format(weight) == FRACTAL_NZ
    product = x.float() @ weight.float()
    if pertoken_scale is None:
        assert bias.dtype == torch.int32
        return ((product + bias) * scale).to(output_dtype)
    product = product * scale * pertoken_scale[:, None]
    return (product if bias is None else product + bias).to(output_dtype)


def _by_group(rows, weights, counts, scales=None, biases=None):
    """Multiply each group's rows by its weight. Rows past the groups are left, here as zeros."""
    assert len(counts) == len(weights)
    assert counts.sum() <= len(rows)
    groups = rows[: counts.sum()].float().split(counts.tolist())
    pairs = zip(groups, weights.float(), strict=True)
    product = torch.cat([group @ weight for group, weight in pairs])
    if scales is not None:
        product *= scales.repeat_interleave(counts, 0)
    if biases is not None:
        product += biases.repeat_interleave(counts, 0)
    return functional.pad(product, (0, 0, 0, len(rows) - len(product)))


def _counts(running_sums):
    return running_sums.diff(prepend=torch.zeros(1, dtype=torch.int64))


def _int4_by_group(rows, weights, counts, scales, biases):
    """An int32 holds eight weights, and the low half of an int64 holds a scale's fp32 bits."""
    pairs = weights.view(torch.int8)
    nibbles = torch.stack([pairs << 4 >> 4, pairs >> 4], -1).flatten(2)
    float_scales = scales.int().view(torch.float32)[:, 0]
    return _by_group(rows.float() - 8, nibbles, counts, float_scales, biases)


def npu_grouped_matmul(
    x, weight, *, split_item, group_type, group_list_type, group_list, **dequantising
):
    (rows,) = x
    (weights,) = weight
    assert (split_item, group_type, group_list.dtype) == (2, 0, torch.int64)
    assert len(group_list) > 1 or group_list_type == 0
    counts = group_list if group_list_type == 1 else _counts(group_list)
    if not dequantising:
        assert rows.dtype == weights.dtype
        return [_by_group(rows, weights, counts).to(rows.dtype)]
    assert rows.dtype == torch.int8
    (scales,) = dequantising["scale"]
    (row_scales,) = dequantising["per_token_scale"]
    if weights.dtype == torch.int32:
        (biases,) = dequantising["bias"]
        product = _int4_by_group(rows, weights, counts, scales, biases)
    else:
        assert get_npu_format(weights) == FRACTAL_NZ
        product = _by_group(rows, weights, counts, scales)
    return [(product * row_scales[:, None]).to(dequantising["output_dtype"])]


def npu_grouped_matmul_swiglu_quant(*, x, weight, group_list, weight_scale, x_scale):
    assert get_npu_format(weight) == FRACTAL_NZ
    assert weight_scale.dtype == x_scale.dtype == torch.float32
    gated = npu_swiglu(_by_group(x, weight, _counts(group_list), weight_scale) * x_scale[:, None])
    return *npu_dynamic_quant(gated), None


# Vector ops


def npu_quantize(x, scales, offsets, dtype, axis, div_mode):
    assert (dtype, axis, div_mode) == (torch.qint8, -1, False)
    assert scales.shape == x.shape[-1:]
    return (x.float() * scales + offsets).round().clamp(-128, 127).to(torch.int8)


def npu_moe_gating_top_k(logits, k):
    return *logits.softmax(-1).topk(k), None


def npu_moe_init_routing_v2(x, experts, *, active_num, expert_num, quant_mode, **_):
    assert quant_mode == -1
    assert active_num == experts.numel()
    assert experts.dtype == torch.int32
    assert all(len(set(choices)) == len(choices) for choices in experts.tolist())
    routed = torch.cat([x[(experts == expert).any(1)] for expert in range(expert_num)])
    return routed, None, None, None


def npu_moe_token_unpermute(*, permuted_tokens, sorted_indices, probs):
    assert len(permuted_tokens) == len(sorted_indices) == probs.numel()
    assert sorted_indices.min() >= 0
    return (permuted_tokens[sorted_indices].view(*probs.shape, -1) * probs[..., None]).sum(1)


def npu_swiglu(x):
    gate, value = x.chunk(2, -1)
    return functional.silu(gate) * value


def npu_rms_norm(x, gamma, epsilon):
    return _normalised(x, gamma, epsilon), None


def npu_add_rms_norm(x, residual, gamma, epsilon):
    return _normalised(x + residual, gamma, epsilon), None, x + residual


def _normalised(x, gamma, epsilon):
    return functional.rms_norm(x, x.shape[-1:], gamma, epsilon)


def _rotated(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def npu_apply_rotary_pos_emb(query, key, cos, sin, layout):
    batch, length, _, width = key.shape
    assert layout == "BSND"
    assert query.shape[-1] in (64, 128)
    assert cos.shape == (batch, length, 1, width)
    return tuple(x.copy_(_rotated(x, cos, sin)) for x in (query, key))


# Writes to the cache


def npu_kv_rmsnorm_rope_cache(
    kv, gamma, cos, sin, index, k_cache, ckv_cache, *, epsilon, cache_mode
):
    assert cache_mode == "PA"
    assert index.dtype == torch.int64
    assert kv.shape[1:] == (1, 1, 576)
    ckv_cache.flatten(0, 1)[index] = _normalised(kv[:, 0, :, :512], gamma, epsilon)
    in_halves = kv[..., 512:].unflatten(-1, (32, 2)).mT.flatten(-2)
    k_cache.flatten(0, 1)[index] = _rotated(in_halves, cos, sin)[:, 0]


def npu_qkv_rms_norm_rope_cache(
    qkv, q_gamma, k_gamma, cos, sin, index, q_out, k_cache, v_cache, qkv_size, head_counts
):
    batch, length, all_heads, _ = qkv_size
    query_heads, key_heads, _ = head_counts
    assert qkv.shape == (batch * length, all_heads * 128)
    assert sum(head_counts) == all_heads
    assert query_heads % key_heads == 0
    assert k_cache.shape[1:] == v_cache.shape[1:] == (key_heads * 8, PAGE_TOKENS, 16)
    assert index.max() < len(k_cache) * PAGE_TOKENS
    queries = _normalised(qkv.view(len(qkv), -1, 128)[:, :query_heads], q_gamma, 1e-6)
    q_out.copy_(_rotated(queries, cos[:, None], sin[:, None]).flatten(1))


def _npu_reshape_and_cache(*, key, value, key_cache, value_cache, slot_indices):
    assert slot_indices.dtype == torch.int32
    assert key_cache.shape[2:] == key.shape[1:]
    key_cache.flatten(0, 1)[slot_indices] = key
    value_cache.flatten(0, 1)[slot_indices] = value


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slots, cache_mode="PA_NZ"):
    for new, cache in ((key, key_cache), (value, value_cache)):
        assert cache.dim() == (4 if cache_mode == "Norm" else 5)
        assert new.dtype == cache.dtype
        by_slot = cache if cache_mode == "Norm" else cache.permute(0, 3, 1, 2, 4)
        by_slot[slots // PAGE_TOKENS, slots % PAGE_TOKENS] = new.view(len(new), *by_slot.shape[2:])


# Attention


def _split(packed, running_sums):
    """Split packed tokens by request."""
    ends = [0, *map(int, running_sums)]
    assert ends[-1] == len(packed)
    return [packed[start:end] for start, end in itertools.pairwise(ends)]


def _gathered(pool, table, lengths):
    """Read each request's tokens out of its pages."""
    assert pool.is_contiguous()
    assert pool.shape[1] == PAGE_TOKENS
    assert table.dtype == torch.int32
    assert len(table.unique()) == table.numel() <= len(pool)
    assert all(ceil_div(int(length), PAGE_TOKENS) == table.shape[1] for length in lengths)
    return [
        pool[pages].flatten(0, 1)[:length] for pages, length in zip(table, lengths, strict=True)
    ]


def _for_each_head(tokens, kv_heads, heads):
    by_kv_head = tokens.view(len(tokens), kv_heads, -1).float()
    return by_kv_head.repeat_interleave(heads // kv_heads, 1)


def _attend_with_lse(queries, keys, values, scale, sparse_mode=NO_MASK, mask=None, oldest=ANY_AGE):
    """The packed output and log-sum-exp, from lists by request of [tokens, heads, width]."""
    if sparse_mode != NO_MASK:
        assert mask.dtype == torch.int8
        assert torch.equal(mask.bool(), torch.ones(2048, 2048).triu(1).bool())
    outputs = []
    lses = []
    for query, key, value in zip(queries, keys, values, strict=True):
        q_len, heads, width = query.shape
        kv_len = len(key)
        kv_heads = key[0].numel() // width
        key = _for_each_head(key, kv_heads, heads)
        value = _for_each_head(value, kv_heads, heads)
        scores = torch.einsum("qhd,khd->hqk", query.float(), key) * scale
        age = torch.arange(kv_len - q_len, kv_len)[:, None] - torch.arange(kv_len)
        if sparse_mode in (CAUSAL, BAND):
            scores = scores.masked_fill(age < 0, -torch.inf)
        if sparse_mode == BAND:
            scores = scores.masked_fill(age > oldest, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).to(query.dtype))
        lses.append(scores.logsumexp(-1).T)
    return torch.cat(outputs), torch.cat(lses)[..., None].contiguous()


def _attend(*args, **kwargs):
    output, _ = _attend_with_lse(*args, **kwargs)
    return output


def npu_attention_update(lses, outputs, update_type):
    assert all(tensor.dtype == torch.float32 for tensor in (*lses, *outputs))
    assert lses[0].dim() == 1
    return (torch.stack(lses).softmax(0)[..., None] * torch.stack(outputs)).sum(0), None


def npu_fused_infer_attention_score(*, query, key, value, **keywords):
    if keywords["input_layout"] == "BNSD":
        return _attend_to_int8_cache(query, key, value, keywords), None
    if "query_rope" in keywords:
        return _attend_with_rope(query, key, value, keywords)
    return _attend_packed(query, key, value, keywords), None


def _attend_to_int8_cache(query, key, value, keywords):
    def cached(nz_blocks, scales):
        pool = (nz_blocks.permute(0, 3, 1, 2, 4).flatten(3) * scales[:, 0]).contiguous()
        return _gathered(pool, keywords["block_table"], keywords["actual_seq_lengths_kv"])

    keys = cached(key, keywords["key_antiquant_scale"])
    values = cached(value, keywords["value_antiquant_scale"])
    return _attend(query.transpose(1, 2), keys, values, keywords["scale"]).unsqueeze(2)


def _attend_with_rope(query, key, value, keywords):
    assert (query.shape[-1], keywords["query_rope"].shape[-1]) == (128, 64)
    assert keywords.get("block_table") is None
    assert keywords["softmax_lse_flag"] is True
    key_ends = keywords["actual_seq_lengths_kv"]
    return _attend_with_lse(
        _split(torch.cat([query, keywords["query_rope"]], -1), keywords["actual_seq_lengths"]),
        _split(torch.cat([key, keywords["key_rope"]], -1), key_ends),
        _split(value, key_ends),
        keywords["scale"],
        sparse_mode=keywords["sparse_mode"],
        mask=keywords.get("atten_mask"),
    )


def _attend_packed(query, key, value, keywords):
    _, heads, width = query.shape
    assert keywords["input_layout"] == "TND"
    assert keywords["num_heads"] == heads
    assert keywords.get("next_tokens", 0) == 0
    assert key.dim() == 3
    assert key[0].numel() % (keywords["num_key_value_heads"] * width) == 0
    table = keywords.get("block_table")
    lengths = keywords["actual_seq_lengths_kv"]

    def by_request(tokens):
        return _split(tokens, lengths) if table is None else _gathered(tokens, table, lengths)

    return _attend(
        _split(query, keywords["actual_seq_lengths"]),
        by_request(key),
        by_request(value),
        keywords["scale"],
        sparse_mode=keywords["sparse_mode"],
        mask=keywords.get("atten_mask"),
        oldest=keywords.get("pre_tokens", ANY_AGE),
    )


def npu_fused_infer_attention_score_v2(
    query, key, value, *, query_rope, key_rope, input_layout, **keywords
):
    def cached(pool):
        return _gathered(pool.squeeze(1), keywords["block_table"], keywords["actual_seq_kvlen"])

    is_packed = input_layout != "BNSD_NBSD"
    joined = torch.cat([query, query_rope], -1)
    queries = _split(joined, keywords["actual_seq_qlen"]) if is_packed else joined.transpose(1, 2)
    by_head = _attend(
        queries,
        cached(torch.cat([key, key_rope], -1)),
        cached(value),
        keywords["softmax_scale"],
        sparse_mode=keywords["sparse_mode"],
        mask=keywords["atten_mask"],
    ).transpose(0, 1)
    return by_head if is_packed else by_head.unsqueeze(2), None


# Sparse attention


def _visible_keys(query, query_ends, pool, table, lengths):
    """Yield each query's row, with the keys that it sees."""
    assert query_ends.dtype == lengths.dtype == torch.int32
    rows_by_request = _split(range(len(query)), query_ends)
    for rows, keys in zip(rows_by_request, _gathered(pool, table, lengths), strict=True):
        for row in rows:
            later_queries = rows[-1] - row
            yield row, keys[: len(keys) - later_queries, 0]


def npu_lightning_indexer(*, query, key, weights, sparse_count, block_table, **keywords):
    query_ends = keywords["actual_seq_lengths_query"]
    lengths = keywords["actual_seq_lengths_key"]
    indices = torch.full((len(query), 1, sparse_count), -1, dtype=torch.int32)
    for row, keys in _visible_keys(query, query_ends, key, block_table, lengths):
        scores = weights[row].float() @ (query[row].float() @ keys.float().T).relu()
        indices[row, 0, : len(keys)] = scores.argsort(descending=True)[:sparse_count]
    return indices, None


def npu_sparse_flash_attention(
    *, query, key, value, query_rope, key_rope, sparse_indices, block_table, **keywords
):
    assert keywords["attention_mode"] == 2
    assert sparse_indices.dtype == torch.int32
    assert value is key
    queries = torch.cat([query, query_rope], -1).split(1)
    pool = torch.cat([key, key_rope], -1)
    query_ends = keywords["actual_seq_lengths_query"]
    lengths = keywords["actual_seq_lengths_kv"]
    outputs = []
    for row, keys in _visible_keys(query, query_ends, pool, block_table, lengths):
        chosen = sparse_indices[row, 0, : len(keys)]
        padding = sparse_indices[row, 0, len(keys) :]
        assert (chosen >= 0).all()
        assert (padding == -1).all()
        outputs.append(
            _attend([queries[row]], [keys[chosen]], [keys[chosen, :512]], keywords["scale_value"])
        )
    return torch.cat(outputs), None, None


def npu_nsa_compress_attention_infer(
    query, key, value, scale, heads, kv_heads, block_size, topk, *_, **keywords
):
    def cached(pool):
        return _gathered(pool, keywords["block_table"], keywords["actual_cmp_seq_kvlen"])

    first_blocks = torch.arange(topk).int().expand(len(query), kv_heads, topk)
    return _attend(query.split(1), cached(key), cached(value), scale), first_blocks


def npu_nsa_select_attention_infer(
    query, key, value, blocks, scale, heads, kv_heads, block_size, topk, page_tokens, **keywords
):
    chosen = (blocks[:, 0, :, None] * block_size + torch.arange(block_size)).flatten(1)

    def selected(pool):
        by_request = _gathered(pool, keywords["block_table"], keywords["actual_seq_kvlen"])
        return [tokens[indices] for tokens, indices in zip(by_request, chosen, strict=True)]

    return _attend(query, selected(key), selected(value), scale).unsqueeze(1)


# Linear attention


def _delta_rule(query, key, value, states, *, beta, g, scale, actual_seq_lengths):
    """Return the output, and each request's last state."""
    tokens, value_heads, value_dim = value.shape
    _, key_heads, key_dim = key.shape
    assert {x.dtype for x in (query, key, value, states, beta)} == {torch.bfloat16}
    assert g.dtype == torch.float32
    assert actual_seq_lengths.dtype == torch.int32
    assert all(x.is_contiguous() for x in (query, key, value, states, beta, g))
    assert beta.shape == g.shape == (tokens, value_heads)
    assert query.shape == key.shape
    assert states.shape[1:] == (value_heads, value_dim, key_dim)
    query = _for_each_head(query, key_heads, value_heads)
    key = _for_each_head(key, key_heads, value_heads)
    output = torch.empty_like(value)
    last_states = []
    rows_by_request = _split(range(tokens), actual_seq_lengths.cumsum(0))
    for rows, state in zip(rows_by_request, states.float(), strict=True):
        for row in rows:
            state = state * g[row, :, None, None].exp()
            error = value[row] - torch.einsum("hvk,hk->hv", state, key[row])
            state = state + torch.einsum("h,hv,hk->hvk", beta[row].float(), error, key[row])
            output[row] = torch.einsum("hvk,hk->hv", state, query[row]) * scale
        last_states.append(state)
    return output, torch.stack(last_states).to(states.dtype)


def npu_recurrent_gated_delta_rule(query, key, value, state, *, ssm_state_indices, **keywords):
    assert ssm_state_indices.dtype == torch.int32
    assert len(ssm_state_indices.unique()) == len(query)
    output, last_states = _delta_rule(query, key, value, state[ssm_state_indices], **keywords)
    state[ssm_state_indices] = last_states
    return output


def npu_chunk_gated_delta_rule(query, key, value, *, initial_state, **keywords):
    return _delta_rule(query, key, value, initial_state, **keywords)
