"""The torch_npu ops in plain torch, as their documentation describes them.

They assert what torch_npu's shape functions let through, and show that the Ascend workloads pose the same
problems as the portable ones, which `doctor` relies on. They say nothing of what a real kernel does.
"""

import itertools

import torch
from torch.nn import functional


def npu_format_cast(weight, acl_format):
    assert weight.is_contiguous()
    packed = weight.clone()
    packed.acl_format = acl_format
    return packed


def get_npu_format(tensor):
    return getattr(tensor, "acl_format", 2)


def npu_dynamic_quant(x):
    scales = x.float().abs().amax(-1) / 127
    return (x / scales[:, None]).round().to(torch.int8), scales


def npu_quant_matmul(x, weight, scale, *, pertoken_scale, bias, output_dtype):
    assert x.dtype == weight.dtype == torch.int8 and get_npu_format(weight) == 29
    product = x.float() @ weight.float()
    if pertoken_scale is None:
        assert bias.dtype == torch.int32
        return ((product + bias) * scale).to(output_dtype)
    product = product * scale * pertoken_scale[:, None]
    return (product if bias is None else product + bias).to(output_dtype)


def _by_group(rows, weights, counts, scales=None, biases=None):
    """Rows past the groups are left as they lie, here as zeros."""
    assert len(counts) == len(weights) and counts.sum() <= len(rows)
    pairs = zip(rows[: counts.sum()].float().split(counts.tolist()), weights.float(), strict=True)
    product = torch.cat([piece @ own for piece, own in pairs])
    product *= 1 if scales is None else scales.repeat_interleave(counts, 0)
    product += 0 if biases is None else biases.repeat_interleave(counts, 0)
    return functional.pad(product, (0, 0, 0, len(rows) - len(product)))


def _counts(running_sums):
    return running_sums.diff(prepend=torch.zeros(1, dtype=torch.int64))


def npu_grouped_matmul(x, weight, *, split_item, group_type, group_list_type, group_list, **o):
    (rows,), (weights,) = x, weight
    assert (split_item, group_type, group_list.dtype) == (2, 0, torch.int64)
    assert len(group_list) > 1 or group_list_type == 0
    counts = group_list if group_list_type else _counts(group_list)
    if not o:
        assert rows.dtype == weights.dtype
        return [_by_group(rows, weights, counts).to(rows.dtype)]
    assert rows.dtype == torch.int8
    if (
        weights.dtype == torch.int32
    ):  # Eight int4 each, and a scale's fp32 bits in the low half of an int64.
        pairs, scales = weights.view(torch.int8), o["scale"][0].int().view(torch.float32)[:, 0]
        nibbles = torch.stack([pairs << 4 >> 4, pairs >> 4], -1).flatten(2)
        product = _by_group(rows.float() - 8, nibbles, counts, scales, o["bias"][0])
    else:
        assert get_npu_format(weights) == 29
        product = _by_group(rows, weights, counts, o["scale"][0])
    return [(product * o["per_token_scale"][0][:, None]).to(o["output_dtype"])]


def npu_grouped_matmul_swiglu_quant(*, x, weight, group_list, weight_scale, x_scale):
    assert get_npu_format(weight) == 29 and weight_scale.dtype == x_scale.dtype == torch.float32
    gated = npu_swiglu(_by_group(x, weight, _counts(group_list), weight_scale) * x_scale[:, None])
    return *npu_dynamic_quant(gated), None


def npu_quantize(x, scales, offsets, dtype, axis, div_mode):
    assert (dtype, axis, div_mode) == (torch.qint8, -1, False) and scales.shape == x.shape[-1:]
    return (x.float() * scales + offsets).round().clamp(-128, 127).to(torch.int8)


def npu_moe_gating_top_k(logits, k):
    return *logits.softmax(-1).topk(k), None


def npu_moe_init_routing_v2(x, experts, *, active_num, expert_num, quant_mode, **o):
    assert quant_mode == -1 and active_num == experts.numel() and experts.dtype == torch.int32
    assert all(len(set(own)) == len(own) for own in experts.tolist())
    return (
        torch.cat([x[(experts == expert).any(1)] for expert in range(expert_num)]),
        None,
        None,
        None,
    )


