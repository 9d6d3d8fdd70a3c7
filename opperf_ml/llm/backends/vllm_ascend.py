"""vLLM-Ascend, whose kernels and choices are read from its source."""

from dataclasses import replace

from opperf_ml.core.constants import assumed, documented
from opperf_ml.core.errors import HardwareError
from opperf_ml.hardware.vendor_files import EXPERT_DISPATCHES, MC2_ALWAYS, MC2_WHEN_WIDE
from opperf_ml.llm.backends import memory_rules, vllm
from opperf_ml.llm.backends.base import (
    Backend,
    Dispatch,
    DispatchRule,
    ExpertSplit,
    HostCosts,
    Kernels,
)
from opperf_ml.llm.backends.vllm_ascend_launcher import MC2_TOKENS, VllmAscendLauncher
from opperf_ml.ops import collective, elementwise

_FUSED_HEAD_DIM = documented(128, "vLLM-Ascend fuses q norm, k norm and RoPE at this head size.")
_MC2_LEAST_EP = documented(16, "On an A2, in vLLM-Ascend's ascend_forward_context.py.")
_MC2_MOST_LOCAL_EXPERTS = documented(24, "On an A2, in vLLM-Ascend's ascend_forward_context.py.")
_EXPERTS_FIXED_US = assumed(
    2 * 10.2 + 2 * 3.9,
    "Two products and two vector kernels, at their least in one profile of GLM-5 on 32 A3 dies.",
)
_BUSIEST_RANK_DEVIATIONS = assumed(1.5, "The greatest of about ten draws of even routing.")
ASCEND_HOST_COSTS = assumed(
    HostCosts(step_us=1000, request_us=15, hidden_request_us=30, replay_us=20, launch_us=120),
    "Ascend hosts mostly have slower ARM cores, so each cost is a few times that beside a GPU.",
)


def _dispatch_rule(split: ExpertSplit) -> DispatchRule:
    shares_out_whole_experts = split.ep >= max(split.tp, 2)
    if not shares_out_whole_experts:
        return DispatchRule.always(Dispatch.GATHER)
    capability = split.hardware.capabilities.expert_dispatch
    if not capability:
        raise HardwareError(
            f"it is not known how {split.hardware.name}, of generation"
            f" {split.hardware.generation!r:.40}, sends tokens to experts; give its profile an"
            f" expert_dispatch of {', '.join(EXPERT_DISPATCHES)}"
        )
    capacity_tokens = split.most_captured or MC2_TOKENS
    if capability == MC2_ALWAYS:
        return DispatchRule(Dispatch.MC2, Dispatch.ALL_TO_ALL, capacity_tokens)
    is_wide = split.ep >= _MC2_LEAST_EP and split.experts <= _MC2_MOST_LOCAL_EXPERTS * split.ep
    if capability == MC2_WHEN_WIDE and is_wide:
        return DispatchRule(Dispatch.MC2, Dispatch.GATHER, capacity_tokens)
    return DispatchRule.always(Dispatch.GATHER)


CANN_KERNELS = Kernels(
    own_kernels=frozenset((*elementwise.MODEL_KINDS, *collective.MODEL_KINDS)),
    fused_qk_norm_head_dim=_FUSED_HEAD_DIM,
    prompts_attend_in_16_bits=True,
    fuses_latent_cache_write=True,
    pads_latent_heads=True,
    takes_rotary_keys_apart=True,
    indexer_selects=True,
    indexer_scores_in_fp8=False,
    dispatch_rule=_dispatch_rule,
    experts_fixed_us=_EXPERTS_FIXED_US,
    busiest_rank_deviations=_BUSIEST_RANK_DEVIATIONS,
)

BACKENDS = (
    Backend(
        name="vllm-ascend",
        engine="vllm",
        vendors=("ascend",),
        kernels=replace(CANN_KERNELS, absorbs_only_decodes=True),
        assumed_host_costs=ASCEND_HOST_COSTS,
        capture_sizes=vllm.default_capture_sizes,
        captures_prompts=True,
        launcher=VllmAscendLauncher(quantises_to_fp8=False),
        memory_rules=memory_rules.VLLM_ASCEND,
    ),
)
