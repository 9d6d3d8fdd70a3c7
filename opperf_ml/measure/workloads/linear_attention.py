"""The gated delta rule, on queries and keys that are already normalised. Every call gives (output, final state).

A value head's state S is [value_dim, key_dim]. A token decays it, moves S @ key towards the value by the share beta,
and reads S @ query. The state is fp32 in plain torch, and bf16 on Ascend, where the ops take nothing else.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import (
    FLOATS,
    Bench,
    Case,
    Workload,
    activation_type,
    dtype_objection,
    element_bytes,
    first_broken,
)

_CHUNK = 64


class _Tokens(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    beta: Tensor
    log_decay: Tensor


def _tokens(bench: Bench, shape: Shape) -> _Tokens:
    """Each is [tokens, heads, width]; the gates are one wide.

    Unit keys and gates below one keep the state bounded however often it is updated. The decay is slow, since a
    fast one gives subnormal numbers within a chunk, and a CPU is slow on those.
    """
    count, dtype = shape["batch"] * shape["q_len"], activation_type(shape)
    keyed, valued = (count, shape["key_heads"], shape["key_dim"]), (count, shape["value_heads"])

    def unit(name: str) -> Tensor:
        return functional.normalize(bench.normal(name, keyed, torch.float32), dim=-1).to(dtype)

    def share(name: str) -> Tensor:
        return bench.normal(name, (*valued, 1), torch.float32).sigmoid()

    value = bench.normal("value", (*valued, shape["value_dim"]), dtype)
    return _Tokens(unit("query"), unit("key"), value, share("beta").to(dtype), share("decay") / -32)


def _state(bench: Bench, shape: Shape, dtype: torch.dtype) -> Tensor:
    size = shape["batch"], shape["value_heads"], shape["value_dim"], shape["key_dim"]
    return bench.normal("state", size, dtype, shape["key_dim"] ** -0.5)


def _npu(bench: Bench, shape: Shape) -> Case:
    query, key, value, beta, log_decay = _tokens(bench, shape)
    options = {
        "beta": beta.squeeze(-1),
        "g": log_decay.squeeze(-1),
        "scale": shape["key_dim"] ** -0.5,
        "actual_seq_lengths": bench.integers(
            [shape["q_len"]] * shape["batch"]
        ),  # Not running sums, as elsewhere.
    }
    slots = bench.integers(torch.arange(shape["batch"]))

    def step(state: Tensor) -> tuple[Tensor, Tensor]:
        update = bench.ops.npu_recurrent_gated_delta_rule
        return update(query, key, value, state, ssm_state_indices=slots, **options), state

    return Case(
        step
        if shape["q_len"] == 1
        else lambda state: bench.ops.npu_chunk_gated_delta_rule(
            query, key, value, initial_state=state, **options
        ),
        lambda: (_state(bench, shape, torch.bfloat16),),
        lambda outputs: outputs[0],
    )


def _in_chunks(packed: Tensor, shape: Shape, rows: int) -> Tensor:
    """[chunks, batch, key heads, heads to a key head, rows, width]. The zeros that pad it leave the state as it is."""
    by_request = packed.view(
        shape["batch"], shape["q_len"], shape["key_heads"], -1, packed.shape[-1]
    )
    padded = functional.pad(by_request, (0, 0, 0, 0, 0, 0, 0, -shape["q_len"] % rows))
    return padded.unflatten(1, (-1, rows)).permute(1, 0, 3, 4, 2, 5).contiguous()


def _recurrent(tokens: _Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    """Updates the state in place."""
    query, key, value, beta, log_decay = (part[0].float() for part in tokens)
    state.mul_(log_decay.exp())
    state.addcmul_(((value - key @ state.mT) * beta).mT, key)
    output = (query * query.shape[-1] ** -0.5) @ state.mT
    return output.to(tokens.value.dtype).unsqueeze(0), state


def _chunked(tokens: _Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    """Leaves the given state alone, as the Ascend op does."""
    query, key, value, beta, log_decay = tokens
    dtype, query = value.dtype, query * query.shape[-1] ** -0.5
    elapsed = log_decay.cumsum(-2)
    from_start, to_end = elapsed.exp(), (elapsed[..., -1:, :] - elapsed).exp()
    between = (elapsed - elapsed.mT).exp_().tril_()
    # What a token writes depends on what the chunk's earlier tokens wrote: a triangular system.
    mixing = torch.linalg.solve_triangular(
        between * beta * (key @ key.mT),
        beta.float().squeeze(-1).diag_embed(),
        upper=False,
        unitriangular=True,
    ).to(dtype)
    writes, erasing = mixing @ value, mixing @ (key * from_start.to(dtype))
    reading, writing = query * from_start.to(dtype), key * to_end.to(dtype)
    output = torch.empty_like(value)
    for chunk in range(len(value)):
        held = state.to(dtype).mT
        writes[chunk].sub_(erasing[chunk] @ held)
        torch.matmul(reading[chunk], held, out=output[chunk])
        state = (state * from_start[chunk, ..., -1:, :]).add_(writes[chunk].mT @ writing[chunk])
    return output.add_(between.mul_(query @ key.mT).to(dtype) @ writes), state


def _portable(bench: Bench, shape: Shape) -> Case:
    rule, rows = (_recurrent, 1) if shape["q_len"] == 1 else (_chunked, _CHUNK)
    tokens = _Tokens(*(_in_chunks(part, shape, rows) for part in _tokens(bench, shape)))

    def result(outputs: tuple[Tensor, Tensor]) -> Tensor:
        padded = outputs[0].flatten(2, 3).permute(1, 0, 3, 2, 4).flatten(1, 2)
        return padded[:, : shape["q_len"]].flatten(0, 1)

    return Case(
        lambda state: rule(tokens, state),
        lambda: (_state(bench, shape, torch.float32).unflatten(1, (shape["key_heads"], -1)),),
        result,
    )


def _objection(bench: Bench, shape: Shape) -> str:
    if not bench.on_npu:
        return dtype_objection(shape, tuple(FLOATS))
    heads, widths = shape["value_heads"], (shape["key_dim"], shape["value_dim"])
    recurrent = {
        "npu_recurrent_gated_delta_rule needs torch-npu 2.9 or later": "recurrent_delta"
        in bench.abilities,
        "npu_recurrent_gated_delta_rule takes up to 256 value heads": heads <= 256,
        "npu_recurrent_gated_delta_rule takes key_dim and value_dim up to 256": max(widths) <= 256,
    }
    # The chunk op's page also limits a request to 8 tokens, like the recurrent op's, but its own example has 100.
    chunked = {
        "q_len above 1 needs npu_chunk_gated_delta_rule, of torch-npu 2.10.0.post4 or later": "chunk_delta"
        in bench.abilities,
        "npu_chunk_gated_delta_rule takes up to 64 value heads": heads <= 64,
        "npu_chunk_gated_delta_rule takes key_dim and value_dim 128": widths == (128, 128),
    }
    return dtype_objection(shape, ("bf16",)) or first_broken(
        recurrent if shape["q_len"] == 1 else chunked
    )


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    q_len, key_dim, value_dim, size = (
        shape["q_len"],
        shape["key_dim"],
        shape["value_dim"],
        element_bytes(shape),
    )
    rows, state = 1 if q_len == 1 else -(-q_len // _CHUNK) * _CHUNK, key_dim * value_dim
    keys = shape["key_heads"] * rows * key_dim * (size + 8)  # They are normalised in fp32.
    if q_len == 1:
        per_head = state * (2 if bench.on_npu else 4) + 4 * (key_dim + 4 * value_dim)
    elif bench.on_npu:  # The op's workspace is not documented. This allows a state and a score block for each chunk.
        per_head = 2 * (2 * state + rows * (state / _CHUNK + _CHUNK + 2 * value_dim))
    else:
        per_head = state * (12 + 3 * size) + rows * (
            size * (3 * key_dim + 4 * value_dim) + 14 * _CHUNK
        )
    return shape["batch"] * (keys + shape["value_heads"] * per_head)


WORKLOAD = Workload(
    _npu,
    _portable,
    _objection,
    _memory_bytes,
    examples=tuple(
        {"batch": 2, "q_len": q_len, "key_heads": 2, "value_heads": 4, "dtype": "bf16"}
        for q_len in (1, 100)
    ),
)