def _turned(x, cos, sin):
    return x * cos + torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1) * sin


def npu_kv_rmsnorm_rope_cache(
    kv, gamma, cos, sin, index, k_cache, ckv_cache, *, epsilon, cache_mode
):
    assert cache_mode == "PA" and index.dtype == torch.int64 and kv.shape[1:] == (1, 1, 576)
    ckv_cache.flatten(0, 1)[index] = npu_rms_norm(kv[:, 0, :, :512], gamma, epsilon)[0]
    k_cache.flatten(0, 1)[index] = _turned(
        kv[..., 512:].unflatten(-1, (32, 2)).mT.flatten(-2), cos, sin
    )[:, 0]


def npu_qkv_rms_norm_rope_cache(
    qkv, q_gamma, k_gamma, cos, sin, index, q_out, k_cache, v_cache, size, heads
):
    assert (
        qkv.shape == (size[0] * size[1], size[2] * 128)
        and sum(heads) == size[2]
        and heads[0] % heads[1] == 0
    )
    assert (
        k_cache.shape[1:] == v_cache.shape[1:] == (heads[1] * 8, 128, 16)
        and index.max() < len(k_cache) * 128
    )
    queries = qkv.view(len(qkv), -1, 128)[:, : heads[0]]
    q_out.copy_(
        _turned(npu_rms_norm(queries, q_gamma, 1e-6)[0], cos[:, None], sin[:, None]).flatten(1)
    )


def npu_swiglu(x):
    gate, value = x.chunk(2, -1)
    return functional.silu(gate) * value


def npu_moe_token_unpermute(*, permuted_tokens, sorted_indices, probs):
    assert (
        len(permuted_tokens) == len(sorted_indices) == probs.numel() and sorted_indices.min() >= 0
    )
    return (permuted_tokens[sorted_indices].view(*probs.shape, -1) * probs[..., None]).sum(1)


def npu_rms_norm(x, gamma, epsilon):
    return functional.rms_norm(x, x.shape[-1:], gamma, epsilon), None


def npu_add_rms_norm(x, residual, gamma, epsilon):
    return *npu_rms_norm(x + residual, gamma, epsilon), x + residual


def npu_apply_rotary_pos_emb(query, key, cos, sin, layout):
    assert (
        layout == "BSND"
        and query.shape[3] in (64, 128)
        and cos.shape == (*key.shape[:2], 1, key.shape[3])
    )
    return tuple(x.copy_(_turned(x, cos, sin)) for x in (query, key))


