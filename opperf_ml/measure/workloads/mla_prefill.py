"""MLA's prefill, with the cache expanded to every head.

Its keys have a rotary part and its values do not, so it is measured as `attention` with a
`head_dim` that is the mean of the two widths.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import Bench
from opperf_ml.measure.workloads.dtypes import activation_type
from opperf_ml.measure.workloads.paging import CAUSAL, NO_MASK, causal_mask, running_sums
from opperf_ml.measure.workloads.workload import Case, Operands

_WIDTH = 128
_ROPE_WIDTH = 64
MEAN_WIDTH = _WIDTH + _ROPE_WIDTH // 2


class _Chunk(NamedTuple):
    """Part of the context: the new tokens, or the prefix before them."""

    keys: Tensor
    key_rope: Tensor
    values: Tensor


def is_mla_prefill(shape: Shape) -> bool:
    """Whether an `attention` shape stands for MLA's prefill."""
    is_prompt = shape["q_len"] > 1 and shape["causal"] and not shape["window"]
    has_mla_heads = shape["head_dim"] == MEAN_WIDTH and shape["heads"] == shape["kv_heads"]
    return bool(is_prompt and has_mla_heads)


def npu(bench: Bench, shape: Shape) -> Case:
    """The new tokens attend to each other, then to the prefix, and the two results are merged."""
    batch = shape["batch"]
    mask = causal_mask(bench)
    query, query_rope = _packed_rows(bench, shape, "query", shape["q_len"], (_WIDTH, _ROPE_WIDTH))
    arguments = {
        "num_heads": shape["heads"],
        "num_key_value_heads": shape["heads"],
        "input_layout": "TND",
        "softmax_lse_flag": True,
        "scale": (_WIDTH + _ROPE_WIDTH) ** -0.5,
        "actual_seq_lengths": running_sums(batch, shape["q_len"]),
    }

    def attend(chunk: _Chunk, causal: bool) -> tuple[Tensor, Tensor]:
        """Return the output, and the log-sum-exp of each row's scores."""
        return bench.ops.npu_fused_infer_attention_score(
            query=query,
            key=chunk.keys,
            value=chunk.values,
            query_rope=query_rope,
            key_rope=chunk.key_rope,
            atten_mask=mask if causal else None,
            sparse_mode=CAUSAL if causal else NO_MASK,
            actual_seq_lengths_kv=running_sums(batch, len(chunk.keys) // batch),
            **arguments,
        )

    def call(*operands: Tensor) -> Tensor:
        new, prefix = _chunks(operands)
        new_output, new_lse = attend(new, causal=True)
        if prefix is None:
            return new_output
        prefix_output, prefix_lse = attend(prefix, causal=False)
        # The merge is in fp32.
        lses = [lse.float().view(-1) for lse in (new_lse, prefix_lse)]
        outputs = [output.float().view(-1, _WIDTH) for output in (new_output, prefix_output)]
        merged = bench.ops.npu_attention_update(lses, outputs, 0)[0]
        return merged.view(query.shape).to(query.dtype)

    return Case(call, operands=lambda: _operands(bench, shape))


def reference(bench: Bench, shape: Shape) -> Case:
    """The same problem in plain torch, as one attention over the whole context."""
    q_len = shape["q_len"]
    kv_len = shape["kv_len"]

    def by_head(*parts: Tensor) -> Tensor:
        """Join packed rows side by side, as [batch, heads, length, width]."""
        return torch.cat(parts, dim=-1).unflatten(0, (shape["batch"], -1)).transpose(1, 2)

    query = by_head(*_packed_rows(bench, shape, "query", q_len, (_WIDTH, _ROPE_WIDTH)))
    visible = torch.ones(q_len, kv_len, dtype=torch.bool).tril(kv_len - q_len)

    def call(*operands: Tensor) -> Tensor:
        new, prefix = _chunks(operands)
        context = [new] if prefix is None else [prefix, new]
        keys = torch.cat([by_head(chunk.keys, chunk.key_rope) for chunk in context], dim=2)
        values = torch.cat([by_head(chunk.values) for chunk in context], dim=2)
        output = scaled_dot_product_attention(query, keys, values, visible)
        return output.transpose(1, 2).flatten(0, 1)

    return Case(call, operands=lambda: _operands(bench, shape))


def _operands(bench: Bench, shape: Shape) -> Operands:
    """The tensors of the new tokens' chunk, then those of the prefix if there is one."""
    widths = (_WIDTH, _ROPE_WIDTH, _WIDTH)
    tensors = _packed_rows(bench, shape, "new", shape["q_len"], widths)
    prefix_length = shape["kv_len"] - shape["q_len"]
    if prefix_length:
        tensors += _packed_rows(bench, shape, "prefix", prefix_length, widths)
    return tuple(tensors)


def _chunks(operands: Operands) -> tuple[_Chunk, _Chunk | None]:
    """Sort the tensors of `_operands` into the new tokens and the prefix."""
    keys, key_rope, values, *prefix = operands
    return _Chunk(keys, key_rope, values), _Chunk(*prefix) if prefix else None


def _packed_rows(
    bench: Bench, shape: Shape, name: str, length: int, widths: tuple[int, ...]
) -> list[Tensor]:
    """A tensor of [batch x length, heads, width] for each of the widths."""
    size = (shape["batch"] * length, shape["heads"])
    return [
        bench.normal(f"{name} {index}", (*size, width), activation_type(shape))
        for index, width in enumerate(widths)
    ]
