"""MC2's dispatch to the experts' devices, then its combine. `bytes` is what one rank sends, counted in 16 bits.

The two share their state, so neither can be repeated alone.
"""

import os

import torch
from torch import Tensor

from opperf_ml.core.fields import Shape
from opperf_ml.measure.workloads.bench import Bench, Case, first_broken

_TOPK, _EXPERTS, _MOST_LOCAL_EXPERTS = 8, 256, 16
_LEAST_HIDDEN, _MOST_HIDDEN = 1024, 7168  # What both the A2 and the A3 take.
_DEFAULT_BUFFER_MB = 200


def sizes(shape: Shape) -> tuple[int, int]:
    """The fewest tokens that make up the bytes, and their width."""
    elements = shape["bytes"] / 2 / _TOPK
    tokens = int(-(-elements // _MOST_HIDDEN))
    return tokens, max(int(-(-elements / tokens // 32)) * 32, _LEAST_HIDDEN)


def _local_experts(shape: Shape) -> int:
    return int(min(max(_EXPERTS // shape["ranks"], 1), _MOST_LOCAL_EXPERTS))


def build(bench: Bench, shape: Shape) -> Case:
    (tokens, hidden), (name, rank), ranks = sizes(shape), bench.communicator, shape["ranks"]
    experts, is_quantised = ranks * _local_experts(shape), shape["kind"] == "mc2_quant"
    scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(rank))
    chosen, shares = (
        bench.integers(scores.topk(_TOPK).indices),
        bench.full((tokens, _TOPK), 1 / _TOPK),
    )
    group = {
        "expert_ids": chosen,
        "group_ep": name,
        "ep_world_size": ranks,
        "ep_rank_id": rank,
        "moe_expert_num": experts,
    }
    group |= {"group_tp": name, "tp_world_size": 1} if "a3" in bench.abilities else {}
    expert_output = bench.full(
        (tokens * ranks * min(_local_experts(shape), _TOPK), hidden), 1, torch.bfloat16
    )

    def call(x: Tensor) -> Tensor:
        sent = bench.ops.npu_moe_distribute_dispatch_v2(
            x=x, quant_mode=2 if is_quantised else 0, **group
        )
        rows, _, routes, _, received, tp_received, expand_scales = sent
        return bench.ops.npu_moe_distribute_combine_v2(
            expand_x=expert_output if is_quantised else rows, assist_info_for_combine=routes, ep_send_counts=received,
            tp_send_counts=tp_received if "a3" in bench.abilities else None, expand_scales=expand_scales,
            expert_scales=shares, **group,
        )  # fmt: skip

    return Case(call, lambda: (bench.full((tokens, hidden), 1, torch.bfloat16),))


def buffer_bytes(shape: Shape) -> int:
    """What HCCL's buffer must hold, by the op's documentation."""
    tokens, hidden = sizes(shape)
    return int(
        2 * tokens * (_local_experts(shape) * shape["ranks"] + _TOPK + 1) * (2 * hidden + 512)
    )


def limits(bench: Bench, shape: Shape) -> str:
    on_a3, setting = "a3" in bench.abilities, os.environ.get("HCCL_BUFFSIZE", "")
    buffer_mb = int(setting) if setting.isdecimal() else _DEFAULT_BUFFER_MB
    return first_broken(
        {
            "MC2 exists on Ascend only": bench.on_npu,
            "on an A2, MC2 takes 16 ranks or more": on_a3 or shape["ranks"] >= 16,
            "MC2 takes up to 512 tokens a rank (256 on an A2)": sizes(shape)[0]
            <= (512 if on_a3 else 256),
            "MC2 needs a larger HCCL_BUFFSIZE: set it as the deployment does": buffer_bytes(shape)
            <= buffer_mb * 2**20,
        }
    )