def _npu_reshape_and_cache(*, key, value, key_cache, value_cache, slot_indices):
    assert slot_indices.dtype == torch.int32 and key_cache.shape[2:] == key.shape[1:]
    key_cache.flatten(0, 1)[slot_indices], value_cache.flatten(0, 1)[slot_indices] = key, value


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slots, cache_mode="PA_NZ"):
    for new, cache in ((key, key_cache), (value, value_cache)):
        by_slot = cache if cache_mode == "Norm" else cache.permute(0, 3, 1, 2, 4)
        assert cache.dim() == (4 if cache_mode == "Norm" else 5) and new.dtype == cache.dtype
        by_slot[slots // 128, slots % 128] = new.view(len(new), *by_slot.shape[2:])


def npu_attention_update(lse, outputs, update_type):
    assert all(each.dtype == torch.float32 for each in (*lse, *outputs)) and lse[0].dim() == 1
    return (torch.stack(lse).softmax(0)[..., None] * torch.stack(outputs)).sum(0), None


def _split(packed, running_sums):
    ends = [0, *map(int, running_sums)]
    assert ends[-1] == len(packed)
    return [packed[start:end] for start, end in itertools.pairwise(ends)]


def _gathered(pool, table, lengths):
    assert pool.is_contiguous() and pool.shape[1] == 128
    assert table.dtype == torch.int32 and len(table.unique()) == table.numel() <= len(pool)
    assert all(-(-int(length) // 128) == table.shape[1] for length in lengths)
    return [
        pool[pages].flatten(0, 1)[:length] for pages, length in zip(table, lengths, strict=True)
    ]


def _attend(queries, keys, values, scale, sparse_mode=0, mask=None, behind=2**30, with_lse=False):
    """Lists by request of [tokens, heads, width]."""
    if sparse_mode:
        assert mask.dtype == torch.int8 and torch.equal(
            mask.bool(), torch.ones(2048, 2048).triu(1).bool()
        )
    outputs, lse = [], []
    for query, key, value in zip(queries, keys, values, strict=True):
        key, value = (
            x.view(len(x), key[0].numel() // query.shape[2], -1).float() for x in (key, value)
        )
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        age = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
        hidden = ((age < 0) & (sparse_mode >= 3)) | ((age > behind) & (sparse_mode == 4))
        scores = (torch.einsum("qhd,khd->hqk", query.float(), key) * scale).masked_fill(
            hidden, -torch.inf
        )
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).to(query.dtype))
        lse.append(scores.logsumexp(-1).T)
    return (
        (torch.cat(outputs), torch.cat(lse)[..., None].contiguous())
        if with_lse
        else torch.cat(outputs)
    )


def npu_fused_infer_attention_score(*, query, key, value, block_table=None, atten_mask=None, **o):
    if o["input_layout"] == "BNSD":  # An int8 cache in NZ blocks.
        pools = [
            (
                pool.permute(0, 3, 1, 2, 4).flatten(3) * o[f"{name}_antiquant_scale"][:, 0]
            ).contiguous()
            for name, pool in (("key", key), ("value", value))
        ]
        cached = [_gathered(pool, block_table, o["actual_seq_lengths_kv"]) for pool in pools]
        return _attend(query.transpose(1, 2), *cached, o["scale"]).unsqueeze(2), None
    if "query_rope" in o:
        assert (query.shape[2], o["query_rope"].shape[2], block_table, o["softmax_lse_flag"]) == (
            128,
            64,
            None,
            True,
        )
        queries = _split(torch.cat([query, o["query_rope"]], -1), o["actual_seq_lengths"])
        keys, values = (
            _split(x, o["actual_seq_lengths_kv"])
            for x in (torch.cat([key, o["key_rope"]], -1), value)
        )
        return _attend(
            queries, keys, values, o["scale"], o["sparse_mode"], atten_mask, with_lse=True
        )
    assert (
        o["input_layout"] == "TND"
        and query.shape[1] == o["num_heads"]
        and o.get("next_tokens", 0) == 0
    )
    assert key.dim() == 3 and key[0].numel() % (o["num_key_value_heads"] * query.shape[2]) == 0
    lengths = o["actual_seq_lengths_kv"]
    cached = [
        _split(x, lengths) if block_table is None else _gathered(x, block_table, lengths)
        for x in (key, value)
    ]
    queries = _split(query, o["actual_seq_lengths"])
    return _attend(
        queries, *cached, o["scale"], o["sparse_mode"], atten_mask, o.get("pre_tokens", 2**30)
    ), None


def npu_fused_infer_attention_score_v2(
    query, key, value, *, query_rope, key_rope, input_layout, **o
):
    whole = torch.cat([query, query_rope], -1)
    queries = (
        whole.transpose(1, 2)
        if input_layout == "BNSD_NBSD"
        else _split(whole, o["actual_seq_qlen"])
    )
    pools = (torch.cat([key, key_rope], -1).squeeze(1), value.squeeze(1))
    cached = [_gathered(pool, o["block_table"], o["actual_seq_kvlen"]) for pool in pools]
    output = _attend(
        queries, *cached, o["softmax_scale"], o["sparse_mode"], o["atten_mask"]
    ).transpose(0, 1)
    return output.unsqueeze(2) if input_layout == "BNSD_NBSD" else output, None


def _tokens(query, ends, pool, table, lengths):
    """(row, the keys that it sees) for each query."""
    assert ends.dtype == lengths.dtype == torch.int32
    for rows, keys in zip(
        _split(range(len(query)), ends), _gathered(pool, table, lengths), strict=True
    ):
        yield from ((row, keys[: len(keys) - (rows[-1] - row), 0]) for row in rows)


def npu_lightning_indexer(
    *, query, key, weights, actual_seq_lengths_query, actual_seq_lengths_key, **o
):
    indices = torch.full((len(query), 1, o["sparse_count"]), -1, dtype=torch.int32)
    for row, keys in _tokens(
        query, actual_seq_lengths_query, key, o["block_table"], actual_seq_lengths_key
    ):
        scores = weights[row].float() @ (query[row].float() @ keys.float().T).relu()
        indices[row, 0, : len(keys)] = scores.argsort(descending=True)[: o["sparse_count"]]
    return indices, None


def npu_sparse_flash_attention(*, query, key, value, query_rope, key_rope, sparse_indices, **o):
    assert o["attention_mode"] == 2 and sparse_indices.dtype == torch.int32 and value is key
    whole, pool, outputs = torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1), []
    for row, keys in _tokens(
        query, o["actual_seq_lengths_query"], pool, o["block_table"], o["actual_seq_lengths_kv"]
    ):
        valid, padding = sparse_indices[row, 0, : len(keys)], sparse_indices[row, 0, len(keys) :]
        assert (valid >= 0).all() and (padding == -1).all()
        outputs.append(
            _attend([whole[row : row + 1]], [keys[valid]], [keys[valid, :512]], o["scale_value"])
        )
    return torch.cat(outputs), None, None


def npu_nsa_compress_attention_infer(
    query, key, value, scale, heads, kv_heads, size, count, *_, **o
):
    cached = [_gathered(pool, o["block_table"], o["actual_cmp_seq_kvlen"]) for pool in (key, value)]
    return _attend(query.split(1), *cached, scale), torch.arange(count).int().expand(
        len(query), kv_heads, count
    )


def npu_nsa_select_attention_infer(
    query, key, value, blocks, scale, heads, kv_heads, size, count, page, **o
):
    chosen = (blocks[:, 0, :, None] * size + torch.arange(size)).flatten(1)
    cached = [_gathered(pool, o["block_table"], o["actual_seq_kvlen"]) for pool in (key, value)]
    selected = [[rows[own] for rows, own in zip(each, chosen, strict=True)] for each in cached]
    return _attend(query, *selected, scale).unsqueeze(1)


def _delta_rule(query, key, value, states, *, beta, g, scale, actual_seq_lengths):
    """The output, and each request's last state."""
    assert {x.dtype for x in (query, key, value, states, beta)} == {
        torch.bfloat16
    } and g.dtype == torch.float32
    assert all(x.is_contiguous() for x in (query, key, value, states, beta, g))
    assert actual_seq_lengths.dtype == torch.int32 and beta.shape == g.shape == value.shape[:2]
    assert query.shape == key.shape and states.shape[1:] == (*value.shape[1:], key.shape[2])
    query, key = (
        x.float().repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key)
    )
    output, last = torch.empty_like(value), []
    for rows, state in zip(
        _split(range(len(value)), actual_seq_lengths.cumsum(0)), states.float(), strict=True
    ):
        for row in rows:
            state = state * g[row, :, None, None].exp()
            error = value[row] - torch.einsum("hvk,hk->hv", state, key[row])
            state = state + torch.einsum("h,hv,hk->hvk", beta[row].float(), error, key[row])
            output[row] = torch.einsum("hvk,hk->hv", state, query[row]) * scale
        last.append(state)
    return output, torch.stack(last).to(states.dtype)


def npu_recurrent_gated_delta_rule(query, key, value, state, *, ssm_state_indices, **o):
    assert ssm_state_indices.dtype == torch.int32 and len(ssm_state_indices.unique()) == len(query)
    output, state[ssm_state_indices] = _delta_rule(query, key, value, state[ssm_state_indices], **o)
    return output


def npu_chunk_gated_delta_rule(query, key, value, *, initial_state, **o):
    return _delta_rule(query, key, value, initial_state, **o)
