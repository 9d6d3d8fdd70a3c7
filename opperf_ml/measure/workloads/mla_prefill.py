"""MLA's prefill, with the cache expanded to every head. It is `attention` at the mean of its two widths."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import Bench, Case, activation_type
from opperf_ml.measure.workloads.paging import causal_mask, running_sums

_WIDTH, _ROPE = 128, 64
MEAN_WIDTH = _WIDTH + _ROPE // 2  # Keys have the rotary part too, and values do not.


def is_mla_prefill(shape: Shape) -> bool:
    is_prompt = shape["q_len"] > 1 and shape["causal"] and not shape["window"]
    return bool(
        is_prompt and shape["head_dim"] == MEAN_WIDTH and shape["heads"] == shape["kv_heads"]
    )


def _rows(
    bench: Bench, shape: Shape, name: str, length: int, widths: tuple[int, ...]
) -> list[Tensor]:
    size, dtype = (shape["batch"] * length, shape["heads"]), activation_type(shape)
    return [
        bench.normal(f"{name} {place}", (*size, width), dtype) for place, width in enumerate(widths)
    ]


def _operands(bench: Bench, shape: Shape) -> tuple[Tensor, ...]:
    """Keys, their rotary part and values: of the new tokens, then of the prefix if there is one."""
    lengths = {"new": shape["q_len"], "prefix": shape["kv_len"] - shape["q_len"]}
    parts = (
        _rows(bench, shape, name, length, (_WIDTH, _ROPE, _WIDTH))
        for name, length in lengths.items()
        if length
    )
    return tuple(each for part in parts for each in part)


def on_npu(bench: Bench, shape: Shape) -> Case:
    """The new tokens attend to each other, then to the prefix as one chunk, and the two are merged in fp32."""
    batch, heads, mask = shape["batch"], shape["heads"], causal_mask(bench)
    query, query_rope = _rows(bench, shape, "query", shape["q_len"], (_WIDTH, _ROPE))
    options = {
        "num_heads": heads,
        "num_key_value_heads": heads,
        "input_layout": "TND",
        "softmax_lse_flag": True,
    }
    options |= {
        "scale": (_WIDTH + _ROPE) ** -0.5,
        "actual_seq_lengths": running_sums(batch, shape["q_len"]),
    }

    def attend(
        keys: Tensor, key_rope: Tensor, values: Tensor, causal: bool
    ) -> tuple[Tensor, Tensor]:
        return bench.ops.npu_fused_infer_attention_score(
            query=query, key=keys, value=values, query_rope=query_rope, key_rope=key_rope,
            atten_mask=mask if causal else None, sparse_mode=3 if causal else 0,
            actual_seq_lengths_kv=running_sums(batch, len(keys) // batch), **options,
        )  # fmt: skip

    def call(keys: Tensor, key_rope: Tensor, values: Tensor, *prefix: Tensor) -> Tensor:
        own = attend(keys, key_rope, values, causal=True)
        if not prefix:
            return own[0]
        outputs, weights = zip(
            own, attend(prefix[0], prefix[1], prefix[2], causal=False), strict=True
        )
        flat = (
            [each.float().view(-1) for each in weights],
            [each.float().view(-1, _WIDTH) for each in outputs],
        )
        return bench.ops.npu_attention_update(*flat, 0)[0].view(query.shape).to(query.dtype)

    return Case(call, lambda: _operands(bench, shape))


def reference(bench: Bench, shape: Shape) -> Case:
    def by_head(*parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=-1).unflatten(0, (shape["batch"], -1)).transpose(1, 2)

    query = by_head(*_rows(bench, shape, "query", shape["q_len"], (_WIDTH, _ROPE)))
    seen = torch.ones(shape["q_len"], shape["kv_len"], dtype=torch.bool).tril(
        shape["kv_len"] - shape["q_len"]
    )

    def call(*operands: Tensor) -> Tensor:
        pieces = [operands[start : start + 3] for start in reversed(range(0, len(operands), 3))]
        keys = torch.cat([by_head(key, rope) for key, rope, _ in pieces], dim=2)
        values = torch.cat([by_head(value) for _, _, value in pieces], dim=2)
        return scaled_dot_product_attention(query, keys, values, seen).transpose(1, 2).flatten(0, 1)

    return Case(call, lambda: _operands(bench, shape))
