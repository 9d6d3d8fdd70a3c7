"""The gated delta rule, on queries and keys that are already normalised.

A value head's state S is [value_dim, key_dim]. A token decays it, moves S @ key towards the value
by the share beta, and reads S @ query. The state is fp32 in plain torch, and bf16 on Ascend, where
the ops take nothing else. Every call returns the output and the final state.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from opperf_ml.core.fields import Shape
from opperf_ml.core.rounding import next_multiple
from opperf_ml.measure.workloads.bench import Bench
from opperf_ml.measure.workloads.dtypes import FLOATS, activation_type, element_bytes
from opperf_ml.measure.workloads.workload import Case, Operands, Workload, dtype_objection

_CHUNK_TOKENS = 64
# The state takes at least this many tokens to decay by a factor of e. A fast decay would give
# subnormal numbers within a chunk, and a CPU is slow on those.
_DECAY_TOKENS = 32

_OutputAndState = tuple[Tensor, Tensor]


class _Tokens(NamedTuple):
    """The inputs of the rule. The two gates, `beta` and `log_decay`, are one wide."""

    query: Tensor
    key: Tensor
    value: Tensor
    beta: Tensor
    log_decay: Tensor


def _tokens(bench: Bench, shape: Shape) -> _Tokens:
    """Make the inputs, each [tokens, heads, width].

    Unit keys and gates below one keep the state bounded however often it is updated.
    """
    count = shape["batch"] * shape["q_len"]
    dtype = activation_type(shape)

    def unit_vectors(name: str) -> Tensor:
        size = (count, shape["key_heads"], shape["key_dim"])
        return functional.normalize(bench.normal(name, size, torch.float32), dim=-1).to(dtype)

    def gate(name: str) -> Tensor:
        return bench.normal(name, (count, shape["value_heads"], 1), torch.float32).sigmoid()

    return _Tokens(
        value=bench.normal("value", (count, shape["value_heads"], shape["value_dim"]), dtype),
        query=unit_vectors("query"),
        key=unit_vectors("key"),
        beta=gate("beta").to(dtype),
        log_decay=gate("decay") / -_DECAY_TOKENS,
    )


def _state(bench: Bench, shape: Shape, dtype: torch.dtype) -> Tensor:
    size = (shape["batch"], shape["value_heads"], shape["value_dim"], shape["key_dim"])
    return bench.normal("state", size, dtype, scale=shape["key_dim"] ** -0.5)


def _npu(bench: Bench, shape: Shape) -> Case:
    query, key, value, beta, log_decay = _tokens(bench, shape)
    arguments = {
        "beta": beta.squeeze(-1),
        "g": log_decay.squeeze(-1),
        "scale": shape["key_dim"] ** -0.5,
        # These ops take plain lengths, where the others take running sums.
        "actual_seq_lengths": bench.integers([shape["q_len"]] * shape["batch"]),
    }
    state_indices = bench.integers(torch.arange(shape["batch"]))

    def recurrent(state: Tensor) -> _OutputAndState:
        output = bench.ops.npu_recurrent_gated_delta_rule(
            query, key, value, state, ssm_state_indices=state_indices, **arguments
        )
        return output, state

    def chunked(state: Tensor) -> _OutputAndState:
        return bench.ops.npu_chunk_gated_delta_rule(
            query, key, value, initial_state=state, **arguments
        )

    return Case(
        recurrent if shape["q_len"] == 1 else chunked,
        operands=lambda: (_state(bench, shape, torch.bfloat16),),
        result=lambda output_and_state: output_and_state[0],
    )


def _portable(bench: Bench, shape: Shape) -> Case:
    is_decode = shape["q_len"] == 1
    rule = _recurrent if is_decode else _chunked
    chunk_tokens = 1 if is_decode else _CHUNK_TOKENS
    tokens = _Tokens._make(_in_chunks(part, shape, chunk_tokens) for part in _tokens(bench, shape))

    def operands() -> Operands:
        return (_state(bench, shape, torch.float32).unflatten(1, (shape["key_heads"], -1)),)

    def packed_output(output_and_state: _OutputAndState) -> Tensor:
        output, _ = output_and_state
        by_request = output.flatten(2, 3).permute(1, 0, 3, 2, 4).flatten(1, 2)
        return by_request[:, : shape["q_len"]].flatten(0, 1)

    return Case(lambda state: rule(tokens, state), operands, result=packed_output)


def _in_chunks(packed: Tensor, shape: Shape, chunk_tokens: int) -> Tensor:
    """Lay an input out as [chunks, batch, key heads, heads to a key head, chunk_tokens, width].

    The zeros that pad the last chunk leave the state as it is.
    """
    _, _, width = packed.shape
    by_request = packed.view(shape["batch"], shape["q_len"], shape["key_heads"], -1, width)
    missing_tokens = -shape["q_len"] % chunk_tokens
    padded = functional.pad(by_request, (0, 0, 0, 0, 0, 0, 0, missing_tokens))
    return padded.unflatten(1, (-1, chunk_tokens)).permute(1, 0, 3, 4, 2, 5).contiguous()


def _recurrent(tokens: _Tokens, state: Tensor) -> _OutputAndState:
    """Apply the rule for one token, and update the state in place."""
    query, key, value, beta, log_decay = (chunks[0].float() for chunks in tokens)
    state.mul_(log_decay.exp())
    state.addcmul_(((value - key @ state.mT) * beta).mT, key)
    output = (query * query.shape[-1] ** -0.5) @ state.mT
    return output.to(tokens.value.dtype).unsqueeze(0), state


class _Decays(NamedTuple):
    """How much of the state survives within a chunk.

    Attributes:
        from_start: From the chunk's start up to each token.
        to_end: From each token to the chunk's end.
        between: From each token (a column) to each later one (a row).
    """

    from_start: Tensor
    to_end: Tensor
    between: Tensor


def _decays(log_decay: Tensor) -> _Decays:
    elapsed = log_decay.cumsum(-2)
    return _Decays(
        from_start=elapsed.exp(),
        to_end=(elapsed[..., -1:, :] - elapsed).exp(),
        between=(elapsed - elapsed.mT).exp_().tril_(),
    )


def _writes_and_erasing_keys(tokens: _Tokens, decays: _Decays) -> tuple[Tensor, Tensor]:
    """What each token would write to an empty state, and the keys by which a state lessens that.

    What a token writes depends on what the chunk's earlier tokens wrote: a triangular system.
    """
    dtype = tokens.value.dtype
    mixing = torch.linalg.solve_triangular(
        decays.between * tokens.beta * (tokens.key @ tokens.key.mT),
        tokens.beta.float().squeeze(-1).diag_embed(),
        upper=False,
        unitriangular=True,
    ).to(dtype)
    return mixing @ tokens.value, mixing @ (tokens.key * decays.from_start.to(dtype))


def _chunked(tokens: _Tokens, state: Tensor) -> _OutputAndState:
    """Apply the rule a chunk at a time. The given state is left alone, as by the Ascend op."""
    dtype = tokens.value.dtype
    query = tokens.query * tokens.query.shape[-1] ** -0.5
    decays = _decays(tokens.log_decay)
    writes, erasing_keys = _writes_and_erasing_keys(tokens, decays)
    reading_queries = query * decays.from_start.to(dtype)
    writing_keys = tokens.key * decays.to_end.to(dtype)

    output = torch.empty_like(tokens.value)
    for chunk in range(len(output)):
        incoming_state = state.to(dtype).mT
        writes[chunk].sub_(erasing_keys[chunk] @ incoming_state)
        torch.matmul(reading_queries[chunk], incoming_state, out=output[chunk])
        state = (state * decays.from_start[chunk, ..., -1:, :]).add_(
            writes[chunk].mT @ writing_keys[chunk]
        )
    # So far each token has read its chunk's incoming state. Add what the chunk itself wrote.
    output.add_(decays.between.mul_(query @ tokens.key.mT).to(dtype) @ writes)
    return output, state


def _objection(bench: Bench, shape: Shape) -> str:
    if not bench.on_npu:
        return dtype_objection(shape, FLOATS)
    kernel_objection = _recurrent_objection if shape["q_len"] == 1 else _chunked_objection
    return dtype_objection(shape, ("bf16",)) or kernel_objection(bench, shape)


def _recurrent_objection(bench: Bench, shape: Shape) -> str:
    if "recurrent_delta" not in bench.abilities:
        return "npu_recurrent_gated_delta_rule needs torch-npu 2.9 or later"
    if shape["value_heads"] > 256:
        return "npu_recurrent_gated_delta_rule takes up to 256 value heads"
    if max(shape["key_dim"], shape["value_dim"]) > 256:
        return "npu_recurrent_gated_delta_rule takes key_dim and value_dim up to 256"
    return ""


def _chunked_objection(bench: Bench, shape: Shape) -> str:
    # The op's page also limits a request to 8 tokens, like the recurrent op's, but its own example
    # has 100.
    if "chunk_delta" not in bench.abilities:
        return "q_len above 1 needs npu_chunk_gated_delta_rule, of torch-npu 2.10.0.post4 or later"
    if shape["value_heads"] > 64:
        return "npu_chunk_gated_delta_rule takes up to 64 value heads"
    if shape["key_dim"] != 128 or shape["value_dim"] != 128:
        return "npu_chunk_gated_delta_rule takes key_dim and value_dim 128"
    return ""


def _memory_bytes(bench: Bench, shape: Shape) -> float:
    rows = 1 if shape["q_len"] == 1 else next_multiple(shape["q_len"], _CHUNK_TOKENS)
    key_elements = shape["key_heads"] * rows * shape["key_dim"]
    key_bytes = key_elements * (element_bytes(shape) + 8)  # They are normalised in fp32.
    value_bytes = shape["value_heads"] * _value_head_bytes(bench, shape, rows)
    return shape["batch"] * (key_bytes + value_bytes)


def _value_head_bytes(bench: Bench, shape: Shape, rows: int) -> float:
    """The peak memory of one value head of one request."""
    key_dim = shape["key_dim"]
    value_dim = shape["value_dim"]
    state_elements = key_dim * value_dim
    if shape["q_len"] == 1:
        state_type = torch.bfloat16 if bench.on_npu else torch.float32
        return state_elements * state_type.itemsize + 4 * (key_dim + 4 * value_dim)
    if bench.on_npu:
        # The op's workspace is not documented. This allows a state and a score block a chunk.
        row_elements = state_elements / _CHUNK_TOKENS + _CHUNK_TOKENS + 2 * value_dim
        return torch.bfloat16.itemsize * (2 * state_elements + rows * row_elements)
    row_bytes = element_bytes(shape) * (3 * key_dim + 4 * value_dim) + 14 * _CHUNK_TOKENS
    return state_elements * (12 + 3 * element_bytes(shape)) + rows * row_bytes


WORKLOAD = Workload(
    npu=_npu,
    portable=_portable,
    objection=_objection,
    memory_bytes=_memory_bytes,
    examples=(
        {"batch": 2, "q_len": 1, "key_heads": 2, "value_heads": 4, "dtype": "bf16"},
        {"batch": 2, "q_len": 100, "key_heads": 2, "value_heads": 4, "dtype": "bf16"},
    ),
)
