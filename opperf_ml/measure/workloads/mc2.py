"""MC2, Ascend's ops that dispatch tokens to their experts' devices and combine the results.

The two share their state, so neither can be repeated alone, and they are timed together. A shape's
`bytes` is what one rank sends, counted in 16 bits.
"""

import os
from typing import NamedTuple

import torch
from torch import Tensor

from opperf_ml.core.fields import Shape
from opperf_ml.core.rounding import ceil_div, next_multiple
from opperf_ml.hardware.profile import MIB
from opperf_ml.measure.workloads.bench import Bench
from opperf_ml.measure.workloads.workload import Case
from opperf_ml.ops.collective import MODEL_KINDS

_DTYPE = torch.bfloat16
_TOPK = 8
_EXPERTS = 256
_MOST_LOCAL_EXPERTS = 16
# The widths that both the A2 and the A3 take.
_LEAST_HIDDEN = 1024
_MOST_HIDDEN = 7168
_HIDDEN_ALIGNMENT = 32
_DEFAULT_BUFFER_MB = 200
# The values of the dispatch's `quant_mode`.
_UNQUANTISED = 0
_DYNAMIC_QUANT = 2


class InputSize(NamedTuple):
    tokens: int
    hidden: int


def is_mc2(shape: Shape) -> bool:
    """Whether a collective's shape is one of MC2's."""
    return shape["kind"] in MODEL_KINDS


def input_size(shape: Shape) -> InputSize:
    """The fewest tokens that make up the shape's bytes, and their width."""
    bytes_per_element = _DTYPE.itemsize * _TOPK  # A token is sent to each of its experts.
    tokens = ceil_div(shape["bytes"], bytes_per_element * _MOST_HIDDEN)
    hidden = next_multiple(ceil_div(shape["bytes"], bytes_per_element * tokens), _HIDDEN_ALIGNMENT)
    return InputSize(tokens, max(hidden, _LEAST_HIDDEN))


def build(bench: Bench, shape: Shape) -> Case:
    """Build a dispatch and its combine. Every input is 1, and so is every output."""
    tokens, hidden = input_size(shape)
    is_quantised = shape["kind"] == "mc2_quant"
    on_a3 = "a3" in bench.abilities
    arguments = _shared_arguments(bench, shape)
    shares = bench.full((tokens, _TOPK), 1 / _TOPK)
    most_received = tokens * shape["ranks"] * min(_local_experts(shape), _TOPK)
    expert_output = bench.full((most_received, hidden), 1, _DTYPE)

    def call(x: Tensor) -> Tensor:
        dispatched = bench.ops.npu_moe_distribute_dispatch_v2(
            x=x, quant_mode=_DYNAMIC_QUANT if is_quantised else _UNQUANTISED, **arguments
        )
        rows, _, routes, _, ep_counts, tp_counts, expand_scales = dispatched
        return bench.ops.npu_moe_distribute_combine_v2(
            expand_x=expert_output if is_quantised else rows,
            assist_info_for_combine=routes,
            ep_send_counts=ep_counts,
            tp_send_counts=tp_counts if on_a3 else None,
            expand_scales=expand_scales,
            expert_scales=shares,
            **arguments,
        )

    return Case(call, operands=lambda: (bench.full((tokens, hidden), 1, _DTYPE),))


def objection(bench: Bench, shape: Shape) -> str:
    """Why MC2 cannot run a shape, or "" if it can."""
    on_a3 = "a3" in bench.abilities
    if not bench.on_npu:
        return "MC2 exists on Ascend only"
    if not on_a3 and shape["ranks"] < 16:
        return "on an A2, MC2 takes 16 ranks or more"
    if input_size(shape).tokens > (512 if on_a3 else 256):
        return "MC2 takes up to 512 tokens a rank (256 on an A2)"
    if _needed_buffer_bytes(shape) > _hccl_buffer_bytes():
        return "MC2 needs a larger HCCL_BUFFSIZE: set it as the deployment does"
    return ""


def _shared_arguments(bench: Bench, shape: Shape) -> dict[str, object]:
    """The keywords that both ops take: each token's experts, drawn at random, and the group."""
    communicator = bench.communicator
    assert communicator, "MC2 needs a communicator of its own"
    experts = shape["ranks"] * _local_experts(shape)
    generator = torch.Generator().manual_seed(communicator.rank)
    scores = torch.rand(input_size(shape).tokens, experts, generator=generator)
    arguments: dict[str, object] = {
        "expert_ids": bench.integers(scores.topk(_TOPK).indices),
        "group_ep": communicator.name,
        "ep_world_size": shape["ranks"],
        "ep_rank_id": communicator.rank,
        "moe_expert_num": experts,
    }
    if "a3" in bench.abilities:
        arguments.update(group_tp=communicator.name, tp_world_size=1)
    return arguments


def _local_experts(shape: Shape) -> int:
    return min(max(_EXPERTS // shape["ranks"], 1), _MOST_LOCAL_EXPERTS)


def _needed_buffer_bytes(shape: Shape) -> int:
    """What HCCL's buffer must hold, by the formula in the op's documentation."""
    tokens, hidden = input_size(shape)
    experts = _local_experts(shape) * shape["ranks"]
    return 2 * tokens * (experts + _TOPK + 1) * (2 * hidden + 512)


def _hccl_buffer_bytes() -> int:
    setting = os.environ.get("HCCL_BUFFSIZE", "")
    return (int(setting) if setting.isdecimal() else _DEFAULT_BUFFER_MB) * MIB
